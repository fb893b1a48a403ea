"""The Cortex-M target: the portable one, with products on Helium or the DSP instructions.

The compiler's flags decide between those two, so their kernels share weights and scratch.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.codegen.registry import register_target
from ms_dispatch.codegen.targets.portable import integer, products, windows
from ms_dispatch.codegen.targets.portable.lowering import coder
from ms_dispatch.graph import Array
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import packed
from ms_dispatch.lowering.window import has_one_or_two_axes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES, Product
from ms_dispatch.operators.quantized.integer_conv import conv_product
from ms_dispatch.operators.quantized.integer_matmul import has_plain_parameters, matmul_product
from ms_dispatch.program import Tensor

register_target("cortex-m", extends="portable")
_coder = partial(coder, target="cortex-m")
_helium_coder = partial(_coder, refines=True)

#: Helium loads four quads of a filter pair at once, of which the last pair may have only one.
_SPARE_WORDS = 6
#: Helium divides the sum of a window of no more taps exactly.
_MOST_AVERAGED = 45


def _as_words(pairs: Array) -> Array:
    return np.pad(np.ascontiguousarray(pairs).reshape(-1).view("<i4"), (0, _SPARE_WORDS))


def _integer_kernel(
    ctx: LoweringContext, product: Product, words: Array, rescales: bool
) -> integer.Kernel:
    groups, terms = product.w.shape[0], prod(product.w.shape[2:])
    if integer.runs_depthwise(product, rescales):
        if groups < 4:
            return integer.plain_kernel(ctx, product, words, rescales)
        taps, scratch = integer.depthwise_taps(product), ctx.allocate(np.int32, (terms, 2))
        return integer.Kernel("depthwise_cortex_m", ctx.constant(taps), words, [scratch])
    x_zero = product.x_zero.value if product.x_zero else np.zeros((), product.x.dtype)
    words, totals = words.copy(), integer.centred_weights(product).sum((2, 3, 4))
    if not rescales:
        words[..., 0] = totals.astype(np.int32)
    elif x_zero is None:
        return integer.plain_kernel(ctx, product, words, rescales)
    else:
        signed_zero = int(x_zero.item()) - (128 if x_zero.dtype == np.uint8 else 0)
        words[..., 0] = (words[..., 0] - signed_zero * totals).astype(np.int32)
    pairs = packed(ctx, integer.filter_rows(ctx, product), "byte_pairs")
    patches = ctx.allocate(np.uint32, ((terms + 3) // 4, 4))
    return integer.Kernel("conv_cortex_m", ctx.derive(pairs, "words", _as_words), words, [patches])


@_coder(integer.CONV, *BYTE_TYPES, when=integer.has_fixed_weights)
def lower_dsp_conv(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return integer.lower_product(ctx, _integer_kernel, *conv_product(ctx, *inputs, **attributes))


@_coder(integer.MATMUL, *BYTE_TYPES, when=has_plain_parameters)
def lower_dsp_matmul(ctx: LoweringContext, *inputs: Any, **bounds: Any) -> Tensor:
    return integer.lower_product(ctx, _integer_kernel, *matmul_product(ctx, *inputs, **bounds))


@_helium_coder(integer.ARITHMETIC, *BYTE_TYPES)
def lower_helium_arithmetic(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return integer.emit_arithmetic(ctx, "arithmetic_cortex_m", *inputs, **attributes)


@_helium_coder(integer.POOLS, *BYTE_TYPES, when=has_one_or_two_axes)
def lower_helium_pool(ctx: LoweringContext, x: Tensor, **attributes: Any) -> Tensor:
    taps = prod(attributes.get("kernel_shape") or x.shape[2:])
    fits = "Max" in ctx.node.op or taps <= _MOST_AVERAGED
    return integer.emit_pool(ctx, "pool_cortex_m" if fits else "pool_int8", x, **attributes)


@_helium_coder("Conv", "float32", when=has_one_or_two_axes)
def lower_helium_conv(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return windows.emit_conv(ctx, "f32_cortex_m", *inputs, **attributes)


@_helium_coder("MatMul", "float32")
def lower_helium_matmul(ctx: LoweringContext, a: Tensor, b: Tensor) -> Tensor:
    return products.emit_matmul(ctx, "dot_f32_cortex_m", a, b)


@_helium_coder("Gemm", "float32")
def lower_helium_gemm(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return products.emit_gemm(ctx, "dot_f32_cortex_m", *inputs, **attributes)
