"""A ufunc as a kernel, by its inner loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import OpEntry
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.matching import HOST_TARGETS
from ms_dispatch.dispatch.places import ANY, dtype_of
from ms_dispatch.errors import RegistrationError
from ms_dispatch.foreign import kernels
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import broadcast_shapes, frozen
from ms_dispatch.program import NativeCall, Task, Tensor, merge_axes

#: The dtypes of a loop's inputs and then of its outputs.
Types = tuple[np.dtype[np.generic], ...]

#: NumPy's own numbers. The loops of other types may need Python, and are listed elsewhere.
_PRECISIONS = frozenset(np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + "efdFD")


def ufunc_kernel(
    op: OpEntry, function: Any, declared: Declarations
) -> tuple[Callable[..., object], Declarations]:
    """A native kernel, or else `function` itself where it takes NumPy to choose and run a loop."""
    place = declared.place
    is_plain = place.target in HOST_TARGETS and kernels.takes_tensors(declared)
    if op.shape is None or place.precision not in _PRECISIONS or not is_plain or function.signature:
        return function, declared
    subject = f"the ufunc {function.__name__} does not fit {op.key}"
    parameters = op.parameters
    required = sum(name not in parameters.defaults for name in parameters.positional)
    if function.nin < required or not parameters.accepts(function.nin, ()):
        raise RegistrationError(f"{subject}: it takes {function.nin} arrays, and the op {required}")
    wanted = [declared.place_of(at, op.operands).precision for at in range(function.nin)]
    if not _PRECISIONS.issuperset({*wanted} - {ANY}):
        return function, declared
    dtypes = [None if precision == ANY else dtype_of(precision) for precision in wanted]
    if not isinstance(function, np.ufunc) and ANY not in wanted:
        # numba compiles a loop when it is first called for, unless it was told the types.
        with contextlib.suppress(TypeError):
            function(*[np.empty(0, dtype) for dtype in dtypes])
    ufunc = getattr(function, "ufunc", function)
    loops = _loops(ufunc)
    if not loops:
        return function, declared
    if not any(_takes(types, dtypes) for types in loops):
        raise RegistrationError(
            f"{subject}: it has no loop for {', '.join(wanted)}, only {', '.join(ufunc.types)}"
        )
    lower = functools.partial(_lower, op, declared, function, loops)
    kernel = kernels.lowered_kernel(op, place, function.__name__, lower)
    return kernel, declared._replace(native=True)


def _loops(ufunc: np.ufunc) -> dict[Types, tuple[int, int]]:
    """The addresses of the function and the data of each loop over numbers."""
    loops: dict[Types, tuple[int, int]] = {}
    for index, spelling in enumerate(ufunc.types):
        types = tuple(map(np.dtype, spelling.replace("->", "")))
        addresses = native.ufunc_loop(ufunc, index)
        if addresses[0] and all(dtype.name in _PRECISIONS for dtype in types):
            loops.setdefault(types, addresses)
    return loops


def _takes(types: Types, dtypes: Sequence[np.dtype[np.generic] | None]) -> bool:
    return all(dtype is None or dtype == own for own, dtype in zip(types, dtypes, strict=False))


def _lower(
    op: OpEntry,
    declared: Declarations,
    function: Any,
    loops: dict[Types, tuple[int, int]],
    ctx: LoweringContext,
    /,
    *given: Tensor | None,
    **attributes: object,
) -> tuple[Tensor, ...]:
    defaults = op.parameters.defaults
    changed = {
        name: value
        for name, value in attributes.items()
        if name not in defaults or frozen(value) != frozen(defaults[name])
    }
    inputs = [tensor for tensor in given if tensor is not None]
    outputs = kernels.dense_outputs(ctx, declared)
    shape = broadcast_shapes(*(tensor.shape for tensor in inputs))
    loop = loops.get(tuple(tensor.dtype for tensor in (*inputs, *outputs)))
    fits = len(inputs) == function.nin and all(out.shape == shape for out in outputs)
    if loop is None or changed or not fits:
        ctx.note("NumPy calls the ufunc, as the node does not fit its inner loop")
        ctx.python(functools.partial(_call_through_numpy, function, changed), given, outputs)
        return outputs
    operands = [*(tensor.broadcast_to(shape) for tensor in inputs), *outputs]
    merged, strides = merge_axes(shape, [tensor.strides for tensor in operands])
    views = tuple(
        tensor.view(merged or (1,), steps or (1,))
        for tensor, steps in zip(operands, strides, strict=True)
    )
    kernel = ctx.builder.externals.pointer(function.__name__, native.UFUNC_KERNEL, function)
    read, written = views[: len(inputs)], views[len(inputs) :]
    ctx.emit(Task(NativeCall(kernel, loop), read, written, ctx.provenance))
    return outputs


def _call_through_numpy(function: Any, attributes: dict[str, object], *inputs: object) -> object:
    if any(x is not None for x in inputs[function.nin :]):
        raise TypeError(f"the ufunc {function.__name__} takes only {function.nin} arrays")
    return function(*inputs[: function.nin], **attributes)
