"""The integer layers of 16-bit data or of 4-bit weights, which need no floating point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import frexp, log, prod
from typing import Any

import numpy as np

from ms_dispatch.codegen.narrow_weights import PackedRows
from ms_dispatch.codegen.rows.cuts import Pointwise
from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.codegen.targets.portable.lowering import Lower, call, coder, loop, starts
from ms_dispatch.codegen.targets.portable.packed import Convolution, packed_filters
from ms_dispatch.codegen.targets.portable.windows import pool_fields, pool_rows
from ms_dispatch.graph import Array, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import WindowAxis, has_one_or_two_axes
from ms_dispatch.operators.conv.pool import pool_axes
from ms_dispatch.operators.quantized.integer_pool import pooled_images
from ms_dispatch.operators.quantized.stepped import STEPPED, Steps
from ms_dispatch.program import Tensor

#: As in conv_steps.h.
_FRACTION_BITS = 8
#: As in exp_steps.h.
_SHARE_BITS, _EXPONENT_BITS = 30, 40
#: With so many bits, a multiplier's rounding moves no 16-bit result by a tenth of a step.
_LEAST_MULTIPLIER = 2**19
#: A pool's larger scale would need a left shift, and a larger window's sum more than 32 bits.
_MAX_SCALE, _MAX_POOLED = 2**20, 2**14


def _coder(ops: str, when: Callable[..., bool]) -> Callable[[Lower], Lower]:
    def is_ours(*inputs: Spec | None, origin: str, **attributes: Any) -> bool:
        return origin in ops.split() and when(*inputs, origin=origin, **attributes)

    return coder(STEPPED, "any", when=is_ours, under=ops)


def _fields(steps: Steps) -> dict[str, object]:
    kind = f"STEPS_{steps.dtype.upper()}"
    return {"type": kind, "zero": steps.zero, "low": steps.low, "high": steps.high}


def _shift_for(scale: float) -> int:
    """The one that gives the scale a multiplier of 30 bits."""
    return min(30 - frexp(scale)[1], 60)


def _result(fine: str, shift: int, y: Steps) -> str:
    """C for the element that has `fine / 2**shift` steps."""
    code = f"within(shifted_steps({fine}, {shift}) + {y.zero}, {y.low}, {y.high})"
    return f"({c_type(np.dtype(y.dtype))}){code}"


def _filter_words(rows: PackedRows, bias: Array | None, x: Steps, y: Steps) -> Array | None:
    """What conv_steps.h needs of each filter, if its arithmetic can hold that."""
    count = len(rows.codes)
    if rows.block != rows.depth:
        return None
    scales = np.broadcast_to(rows.scales.ravel(), count).astype(np.float64) * x.scale / y.scale
    fractions, exponents = np.frexp(scales * 2**_FRACTION_BITS)
    reach = (x.high - x.low) * rows.depth * (2**15 if rows.bits == 16 else 2**rows.bits)
    bits = min(30, 62 - reach.bit_length())
    shifts = np.minimum(bits - exponents, 62)
    offsets = np.rint(
        (0 if bias is None else bias.ravel() / np.float64(y.scale)) * 2**_FRACTION_BITS
    )
    if 2**bits < 2 * _LEAST_MULTIPLIER or shifts.min() < 0 or not np.all(abs(offsets) < 2**31):
        return None
    zeros = 8 * (rows.bits == 4) + (0 if rows.zeros is None else rows.zeros.ravel().astype(int))
    columns = offsets, np.rint(np.ldexp(fractions, exponents + shifts)), shifts | zeros << 8
    return np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.int32)


def _filters(
    x: Spec,
    w: Spec,
    bias: Spec | None = None,
    *,
    origin: str,
    sources: Sequence[Steps],
    target: Steps,
    **attributes: Any,
) -> tuple[PackedRows, Array] | None:
    rows = packed_filters(origin, x, w, bias, **attributes)
    if rows is None or (bias and bias.value is None):
        return None
    words = _filter_words(rows, bias and bias.value, sources[0], target)
    return None if words is None else (rows, words)


def _has_packed_filters(*inputs: Any, **attributes: Any) -> bool:
    return _filters(*inputs, **attributes) is not None


@_coder("Conv MatMul Gemm", when=_has_packed_filters)
def lower_stepped_product(
    ctx: LoweringContext, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    found = _filters(*ctx.node.input_specs, **attributes)  # type: ignore[arg-type]
    assert found is not None
    (weights, words), op = found, attributes.pop("origin")
    ends = {"x": _fields(attributes.pop("sources")[0]), "y": _fields(attributes.pop("target"))}
    y, source, into, window, rows = Convolution.of(ctx, op, x, w, **attributes)
    fields = {"window": window, "packing": weights.fields, **ends}
    inputs = [source, ctx.constant(weights.codes), ctx.constant(words)]
    outputs, macs = [into, ctx.allocate(np.int32, (weights.depth,))], y.size * weights.depth
    call(ctx, "conv_steps", "SteppedLayer", fields, inputs, outputs, macs=macs, rows=rows)
    return y


def _scales(origin: str, sources: Sequence[Steps], target: Steps) -> list[float]:
    """What each term of a pointwise layer is multiplied by."""
    if origin == "Mul":
        return [prod(x.scale for x in sources) / target.scale]
    signs = (1, -1 if origin == "Sub" else 1)
    return [sign * x.scale / target.scale for sign, x in zip(signs, sources, strict=False)]


def _has_modest_scales(*inputs: Spec, origin: str, sources: Any, target: Steps) -> bool:
    """Beyond these, the rounding of large terms could show in their small difference."""
    return max(map(abs, _scales(origin, sources, target))) < 1024


@_coder("Add Sub Mul Identity", when=_has_modest_scales)
def lower_stepped_arithmetic(
    ctx: LoweringContext, *inputs: Tensor, origin: str, sources: Sequence[Steps], target: Steps
) -> Tensor:
    shape, scales = ctx.specs[0].shape, _scales(origin, sources, target)
    alike = [at for at, x in enumerate(inputs) if x.shape == shape and not x.is_constant]
    y = ctx.output(order=inputs[alike[0]].order if alike else None)
    shift = _shift_for(max(map(abs, scales))) - (origin == "Mul")
    terms = [f"(int64_t)(${at} - ({x.zero}))" for at, x in enumerate(sources)]
    terms = [" * ".join(terms)] if origin == "Mul" else terms
    total = " + ".join(f"{x} * {round(s * 2**shift)}" for x, s in zip(terms, scales, strict=True))
    body = f"const int64_t fine = {total};\n${len(inputs)} = {_result('fine', shift, target)};"
    dying = [at for at in alike if inputs[at].dtype == y.dtype and inputs[at].strides == y.strides]
    loop(ctx, body, inputs, [y], headers=["steps"], in_place=dying, rows=Pointwise())
    return y


def _is_modest_slope(x: Spec, *, alpha: float = 0.01, **ends: Any) -> bool:
    return abs(alpha) <= 1 and _has_modest_scales(x, **ends)


@_coder("LeakyRelu", when=_is_modest_slope)
def lower_stepped_leaky_relu(
    ctx: LoweringContext,
    x: Tensor,
    *,
    origin: str,
    sources: Sequence[Steps],
    target: Steps,
    alpha: float = 0.01,
) -> Tensor:
    y, scale = ctx.output(order=x.order), sources[0].scale / target.scale
    shift = _shift_for(scale)
    slopes = f"(steps < 0 ? {round(alpha * scale * 2**shift)} : {round(scale * 2**shift)})"
    body = f"""
        const int64_t steps = $0 - ({sources[0].zero});
        $1 = {_result(f"steps * {slopes}", shift, target)};"""
    loop(ctx, body, [x], [y], headers=["steps"], rows=Pointwise())
    return y


def _suits_shares(x: Spec, *, sources: Sequence[Steps], target: Steps, **others: Any) -> bool:
    return sources[0].scale < 16 and 2**-20 < target.scale < 1


def _exponent_of_step(x: Steps) -> int:
    return round(x.scale / log(2) * 2**_EXPONENT_BITS)


def _from_share(share: str, y: Steps) -> str:
    shift = _shift_for(1 / y.scale)
    return _result(f"{share} * {round(2**shift / y.scale)}", shift + _SHARE_BITS, y)


@_coder("Sigmoid Tanh", when=_suits_shares)
def lower_stepped_logistic(
    ctx: LoweringContext, x: Tensor, *, origin: str, sources: Sequence[Steps], target: Steps
) -> Tensor:
    y = ctx.output(order=x.order)
    share = "logistic_share(power)"
    if origin == "Tanh":
        share = "2 * logistic_share(2 * power) - ONE_SHARE"
    body = f"""
        const int64_t power = (int64_t)($0 - ({sources[0].zero})) * {_exponent_of_step(sources[0])};
        const int64_t share = {share};
        $1 = {_from_share("share", target)};"""
    loop(ctx, body, [x], [y], headers=["exp_steps"], rows=Pointwise())
    return y


@_coder("Softmax", when=_suits_shares)
def lower_stepped_softmax(
    ctx: LoweringContext,
    x: Tensor,
    *,
    origin: str,
    sources: Sequence[Steps],
    target: Steps,
    axis: int = -1,
) -> Tensor:
    y, axis = ctx.output(), axis % x.ndim
    each, item = f"for (int32_t k = 0; k < {x.shape[axis]}; k++)", f"(&$0)[k * {x.strides[axis]}]"
    power = f"falling_power((most - {item}) * {_exponent_of_step(sources[0])})"
    body = f"""
        int64_t most = $0, total = 0;
        {each} most = {item} > most ? {item} : most;
        {each} total += {power};
        {each} {{
          const int64_t share = {power} * ONE_SHARE / total;
          (&$1)[k * {y.strides[axis]}] = {_from_share("share", target)};
        }}"""
    if y.size:
        loop(ctx, body, [starts(x, axis)], [starts(y, axis)], headers=["exp_steps"])
    return y


def _is_modest_pool(x: Spec, *, sources: Sequence[Steps], target: Steps, **window: Any) -> bool:
    taps = prod(window.get("kernel_shape") or x.shape[2:])
    is_modest = taps <= _MAX_POOLED and sources[0].scale / target.scale < _MAX_SCALE
    return has_one_or_two_axes(x) and is_modest


@_coder("AveragePool MaxPool GlobalAveragePool GlobalMaxPool", when=_is_modest_pool)
def lower_stepped_pool(
    ctx: LoweringContext,
    x: Tensor,
    *,
    origin: str,
    sources: Sequence[Steps],
    target: Steps,
    **window: Any,
) -> Tensor:
    y, source, into = pooled_images(ctx, x)
    slides = pool_axes(x, **window) if window else [WindowAxis(1, int(n)) for n in x.shape[2:]]
    scale, counts_padding = sources[0].scale / target.scale, window.get("count_include_pad", 0)
    fields = {
        "pool": pool_fields(source, into, slides, "Average" in origin, counts_padding),
        "x": _fields(sources[0]),
        "y": _fields(target),
        "multiplier": round(scale * 2 ** _shift_for(scale)),
        "shift": _shift_for(scale),
    }
    function, outputs, rows = "pool_steps", [into], pool_rows(source, into, slides[0])
    if rows.folds:
        function, outputs = "global_pool_steps", [into, ctx.allocate(np.int32, (into.size,))]
    call(ctx, function, "SteppedPool", fields, [source], outputs, rows=rows)
    return y
