"""An IntegerConv and the IntegerAdd that follows it, as one task with the very same result.

The inputs are those of the convolution, and then the residual. Both operands of the sum have its
type and its shape. The attributes are the convolution's, and those of a `Sum`.
"""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Spec
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.opdef.definition import operator
from ms_dispatch.operators.conv.conv import conv_settings
from ms_dispatch.operators.quantized._integer_kernels import register_convolutions
from ms_dispatch.operators.quantized.integer import BYTE_TYPES, PARAMETERS, Product
from ms_dispatch.operators.quantized.integer_conv import (
    conv_product,
    integer_conv,
    integer_conv_shape,
)
from ms_dispatch.operators.quantized.integer_layers import Target, integer_add, take_record
from ms_dispatch.program import Tensor


class Sum(NamedTuple):
    """The scales are those of the convolution's result and of the residual, in steps of the sum."""

    residual_zero: int = 0
    scales: tuple[float, float] = (1.0, 1.0)
    sum_zero: int = 0
    sum_low: float = -inf
    sum_high: float = inf

    def target(self, residual: Array | Tensor) -> Target:
        return Target(number_of(residual.dtype), self.sum_zero, self.sum_low, self.sum_high)


def _shape(*inputs: Any, **attributes: Any) -> Spec:
    take_record(Sum, attributes)
    *operands, residual = inputs
    y = integer_conv_shape(*operands, **attributes)
    is_alike = (residual.dtype, tuple(residual.shape)) == (y.dtype, y.shape)
    if y.dtype.name not in BYTE_TYPES or not is_alike:
        raise InputError("the result and the residual must be bytes of one type and shape")
    return y


@operator(
    "ms_dispatch::IntegerConvAdd",
    shape=_shape,
    operands=(*PARAMETERS, 7),
    settings=conv_settings,
    origin="ConvInteger",
)
def integer_conv_add(
    x: Array,
    w: Array,
    x_zero: Array | None,
    w_zero: Array | None,
    scale: Array,
    bias: Array | None,
    y_zero: Array,
    residual: Array,
    **attributes: Any,
) -> Array:
    """The sum of a convolution, rounded to bytes, and a residual."""
    operands = x, w, x_zero, w_zero, scale, bias, y_zero
    _shape(*operands, residual, **attributes)
    added = take_record(Sum, attributes)
    y, zeros = integer_conv(*operands, **attributes), (int(y_zero.item()), added.residual_zero)
    target = added.target(residual)._asdict()
    result: Array = integer_add(y, residual, zeros=zeros, scales=added.scales, **target)
    return result


def _product(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> tuple[Product, Tensor]:
    added = take_record(Sum, attributes)
    *operands, residual = inputs
    product, result = conv_product(ctx, *operands, **attributes)
    params = (added.residual_zero, *map(float, added.scales), *added.target(residual).params)
    residual = ctx.dense(residual, channels_last(residual.ndim))
    return product._replace(residual=residual, residual_params=params), result


register_convolutions(integer_conv_add, _product)
