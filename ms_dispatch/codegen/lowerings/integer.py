"""The 8-bit layers, which need no floating point where their results are bytes."""

from __future__ import annotations

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from ms_dispatch.codegen.lowerings._tasks import call, compute, kernel, loop, window_fields
from ms_dispatch.codegen.lowerings.windows import pool_fields
from ms_dispatch.codegen.targets import CORTEX_M
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import constant_of
from ms_dispatch.graph.formulas import Term, cast, maximum, minimum, rint
from ms_dispatch.operators._integer import BYTE_TYPES, Product, as_int8, bounds_within
from ms_dispatch.operators._weights import packed
from ms_dispatch.operators._window import has_one_or_two_axes
from ms_dispatch.operators.integer_conv import conv_product
from ms_dispatch.operators.integer_layers import (
    Target,
    aligned_operands,
    softmax_powers,
    softmax_rows,
)
from ms_dispatch.operators.integer_matmul import has_plain_parameters, matmul_product
from ms_dispatch.operators.integer_pool import Pooling, pooled_images
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.operators.rules import Array
from ms_dispatch.program import Tensor

_CONV, _MATMUL = "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"
#: The bits after the point of what each kernel rescales, as in its C.
_ADDEND_BITS, _POOLED_BITS, _SHARE_BITS, _POWER_BITS = 21, 12, 24, 30


def _fixed_point(scale: Any) -> tuple[Array, Array]:
    """The multipliers and shifts of rescale.h."""
    fraction, exponent = np.frexp(np.asarray(scale, np.float64))
    right = -2 - exponent
    multiplier = np.rint(np.ldexp(fraction, 31 - np.maximum(right - 31, 0)))
    left = np.where(fraction == 0, 0, np.maximum(-right, 0))
    shifts = np.clip(right, 0, 31) | left << 8
    return multiplier.clip(-(2**31), 2**31 - 1).astype(np.int32), shifts.astype(np.int32)


def _fits_fixed_point(scale: Any, largest: Any) -> bool:
    """Whether values of at most the `largest` magnitude survive the scale's left shift."""
    left = _fixed_point(scale)[1] >> 8
    return bool(((left == 0) | (np.ldexp(np.maximum(largest, 1.0), left) < 2**31)).all())


def _rescaling(scale: float, largest: int, target: Target) -> dict[str, Any]:
    if not _fits_fixed_point(scale, largest):
        raise ExportError("its output's scale is too fine for the range of its inputs")
    multiplier, shifts = _fixed_point(scale)
    y_range = dict(zip(("zero", "low", "high"), target.params, strict=True))
    return {"multiplier": multiplier, "shifts": shifts, "y_range": y_range}


def _flip(x: Tensor) -> int:
    return 0x80 if x.dtype == np.int8 else 0


def _known(tensor: Tensor | None, shape: Any) -> Array:
    """A constant's elements in this shape, or zeros where it was left out."""
    value = tensor and tensor.value
    return np.broadcast_to(0 if value is None else value, shape)


def _is_fixed(*tensors: Tensor | None) -> bool:
    return all(x is None or x.is_constant for x in tensors)


def _can_rescale(product: Product) -> bool:
    """Whether fixed point turns every sum of these constant weights into its byte."""
    if product.y_zero is None or not _is_fixed(product.scale, product.bias, product.y_zero):
        return False
    w, filters = _known(product.w, product.w.shape), product.w.shape[:2]
    zeros = _known(product.w_zero, filters).astype(np.int32)
    reach = 255 * abs(w - zeros[..., None, None, None]).sum((2, 3, 4), np.int64)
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


