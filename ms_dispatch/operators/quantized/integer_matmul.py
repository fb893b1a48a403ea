"""Matrix products of 8-bit numbers."""

from __future__ import annotations

from math import inf, prod
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Dim, Spec, Value, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes, product_shape
from ms_dispatch.operators.quantized._integer_kernels import register_direct
from ms_dispatch.operators.quantized.integer import (
    BYTE_TYPES,
    PARAMETERS,
    Product,
    centred,
    finished,
    per_filter,
    require_bytes,
    result_dtype,
)
from ms_dispatch.operators.quantized.quantize import is_per_tensor, saturated
from ms_dispatch.program import Tensor


def _per_row(parameter: Array) -> Array:
    """A scale or zero point of the left matrix, in a shape that broadcasts against that."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _per_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _sums(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    product_shape(a.shape, b.shape)
    left = centred(a, None if a_zero is None else _per_row(a_zero).astype(np.float64))
    right = centred(b, None if b_zero is None else _per_column(b_zero).astype(np.float64))
    return np.asarray(left @ right)


def _integer_shape(
    a: Shaped,
    b: Shaped,
    a_zero: Shaped | None = None,
    b_zero: Shaped | None = None,
    scale: Shaped | None = None,
    bias: Shaped | None = None,
    y_zero: Shaped | None = None,
    **bounds: float,
) -> Spec:
    require_bytes(a, a_zero)
    require_bytes(b, b_zero)
    return Spec(result_dtype(scale, y_zero), product_shape(a.shape, b.shape))


@operator(
    "ms_dispatch::IntegerMatMul", shape=_integer_shape, operands=PARAMETERS, origin="MatMulInteger"
)
def integer_matmul(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    y_zero: Array | None = None,
    *,
    low: float = -inf,
    high: float = inf,
) -> Array:
    """The product that integer.py describes. `scale` and `bias` are single, or one a column."""
    scale, bias, y_zero = (None if x is None else x.squeeze() for x in (scale, bias, y_zero))
    return finished(_sums(a, b, a_zero, b_zero), scale, bias, y_zero, low, high)


def is_per_column(parameter: Shaped | None, b: Shaped) -> bool:
    """Whether `parameter` is absent, or has one element, or one for each column of `b`."""
    if parameter is None or is_per_tensor(parameter):
        return True
    columns = parameter.shape[-1]
    return b.ndim > 1 and same(parameter.size, columns) and bool(columns == b.shape[-1])


def has_plain_parameters(a: Any, b: Any, a_zero: Any = None, *others: Any, **bounds: float) -> bool:
    return (a_zero is None or is_per_tensor(a_zero)) and all(is_per_column(x, b) for x in others)


def matmul_product(
    ctx: LoweringContext,
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    low: float = -inf,
    high: float = inf,
) -> tuple[Product, Tensor]:
    """The node as a convolution of one column of pixels with a group for each matrix of `b`."""
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if all(same(dim, 1) for dim in b.shape[:-2]):
        groups, rows = prod(b.shape[:-2]), prod(a.shape[:-1])
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        groups, rows = prod(batch), prod(a.shape[-2:-1])
        a, b = a.broadcast_to((*batch, rows, depth)), b.broadcast_to((*batch, depth, columns))
    x = ctx.reshape(a, (1, groups, rows, 1, depth))
    if not same(depth, 1) and not same(x.strides[-1], 1):
        x = ctx.dense(x)
    w = ctx.reshape(b, (groups, 1, 1, depth, columns)).transposed((0, 4, 1, 2, 3))
    result = ctx.output()
    y = ctx.reshape(result, (1, groups, rows, 1, columns))
    b_zero, scale, bias = (
        per_filter(ctx, each, groups, columns, shared=True) for each in (b_zero, scale, bias)
    )
    return Product(x, w, y, a_zero, b_zero, scale, bias, y_zero, low, high), result


def _matrix_sizes(b: Shaped, **bounds: float) -> tuple[Dim, Dim]:
    return (b.shape[-2], b.shape[-1]) if b.ndim > 1 else (b.size, 1)


register_direct(
    integer_matmul, "integer_matmul", matmul_product, has_plain_parameters, _matrix_sizes
)


@operator("MatMulInteger", shape=_integer_shape, operands=(1, 2, 3))
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    """The int32 product of two matrices, each less its zero point."""
    return integer_matmul(a, b, a_zero_point, b_zero_point)


register_direct(
    matmul_integer, "integer_matmul", matmul_product, has_plain_parameters, _matrix_sizes
)


@matmul_integer.expansion
def _expand_matmul_integer(g: Builder, *inputs: Value | None) -> Any:
    if not has_plain_parameters(*(value and value.spec for value in inputs)):
        return None
    return g.add(integer_matmul.key, *inputs)


def _qlinear_shape(
    a: Spec, a_scale: Spec, a_zero: Spec, b: Spec, b_scale: Spec, b_zero: Spec, *y: Spec
) -> Spec:
    _, y_zero = y
    return Spec(y_zero.dtype, product_shape(a.shape, b.shape))


@operator("QLinearMatMul", shape=_qlinear_shape, operands=(1, 3, 4, 5, 6, 7))
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    """The product of two quantised matrices, quantised."""
    a_scale, b_scale, y_scale = (x.astype(np.float32) for x in (a_scale, b_scale, y_scale))
    with np.errstate(all="ignore"):
        scale = _per_row(a_scale) * _per_column(b_scale) / _per_row(y_scale)
        steps = _sums(a, b, a_zero_point, b_zero_point).astype(np.float32) * scale
        return saturated(np.asarray(steps), _per_row(y_zero_point), y_zero_point.dtype)


def combined_scale(g: Builder, x_scale: Value, w_scale: Value, y_scale: Value) -> Value:
    """What turns a sum of products into steps of the result, in float32."""
    x_scale, w_scale, y_scale = (g.add("Cast", x, to=1) for x in (x_scale, w_scale, y_scale))
    result: Value = g.add("Div", g.add("Mul", x_scale, w_scale), y_scale)
    return result


@qlinear_matmul.expansion
def _expand_qlinear_matmul(g: Builder, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    is_plain = (
        all(x.spec.dtype.name in BYTE_TYPES for x in (a, b, y_zero))
        and all(is_per_tensor(x.spec) for x in (a_scale, a_zero, y_scale, y_zero))
        and all(is_per_column(x.spec, b.spec) for x in (b_scale, b_zero))
    )
    if not is_plain:
        return None
    scale = combined_scale(g, a_scale, b_scale, y_scale)
    return g.add(integer_matmul.key, a, b, a_zero, b_zero, scale, None, y_zero)
