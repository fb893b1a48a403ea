"""Whether NumPy gives a new array C's order or Fortran's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ms_dispatch.graph import same
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer

#: These lay their result out as their operands are, as ufuncs do.
_FOLLOWING = {
    *(np.array, np.empty_like, np.zeros_like, np.ones_like, np.full_like),
    *(np.where, np.clip, np.round, np.around, np.nan_to_num, np.isclose, np.sinc, np.angle),
    *(np.polyval, np.diff, np.gradient, np.unwrap, np.cumsum, np.cumprod, np.sort, np.partition),
    *(np.concatenate, np.hstack, np.vstack, np.column_stack, np.append, np.pad),
    *(np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft, np.fft.fftshift, np.fft.ifftshift),
    *(np.fft.fft2, np.fft.ifft2, np.fft.rfft2, np.fft.irfft2, np.fft.fftn, np.fft.ifftn),
}
#: These keep the order of the axes that are left.
_REDUCING = {
    *(np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.amax, np.amin, np.ptp),
    *(np.any, np.all, np.count_nonzero, np.nansum, np.nanmean, np.nanmax, np.nanmin),
    np.linalg.norm,
}


def laid_out_by(function: object, result: Tracer, arguments: Sequence[object]) -> Tracer:
    """Notes the order that one of NumPy's functions gives its new array."""
    if function in _FOLLOWING:
        return laid_out_like(result, arguments)
    source = arguments[0] if arguments and function in _REDUCING else None
    return (
        _in_fortran_order(result)
        if isinstance(source, Tracer) and source.is_fortran_ordered
        else result
    )


def laid_out_like(result: Tracer, operands: Sequence[object]) -> Tracer:
    """Notes that a new array is in Fortran's order, if all of its operands that have one are."""
    given = (y for x in operands for y in (x if isinstance(x, list | tuple) else [x]))
    arrays = (x for x in given if isinstance(x, Tracer))
    deciding = [x for x in arrays if sum(not same(dim, 1) for dim in x.dims) > 1]
    follows = deciding and all(x.is_fortran_ordered and x.ndim == result.ndim for x in deciding)
    return _in_fortran_order(result) if follows else result


def _in_fortran_order(result: Tracer) -> Tracer:
    if result.ndim > 1:
        result.is_fortran_ordered, result.is_dense, result.is_c_ordered = True, False, False
    return result


def copy_in_order(x: Tracer, order: str = "C") -> Tracer:
    """What `x.copy(order)` gives."""
    if order not in ("C", "F", "K") and not (order == "A" and x.is_c_ordered):
        refuse(f"a copy of this array in the order {order!r} is not compiled")
    copy = x.duplicate()
    if x.ndim > 1:
        copy.is_dense = copy.is_c_ordered = order == "C" or (order != "F" and x.is_c_ordered)
        copy.is_fortran_ordered = order == "F" or (order == "K" and x.is_fortran_ordered)
    return copy
