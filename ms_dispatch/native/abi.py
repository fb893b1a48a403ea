"""Python values as the C ABI spells them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.native import _native
from ms_dispatch.program import NativeCall, Operand, Task, Tensor

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_OPAQUE = 3


def type_code(dtype: np.dtype[Any]) -> int:
    """The MsdTypeCode of a dtype. Those that other packages define are opaque."""
    is_numpy_own = dtype.type.__module__ == "numpy"
    return _TYPE_CODES.get(dtype.kind, _OPAQUE) if is_numpy_own else _OPAQUE


def param_bits(param: Any) -> int:
    """A static param as the int64 that a kernel sees: a float is the bits of a double."""
    if isinstance(param, (float, np.floating)):
        return int(struct.unpack("=q", struct.pack("=d", param))[0])
    return int(param)


def workspace_bytes(task: Task, threads: int = 1) -> int:
    """The scratch bytes that a built-in kernel's task of static shapes needs."""
    call = task.action
    assert isinstance(call, NativeCall)
    params = [param_bits(param) for param in call.params]
    return _native.workspace_bytes(
        call.address, _geometries(task.inputs), _geometries(task.outputs), params, threads
    )


def _geometries(operands: Sequence[Operand]) -> list[tuple[int, int, list[int], list[int]] | None]:
    return [
        (type_code(t.dtype), t.dtype.itemsize * 8, [*map(int, t.shape)], [*map(int, t.strides)])
        if isinstance(t, Tensor)
        else None
        for t in operands
    ]
