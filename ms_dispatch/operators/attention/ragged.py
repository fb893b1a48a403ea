"""The ops with which the real tokens of a padded batch are worked on as one long sequence."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, same
from ms_dispatch.graph.dims import maximum
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, ints
from ms_dispatch.opdef.widening import widened
from ms_dispatch.operators.attention._heads import (
    HEADS_SECOND,
    UNBOUNDED,
    Sizes,
    Undefined,
    attention_kernels,
    call_attention,
    check_heads,
    for_each_query_head,
    mask_rows,
    softmax,
)
from ms_dispatch.operators.linalg.gemm import with_dense_rows
from ms_dispatch.program import Tensor
from ms_dispatch.program.padding import MARK_TYPES, Padding

#: A span is a start, a length, and an offset in the long sequence.
_SPAN = 3


def _rows_of(spans: Shaped) -> Dim:
    if spans.dtype != np.int64 or spans.ndim != 2 or spans.shape[1] != _SPAN:
        raise ShapeError(f"spans are int64 of shape (batch, 3), not {describe(spans.shape)}")
    rows: Dim = spans.shape[0]
    return rows


def _size(given: Any) -> Dim:
    sizes = ints(given)
    if len(sizes) != 1 or sizes[0] < 0:
        raise ShapeError(f"{describe(sizes)} is not one size")
    return sizes[0]


def _slices(spans: Array, width: int, count: int) -> list[tuple[slice, slice]]:
    """Where each row's tokens lie in that row, and in the long sequence."""
    starts, lengths, offsets = spans.T
    is_inside = (starts >= 0) & (lengths >= 0) & (lengths <= width - starts)
    if not (is_inside & (offsets == np.cumsum(lengths) - lengths)).all() or lengths.sum() != count:
        raise InputError("the spans do not fit the tokens")
    return [(slice(at, at + n), slice(to, to + n)) for at, n, to in spans.tolist()]


def _spans_shape(marks: Shaped, **padding: Any) -> Spec:
    if marks.ndim != 2 or marks.dtype.name not in MARK_TYPES:
        raise ShapeError(f"{marks.dtype} of shape {describe(marks.shape)} cannot mark padding")
    return Spec(np.int64, (marks.shape[0], _SPAN))


@operator("ms_dispatch::TokenSpans", shape=_spans_shape)
def token_spans(
    marks: Array, *, mark: int = 0, is_binary: bool = True, is_anchored: bool = False
) -> Array:
    """For each row of a batch: where its tokens start, their number, and that of earlier rows."""
    _spans_shape(marks)
    return Padding(mark, bool(is_binary), bool(is_anchored)).spans(marks)


@token_spans.native(*MARK_TYPES)
def lower_token_spans(ctx: LoweringContext, marks: Tensor, **attributes: Any) -> Tensor:
    spans, padding = ctx.output(), Padding(**attributes)
    ctx.call("token_spans", [ctx.dense(marks)], [spans], (padding.mark, padding.flags))
    return spans


def _packed_shape(x: Shaped, spans: Shaped, count: Any) -> Spec:
    if x.ndim < 2 or x.shape[0] != _rows_of(spans):
        raise ShapeError(f"the batch and the spans, {describe(x.shape, spans.shape)}, do not fit")
    return Spec(x.dtype, (1, _size(count), *x.shape[2:]))


@operator("ms_dispatch::PackTokens", shape=_packed_shape, operands=(1, 2))
def pack_tokens(x: Array, spans: Array, count: Array) -> Array:
    """The `count` tokens in the spans of [batch, positions, ...], as [1, count, ...]."""
    shape = _packed_shape(x, spans, count).shape
    y = np.empty([*map(int, shape)], x.dtype)
    for row, (padded, packed) in enumerate(_slices(spans, x.shape[1], y.shape[1])):
        y[0, packed] = x[row, padded]
    return y


def _unpacked_shape(x: Shaped, spans: Shaped, width: Shaped) -> Spec:
    if x.ndim < 2 or x.shape[0] != 1:
        raise ShapeError(f"{describe(x.shape)} is not one sequence")
    return Spec(x.dtype, (_rows_of(spans), _size(width), *x.shape[2:]))


@operator("ms_dispatch::UnpackTokens", shape=_unpacked_shape, operands=(1, 2))
def unpack_tokens(x: Array, spans: Array, width: Array) -> Array:
    """[1, tokens, ...] as [batch, width, ...], with zeros outside the spans."""
    shape = _unpacked_shape(x, spans, width).shape
    y = np.zeros([*map(int, shape)], x.dtype)
    for row, (padded, packed) in enumerate(_slices(spans, y.shape[1], x.shape[1])):
        y[row, padded] = x[0, packed]
    return y


def _move_tokens(kernel: str, ctx: LoweringContext, x: Tensor, spans: Tensor) -> Tensor:
    y, features = ctx.output(), math.prod(x.shape[2:])
    source, target = (ctx.reshape(each, (*each.shape[:2], features)) for each in (x, y))
    ctx.call(kernel, [with_dense_rows(ctx, source), ctx.dense(spans)], [target])
    return y


