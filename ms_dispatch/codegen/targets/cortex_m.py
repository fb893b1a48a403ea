"""The Cortex-M target: the portable one, with 8-bit products on the DSP instructions."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.codegen.registry import register_target
from ms_dispatch.codegen.targets.portable import integer
from ms_dispatch.codegen.targets.portable.lowering import coder
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import packed
from ms_dispatch.operators.quantized.integer import BYTE_TYPES, Product
from ms_dispatch.operators.quantized.integer_conv import conv_product
from ms_dispatch.operators.quantized.integer_matmul import has_plain_parameters, matmul_product
from ms_dispatch.program import Tensor

register_target("cortex-m", extends="portable")


def _dsp_kernel(
    ctx: LoweringContext, product: Product, is_depthwise: bool
) -> tuple[str, Tensor, list[Tensor]]:
    groups, terms = product.w.shape[0], prod(product.w.shape[2:])
    if not is_depthwise:
        weights = packed(ctx, integer.filter_rows(ctx, product), "byte_pairs")
        return "conv_dsp", weights, [ctx.allocate(np.uint32, ((terms + 3) // 4, 4))]
    if groups % 4 != 0:
        return integer.plain_kernel(ctx, product, is_depthwise)
    taps = integer.depthwise_taps(product)
    quads = taps.reshape(len(taps), -1, 4)[..., [0, 2, 1, 3]].swapaxes(0, 1)
    return "depthwise_dsp", ctx.constant(quads), [ctx.allocate(np.int32, (terms, 2))]


@coder(integer.CONV, *BYTE_TYPES, when=integer.has_fixed_weights, target="cortex-m")
def lower_dsp_conv(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return integer.lower_product(ctx, _dsp_kernel, *conv_product(ctx, *inputs, **attributes))


@coder(integer.MATMUL, *BYTE_TYPES, when=has_plain_parameters, target="cortex-m")
def lower_dsp_matmul(ctx: LoweringContext, *inputs: Any, **bounds: Any) -> Tensor:
    return integer.lower_product(ctx, _dsp_kernel, *matmul_product(ctx, *inputs, **bounds))
