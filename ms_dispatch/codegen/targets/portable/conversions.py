"""Quantising and dequantising, as formulas."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.targets.portable.lowering import coder, compute, loop, whole
from ms_dispatch.graph import Spec
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.graph.formulas import Term, cast, divide, minimum, rint, where
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.operators.quantized.integer import BYTE_TYPES
from ms_dispatch.operators.quantized.quantize import dequantizes_to_float32
from ms_dispatch.program import Tensor


def _spread(ctx: LoweringContext, parameter: Tensor | None, x: Tensor, axis: int) -> Tensor | None:
    if parameter is None or parameter.size == 1:
        return parameter and whole(parameter)
    axis = normalize_axis(axis if x.ndim > 1 else 0, x.ndim)
    return ctx.reshape(parameter, (parameter.size, *[1] * (x.ndim - axis - 1)))


def _has_exact_steps(x: Spec, scale: Spec, zero: Spec | None = None, **attributes: int) -> bool:
    """Whether float32 holds every value of the quantised type."""
    kind = dtype_of(attributes.get("output_dtype") or 2) if zero is None else zero.dtype
    is_plain = attributes.get("precision", 0) in (0, 1) and not attributes.get("block_size")
    return is_plain and scale.dtype == np.float32 and kind.name in (*BYTE_TYPES, "int16", "uint16")


@coder("QuantizeLinear", "float32", when=_has_exact_steps)
def lower_quantize(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    **_: int,
) -> Tensor:
    limits = np.iinfo(ctx.specs[0].dtype)

    def formula(real: Term, step: Term, offset: Term | None) -> Term:
        value = rint(divide(real, step))
        value = value if offset is None else value + cast(offset, np.float32)
        return cast(where(value > limits.min, minimum(value, limits.max), limits.min), limits.dtype)

    return compute(ctx, formula, x, *(_spread(ctx, each, x, axis) for each in (scale, zero)))[0]


@coder("DequantizeLinear", *BYTE_TYPES, "int16", "uint16", when=dequantizes_to_float32)
def lower_dequantize(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    **_: int,
) -> Tensor:
    def formula(code: Term, step: Term, offset: Term | None) -> Term:
        value = cast(code, np.float32)
        return (value if offset is None else value - cast(offset, np.float32)) * step

    return compute(ctx, formula, x, *(_spread(ctx, each, x, axis) for each in (scale, zero)))[0]


@coder("DynamicQuantizeLinear", "float32")
def lower_dynamic_quantize(ctx: LoweringContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = ctx.dense(x, x.order)
    scale, zero = ctx.allocate(np.float32, ()), ctx.allocate(np.uint8, ())
    body = f"""
        float least = 0, most = 0;
        for (int32_t k = 0; k < {x.size}; k++) {{
          least = fminf(least, (&$0)[k]);
          most = fmaxf(most, (&$0)[k]);
        }}
        $1 = most == least ? 1 : (most - least) / 255;
        $2 = (uint8_t)rintf(fminf(fmaxf(-least / $1, 0), 255));"""
    loop(ctx, body, [whole(x)], [scale, zero])
    return lower_quantize(ctx, x, scale, zero), scale, zero
