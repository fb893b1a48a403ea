"""Running sums, products, extremes and log-sum-exps."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, REALS, dense_lines
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis
from ms_dispatch.opdef.scalars import scalar
from ms_dispatch.opdef.widening import is_half, require_float, widen_halves, widened
from ms_dispatch.program import Tensor


def _axis_of(x: Shaped, axis: Any) -> int:
    return normalize_axis(scalar(axis, "axis"), x.ndim)


def _cumulative_shape(x: Spec, axis: Spec, *, exclusive: int = 0, reverse: int = 0) -> Spec:
    _axis_of(x, axis)
    return Spec(x.dtype, x.shape)


def _accumulate(combine: np.ufunc, x: Array, axis: Array, exclusive: int, reverse: int) -> Array:
    along = _axis_of(x, axis)
    result = np.empty(x.shape, np.float32 if is_half(x.dtype) else x.dtype)
    terms, totals = (np.moveaxis(each, along, 0)[:: -1 if reverse else 1] for each in (x, result))
    if exclusive:
        totals[:1] = combine.identity
        terms, totals = terms[:-1], totals[1:]
    with np.errstate(all="ignore"):
        combine.accumulate(terms.astype(result.dtype), 0, result.dtype, totals)
        return result.astype(x.dtype, copy=False)


@operator("CumSum", shape=_cumulative_shape, operands=(1,))
def cum_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """The sum of the elements up to each one along `axis`, without that one if `exclusive`."""
    return _accumulate(np.add, x, axis, exclusive, reverse)


@operator("CumProd", shape=_cumulative_shape, operands=(1,))
def cum_prod(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """The product of the elements up to each one along `axis`, without that one if `exclusive`."""
    return _accumulate(np.multiply, x, axis, exclusive, reverse)


@cum_sum.native(*REALS, layouts=ANY_LAYOUT)
@cum_prod.native(*REALS, layouts=ANY_LAYOUT)
def lower_cumulative(
    ctx: LoweringContext, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along, order = _axis_of(x, axis), x.order
    y, length = ctx.output(0, order), x.shape[along]
    source, target = (dense_lines(ctx, t, order, along) for t in (x, y))
    if reverse and length > 0:
        source, target = (t.sliced(1, length - 1, length, -1) for t in (source, target))
    ctx.call("cumulative", [source], [target], (int(ctx.node.op == "CumProd"), int(exclusive)))
    return y


widen_halves(cum_sum)
widen_halves(cum_prod)


def _log_cum_sum_exp_shape(x: Spec, *, axis: int = 0) -> Spec:
    normalize_axis(axis, x.ndim)
    return Spec(x.dtype, x.shape)


@operator("LogCumSumExp", shape=_log_cum_sum_exp_shape)
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    """The logarithm of the running sum of exponentials along `axis`, without overflow."""
    require_float(x)
    with np.errstate(all="ignore"):
        return np.logaddexp.accumulate(widened(x), normalize_axis(axis, x.ndim)).astype(x.dtype)


def _cum_extreme_shape(x: Spec, *, axis: int = 0, largest: int = 1) -> Spec:
    return _log_cum_sum_exp_shape(x, axis=axis)


@operator("ms_dispatch::CumExtreme", shape=_cum_extreme_shape)
def cum_extreme(x: Array, *, axis: int = 0, largest: int = 1) -> Array:
    """The greatest or least of the elements up to each one along `axis`, or NaN after a NaN."""
    return (np.maximum if largest else np.minimum).accumulate(x, normalize_axis(axis, x.ndim))


@cum_extreme.native(*REALS, "bool", layouts=ANY_LAYOUT)
def lower_cum_extreme(
    ctx: LoweringContext, x: Tensor, *, axis: int = 0, largest: int = 1
) -> Tensor:
    along, order = normalize_axis(axis, x.ndim), x.order
    y = ctx.output(0, order)
    source, target = (dense_lines(ctx, t, order, along) for t in (x, y))
    ctx.call("running_extreme", [source], [target], (int(largest),))
    return y
