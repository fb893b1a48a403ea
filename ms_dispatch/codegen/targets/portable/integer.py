"""The 8-bit layers, which need no floating point where their results are bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ms_dispatch.codegen.rows.cuts import Pointwise
from ms_dispatch.codegen.targets.portable.lowering import (
    call,
    coder,
    compute,
    loop,
    row_window,
    whole,
    window_fields,
)
from ms_dispatch.codegen.targets.portable.windows import pool_fields, pool_rows
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Array, Shape, Spec, constant_of
from ms_dispatch.graph.formulas import Term, cast, maximum, minimum, rint
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import has_one_or_two_axes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES, Product, as_int8, bounds_within
from ms_dispatch.operators.quantized.integer_conv import conv_product
from ms_dispatch.operators.quantized.integer_layers import (
    Target,
    aligned_operands,
    softmax_powers,
    softmax_rows,
)
from ms_dispatch.operators.quantized.integer_matmul import has_plain_parameters, matmul_product
from ms_dispatch.operators.quantized.integer_pool import Pooling, pooled_images
from ms_dispatch.program import Tensor

CONV, MATMUL = "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"
ARITHMETIC = "ms_dispatch::IntegerAdd ms_dispatch::IntegerMul"
POOLS = "ms_dispatch::IntegerAveragePool ms_dispatch::IntegerMaxPool"
#: The bits after the point of what each kernel rescales, as in its C.
_ADDEND_BITS, _POOLED_BITS, _SHARE_BITS, _POWER_BITS = 21, 12, 24, 30


class Kernel(NamedTuple):
    """A product's C function, the weights and filters' words as it reads them, and scratch."""

    function: str
    weights: Tensor
    words: Array
    scratch: list[Tensor]


#: Gets the filters' words of rescale.h, and whether the results are bytes rather than sums.
KernelChooser = Callable[[LoweringContext, Product, Array, bool], Kernel]


def _fixed_point(scale: ArrayLike) -> tuple[Array, Array]:
    """The multipliers and shifts of rescale.h."""
    fraction, exponent = np.frexp(np.asarray(scale, np.float64))
    right = -2 - exponent
    multiplier = np.rint(np.ldexp(fraction, 31 - np.maximum(right - 31, 0)))
    left = np.where(fraction == 0, 0, np.maximum(-right, 0))
    shifts = np.clip(right, 0, 31) | left << 8
    return multiplier.clip(-(2**31), 2**31 - 1).astype(np.int32), shifts.astype(np.int32)


def _fits_fixed_point(scale: ArrayLike, largest: ArrayLike) -> bool:
    """Whether values of at most the `largest` magnitude survive the scale's left shift."""
    left = _fixed_point(scale)[1] >> 8
    return bool(((left == 0) | (np.ldexp(np.maximum(largest, 1.0), left) < 2**31)).all())


def _rescaling(scale: float, largest: int, target: Target) -> dict[str, object]:
    if not _fits_fixed_point(scale, largest):
        raise ExportError("its output's scale is too fine for the range of its inputs")
    multiplier, shifts = _fixed_point(scale)
    y_range = dict(zip(("zero", "low", "high"), target.params, strict=True))
    return {"multiplier": multiplier, "shifts": shifts, "y_range": y_range}


def _flip(x: Tensor) -> int:
    return 0x80 if x.dtype == np.int8 else 0


def _known(tensor: Tensor | None, shape: Shape) -> Array:
    """A constant's elements in this shape, or zeros where it was left out."""
    value = tensor.value if tensor else None
    return np.broadcast_to(0 if value is None else value, [*map(int, shape)])


def _is_fixed(*tensors: Tensor | None) -> bool:
    return all(x is None or x.is_constant for x in tensors)


def centred_weights(product: Product) -> Array:
    zeros = _known(product.w_zero, product.w.shape[:2]).astype(np.int64)
    return np.asarray(_known(product.w, product.w.shape) - zeros[..., None, None, None])


def _can_rescale(product: Product) -> bool:
    """Whether fixed point turns every sum of these constant weights into its byte."""
    if product.y_zero is None or not _is_fixed(product.scale, product.bias, product.y_zero):
        return False
    filters, reach = product.w.shape[:2], 255 * abs(centred_weights(product)).sum((2, 3, 4))
    bias = _known(product.bias, filters).astype(np.int64)
    return _fits_fixed_point(_known(product.scale, filters), reach + abs(bias))


def _filter_words(product: Product, rescales: bool) -> Array:
    """What rescale.h needs of each filter."""
    filters = product.w.shape[:2]
    zeros = _known(product.w_zero, filters).astype(np.int32)
    words = np.zeros((*filters, 3), np.int32)
    if rescales:
        words[..., 0] = _known(product.bias, filters)
        words[..., 1], words[..., 2] = _fixed_point(_known(product.scale, filters))
    words[..., 2] |= (zeros - (128 if product.w.dtype == np.uint8 else 0)) << 16
    return words


