"""Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Spec, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, dense_lines
from ms_dispatch.opdef.definition import Builder, Operator, operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis
from ms_dispatch.opdef.widening import cast, is_half, require_float, widen_halves, widened
from ms_dispatch.program import Tensor

_LARGEST_HALF = 65504


def _softmax_shape(x: Spec, *, axis: int = -1) -> Spec:
    normalize_axis(axis, x.ndim)
    return Spec(x.dtype, x.shape)


def _below_peak(x: Array, axis: int) -> Array:
    require_float(x)
    axis, x = normalize_axis(axis, x.ndim), widened(x)
    return np.asarray(x - x.max(axis, keepdims=True, initial=-np.inf))


def _rounds_each_step(x: Shaped, axis: int) -> bool:
    """ONNX defines Softmax by steps in the data's type, and its float16 tests can tell.

    Those steps are left only where their sum could overflow.
    """
    return bool(x.dtype == np.float16 and x.shape[normalize_axis(axis, x.ndim)] <= _LARGEST_HALF)


@operator("Softmax", shape=_softmax_shape)
def softmax(x: Array, *, axis: int = -1) -> Array:
    """Exponentials that sum to one along `axis`."""
    with np.errstate(all="ignore"):
        step = np.float16 if _rounds_each_step(x, axis) else np.float64
        powers = np.exp(_below_peak(x, axis).astype(step))
        return np.asarray(powers / widened(powers).sum(axis, keepdims=True).astype(step), x.dtype)


@operator("LogSoftmax", shape=_softmax_shape)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """The logarithm of the softmax, which is finite even where that is zero."""
    with np.errstate(all="ignore"):
        shifted = _below_peak(x, axis)
        # The peak's own 1 is left to log1p, so that far smaller terms are not rounded away.
        others = np.exp(shifted).sum(axis, keepdims=True, where=shifted != 0)
        ties = (shifted == 0).sum(axis, keepdims=True) - 1
        return np.asarray(shifted - np.log1p(others + ties), x.dtype)


@operator("Hardmax", shape=_softmax_shape)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    """One at the first greatest element along `axis`, and zero elsewhere."""
    axis, y = normalize_axis(axis, x.ndim), np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(y, widened(x).argmax(axis, keepdims=True), 1, axis)
    return y


@softmax.native("float32", "float64", layouts=ANY_LAYOUT)
@log_softmax.native("float32", "float64", layouts=ANY_LAYOUT)
def lower_softmax(ctx: LoweringContext, x: Tensor, *, axis: int = -1) -> Tensor:
    axis, order = normalize_axis(axis, x.ndim), x.order
    y = ctx.output(0, order)
    ctx.call(
        f"softmax_f{8 * x.dtype.itemsize}",
        [dense_lines(ctx, x, order, axis)],
        [dense_lines(ctx, y, order, axis)],
        params=(int(ctx.node.op == "LogSoftmax"),),
        in_place=(0,),
    )
    return y


@softmax.expansion
def _expand_half_softmax(g: Builder, x: Any, *, axis: int = -1) -> Any:
    if _rounds_each_step(x.spec, axis):
        powers = g.add("Exp", g.add("Sub", x, g.add("ReduceMax", x, [axis])))
        return g.add("Div", powers, g.add("ReduceSum", powers, [axis]))
    if is_half(x.spec.dtype):
        return cast(g, g.add("Softmax", cast(g, x, np.float32), axis=axis), x.spec.dtype)
    return None


@hardmax.expansion
def _expand_hardmax(g: Builder, x: Any, *, axis: int = -1) -> Any:
    axis = normalize_axis(axis, x.spec.ndim)
    length = x.spec.shape[axis]
    if length == 0:
        return x
    positions = g.add("Range", *(g.constant(n, np.int64) for n in (0, length, 1)))
    positions = g.add("Reshape", positions, [length] + [1] * (x.spec.ndim - axis - 1))
    return cast(g, g.add("Equal", g.add("ArgMax", x, axis=axis), positions), x.spec.dtype)


def _flatten_before_13(op: Operator) -> None:
    """These versions treat all the axes from `axis` on as one."""

    @op.upgrade(before=13)
    def over_trailing_axes(g: Builder, x: Any, *, axis: int = 1) -> Any:
        shape = x.spec.shape
        axis = normalize_axis(axis, len(shape))
        wide = [at for at in range(axis, len(shape)) if not same(shape[at], 1)]
        if len(wide) <= 1:
            return g.add(op.key, x, axis=wide[0] if wide else axis)
        rows = g.add("Reshape", x, [*shape[:axis], prod(shape[axis:])], allowzero=1)
        return g.add("Reshape", g.add(op.key, rows, axis=-1), list(shape), allowzero=1)


_flatten_before_13(softmax)
_flatten_before_13(log_softmax)
_flatten_before_13(hardmax)
widen_halves(log_softmax)
