"""The correlation of two vectors, as in a filter with a finite impulse response."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor


def _correlate_shape(signal: Shaped, taps: Shaped, *, mode: str = "valid") -> Spec:
    if (signal.ndim, taps.ndim) != (1, 1) or signal.dtype != taps.dtype:
        shapes = describe(signal.shape, taps.shape)
        raise ShapeError(f"two vectors of one type are needed, not {shapes}")
    length, count = signal.shape[0], taps.shape[0]
    if not 1 <= count <= length:
        raise ShapeError(f"{int(count)} taps do not fit a signal of {int(length)}")
    lengths = {"valid": length - count + 1, "same": length, "full": length + count - 1}
    if mode not in lengths:
        raise ShapeError(f"the mode {mode!r} is none of {tuple(lengths)}")
    return Spec(signal.dtype, (lengths[mode],))


@operator("ms_dispatch::Correlate", shape=_correlate_shape)
def correlate(signal: Array, taps: Array, *, mode: Any = "valid") -> Array:
    """The dot products of `taps` as they slide along `signal`, in one of np.correlate's modes."""
    _correlate_shape(signal, taps, mode=mode)
    return np.convolve(signal, taps[::-1], mode)


def leading_zeros(taps: Dim, mode: str) -> Dim:
    """How far before the signal's start the first window begins."""
    return {"valid": 0, "same": taps // 2, "full": taps - 1}[mode]


@correlate.native("float32", "float64", layouts=ANY_LAYOUT)
def lower_correlate(
    ctx: LoweringContext, signal: Tensor, taps: Tensor, *, mode: str = "valid"
) -> Tensor:
    y, count = ctx.output(0), taps.shape[0]
    lead = leading_zeros(count, mode)
    inputs = [ctx.dense(signal), ctx.dense(taps)]
    ctx.call(f"correlate_f{8 * y.dtype.itemsize}", inputs, [y], (lead,), macs=y.size * count)
    return y