def depthwise_taps(product: Product) -> Array:
    """The weights less their zero points, as [tap, channel]."""
    return product.centred_taps(_known(product.w, product.w.shape)).astype(np.int16)


def filter_rows(ctx: LoweringContext, product: Product) -> Tensor:
    """The weights as int8, [group, filter, term]."""
    shape = (*product.w.shape[:2], prod(product.w.shape[2:]))
    return ctx.reshape(ctx.derive(product.w, "int8", as_int8), shape)


def runs_depthwise(product: Product, rescales: bool) -> bool:
    return product.is_depthwise and rescales and prod(product.w.shape[2:]) < 2**15


def plain_kernel(ctx: LoweringContext, product: Product, words: Array, rescales: bool) -> Kernel:
    if runs_depthwise(product, rescales):
        return Kernel("depthwise_int8", ctx.constant(depthwise_taps(product)), words, [])
    weights = filter_rows(ctx, product)
    return Kernel("conv_int8", weights, words, [ctx.allocate(np.int16, weights.shape[2:])])


def _emit_convolution(
    ctx: LoweringContext, choose: KernelChooser, product: Product, y: Tensor, rescales: bool
) -> None:
    groups, filters, *_, channels = product.w.shape
    words = _filter_words(product, rescales)
    x, y = ctx.dense(product.x.transposed((0, 2, 3, 1, 4))), y.transposed((0, 2, 3, 1, 4))
    low, high = bounds_within(y.dtype, product.low, product.high) if rescales else (0, 0)
    fields = {
        "window": window_fields(x, y, product.rows, product.columns, groups, channels, filters),
        "x_flip": _flip(x),
        "is_pointwise": all(
            (s.kernel, s.stride, s.before, s.after) == (1, 1, 0, 0)
            for s in (product.rows, product.columns)
        ),
        "weights_have_zero": bool((words[..., 2] >> 16).any()),
        "keeps_sums": not rescales,
        "y_range": {"zero": _known(product.y_zero, (1,))[0], "low": int(low), "high": int(high)},
    }
    function, weights, words, scratch = choose(ctx, product, words, rescales)
    x_zero = product.x_zero or ctx.constant(np.zeros((), x.dtype))
    inputs, rows = [x, x_zero, weights, ctx.constant(words)], row_window(x, y, product.rows)
    call(ctx, function, "IntegerLayer", fields, inputs, [y, *scratch], macs=product.macs, rows=rows)


def _emit_stacked_sums(ctx: LoweringContext, product: Product, y: Tensor) -> None:
    """The sums of a matrix product whose right operand is no single matrix of weights."""
    x, w, depth = product.x, product.w, product.w.shape[4]
    zeros = [
        each or ctx.constant(np.zeros((1, 1), np.int8)) for each in (product.x_zero, product.w_zero)
    ]
    body = f"""
        uint32_t sum = 0;
        for (int32_t k = 0; k < {depth}; k++) {{
          sum += (uint32_t)(((&$0)[k] - $2) * ((&$1)[k * {w.strides[4]}] - $3));
        }}
        $4 = (int32_t)sum;"""
    columns = w.view(w.shape[:2], w.strides[:2])
    inputs = [x.sliced(4, 0, 1), _across(columns), whole(zeros[0]), _across(zeros[1])]
    loop(ctx, body, inputs, [y], macs=product.macs)


def _across(x: Tensor) -> Tensor:
    """A [group, filter] tensor, so that it broadcasts against a product's y."""
    return x.view((x.shape[0], 1, 1, x.shape[1]), (x.strides[0], 0, 0, x.strides[1]))


def _finish_sums(
    product: Product, sums: Term, scale: Term, bias: Term | None, y_zero: Term | None
) -> Term:
    low, high = bounds_within(product.y.dtype, product.low, product.high)
    if y_zero is None:
        real = cast(sums, np.float32) * scale
        real = real if bias is None else real + bias
    else:
        real = rint(cast(sums if bias is None else sums + bias, np.float32) * scale)
        real = real + cast(y_zero, np.float32)
    real = real if low == -inf else maximum(real, low)
    return cast(real if high == inf else minimum(real, high), product.y.dtype)


def lower_product(
    ctx: LoweringContext, choose: KernelChooser, product: Product, result: Tensor
) -> Tensor:
    """The kernel rescales where it can; else it leaves its sums to a loop in float32."""
    is_stacked = ctx.node.op == MATMUL and product.w.shape[0] != 1
    has_weights = not is_stacked and _is_fixed(product.w, product.w_zero)
    rescales = has_weights and _can_rescale(product)
    y = product.y
    if product.scale is not None and not rescales:
        y = ctx.allocate(np.int32, (y.size,)).view(y.shape, y.strides)
    if has_weights:
        _emit_convolution(ctx, choose, product, y, rescales)
    else:
        _emit_stacked_sums(ctx, product, y)
    if y is product.y:
        return result
    scale, bias = (x and _across(x) for x in (product.scale, product.bias))
    y_zero = product.y_zero and whole(product.y_zero)
    (finished,) = compute(ctx, partial(_finish_sums, product), y, scale, bias, y_zero)
    return ctx.dense(finished, y.order).view(result.shape, result.strides)


