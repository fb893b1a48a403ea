"""The 8-bit layers without weights, into which QDQ graphs are rewritten.

Scales are in steps of the result. That has the type `to` and the zero point `y_zero`, and is
bounded by `low` and `high`.
"""

from __future__ import annotations

from math import inf, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ms_dispatch.graph import Array, Spec, hint, same
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import broadcast_shapes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES, bounds_within, rounded
from ms_dispatch.program import Tensor, dense_strides, merge_axes

Record = TypeVar("Record")


class Target(NamedTuple):
    """The attributes that describe a layer's result."""

    to: int
    y_zero: int = 0
    low: float = -inf
    high: float = inf

    def quantized(self, steps: Array) -> Array:
        return rounded(steps, self.y_zero, dtype_of(self.to), self.low, self.high)

    @property
    def params(self) -> tuple[int, int, int]:
        low, high = bounds_within(dtype_of(self.to), self.low, self.high)
        return self.y_zero, int(low), int(high)


def take_record(record: type[Record], attributes: dict[str, Any]) -> Record:
    """A named tuple, whose fields are taken out of `attributes`."""
    fields = record._fields  # type: ignore[attr-defined]
    return record(**{name: attributes.pop(name) for name in fields if name in attributes})


def _steps(x: Array, zero: int, scale: float) -> Array:
    return (x.astype(np.float32) - np.float32(zero)) * np.float32(scale)


def _arithmetic_shape(a: Spec, b: Spec, *, to: int, **_: Any) -> Spec:
    return Spec(dtype_of(to), broadcast_shapes(a.shape, b.shape))


@operator("ms_dispatch::IntegerAdd", shape=_arithmetic_shape, operands=(1,))
def integer_add(
    a: Array, b: Array, *, zeros: tuple[int, int], scales: tuple[float, float], **target: Any
) -> Array:
    """The sum of two operands, each less its zero point and times its scale."""
    left, right = map(_steps, (a, b), zeros, scales)
    return Target(**target).quantized(left + right)


@operator("ms_dispatch::IntegerMul", shape=_arithmetic_shape, operands=(1,))
def integer_mul(
    a: Array, b: Array, *, zeros: tuple[int, int], scales: tuple[float, float], **target: Any
) -> Array:
    """The product of two operands, each less its zero point and times its scale."""
    left, right = map(_steps, (a, b), zeros, scales)
    return Target(**target).quantized(left * right)


def aligned_operands(ctx: LoweringContext, a: Tensor, b: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The result, and views of `a`, `b` and it as [outer, row, column], with steps of 0 or 1."""
    shape = ctx.specs[0].shape
    order = max((a, b), key=lambda x: hint(x.size)).broadcast_to(shape).order
    y = ctx.output(order=order)
    for _ in range(2):
        views = [x.broadcast_to(shape).transposed(order) for x in (a, b, y)]
        merged, strides = merge_axes(views[0].shape, [x.strides for x in views])
        if len(merged) <= 3 and all(same(s, 0) or same(s, 1) for x in strides for s in x[-1:]):
            break
        a, b = (ctx.dense(x.broadcast_to(shape), order) for x in (a, b))
    spare = 3 - len(merged)
    return y, [
        x.view((*[1] * spare, *merged), (*[0] * spare, *steps))
        for x, steps in zip(views, strides, strict=True)
    ]


@integer_add.native(*BYTE_TYPES)
@integer_mul.native(*BYTE_TYPES)
def lower_integer_arithmetic(
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    *,
    zeros: tuple[int, int],
    scales: tuple[float, float],
    **target: Any,
) -> Tensor:
    y, views = aligned_operands(ctx, a, b)
    params = (*Target(**target).params, ctx.node.op == integer_mul.key, *zeros, *scales)
    ctx.call("integer_arithmetic", views[:2], views[2:], params, in_place=(0, 1))
    return y


@operator("ms_dispatch::Lookup", shape=lambda x, table: Spec(table.dtype, x.shape), operands=(1,))
def lookup(x: Array, table: Array) -> Array:
    """`table`, of 256 bytes, at the bits of each element."""
    return np.asarray(table[x.view(np.uint8)])


@lookup.native(*BYTE_TYPES)
def lower_lookup(ctx: LoweringContext, x: Tensor, table: Tensor) -> Tensor:
    y = ctx.output(order=x.order)
    ctx.call("integer_lookup", [ctx.dense(x, x.order), ctx.dense(table)], [y], in_place=(0,))
    return y


def _same_shape(x: Spec, *, to: int, **_: Any) -> Spec:
    return Spec(dtype_of(to), x.shape)


@operator("ms_dispatch::IntegerSoftmax", shape=_same_shape)
def integer_softmax(x: Array, *, x_scale: float, steps_in_one: float, **target: Any) -> Array:
    """The softmax of `x * x_scale` along the last axis, times `steps_in_one`."""
    real = x.astype(np.float64) * x_scale
    powers = np.exp(real - real.max(-1, keepdims=True, initial=-np.inf))
    return Target(**target).quantized(powers / powers.sum(-1, keepdims=True) * steps_in_one)


def softmax_rows(ctx: LoweringContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and dense [row, column] views of `x` and of it."""
    last = x.ndim - 1
    order = (*(axis for axis in x.order if axis != last), last)
    x, y = ctx.dense(x, order), ctx.output(order=order)
    shape = (prod(x.shape[:-1]), x.shape[-1])
    return y, x.view(shape, dense_strides(shape)), y.view(shape, dense_strides(shape))


def softmax_powers(x_scale: float) -> Array:
    """The exponential at each distance below a row's greatest element."""
    return np.asarray(np.exp(-x_scale * np.arange(256)))


@integer_softmax.native(*BYTE_TYPES)
def lower_integer_softmax(
    ctx: LoweringContext, x: Tensor, *, x_scale: float, steps_in_one: float, **target: Any
) -> Tensor:
    y, rows, y_rows = softmax_rows(ctx, x)
    params = (*Target(**target).params, steps_in_one, x_scale)
    ctx.call("integer_softmax", [rows], [y_rows], params, in_place=(0,))
    return y
