"""Python values as the C ABI spells them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import KernelError
from ms_dispatch.graph import Dim
from ms_dispatch.graph.elements import Array
from ms_dispatch.native import _native
from ms_dispatch.native.tables import builtin_address, kernel_address, levels
from ms_dispatch.program import NativeCall, Operand, Task, Tensor

#: The address of a tensor's data, its type code and bits, its shape and its strides.
Fields = tuple[int, int, int, list[int], list[int]]

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_OPAQUE = 3


def type_code(dtype: np.dtype[Any]) -> int:
    """The MsdTypeCode of a dtype. Those that other packages define are opaque."""
    is_numpy_own = dtype.type.__module__ == "numpy"
    return _TYPE_CODES.get(dtype.kind, _OPAQUE) if is_numpy_own else _OPAQUE


def param_bits(param: Dim | float) -> int:
    """A static param as the int64 that a kernel sees: a float is the bits of a double."""
    if isinstance(param, (float, np.floating)):
        return int(struct.unpack("=q", struct.pack("=d", param))[0])
    return int(param)


def workspace_bytes(task: Task, threads: int = 1) -> int:
    """The scratch bytes that a built-in kernel's task of static shapes needs."""
    action = task.action
    assert isinstance(action, NativeCall)
    inputs, outputs = ([*map(_tensor_fields, side)] for side in (task.inputs, task.outputs))
    params = [*map(param_bits, action.params)]
    return _native.workspace_bytes(builtin_address(action.kernel), inputs, outputs, params, threads)


def call(
    name: str,
    inputs: Sequence[Array | None],
    outputs: Sequence[Array],
    params: Sequence[int | float] = (),
) -> None:
    """Runs a built-in kernel once, on one thread. The arrays must be as the kernel expects."""
    if outputs and not any(output.size for output in outputs):
        return
    read, written = ([*map(_array_fields, side)] for side in (inputs, outputs))
    address = kernel_address(name, levels()[-1])
    failure = _native.run_kernel(address, read, written, [*map(param_bits, params)])
    if failure is not None:
        raise KernelError(f"the kernel {name} failed: {failure}")


def _tensor_fields(operand: Operand) -> Fields | None:
    if not isinstance(operand, Tensor):
        return None
    shape, strides = [*map(int, operand.shape)], [*map(int, operand.strides)]
    return 0, type_code(operand.dtype), operand.dtype.itemsize * 8, shape, strides


def _array_fields(array: Array | None) -> Fields | None:
    if array is None:
        return None
    strides = [stride // array.itemsize for stride in array.strides]
    address = array.__array_interface__["data"][0]
    return address, type_code(array.dtype), array.itemsize * 8, list(array.shape), strides