def has_fixed_weights(x: Spec, w: Spec, *others: Spec | None, **attributes: object) -> bool:
    """The second of the `others` is the weights' zero point."""
    weights = filter(None, (w, *others[1:2]))
    return has_one_or_two_axes(x) and all(map(constant_of, weights))


@coder(CONV, *BYTE_TYPES, when=has_fixed_weights)
def lower_integer_conv(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return lower_product(ctx, plain_kernel, *conv_product(ctx, *inputs, **attributes))


@coder(MATMUL, *BYTE_TYPES, when=has_plain_parameters)
def lower_integer_matmul(ctx: LoweringContext, *inputs: Any, **bounds: Any) -> Tensor:
    return lower_product(ctx, plain_kernel, *matmul_product(ctx, *inputs, **bounds))


def emit_arithmetic(
    ctx: LoweringContext,
    function: str,
    a: Tensor,
    b: Tensor,
    *,
    zeros: tuple[int, int],
    scales: tuple[float, float],
    **target: Any,
) -> Tensor:
    y, views = aligned_operands(ctx, a, b)
    multiplies = ctx.node.op.endswith("Mul")
    unit = prod(scales) if multiplies else max(map(abs, scales)) / 2**_ADDEND_BITS
    rescaling = _rescaling(unit, 255**2 if multiplies else 510 << _ADDEND_BITS, Target(**target))

    def describe(*tensors: Tensor) -> dict[str, object]:
        sizes = zip(("outer", "rows", "columns"), tensors[2].shape, strict=True)
        fields: dict[str, object] = dict(sizes)
        for name, x, zero, scale in zip("ab", tensors, zeros, scales, strict=False):
            steps = dict(zip(("outer_step", "row_step", "column_step"), x.strides, strict=True))
            weight = 1 if multiplies else round(scale / unit)
            fields[name] = {"flip": _flip(x), "zero": zero + _flip(x), "weight": weight, **steps}
        return fields | {"multiplies": multiplies, **rescaling}

    operands = views[:2], views[2:]
    call(ctx, function, "ArithmeticLayer", describe, *operands, in_place=(0, 1), rows=Pointwise())
    return y


@coder(ARITHMETIC, *BYTE_TYPES)
def lower_integer_arithmetic(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return emit_arithmetic(ctx, "arithmetic_int8", *inputs, **attributes)


@coder("ms_dispatch::Lookup", *BYTE_TYPES)
def lower_lookup(ctx: LoweringContext, x: Tensor, table: Tensor) -> Tensor:
    y = ctx.output(order=x.order)
    inputs = [x, whole(ctx.dense(table))]
    loop(ctx, "$2 = (&$1)[(uint8_t)$0];", inputs, [y], in_place=(0,), rows=Pointwise())
    return y


def emit_pool(ctx: LoweringContext, function: str, x: Tensor, **attributes: Any) -> Tensor:
    """`function` serves all but a pool to one pixel."""
    slides, target, x_zero, scale, counts_padding = Pooling.of(x, **attributes)
    y, source, into = pooled_images(ctx, x)
    fields = {
        "pool": pool_fields(source, into, slides, "Average" in ctx.node.op, counts_padding),
        "x_flip": _flip(x),
        "x_zero": x_zero + _flip(x),
        **_rescaling(scale / 2**_POOLED_BITS, 255 << _POOLED_BITS, target),
    }
    outputs, rows = [into], pool_rows(source, into, slides[0])
    if rows.folds:
        function, outputs = "global_pool_int8", [into, ctx.allocate(np.int32, (into.size,))]
    call(ctx, function, "IntegerPool", fields, [source], outputs, rows=rows)
    return y


@coder(POOLS, *BYTE_TYPES, when=has_one_or_two_axes)
def lower_integer_pool(ctx: LoweringContext, x: Tensor, **attributes: Any) -> Tensor:
    return emit_pool(ctx, "pool_int8", x, **attributes)


@coder("ms_dispatch::IntegerSoftmax", *BYTE_TYPES)
def lower_integer_softmax(
    ctx: LoweringContext, x: Tensor, *, x_scale: float, steps_in_one: float, **target: Any
) -> Tensor:
    y, rows, y_rows = softmax_rows(ctx, x)
    powers = ctx.constant(np.rint(softmax_powers(x_scale) * 2**_POWER_BITS).astype(np.int32))
    rescaling = _rescaling(steps_in_one / 2**_SHARE_BITS, 1 << _SHARE_BITS, Target(**target))
    fields = {"rows": rows.shape[0], "columns": rows.shape[1], "x_flip": _flip(x), **rescaling}
    call(ctx, "softmax_int8", "IntegerSoftmax", fields, [rows, powers], [y_rows], in_place=(0,))
    return y
