"""Finds the code that a Program names, for the linker."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import providers
from ms_dispatch.errors import DispatchError, UnsupportedError
from ms_dispatch.program import KernelRef, NativeCall, Provider, PythonCall
from ms_dispatch.program.kernels import REFERENCE_LIBRARY
from ms_dispatch.runtime.externals import Externals
from ms_dispatch.runtime.image import AttributeRow
from ms_dispatch.runtime.references import bound_reference

# MsdAttributeKind.
_INTS, _FLOATS, _STRING = range(3)


def kernel_address(kernel: KernelRef, externals: Externals) -> int:
    """The address of the kernel's MsdKernel, which lives as long as the process."""
    if not native.cpu_features().issuperset(kernel.cpu_features):
        needed = " with ".join(kernel.cpu_features)
        raise DispatchError(f"the kernel {kernel.name} needs {needed}, which is not available here")
    if kernel.provider is Provider.BUILT_IN:
        return native.builtin_address(kernel)
    if kernel in externals.addresses:
        return externals.addresses[kernel]
    if kernel.provider is Provider.PLUGIN:
        library = native.load_library(kernel.library)
    elif kernel.provider is Provider.COMPILED:
        from ms_dispatch.native.compiled import load_entry

        library = load_entry(kernel.library)
    else:
        raise DispatchError(f"the {kernel.provider.value} kernel {kernel.name} cannot run here")
    for each in library:
        if each.unique_name == kernel.name:
            return each.address
    raise DispatchError(f"the library {kernel.library} has no kernel {kernel.name}")


def python_callee(call: PythonCall, externals: Externals) -> Callable[..., object]:
    """A callable that takes nothing but the task's inputs."""
    from ms_dispatch.runtime.python_kernels import FUNCTIONS

    kernel, functions = call.kernel, externals.functions
    if kernel.op:
        if kernel not in functions:
            functions[kernel] = (
                bound_reference(providers.installed.reference(kernel.op), call.attributes)
                if kernel.library == REFERENCE_LIBRARY
                else providers.installed.object_kernel(kernel.op, call.attributes)
            )
        return functions[kernel]
    function = functions[kernel] if kernel in functions else FUNCTIONS[kernel]
    return functools.partial(function, **call.attributes) if call.attributes else function


def attribute_rows(call: NativeCall) -> list[AttributeRow]:
    """The attributes as a kernel's `create` takes them."""
    present = {name: value for name, value in call.attributes.items() if value is not None}
    return [_attribute_row(call, name, value) for name, value in present.items()]


def _attribute_row(call: NativeCall, name: str, value: object) -> AttributeRow:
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
