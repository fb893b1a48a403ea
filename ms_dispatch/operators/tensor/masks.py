"""Ops that make patterns of zeros, and ops that select by them."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec
from ms_dispatch.graph.dtypes import dtype_of, is_numeric
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, INTEGERS, split_around
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axis, reals
from ms_dispatch.opdef.scalars import scalar
from ms_dispatch.opdef.widening import cast, is_float, widened
from ms_dispatch.program import Tensor


def _blank(dtype: np.dtype[Any]) -> Array:
    return np.asarray("", dtype) if dtype.kind in "OUT" else np.zeros((), dtype)


def _trilu_shape(x: Shaped, k: Shaped | None = None, *, upper: int = 1) -> Spec:
    if x.ndim < 2:
        raise ShapeError(f"matrices are needed, but the input has rank {x.ndim}")
    if k is not None and (k.size != 1 or k.dtype.kind != "i"):
        raise ShapeError("k must be one integer")
    return Spec(x.dtype, x.shape)


@operator("Trilu", shape=_trilu_shape, operands=(1,))
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    """Each matrix with zeros below its diagonal number `k`, or above it if not `upper`."""
    _trilu_shape(x, k)
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else k.item()
    return np.where(diagonals >= edge if upper else diagonals <= edge, x, _blank(x.dtype))


@trilu.native("any", layouts=ANY_LAYOUT)
def lower_trilu(
    ctx: LoweringContext, x: Tensor, k: Tensor | None = None, *, upper: int = 1
) -> Tensor:
    y, shape = ctx.output(0), (prod(x.shape[:-2]), *x.shape[-2:])
    source, target = (ctx.reshape(ctx.dense(t), shape) for t in (x, y))
    ctx.call("trilu", [source, k], [target], (int(upper),), in_place=(0,))
    return y


def _eye_like_shape(x: Shaped, *, dtype: int | None = None, k: int = 0) -> Spec:
    if x.ndim != 2:
        raise ShapeError(f"a matrix is needed, but the input has rank {x.ndim}")
    return Spec(x.dtype if dtype is None else dtype_of(dtype), x.shape)


@operator("EyeLike", shape=_eye_like_shape)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    """A matrix of the shape of `x`, with ones on its diagonal number `k` and zeros elsewhere."""
    result_dtype = _eye_like_shape(x, dtype=dtype).dtype
    return np.eye(x.shape[0], x.shape[1], k).astype(result_dtype)


@eye_like.expansion
def _expand_eye_like(g: Builder, x: Any, *, dtype: int | None = None, k: int = 0) -> Any:
    spec = _eye_like_shape(x.spec, dtype=dtype)
    ones = g.add("Expand", np.ones((), spec.dtype), list(spec.shape))
    diagonal = g.constant(k, np.int64)
    return g.add("Trilu", g.add("Trilu", ones, diagonal, upper=1), diagonal, upper=0)


def _class_count(depth: Any) -> Dim:
    if not is_float(depth.dtype) or depth.size != 1:
        return scalar(depth, "depth")
    (real,) = reals(depth)
    return real.floor() if real.is_finite() else 0


def _one_hot_shape(indices: Shaped, depth: Shaped, values: Shaped, *, axis: int = -1) -> Spec:
    axis, classes = normalize_axis(axis, indices.ndim + 1), _class_count(depth)
    if classes < 1 or values.size != 2:
        raise ShapeError("depth must be positive, and values must be the pair (off, on)")
    return Spec(values.dtype, (*indices.shape[:axis], classes, *indices.shape[axis:]))


@operator("OneHot", shape=_one_hot_shape, operands=(0, 1))
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """`values[1]` where the position along the added `axis` is the index, and else `values[0]`."""
    shape = _one_hot_shape(indices, depth, values, axis=axis).shape
    classes = int(shape[axis])
    wanted = np.trunc(widened(indices).astype(np.float64))[..., None]
    is_hot = (wanted == np.arange(classes)) | (wanted == np.arange(-classes, 0))
    return values.ravel()[np.moveaxis(is_hot, -1, axis).astype(np.intp)]


@one_hot.upgrade(before=11)
def _one_hot_9(g: Builder, indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    """In this version a negative index names no class."""
    whole = cast(g, indices, np.int64)
    beyond = g.constant(np.iinfo(np.int64).max, np.int64)
    return g.add(
        "OneHot", g.add("Where", g.add("Less", whole, 0), beyond, whole), depth, values, axis=axis
    )


def _has_readable_indices(indices: Shaped, *_: Any, **__: Any) -> bool:
    return indices.dtype.name in ("float32", "float64", *INTEGERS)


@one_hot.native("any", when=_has_readable_indices, layouts=ANY_LAYOUT)
def lower_one_hot(
    ctx: LoweringContext, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    y, axis = ctx.output(0), normalize_axis(axis, indices.ndim + 1)
    lines = ctx.reshape(y, split_around(y.shape, axis, axis))
    ctx.call("one_hot", [ctx.dense(indices), ctx.dense(values)], [lines])
    return y


@operator("NonZero", shape=None)
def non_zero(x: Array) -> Array:
    """The coordinates of the elements that are not zero, as (rank, their number)."""
    return np.argwhere(x != _blank(x.dtype)).T.astype(np.int64, order="C")


@non_zero.expansion
def _expand_non_zero(g: Builder, x: Any) -> Any:
    """The count comes first, so that the plan for what follows knows every shape."""
    if x.spec is None or not is_numeric(x.spec.dtype) or x.spec.dtype.kind == "c":
        return None
    mask = cast(g, x, np.bool_)
    return g.add("ms_dispatch::LocateTrue", mask, g.add("ms_dispatch::CountTrue", mask))


non_zero.expand_eagerly("bool", "int32", "int64", "float32", "float64")


@operator("ms_dispatch::CountTrue", shape=lambda mask: Spec(np.int64, ()))
def count_true(mask: Array) -> Array:
    """The number of true elements."""
    return np.asarray(np.count_nonzero(mask), np.int64)


@count_true.native("bool", layouts=ANY_LAYOUT)
def lower_count_true(ctx: LoweringContext, mask: Tensor) -> Tensor:
    y = ctx.output(0)
    ctx.call("count_true", [ctx.dense(mask)], [y])
    return y


def _locate_true_shape(mask: Spec, count: Spec) -> Spec:
    return Spec(np.int64, (mask.ndim, *ints(count)))


@operator("ms_dispatch::LocateTrue", shape=_locate_true_shape, operands=(1,))
def locate_true(mask: Array, count: Array) -> Array:
    """NonZero of a mask that has `count` true elements."""
    return np.asarray(non_zero(mask))[:, : count.item()]


@locate_true.native("bool", layouts=ANY_LAYOUT)
def lower_locate_true(ctx: LoweringContext, mask: Tensor, count: Tensor) -> Tensor:
    y = ctx.output(0)
    ctx.call("locate_true", [ctx.dense(mask)], [y])
    return y


def _check_condition(condition: Shaped) -> None:
    if condition.ndim != 1 or condition.dtype != np.bool_:
        raise InputError("the condition must be a vector of booleans")


@operator("Compress", shape=None, operands=(1,))
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """The slices along `axis`, or else the elements, for which `condition` is true."""
    _check_condition(condition)
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    return np.compress(condition[: x.shape[axis]], x, axis)


@compress.expansion
def _expand_compress(g: Builder, x: Any, condition: Any, *, axis: int | None = None) -> Any:
    if x.spec is None or condition.spec is None:
        return None
    _check_condition(condition.spec)
    if axis is None:
        x, axis = g.add("Reshape", x, [x.spec.size], allowzero=1), 0
    length: Dim = x.spec.shape[normalize_axis(axis, x.spec.ndim)]
    positions = g.add("NonZero", g.add("Slice", condition, [0], [length]))
    return g.add("Gather", x, g.add("Squeeze", positions, [0]), axis=axis)


@operator("Unique", shape=None)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """The distinct elements or slices, where each first is, which each input is, and how often."""
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    slices = np.moveaxis(widened(x), axis, 0)
    # Ranks stand for the elements, as NumPy compares slices of plain numbers only.
    ranks = np.unique(slices, return_inverse=True)[1].reshape(len(slices), prod(slices.shape[1:]))
    keys = ranks.ravel() if x.ndim == 1 else ranks
    _, firsts, inverse, counts = np.unique(
        keys,
        return_index=True,
        return_inverse=True,
        return_counts=True,
        axis=None if x.ndim == 1 else 0,
    )
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return x.take(firsts, axis), *(
        each.ravel().astype(np.int64) for each in (firsts, inverse, counts)
    )
