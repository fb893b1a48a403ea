"""`out=` of built-in ops, whatever the kernel knows of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.signatures import Function
from ms_dispatch.dispatch.traits import ArrayKind, Traits, describe, host_view
from ms_dispatch.errors import InputError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry


def with_out(
    call: Function, kernel: KernelEntry, arrays: Mapping[int | str, Traits], out: Any
) -> Function:
    """`call`, made to serve calls whose `out` is like this one."""
    key = kernel.op.key

    def copying(*arguments: Any, out: Any, **attributes: Any) -> Any:
        result = call(*arguments, **attributes)
        return result if out is None else copy_out(key, result, out)

    def direct(*arguments: Any, out: Any, **attributes: Any) -> Any:
        overlaps = any(np.may_share_memory(out, x) for x in arguments if isinstance(x, np.ndarray))
        if not out.flags.writeable:
            raise InputError(f"out= of {key} is read-only")
        target = np.empty_like(out) if overlaps else out
        result = call(*arguments, out=target, **attributes)
        result = target if result is None else result
        return out if result is out else copy_out(key, result, out)

    traits = describe(out)
    if traits is None or traits.kind is not ArrayKind.NDARRAY or traits.ndim == 0:
        return copying
    if kernel.native and kernel.builtin:
        return call
    if kernel.builtin or isinstance(kernel.function, type) or "out" not in kernel.parameters.names:
        return copying
    is_required = "out" not in kernel.parameters.defaults
    return direct if is_required or _suits(kernel, arrays, traits) else copying


def _suits(kernel: KernelEntry, arrays: Mapping[int | str, Traits], out: Traits) -> bool:
    """Whether `out` has the Place that the kernel expects of its result."""
    place = kernel.outputs.get(0, kernel.place)
    if place.precision == ANY:
        expected = {t.precision for slot, t in arrays.items() if slot not in kernel.op.operands}
    else:
        expected = {place.precision}
    return expected == {out.precision} and place.layout in (ANY, *out.layouts)


def copy_out(key: str, result: Any, out: Any) -> Any:
    """Copies an op's results into `out`, an array or a tuple of them, as a ufunc would."""
    results = result if isinstance(result, tuple) else (result,)
    targets = out if isinstance(out, tuple) else (out,)
    if len(results) != len(targets):
        raise InputError(f"{key} has {len(results)} results, but out= has {len(targets)} arrays")
    views = [_writable(key, target) for target in targets]
    for value, view in zip(map(np.asarray, results), views, strict=True):
        if value.shape != view.shape:
            raise InputError(f"the result of {key} has shape {value.shape}, but out= {view.shape}")
        if not np.can_cast(value.dtype, view.dtype, "same_kind"):
            raise InputError(f"the result of {key} is {value.dtype}, but out= is {view.dtype}")
        if value is not view:
            view[...] = value
    return out


def _writable(key: str, target: Any) -> np.ndarray[Any, Any]:
    if not isinstance(target, np.ndarray) and not hasattr(target, "__dlpack__"):
        raise InputError(f"out= of {key} must be an array, not a {type(target).__name__}")
    view = target if isinstance(target, np.ndarray) else host_view(target)
    if not view.flags.writeable:
        raise InputError(f"out= of {key} is read-only")
    return view
