"""Binary search in a sorted vector, and linear interpolation in a table."""

from __future__ import annotations

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, REALS
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor


def _search_sorted_shape(ordered: Shaped, keys: Shaped, *, right: int = 0) -> Spec:
    if ordered.ndim != 1 or ordered.dtype != keys.dtype:
        given = f"{ordered.dtype} of shape {describe(ordered.shape)}"
        raise ShapeError(f"keys of {keys.dtype} are sought in a vector of that type, not {given}")
    return Spec(np.int64, keys.shape)


@operator("ms_dispatch::SearchSorted", shape=_search_sorted_shape)
def search_sorted(ordered: Array, keys: Array, *, right: int = 0) -> Array:
    """How many elements are less than each key, or with `right`, not greater. NaN comes last."""
    _search_sorted_shape(ordered, keys)
    return np.asarray(ordered.searchsorted(keys, "right" if right else "left"), np.int64)


@search_sorted.native(*REALS, layouts=ANY_LAYOUT)
def lower_search_sorted(
    ctx: LoweringContext, ordered: Tensor, keys: Tensor, *, right: int = 0
) -> Tensor:
    places = ctx.output(0)
    ctx.call("search_sorted", [ctx.dense(ordered), ctx.dense(keys)], [places], (int(right),))
    return places


def _interp_shape(
    x: Shaped,
    knots: Shaped,
    values: Shaped,
    left: Shaped | None = None,
    right: Shaped | None = None,
) -> Spec:
    ends = [end for end in (left, right) if end is not None]
    if any(each.dtype != np.float64 for each in (x, knots, values, *ends)):
        raise ShapeError("its inputs must be float64")
    if knots.ndim != 1 or tuple(values.shape) != tuple(knots.shape):
        raise ShapeError(f"the knots and the values, {describe(knots.shape, values.shape)}, clash")
    if any(end.ndim for end in ends):
        raise ShapeError("the values beyond the table must be scalars")
    return Spec(x.dtype, x.shape)


@operator("ms_dispatch::Interp", shape=_interp_shape)
def interp(
    x: Array, knots: Array, values: Array, left: Array | None = None, right: Array | None = None
) -> Array:
    """The broken line through `values` at the rising `knots`, and `left` or `right` beyond them."""
    _interp_shape(x, knots, values, left, right)
    before, beyond = (None if end is None else end.item() for end in (left, right))
    return np.asarray(np.interp(x, knots, values, before, beyond))


@interp.native("float64", layouts=ANY_LAYOUT)
def lower_interp(ctx: LoweringContext, *inputs: Tensor | None) -> Tensor:
    y = ctx.output(0)
    ctx.call("interp_f64", [x and ctx.dense(x) for x in inputs], [y])
    return y
