"""The two halves of GroupQueryAttention: attending to a cache, and adding to it.

Keys and values are [batch, heads, positions, width]. Each sequence has a length, and its new
positions are its last, or its first where it is shorter than they are many, as a padded prompt is.
Attention reads them beside the cache, so that a step may leave writing them to its very end.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ms_dispatch.errors import KernelError, ShapeError
from ms_dispatch.graph import Array, Spec, describe, maximum
from ms_dispatch.lowering.caches import join_cache
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes, ints
from ms_dispatch.opdef.widening import require_float, widened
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


def _check_cache(past: Shaped, new: Shaped, lengths: Shaped) -> None:
    around = [(*x.shape[:2], *x.shape[3:]) for x in (past, new)]
    if not past.ndim == new.ndim == 4 or around[0] != around[1] or past.dtype != new.dtype:
        given = f"{past.dtype}{describe(past.shape)} and {new.dtype}{describe(new.shape)}"
        raise ShapeError(f"a past and new positions of {given} cannot be joined")
    if lengths.dtype != np.int64 or tuple(lengths.shape) != (new.shape[0],):
        raise ShapeError(f"{describe(lengths.shape)} lengths do not fit {describe(new.shape)}")


def _joined(past: Array, new: Array, lengths: Array, size: int) -> Array:
    count = new.shape[2]
    cache = np.zeros((*new.shape[:2], size, new.shape[3]), new.dtype)
    for batch, start in enumerate(np.maximum(lengths, count) - count):
        if start > past.shape[2] or start + count > size:
            raise KernelError("a sequence's length is out of range for the cache")
        cache[batch, :, :start] = past[batch, :, :start]
        cache[batch, :, start : start + count] = new[batch]
    return cache


def _cache_join_shape(past: Shaped, new: Shaped, lengths: Shaped, total: Shaped) -> Spec:
    _check_cache(past, new, lengths)
    (least,) = ints(total)
    shape = (*new.shape[:2], maximum(past.shape[2], least), new.shape[3])
    if shape[2] < new.shape[2]:
        raise ShapeError(f"a cache and new positions of {describe(shape, new.shape)} do not fit")
    return Spec(new.dtype, shape)


@operator("ms_dispatch::CacheJoin", shape=_cache_join_shape, operands=(2, 3))
def cache_join(past: Array, new: Array, lengths: Array, total: Array) -> Array:
    """Each sequence's past, its new positions, and zeros up to `total` or the past's size."""
    return _joined(past, new, lengths, int(_cache_join_shape(past, new, lengths, total).shape[2]))


@cache_join.native("any", layouts=ANY_LAYOUT)
def lower_cache_join(
    ctx: LoweringContext, past: Tensor, new: Tensor, lengths: Tensor, total: Tensor
) -> Tensor:
    return join_cache(ctx, past, new, lengths, *ints(total))


def _cached_attention_shape(
    q: Shaped,
    past_key: Shaped,
    past_value: Shaped,
    k: Shaped,
    v: Shaped,
    lengths: Shaped,
    bias: Shaped | None = None,
    sinks: Shaped | None = None,
    **attributes: Any,
) -> Spec:
    require_float(q)
    _check_cache(past_key, k, lengths)
    _check_cache(past_value, v, lengths)
    check_heads(q.shape, k.shape, v.shape)
    check_heads(q.shape, past_key.shape, past_value.shape)
    if k.shape[2] != q.shape[2]:
        raise ShapeError(f"queries and new keys of {describe(q.shape, k.shape)} differ in number")
    rows = tuple(q.shape[:3])
    if bias is not None and (not bias.ndim or broadcast_shapes(rows, bias.shape[:-1]) != rows):
        raise ShapeError(f"the bias and the queries, {describe(bias.shape, q.shape)}, do not fit")
    if sinks is not None and broadcast_shapes(rows[1:2], sinks.shape) != rows[1:2]:
        raise ShapeError(f"the sinks and the queries, {describe(sinks.shape, q.shape)}, do not fit")
    return Spec(q.dtype, (*rows, v.shape[3]))


@operator("ms_dispatch::CachedAttention", shape=_cached_attention_shape, operands=(1, 2, 3, 4, 5))
def cached_attention(
    q: Array,
    past_key: Array,
    past_value: Array,
    k: Array,
    v: Array,
    lengths: Array,
    bias: Array | None = None,
    sinks: Array | None = None,
    *,
    scale: float = 1.0,
    softcap: float = 0.0,
    left_window_size: int = UNBOUNDED,
) -> Array:
    """Causal attention of the new positions. A head's sink is one more score, with no value.

    Keys beyond the end of the bias are hidden.
    """
    spec = _cached_attention_shape(q, past_key, past_value, k, v, lengths, bias, sinks)
    heads, count = q.shape[1:3]
    size = past_key.shape[2] + count
    keys = np.arange(size if bias is None else min(size, bias.shape[-1]))
    k, v = (
        for_each_query_head(_joined(past, new, lengths, size)[:, :, : len(keys)], heads)
        for past, new in ((past_key, k), (past_value, v))
    )
    ends = lengths.reshape(-1, 1, 1, 1)
    behind = np.maximum(ends, count) - count + np.arange(count)[:, None] - keys
    is_seen = (keys < ends) & (behind >= 0)
    if left_window_size != UNBOUNDED:
        is_seen &= behind <= left_window_size
    with np.errstate(all="ignore"):
        scores = widened(q) @ k.swapaxes(2, 3) * scale
        if softcap > 0:
            scores = softcap * np.tanh(scores / softcap)
        if bias is not None:
            scores = scores + bias[..., : len(keys)]
        sink = -np.inf if sinks is None else sinks.reshape(-1, 1, 1)
        parts = np.broadcast_to(sink, (*scores.shape[:3], 1)), np.where(is_seen, scores, -np.inf)
        scores = np.concatenate(parts, axis=-1)
        weights = np.where((scores == -np.inf).all(-1, keepdims=True), 0, softmax(scores))
        return np.asarray(weights[..., 1:] @ v, spec.dtype)


def _has_native_caches(
    q: Shaped, past_key: Shaped, past_value: Shaped, *others: Any, **_: Any
) -> bool:
    return past_key.dtype == past_value.dtype and past_key.dtype in (np.float32, np.float16)


def _sizes(q: Shaped, past_key: Shaped, past_value: Shaped, *others: Any, **_: Any) -> Sizes:
    """The past is left out: it is open, and only makes tiles the better."""
    return q.shape[2], q.shape[2], q.shape[3], past_value.shape[3]


@attention_kernels(cached_attention, _sizes, when=_has_native_caches)
def lower_cached_attention(
    ctx: LoweringContext,
    q: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float = 0.0,
    left_window_size: int = UNBOUNDED,
) -> Tensor:
    y = ctx.output(0, HEADS_SECOND)
    q, past_key, past_value, k, v = (
        with_dense_rows(ctx, x) for x in (q, past_key, past_value, k, v)
    )
    bias = bias and mask_rows(ctx, bias, (*q.shape[:3], bias.shape[-1]))
    sinks = sinks and sinks.broadcast_to(q.shape[1:2])
    scoring = float(scale), max(float(softcap), 0.0), -math.inf
    params = (*scoring, 0, min(left_window_size, 2**40), 0, int(Undefined.ZERO_IF_BLIND))
    macs = math.prod(q.shape[:3]) * (past_key.shape[2] + q.shape[2]) * (q.shape[3] + v.shape[3])
    inputs = [q, past_key, past_value, None, bias, lengths, k, v, sinks]
    call_attention(ctx, "attention_f32", inputs, y, params, macs)
    return y
