"""What the executor needs in order to call the kernels of users and plugins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.errors import UnsupportedError
from ms_dispatch.program import NativeCall, PythonCall
from ms_dispatch.runtime.image import AttributeRow

# MsdAttributeKind.
_INTS, _FLOATS, _STRING = range(3)


def python_callee(call: PythonCall) -> Callable[..., Any]:
    """A callable that takes nothing but the task's inputs."""
    return functools.partial(call.function, **call.attributes) if call.attributes else call.function


def attribute_rows(call: NativeCall) -> list[AttributeRow]:
    """The attributes as a kernel's `create` takes them."""
    present = {name: value for name, value in call.attributes.items() if value is not None}
    return [_attribute_row(call, name, value) for name, value in present.items()]


def _attribute_row(call: NativeCall, name: str, value: Any) -> AttributeRow:
    if isinstance(value, (str, bytes)):
        text = value.encode() if isinstance(value, str) else value
        return AttributeRow(name, _STRING, len(text), np.frombuffer(text + b"\0", np.uint8))
    values = np.asarray(value)
    if values.dtype.kind in "biu" or not values.size:
        return AttributeRow(name, _INTS, values.size, values.astype(np.int64, order="C"))
    if values.dtype.kind == "f":
        return AttributeRow(name, _FLOATS, values.size, values.astype(np.float64, order="C"))
    raise UnsupportedError(
        f"the native kernel {call.name} cannot be given the attribute {name!r}: "
        "the C ABI has integers, floats and single strings"
    )