def _emit_convolution(task: Lowering, product: Product, y: Tensor, rescales: bool) -> None:
    groups, filters, *_, channels = product.w.shape
    terms, words = prod(product.w.shape[2:]), _filter_words(product, rescales)
    x, y = task.dense(product.x.transposed((0, 2, 3, 1, 4))), y.transposed((0, 2, 3, 1, 4))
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
        "y_range": {"zero": _known(product.y_zero, 1)[0], "low": int(low), "high": int(high)},
    }
    has_dsp = task.level == CORTEX_M
    scratch: list[Tensor] = []
    if product.is_depthwise and rescales and terms < 2**15:
        taps = product.centred_taps(_known(product.w, product.w.shape)).astype(np.int16)
        function = "depthwise_int8"
        if has_dsp and groups % 4 == 0:
            taps = taps.reshape(len(taps), -1, 4)[..., [0, 2, 1, 3]].swapaxes(0, 1)
            function, scratch = "depthwise_dsp", [task.allocate(np.int32, (terms, 2))]
        weights = task.constant(taps)
    else:
        weights = task.reshape(task.derive(product.w, "int8", as_int8), (groups, filters, terms))
        function, scratch = "conv_int8", [task.allocate(np.int16, (terms,))]
        if has_dsp:
            weights = packed(task, weights, "byte_pairs")
            function, scratch = "conv_dsp", [task.allocate(np.uint32, ((terms + 3) // 4, 4))]
    x_zero = product.x_zero or task.constant(np.zeros((), x.dtype))
    inputs = [x, x_zero, weights, task.constant(words)]
    call(task, function, "IntegerLayer", fields, inputs, [y, *scratch], macs=product.macs)


def _emit_stacked_sums(task: Lowering, product: Product, y: Tensor) -> None:
    """The sums of a matrix product whose right operand is no single matrix of weights."""
    x, w, depth = product.x, product.w, product.w.shape[4]
    zeros = [
        each or task.constant(np.zeros((1, 1), np.int8))
        for each in (product.x_zero, product.w_zero)
    ]
    body = f"""
        uint32_t sum = 0;
        for (int32_t k = 0; k < {depth}; k++) {{
          sum += (uint32_t)(((&$0)[k] - $2) * ((&$1)[k * {w.strides[4]}] - $3));
        }}
        $4 = (int32_t)sum;"""
    columns = w.view(w.shape[:2], w.strides[:2])
    inputs = [x.sliced(4, 0, 1), _across(columns), zeros[0].view((), ()), _across(zeros[1])]
    loop(task, body, inputs, [y], macs=product.macs)


def _across(x: Tensor) -> Tensor:
    """A [group, filter] tensor, so that it broadcasts against a product's y."""
    return x.view((x.shape[0], 1, 1, x.shape[1]), (x.strides[0], 0, 0, x.strides[1]))


def _finish_sums(product: Product, sums: Term, scale: Term, bias: Any, y_zero: Any) -> Any:
    low, high = bounds_within(product.y.dtype, product.low, product.high)
    if y_zero is None:
        real = cast(sums, np.float32) * scale
        real = real if bias is None else real + bias
    else:
        real = rint(cast(sums if bias is None else sums + bias, np.float32) * scale)
        real = real + cast(y_zero, np.float32)
    real = real if low == -inf else maximum(real, low)
    return cast(real if high == inf else minimum(real, high), product.y.dtype)


def _lower_product(task: Lowering, product: Product, result: Tensor, has_weights: bool) -> Tensor:
    """The kernel rescales where it can; else it leaves its sums to a loop in float32."""
    rescales = has_weights and _can_rescale(product)
    y = product.y
    if product.scale is not None and not rescales:
        y = task.allocate(np.int32, (y.size,)).view(y.shape, y.strides)
    if has_weights:
        _emit_convolution(task, product, y, rescales)
    else:
        _emit_stacked_sums(task, product, y)
    if y is product.y:
        return result
    scale, bias = (x and _across(x) for x in (product.scale, product.bias))
    y_zero = product.y_zero and product.y_zero.view((), ())
    (finished,) = compute(task, partial(_finish_sums, product), y, scale, bias, y_zero)
    return task.dense(finished, y.order).view(result.shape, result.strides)


def _has_fixed_weights(
    x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, *_: Any, **__: Any
) -> bool:
    return has_one_or_two_axes(x) and all(each is None or constant_of(each) for each in (w, w_zero))


@kernel(_CONV, *BYTE_TYPES, when=_has_fixed_weights)
@kernel(_CONV, *BYTE_TYPES, when=_has_fixed_weights, target=CORTEX_M)
def lower_integer_conv(task: Lowering, *inputs: Any, **attributes: Any) -> Tensor:
    return _lower_product(task, *conv_product(task, *inputs, **attributes), has_weights=True)


@kernel(_MATMUL, *BYTE_TYPES, when=has_plain_parameters)
@kernel(_MATMUL, *BYTE_TYPES, when=has_plain_parameters, target=CORTEX_M)
def lower_integer_matmul(task: Lowering, *inputs: Any, **bounds: Any) -> Tensor:
    product, result = matmul_product(task, *inputs, **bounds)
    has_weights = product.w.shape[0] == 1 and _is_fixed(product.w, product.w_zero)
    return _lower_product(task, product, result, has_weights)


@kernel("ms_dispatch::IntegerAdd ms_dispatch::IntegerMul", *BYTE_TYPES)
def lower_integer_arithmetic(
    task: Lowering,
    a: Tensor,
    b: Tensor,
    *,
    zeros: tuple[int, int],
    scales: tuple[float, float],
    **target: Any,
) -> Tensor:
    y, views = aligned_operands(task, a, b)
    multiplies = task.node.op.endswith("Mul")
    unit = prod(scales) if multiplies else max(map(abs, scales)) / 2**_ADDEND_BITS
    fields: dict[str, Any] = dict(zip(("outer", "rows", "columns"), views[2].shape, strict=True))
    for name, x, zero, scale in zip("ab", views, zeros, scales, strict=False):
        steps = dict(zip(("outer_step", "row_step", "column_step"), x.strides, strict=True))
        weight = 1 if multiplies else round(scale / unit)
        fields[name] = {"flip": _flip(x), "zero": zero + _flip(x), "weight": weight, **steps}
    largest = 255**2 if multiplies else 510 << _ADDEND_BITS
    fields |= {"multiplies": multiplies, **_rescaling(unit, largest, Target(**target))}
    call(task, "arithmetic_int8", "ArithmeticLayer", fields, views[:2], views[2:], in_place=(0, 1))
    return y


@kernel("ms_dispatch::Lookup", *BYTE_TYPES)
def lower_lookup(task: Lowering, x: Tensor, table: Tensor) -> Tensor:
    y = task.output(order=x.order)
    loop(task, "$2 = (&$1)[(uint8_t)$0];", [x, task.dense(table).view((), ())], [y], in_place=(0,))
    return y


@kernel(
    "ms_dispatch::IntegerAveragePool ms_dispatch::IntegerMaxPool",
    *BYTE_TYPES,
    when=has_one_or_two_axes,
)
def lower_integer_pool(task: Lowering, x: Tensor, **attributes: Any) -> Tensor:
    slides, target, x_zero, scale, counts_padding = Pooling.of(x, **attributes)
    y, source, into = pooled_images(task, x)
    fields = {
        "pool": pool_fields(source, into, slides, "Average" in task.node.op, counts_padding),
        "x_flip": _flip(x),
        "x_zero": x_zero + _flip(x),
        **_rescaling(scale / 2**_POOLED_BITS, 255 << _POOLED_BITS, target),
    }
    call(task, "pool_int8", "IntegerPool", fields, [source], [into])
    return y


@kernel("ms_dispatch::IntegerSoftmax", *BYTE_TYPES)
def lower_integer_softmax(
    task: Lowering, x: Tensor, *, x_scale: float, steps_in_one: float, **target: Any
) -> Tensor:
    y, rows, y_rows = softmax_rows(task, x)
    powers = task.constant(np.rint(softmax_powers(x_scale) * 2**_POWER_BITS).astype(np.int32))
    fields = {"rows": rows.shape[0], "columns": rows.shape[1], "x_flip": _flip(x)}
    fields |= _rescaling(steps_in_one / 2**_SHARE_BITS, 1 << _SHARE_BITS, Target(**target))
    call(task, "softmax_int8", "IntegerSoftmax", fields, [rows, powers], [y_rows], in_place=(0,))
    return y
