"""Ops that give the shape of a tensor, or make a tensor from sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Real, Spec, ceil_div, whole_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import ints, reals
from ms_dispatch.program import Tensor


def _filler(value: Array | None) -> Array:
    if value is not None and np.size(value) != 1:
        raise ShapeError(f"value must have one element, not {np.size(value)}")
    return np.zeros((), np.float32) if value is None else np.asarray(value).reshape(())


def _constant_of_shape_shape(input: Spec, *, value: Array | None = None) -> Spec:
    return Spec(_filler(value).dtype, ints(input))


@operator("ConstantOfShape", shape=_constant_of_shape_shape, operands=(0,))
def constant_of_shape(input: Array, *, value: Array | None = None) -> Array:
    """An array of the shape `input`, filled with `value`: by default a float32 zero."""
    return np.broadcast_to(_filler(value), [int(dim) for dim in ints(input)])


@constant_of_shape.native("any")
def lower_constant_of_shape(
    ctx: LoweringContext, input: Tensor, *, value: Array | None = None
) -> Tensor:
    return ctx.constant(_filler(value)).broadcast_to(ctx.specs[0].shape)


def _shape_shape(data: Spec, *, start: int = 0, end: int | None = None) -> Spec:
    return Spec(np.int64, [len(data.shape[start:end])])


@operator("Shape", shape=_shape_shape)
def shape_of(data: Array, *, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the axes from `start` up to `end`."""
    return np.array(data.shape[start:end], np.int64)


@shape_of.native("any", layouts=ANY_LAYOUT)
def lower_shape(
    ctx: LoweringContext, data: Tensor, *, start: int = 0, end: int | None = None
) -> Tensor:
    result = ctx.output()
    ctx.call("store_params", [], [result], data.shape[start:end])
    return result


@operator("Size", shape=lambda data: Spec(np.int64, ()))
def size_of(data: Array) -> Array:
    """The number of elements."""
    return np.array(data.size, np.int64)


@size_of.native("any", layouts=ANY_LAYOUT)
def lower_size(ctx: LoweringContext, data: Tensor) -> Tensor:
    result = ctx.output()
    ctx.call("store_params", [], [result], [data.size])
    return result


def _steps_between(first: Dim, last: Dim, step: Dim) -> Dim:
    if step == 0:
        raise ShapeError("delta must not be 0")
    return max(ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step), 0)


def _range_terms(start: Any, limit: Any, delta: Any) -> tuple[Any, Any, Dim]:
    """The first element, the step and the number of elements."""
    if any(x.size != 1 for x in (start, limit, delta)):
        raise ShapeError("start, limit and delta must have one element each")
    if start.dtype.kind in "iu":
        (first,), (last,), (step,) = ints(start), ints(limit), ints(delta)
        return first, step, _steps_between(first, last, step)
    (begin,), (stride,) = reals(start), reals(delta)
    length = whole_of(limit) if isinstance(limit, Spec) else None
    if length is not None and _is_whole_constant(begin) and _is_whole_constant(stride):
        return begin, stride, _steps_between(begin.floor(), length, stride.floor())
    if length is None:
        (end,) = reals(limit)
    else:
        end = Real.of(length)
    steps = (end - begin) / stride
    if not steps.is_finite():
        raise ShapeError(f"there is no range from {begin} to {end} by {stride}")
    return begin, stride, max(steps.ceil(), 0)


def _is_whole_constant(number: Real) -> bool:
    return isinstance(number.bits, int) and float(number).is_integer()


def _range_shape(start: Spec, limit: Spec, delta: Spec, *, stash_type: int = 1) -> Spec:
    return Spec(start.dtype, [_range_terms(start, limit, delta)[2]])


@operator("Range", shape=_range_shape)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """start, start + delta, and so on while short of `limit`."""
    first, step, count = _range_terms(start, limit, delta)
    is_narrow_float = start.dtype.kind not in "iu" and start.dtype.itemsize < 4
    working = np.dtype(np.float32) if is_narrow_float else start.dtype
    if isinstance(first, Real):
        first, step = float(first), float(step)
    steps = np.arange(int(count)).astype(working)
    return (working.type(first) + steps * working.type(step)).astype(start.dtype)


@range_.native("int64", "int32", "int16", "float32", "float64")
def lower_range(
    ctx: LoweringContext, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    result = ctx.output()
    first, step, _ = _range_terms(*(value and value.spec for value in ctx.node.inputs))
    if isinstance(first, Real):
        first, step = first.bits, step.bits
    ctx.call("range", [], [result], (first, step))
    return result
