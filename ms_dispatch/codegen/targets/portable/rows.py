"""Reductions, softmax and normalisations, each a formula over rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from ms_dispatch.codegen.targets.portable.loops import LONGEST_SINGLE_SUM
from ms_dispatch.codegen.targets.portable.lowering import NUMBERS, REALS, coder, compute
from ms_dispatch.codegen.targets.portable.windows import emit_pool
from ms_dispatch.graph.formulas import (
    Term,
    cast,
    divide,
    exp,
    log,
    reduce_rows,
    spread,
    sqrt,
    where,
)
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.opdef.rules import normalize_axis, reduced_axes
from ms_dispatch.program import Tensor, dense_strides


def _sum(x: Term) -> Term:
    return reduce_rows("sum", x)


def _log_sum_exp(x: Term) -> Term:
    peak = reduce_rows("max", x)
    peak = where(abs(peak) < np.inf, peak, 0)
    return log(_sum(exp(x - spread(peak)))) + peak


_REDUCTIONS: dict[str, Callable[[Term], Term]] = {
    "ReduceSum": _sum,
    "ReduceProd": lambda x: reduce_rows("product", x),
    "ReduceMax": lambda x: reduce_rows("max", x),
    "ReduceMin": lambda x: reduce_rows("min", x),
    "ReduceL1": lambda x: _sum(abs(x)),
    "ReduceSumSquare": lambda x: _sum(x * x),
}
_OF_REALS: dict[str, Callable[[Term], Term]] = {
    "ReduceMean": lambda x: reduce_rows("mean", x),
    "ReduceL2": lambda x: sqrt(_sum(x * x)),
    "ReduceLogSum": lambda x: log(_sum(x)),
    "ReduceLogSumExp": _log_sum_exp,
}
_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def _as_rows(ctx: LoweringContext, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with these axes last, and joined into one in the order in which they are stored."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved = x.transposed([*kept, *(axis for axis in x.order if axis in axes)])
    return ctx.reshape(moved, (*moved.shape[: len(kept)], prod(x.shape[axis] for axis in axes)))


def _as_image(x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """`x` as one float32 image with its channels last, if these axes are its rows and columns."""
    order = [axis for axis in x.order if x.shape[axis] != 1]
    if x.dtype != np.float32 or not x.is_dense(x.order) or not 1 < len(order) <= 3 or x.size == 0:
        return None
    *plane, channels = (x.shape[axis] for axis in order)
    is_pool = [axis for axis in order if axis in axes] == order[:-1]
    shape = (1, plane[0], prod(plane[1:]), channels)
    is_short = prod(plane) <= LONGEST_SINGLE_SUM
    return x.view(shape, dense_strides(shape)) if is_pool and is_short else None


def _reduce(ctx: LoweringContext, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if op in _GLOBAL_POOLS.values() and (image := _as_image(x, axes)):
        y = ctx.output()
        _, height, width, channels = map(int, image.shape)
        slides = WindowAxis(1, height), WindowAxis(1, width)
        emit_pool(ctx, image, ctx.reshape(y, (1, 1, 1, channels)), slides, op == "ReduceMean")
        return y
    (y,) = compute(ctx, (_REDUCTIONS | _OF_REALS)[op], _as_rows(ctx, x, axes))
    return ctx.reshape(y, ctx.specs[0].shape)


@coder(" ".join(_REDUCTIONS), *NUMBERS)
@coder(" ".join(_OF_REALS), *REALS)
def lower_reduction(
    ctx: LoweringContext,
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    return _reduce(ctx, ctx.node.op, x, reduced_axes(x.ndim, axes, noop_with_empty_axes))


@coder(" ".join(_GLOBAL_POOLS), *REALS)
def lower_global_pool(ctx: LoweringContext, x: Tensor) -> Tensor:
    return _reduce(ctx, _GLOBAL_POOLS[ctx.node.op], x, range(2, x.ndim))


@coder("Softmax LogSoftmax", *REALS)
def lower_softmax(ctx: LoweringContext, x: Tensor, *, axis: int = -1) -> Tensor:
    def formula(row: Term) -> Term:
        shifted = row - spread(reduce_rows("max", row))
        total = _sum(exp(shifted))
        if ctx.node.op == "LogSoftmax":
            return shifted - spread(log(total))
        return divide(exp(shifted), spread(total))

    order, axis = list(range(x.ndim)), normalize_axis(axis, x.ndim)
    order[axis], order[-1] = order[-1], order[axis]
    return compute(ctx, formula, x.transposed(order))[0].transposed(order)


def _standardize(
    ctx: LoweringContext, rows: Tensor, epsilon: float, is_centred: bool
) -> list[Tensor]:
    """The rows over their deviation, then as many of the mean and its inverse as are outputs."""

    def formula(row: Term) -> tuple[Term, ...]:
        mean = reduce_rows("mean", row)
        centred = row - spread(mean) if is_centred else row
        inverse = divide(1, sqrt(reduce_rows("mean", centred * centred) + epsilon))
        return (centred * spread(inverse), mean, inverse)[: len(ctx.specs)]

    return compute(ctx, formula, rows)


def _affine(ctx: LoweringContext, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    def formula(value: Term, factor: Term | None, addend: Term | None) -> Term:
        scaled = value if factor is None else value * cast(factor, value.dtype)
        return scaled if addend is None else scaled + cast(addend, value.dtype)

    return compute(ctx, formula, x, scale, bias)[0] if scale or bias else x


@coder("LayerNormalization RMSNormalization", "float32")
def lower_row_norm(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    **others: int,
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, x.ndim)
    rows = ctx.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    results = _standardize(ctx, rows, epsilon, ctx.node.op == "LayerNormalization")
    unit, *statistics = map(ctx.reshape, results, (spec.shape for spec in ctx.specs))
    return _affine(ctx, unit, scale, bias), *statistics


@coder("GroupNormalization InstanceNormalization", "float32")
def lower_group_norm(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    **others: int,
) -> Tensor:
    groups = others.get("num_groups", x.shape[1])
    rows = ctx.reshape(x, (x.shape[0], groups, prod(x.shape[1:]) // max(1, int(groups))))
    unit = ctx.reshape(_standardize(ctx, rows, epsilon, is_centred=True)[0], x.shape)
    per_channel = (x.shape[1], *[1] * (x.ndim - 2))
    return _affine(ctx, unit, ctx.reshape(scale, per_channel), ctx.reshape(bias, per_channel))