@pack_tokens.native("any", layouts=ANY_LAYOUT)
def lower_pack_tokens(ctx: LoweringContext, x: Tensor, spans: Tensor, count: Tensor) -> Tensor:
    ctx.note("no work is done on padding from here on")
    return _move_tokens("pack_tokens", ctx, x, spans)


@unpack_tokens.native("any", layouts=ANY_LAYOUT)
def lower_unpack_tokens(ctx: LoweringContext, x: Tensor, spans: Tensor, width: Tensor) -> Tensor:
    return _move_tokens("unpack_tokens", ctx, x, spans)


def _ragged_shape(
    q: Shaped, k: Shaped, v: Shaped, spans: Shaped, width: Shaped, *masks: Any, **_: Any
) -> Spec:
    check_heads(q.shape, k.shape, v.shape)
    if q.shape[0] != 1 or q.shape[2] != k.shape[2]:
        raise ShapeError(f"{describe(q.shape, k.shape)} are not of one sequence")
    scores = _rows_of(spans), q.shape[1], _size(width), _size(width)
    for mask, dtype in zip(masks, (np.dtype(bool), q.dtype), strict=False):
        if mask is None:
            continue
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        fits = all(same(a, 1) or a == b or a == 1 for a, b in pairs)
        if mask.dtype != dtype or mask.ndim > 4 or not fits:
            raise ShapeError(f"a mask and the scores, {describe(mask.shape, scores)}, do not fit")
    return Spec(q.dtype, (*q.shape[:3], v.shape[3]))


@operator("ms_dispatch::RaggedAttention", shape=_ragged_shape, operands=(3, 4, 5))
def ragged_attention(
    q: Array,
    k: Array,
    v: Array,
    spans: Array,
    width: Array,
    keep: Array | None = None,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    fill: float = -math.inf,
    is_causal: bool = False,
    undefined: int = Undefined.STAYS_NAN,
) -> Array:
    """FusedAttention within each span of [1, heads, tokens, depth].

    The masks are those of the padded batch, whose rows have `width` positions.
    """
    y = np.empty([*map(int, _ragged_shape(q, k, v, spans, width, keep, bias).shape)], q.dtype)
    size, heads = int(_size(width)), q.shape[1]
    keep, bias = (
        np.broadcast_to(neutral if mask is None else mask, (len(spans), heads, size, size))
        for mask, neutral in ((keep, True), (bias, 0.0))
    )
    k, v = for_each_query_head(k, heads)[0], for_each_query_head(v, heads)[0]
    for row, (padded, packed) in enumerate(_slices(spans, size, q.shape[2])):
        with np.errstate(all="ignore"):
            scores = widened(q[0, :, packed]) @ k[:, packed].swapaxes(1, 2) * scale
            scores = np.where(keep[row, :, padded, padded], scores.astype(q.dtype), fill)
            scores = widened(scores + bias[row, :, padded, padded].astype(q.dtype))
            if is_causal:
                scores = np.where(np.tri(scores.shape[1], dtype=bool), scores, -np.inf)
            weights = softmax(scores)
            if undefined == Undefined.ZERO:
                weights = np.where(np.isnan(weights), 0, weights)
            elif undefined == Undefined.ZERO_IF_BLIND:
                weights = np.where((scores == -np.inf).all(-1, keepdims=True), 0, weights)
            y[0, :, packed] = weights @ v[:, packed]
    return y


def _sizes(
    q: Shaped, k: Shaped, v: Shaped, spans: Shaped, width: Shaped, *masks: Any, **_: Any
) -> Sizes:
    """As if no row were padded. The kernel leaves a row of a few tokens to float32."""
    return _size(width), _size(width), q.shape[3], v.shape[3]


@attention_kernels(ragged_attention, _sizes)
def lower_ragged_attention(
    ctx: LoweringContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    width: Tensor,
    keep: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    fill: float = -math.inf,
    is_causal: bool = False,
    undefined: int = Undefined.STAYS_NAN,
) -> Tensor:
    y, size = ctx.output(0, HEADS_SECOND), _size(width)
    scores = spans.shape[0], q.shape[1], size, size
    masks = [mask and mask_rows(ctx, mask, scores) for mask in (keep, bias)]
    window = UNBOUNDED, 0 if is_causal else UNBOUNDED
    params = (float(scale), 0.0, float(fill), 0, *window, int(undefined), size)
    inputs = [with_dense_rows(ctx, q), k, v, *masks, ctx.dense(spans)]
    # As if all rows were of one length.
    macs = math.prod(q.shape[1:3]) * (q.shape[2] // maximum(spans.shape[0], 1))
    call_attention(ctx, "ragged_attention_f32", inputs, y, params, macs * (q.shape[3] + y.shape[3]))
    return y
