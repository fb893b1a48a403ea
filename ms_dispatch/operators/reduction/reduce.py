"""The Reduce ops, ArgMax and ArgMin."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, INTEGERS, REALS, as_lines
from ms_dispatch.opdef.definition import Operator, operator
from ms_dispatch.opdef.rules import normalize_axis, reduced_axes
from ms_dispatch.opdef.widening import is_float, widen_halves, widened
from ms_dispatch.program import Tensor

Axes = tuple[int, ...]


class Fold(enum.IntEnum):
    """How elements are combined, as kernels/common/folds.h numbers it."""

    SUM = 0
    SUM_OF_MAGNITUDES = 1
    SUM_OF_SQUARES = 2
    MAXIMUM = 3
    MINIMUM = 4
    PRODUCT = 5


class Finish(enum.IntEnum):
    """What is done to the combined value, as kernels/reduction/reduce.h numbers it."""

    NOTHING = 0
    MEAN = 1
    ROOT = 2
    LOG = 3


def _reduced_shape(shape: Sequence[Dim], axes: Axes, keepdims: int) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _reduce_shape(
    data: Spec, axes: Spec | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Spec:
    folded = reduced_axes(data.ndim, axes, noop_with_empty_axes)
    return Spec(data.dtype, _reduced_shape(data.shape, folded, keepdims))


def _runs(x: Tensor, order: Sequence[int], axes: Axes) -> list[tuple[int, int]]:
    """Where in `order` each stretch of `axes` starts and ends. Axes of size 1 part none."""
    shape = [x.shape[axis] for axis in order]
    runs: list[tuple[int, int]] = []
    for axis in sorted(map(order.index, axes)):
        if same(shape[axis], 1):
            continue
        if runs and same(prod(shape[runs[-1][1] + 1 : axis]), 1):
            runs[-1] = (runs[-1][0], axis)
        else:
            runs.append((axis, axis))
    return runs


#: Of integers these take one pass, as no tensor's type could hold their partial sums.
_WIDE_SUMS = ("ReduceMean", "ReduceL2")

#: Emits one pass: `(ctx, lines, result, is_first, is_last, count of all folded elements)`.
Pass = Callable[[LoweringContext, Tensor, Tensor, bool, bool, Dim], None]


def _lower_in_passes(ctx: LoweringContext, x: Tensor, axes: Axes, emit: Pass) -> Tensor:
    """Folds one run of neighbouring axes at a time, in the order in which `x` is stored."""
    order, count = x.order, prod(x.shape[axis] for axis in axes)
    if x.dtype.kind in "iu" and ctx.node.op in _WIDE_SUMS and len(_runs(x, order, axes)) > 1:
        order = (*(axis for axis in order if axis not in axes), *axes)
    # With nothing to fold, lines of one element still get their square, root or logarithm.
    stored, runs = x.transposed(order), _runs(x, order, axes) or [(0, -1)]
    for first, last in runs:
        is_first, is_last = (first, last) == runs[0], (first, last) == runs[-1]
        shape = _reduced_shape(stored.shape, tuple(range(first, last + 1)), keepdims=1)
        result = ctx.allocate(x.dtype, shape)
        emit(ctx, as_lines(ctx, stored, first, last), result, is_first, is_last, count)
        stored = result
    restored = stored.transposed([order.index(axis) for axis in range(x.ndim)])
    return ctx.reshape(restored, ctx.specs[0].shape)


def _folding(fold: Fold, finish: Finish = Finish.NOTHING) -> Pass:
    joining = Fold.SUM if fold in (Fold.SUM_OF_MAGNITUDES, Fold.SUM_OF_SQUARES) else fold

    def emit(
        ctx: LoweringContext,
        lines: Tensor,
        result: Tensor,
        is_first: bool,
        is_last: bool,
        count: Dim,
    ) -> None:
        is_real = lines.dtype.kind == "f"
        kernel = f"reduce_f{8 * lines.dtype.itemsize}" if is_real else "reduce_integers"
        steps = (fold if is_first else joining, finish if is_last else Finish.NOTHING)
        ctx.call(kernel, [lines], [result], (*map(int, steps), count))

    return emit


def _log_sum_exp_pass(ctx: LoweringContext, lines: Tensor, result: Tensor, *_: Any) -> None:
    ctx.call("log_sum_exp", [lines], [result])


def _reduction(
    key: str, emit: Pass, others: Sequence[str] = INTEGERS, axes_input_since: int = 18
) -> Callable[[Callable[[Array, Axes], Any]], Operator]:
    """Defines a Reduce op from `compute(x, axes)`, which gets floats as float64 and drops the axes.

    It is native for float32, float64 and the `others`.
    """

    def define(compute: Callable[[Array, Axes], Any]) -> Operator:
        def reference(
            data: Array,
            axes: Array | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            folded = reduced_axes(data.ndim, axes, noop_with_empty_axes)
            with np.errstate(all="ignore"):
                result = np.asarray(compute(widened(data), folded)).astype(data.dtype)
            return result.reshape([int(d) for d in _reduced_shape(data.shape, folded, keepdims)])

        def lower(
            ctx: LoweringContext,
            data: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            folded = reduced_axes(data.ndim, axes, noop_with_empty_axes)
            return _lower_in_passes(ctx, data, folded, emit)

        reference.__name__ = reference.__qualname__ = lower.__name__ = compute.__name__
        reference.__doc__ = compute.__doc__
        op = operator(key, shape=_reduce_shape, operands=(1,))(reference)
        op.promote(before=axes_input_since, attributes=("axes",))
        op.native("float32", "float64", *others, layouts=ANY_LAYOUT)(lower)
        widen_halves(op)
        return op

    return define


@_reduction("ReduceSum", _folding(Fold.SUM), axes_input_since=13)
def reduce_sum(x: Array, axes: Axes) -> Any:
    """The sum along `axes`. Integers wrap around."""
    return x.sum(axes)


@_reduction("ReduceMean", _folding(Fold.SUM, Finish.MEAN))
def reduce_mean(x: Array, axes: Axes) -> Any:
    """The mean along `axes`. That of integers is rounded towards zero."""
    count = prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return x.sum(axes) / count

    def mean(total: int) -> int:
        return total // max(count, 1) if total >= 0 else -(-total // count)

    return np.frompyfunc(mean, 1, 1)(x.astype(object).sum(axes))


@_reduction("ReduceSumSquare", _folding(Fold.SUM_OF_SQUARES))
def reduce_sum_square(x: Array, axes: Axes) -> Any:
    """The sum of squares along `axes`."""
    return (x * x).sum(axes)


@_reduction("ReduceL1", _folding(Fold.SUM_OF_MAGNITUDES))
def reduce_l1(x: Array, axes: Axes) -> Any:
    """The sum of magnitudes along `axes`."""
    return np.abs(x).sum(axes)


@_reduction("ReduceL2", _folding(Fold.SUM_OF_SQUARES, Finish.ROOT))
def reduce_l2(x: Array, axes: Axes) -> Any:
    """The Euclidean norm along `axes`. That of integers is rounded down, and saturates."""
    if is_float(x.dtype):
        return np.sqrt((x * x).sum(axes))
    totals, greatest = np.sum(x.astype(object) ** 2, axes, object), _limits(x.dtype)[1]
    return np.frompyfunc(lambda total: min(isqrt(total), greatest), 1, 1)(totals)


@_reduction("ReduceProd", _folding(Fold.PRODUCT))
def reduce_prod(x: Array, axes: Axes) -> Any:
    """The product along `axes`."""
    return x.prod(axes)


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@_reduction("ReduceMax", _folding(Fold.MAXIMUM), (*INTEGERS, "bool"))
def reduce_max(x: Array, axes: Axes) -> Any:
    """The greatest element along `axes`, or NaN if any is."""
    return x.max(axes, initial=_limits(x.dtype)[0])


@_reduction("ReduceMin", _folding(Fold.MINIMUM), (*INTEGERS, "bool"))
def reduce_min(x: Array, axes: Axes) -> Any:
    """The least element along `axes`, or NaN if any is."""
    return x.min(axes, initial=_limits(x.dtype)[1])


@_reduction("ReduceLogSum", _folding(Fold.SUM, Finish.LOG), others=())
def reduce_log_sum(x: Array, axes: Axes) -> Any:
    """The logarithm of the sum along `axes`."""
    return np.log(x.astype(np.float64).sum(axes))


@_reduction("ReduceLogSumExp", _log_sum_exp_pass, others=())
def reduce_log_sum_exp(x: Array, axes: Axes) -> Any:
    """The logarithm of the sum of exponentials along `axes`, without overflow."""
    x = x.astype(np.float64)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(np.exp(x - peak).sum(axes)) + peak.squeeze(axes)


def _arg_extreme_shape(
    data: Spec, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Spec:
    axis = normalize_axis(axis, data.ndim)
    if data.shape[axis] == 0:
        raise ShapeError(f"axis {axis} is empty, so it has no extreme")
    return Spec(np.int64, _reduced_shape(data.shape, (axis,), keepdims))


def _find_extreme(
    find: Callable[..., Any], data: Array, axis: int, keepdims: int, select_last_index: int
) -> Array:
    _arg_extreme_shape(Spec(data.dtype, data.shape), axis=axis)
    x = np.flip(widened(data), axis) if select_last_index else widened(data)
    index = np.asarray(find(x, axis, keepdims=bool(keepdims)), np.int64)
    return np.asarray(data.shape[axis] - 1 - index) if select_last_index else index


@operator("ArgMax", shape=_arg_extreme_shape)
def arg_max(data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the greatest element along `axis`, or of a NaN."""
    return _find_extreme(np.argmax, data, axis, keepdims, select_last_index)


@operator("ArgMin", shape=_arg_extreme_shape)
def arg_min(data: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the least element along `axis`, or of a NaN."""
    return _find_extreme(np.argmin, data, axis, keepdims, select_last_index)


@arg_max.native(*REALS, "bool", layouts=ANY_LAYOUT)
@arg_min.native(*REALS, "bool", layouts=ANY_LAYOUT)
def lower_arg_extreme(
    ctx: LoweringContext,
    data: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    axis, order = normalize_axis(axis, data.ndim), data.order
    lines = as_lines(ctx, data.transposed(order), order.index(axis), order.index(axis))
    result = ctx.allocate(np.int64, _reduced_shape(data.shape, (axis,), keepdims=1), order)
    kernel = f"arg_extreme_f{8 * data.dtype.itemsize}" if data.dtype.kind == "f" else "arg_extreme"
    ctx.call(kernel, [lines], [result], (int(ctx.node.op == "ArgMin"), int(select_last_index)))
    return ctx.reshape(result, ctx.specs[0].shape)


widen_halves(arg_max)
widen_halves(arg_min)
