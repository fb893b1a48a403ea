"""The com.microsoft ops that onnxruntime's optimisers write into a transformer.

Each is taken apart into ONNX's own ops, which are then fused as in any other model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Dim, describe
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.opdef.widening import is_half
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    by_head,
    cast_like,
    cast_to,
    composite,
    described,
    heads_joined,
    int64s,
    number_like,
    plus,
    positions_up_to,
    refuse_any,
)


def _positions(add: Add, x: Operand) -> Any:
    """0, 1, 2 and so on, along axis 1 of `x`."""
    if described(x).ndim < 2:
        raise ShapeError(f"{describe(described(x).shape)} has no axis of positions")
    return positions_up_to(add, described(x).shape[1])


@composite("com.microsoft::Gelu")
def gelu(add: Add, x: Operand) -> Any:
    """The exact GELU."""
    return add("Gelu", x)


@composite("com.microsoft::BiasGelu")
def bias_gelu(add: Add, x: Operand, bias: Operand) -> Any:
    """The exact GELU of `x + bias`."""
    return add("Gelu", add("Add", x, bias))


@composite("com.microsoft::FastGelu")
def fast_gelu(add: Add, x: Operand, bias: Operand | None = None) -> Any:
    """The GELU of `x + bias`, approximated with tanh."""
    return add("Gelu", plus(add, x, bias), approximate="tanh")


@composite("com.microsoft::QuickGelu")
def quick_gelu(add: Add, x: Operand, *, alpha: float = 1.702) -> Any:
    """`x * sigmoid(alpha * x)`."""
    return add("Mul", x, add("Sigmoid", add("Mul", x, number_like(x, alpha))))


def _transposed(add: Add, x: Operand, swaps_last: int, moves_first: int) -> Any:
    axes = list(range(described(x).ndim))
    if moves_first:
        axes.insert(-1, axes.pop(0))
    if swaps_last:
        axes[-2:] = reversed(axes[-2:])
    return x if axes == sorted(axes) else add("Transpose", x, perm=tuple(axes))


@composite("com.microsoft::FusedMatMul")
def fused_matmul(
    add: Add,
    a: Operand,
    b: Operand,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    """`alpha * a @ b`. `transBatch` makes the first axis the rows; `trans` then transposes."""
    shapes = described(a).shape, described(b).shape
    if (transBatchA or transBatchB) and not len(shapes[0]) == len(shapes[1]) >= 3:
        raise ShapeError(f"transBatch needs equal ranks of 3 or more, not {describe(*shapes)}")
    a, b = _transposed(add, a, transA, transBatchA), _transposed(add, b, transB, transBatchB)
    return add("Mul", add("MatMul", a, b), number_like(a, alpha))


@composite("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    add: Add,
    a: Operand,
    b: Operand,
    a_scale: Operand,
    b_scale: Operand,
    a_zero: Operand | None = None,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Any:
    """The real product of two quantised matrices, plus a bias."""
    return plus(add, _integer_product(add, a, b, a_scale, b_scale, a_zero, b_zero), bias)


def _integer_product(
    add: Add, a: Operand, b: Operand, a_scale: Operand, b_scale: Operand, *zeros: Any
) -> Any:
    sums = cast_like(add, add("MatMulInteger", a, b, *zeros), a_scale)
    return add("Mul", sums, add("Mul", a_scale, b_scale))


@composite("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    add: Add,
    a: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
) -> Any:
    """Quantises `a` by its range, multiplies it by the quantised `b`, and adds a bias."""
    a, a_scale, a_zero = add("DynamicQuantizeLinear", a)
    return plus(add, _integer_product(add, a, b, a_scale, b_scale, a_zero, b_zero), bias)


def _wide(add: Add, x: Operand | None) -> Any:
    """16-bit floats as float32, and anything else as it is."""
    return cast_to(add, x, np.float32) if x is not None and is_half(described(x).dtype) else x


def _wide_sum(add: Add, first: Operand, *others: Any) -> Any:
    """What a norm is taken of, which may pass the range of float16. A term may be left out."""
    total = _wide(add, first)
    for term in others:
        total = plus(add, total, _wide(add, term))
    return total


@composite("com.microsoft::SkipLayerNormalization")
def skip_layer_normalization(
    add: Add,
    x: Operand,
    skip: Operand,
    gamma: Operand,
    beta: Operand | None = None,
    bias: Operand | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    """Normalises `x + bias + skip`. Further outputs: its mean, its inverse deviation, itself."""
    total = _wide_sum(add, x, bias, skip)
    gamma, beta = _wide(add, gamma), _wide(add, beta)
    # The statistics come from a node of their own, which is dead unless they are read.
    _, *statistics = add("LayerNormalization", total, gamma, epsilon=epsilon, num_outputs=3)
    y = add("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return cast_like(add, y, x), *statistics, cast_like(add, total, x)


def _rms_factor(add: Add, x: Operand, axis: int, epsilon: float) -> Any:
    """What an RMS norm over the axes from `axis` on multiplies by, in float32."""
    wide, rank = cast_to(add, x, np.float32), described(x).ndim
    axes = int64s(*range(normalize_axis(axis, rank), rank))
    mean_square = add("ReduceMean", add("Mul", wide, wide), axes)
    return add("Reciprocal", add("Sqrt", add("Add", mean_square, number_like(wide, epsilon))))


@composite("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    add: Add,
    x: Operand,
    scale: Operand,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """RMSNormalization and its factor. onnxruntime writes it into ONNX's own domain."""
    y = add("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, _rms_factor(add, x, axis, epsilon)


@composite("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    add: Add,
    x: Operand,
    skip: Operand,
    gamma: Operand,
    bias: Operand | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    """The RMS norm of `x + bias + skip`. Further outputs: zeros, the norm's factor, the sum."""
    total = _wide_sum(add, x, bias, skip)
    factor = _rms_factor(add, total, -1, epsilon)
    zeros = cast_to(add, add("Less", factor, factor), np.float32)
    y = add("RMSNormalization", total, _wide(add, gamma), epsilon=epsilon)
    return cast_like(add, y, gamma), zeros, factor, cast_like(add, total, x)


@composite("com.microsoft::EmbedLayerNormalization")
def embed_layer_normalization(
    add: Add,
    ids: Operand,
    segment_ids: Operand | None,
    words: Operand,
    positions: Operand,
    segments: Operand | None = None,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    mask: Operand | None = None,
    position_ids: Operand | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    """Normalises the sum of three embeddings. Further outputs: each mask's length, and the sum."""
    places = _positions(add, ids) if position_ids is None else position_ids
    rows = [add("Gather", words, ids), add("Gather", positions, places)]
    if segment_ids is not None and segments is not None:
        rows.append(add("Gather", segments, segment_ids))
    total = _wide_sum(add, *rows)
    y = add("LayerNormalization", total, _wide(add, gamma), _wide(add, beta), epsilon=epsilon)
    return cast_like(add, y, words), _mask_lengths(add, ids, mask), cast_like(add, total, words)


@composite("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    add: Add, ids: Operand, segment_ids: Operand | None, *inputs: Any, epsilon: float = 1e-12
) -> Any:
    """As EmbedLayerNormalization. Five quantised weights, the mask, five scales, five zeros."""
    if len(inputs) != 16:
        raise ShapeError(f"it takes 18 inputs, not {2 + len(inputs)}")
    words, positions, segments, gamma, beta = zip(
        inputs[:5], inputs[6:11], inputs[11:], strict=True
    )

    def rows(table: tuple[Any, ...], indices: Any) -> Any:
        return add("DequantizeLinear", add("Gather", table[0], indices), *table[1:])

    total = add("Add", rows(words, ids), rows(positions, _positions(add, ids)))
    if segment_ids is not None and segments[0] is not None:
        total = add("Add", total, rows(segments, segment_ids))
    affine = add("DequantizeLinear", *gamma), add("DequantizeLinear", *beta)
    y = add("LayerNormalization", total, *affine, epsilon=epsilon)
    return y, _mask_lengths(add, ids, inputs[5])


def _mask_lengths(add: Add, ids: Operand, mask: Operand | None) -> Any:
    """The number of ones in each row. Without a mask it is zero."""
    present = add("Less", ids, ids) if mask is None else add("Equal", mask, number_like(mask, 1))
    return add("ReduceSum", cast_to(add, present, np.int32), int64s(1), keepdims=0)


def _seen_keys(add: Add, mask: Operand, batch: Dim, keys: Dim) -> Any:
    """[batch, 1, 1 or queries, keys] from zeros and ones, or from where sequences end.

    Their starts may follow their ends.
    """
    shape = described(mask).shape
    if len(shape) == 1 and shape[0] != batch and shape[0] == 2 * batch:
        ends, starts = (add("Slice", mask, [at], [at + batch]) for at in (0, batch))
        is_started = add("Not", _seen_keys(add, starts, batch, keys))
        return add("And", is_started, _seen_keys(add, ends, batch, keys))
    if len(shape) not in (1, 2, 3) or shape[0] != batch or (shape[1:] and shape[-1] != keys):
        raise UnsupportedError(f"a mask of {describe(shape)} is not supported")
    if len(shape) == 1:
        lengths = add("Unsqueeze", mask, int64s(1, 2, 3))
        return add("Less", cast_to(add, positions_up_to(add, keys), np.int32), lengths)
    axes = int64s(1, 2) if len(shape) == 2 else int64s(1)
    return add("Greater", add("Unsqueeze", mask, axes), number_like(mask, 0))


def _attend(
    add: Add,
    parts: Sequence[Any],
    mask: Operand | None,
    bias: Operand | None,
    past: Sequence[Any] = (None, None),
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    **others: Any,
) -> Any:
    """Attention, and all keys and values by head. The parts may come by head already."""
    refuse_any(**others)
    q, k, v = (x if described(x).ndim == 4 else by_head(add, x, num_heads) for x in parts)
    batch, _, keys, _ = described(k).shape
    if unidirectional and described(q).shape[2] != keys:
        raise UnsupportedError("it is unidirectional for as many queries as keys only")
    if past[0] is not None and described(past[0]).ndim == 4:
        keys = keys + described(past[0]).shape[2]
    if mask is not None:
        lowest = float(np.finfo(np.float16).min) if described(q).dtype == np.float16 else -np.inf
        hidden = number_like(q, max(mask_filter_value, lowest))
        seen = _seen_keys(add, mask, batch, keys)
        bias = plus(add, add("Where", seen, number_like(q, 0), hidden), bias)
    options = {"is_causal": unidirectional, **({"scale": scale} if scale else {})}
    if any(x is not None for x in past):
        y, k, v = add("Attention", q, k, v, bias, *past, num_outputs=3, **options)
    else:
        y = add("Attention", q, k, v, bias, **options)
    return heads_joined(add, y), k, v


def _thirds(add: Add, joined: Operand, sizes: Sequence[int] | None = None) -> Any:
    width = int(described(joined).shape[-1])
    if not sizes and width % 3 != 0:
        raise ShapeError(f"{width} columns do not split into queries, keys and values")
    return add("Split", joined, int64s(*sizes or [width // 3] * 3), axis=-1, num_outputs=3)


def _attend_to_past(
    add: Add,
    parts: Sequence[Any],
    mask: Operand | None,
    bias: Operand | None,
    past: Operand | None,
    **options: Any,
) -> Any:
    """As `_attend`, with keys and values stacked. Those of unlike widths give no present."""
    halves: list[Any] = [None, None]
    if past is not None:
        if described(past).ndim != 5 or described(past).shape[0] != 2:
            raise ShapeError(f"a past cannot have the shape {describe(described(past).shape)}")
        halves = [add("Gather", past, np.array(at, np.int64)) for at in (0, 1)]
    y, k, v = _attend(add, parts, mask, bias, halves, **options)
    if described(k).shape[3] != described(v).shape[3]:
        return y
    return y, add("Concat", *(add("Unsqueeze", x, int64s(0)) for x in (k, v)), axis=0)


@composite("com.microsoft::Attention")
def attention(
    add: Add,
    x: Operand,
    weights: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    past: Operand | None = None,
    attention_bias: Operand | None = None,
    past_sequence_length: Operand | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """Self-attention, with the projection to queries, keys and values; and its present."""
    refuse_any(past_sequence_length=past_sequence_length)
    parts = _thirds(add, plus(add, add("MatMul", x, weights), bias), qkv_hidden_sizes)
    return _attend_to_past(add, parts, mask, attention_bias, past, **options)


@composite("com.microsoft::QAttention")
def quantized_attention(
    add: Add,
    x: Operand,
    weights: Operand,
    bias: Operand,
    x_scale: Operand,
    weights_scale: Operand,
    mask: Operand | None = None,
    x_zero: Operand | None = None,
    weights_zero: Operand | None = None,
    past: Operand | None = None,
    **options: Any,
) -> Any:
    """As Attention, with a projection of quantised matrices."""
    product = _integer_product(add, x, weights, x_scale, weights_scale, x_zero, weights_zero)
    parts = _thirds(add, add("Add", product, bias))
    return _attend_to_past(add, parts, mask, None, past, **options)


@composite("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    add: Add,
    q: Operand,
    k: Operand | None = None,
    v: Operand | None = None,
    bias: Operand | None = None,
    mask: Operand | None = None,
    attention_bias: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    past_sequence_length: Operand | None = None,
    cache_indirection: Operand | None = None,
    **options: Any,
) -> Any:
    """Attention over separate queries, keys and values, each with its part of the bias."""
    refuse_any(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None or v is None or described(q).ndim != 3:
        raise UnsupportedError("packed queries, keys and values are not supported")
    parts = [q, k, v]
    if bias is not None:
        width, length = int(described(q).shape[2]), int(described(bias).size)
        shares = _thirds(add, bias, [width, width, length - 2 * width])
        # Keys and values that come by head are from an earlier run, which has added theirs.
        parts = [
            x if described(x).ndim == 4 else add("Add", x, share)
            for x, share in zip(parts, shares, strict=True)
        ]
    return _attend(add, parts, mask, attention_bias, (past_key, past_value), **options)
