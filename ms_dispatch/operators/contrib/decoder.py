"""The com.microsoft ops that onnxruntime's tools write into a language model's decoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Dim, describe
from ms_dispatch.opdef.rules import ints
from ms_dispatch.opdef.widening import is_half
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    by_head,
    cast_to,
    composite,
    described,
    heads_joined,
    int64s,
    number_like,
    positions_up_to,
    refuse_any,
)

#: The inputs of GroupQueryAttention after `head_sink`, none of which is supported.
_EXTRAS = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
#: Attributes that mean nothing without the norms' weights.
_NORM_EPSILONS = ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")


def _rotated(
    add: Add,
    x: Operand,
    cos: Operand | None,
    sin: Operand | None,
    positions: Operand,
    **attributes: Any,
) -> Any:
    """Turns as many of each head's features as the caches have angles for."""
    if cos is None or sin is None or described(cos).ndim != 2:
        raise ShapeError("cos_cache and sin_cache must be matrices")
    width = 2 * int(described(cos).shape[1])
    return add("RotaryEmbedding", x, cos, sin, positions, rotary_embedding_dim=width, **attributes)


def _counted_from(add: Add, starts: Operand, count: Dim) -> Any:
    """A row of `count` successive positions for each of the starts."""
    return add("Add", add("Reshape", starts, int64s(-1, 1)), positions_up_to(add, count))


def _counted_on_in_prompt(add: Add, places: Operand, count: Dim, total: Dim) -> Any:
    """A first prompt counts on from the first position alone. The plan serves later steps too."""
    first = add("Gather", add("Reshape", places, int64s(-1)), int64s(0))
    counted = _counted_from(add, first, count)
    if tuple(described(places).shape[-1:]) != (count,) and count == total:
        return counted
    return add("Where", add("Equal", [count], [total]), counted, places)


def _narrowed(add: Add, cache: Operand, width: int) -> Any:
    """A cache that is wider than its rows of angles, which onnxruntime reads as lying densely."""
    rows = described(cache).shape[0]
    angles = add("Slice", add("Reshape", cache, int64s(-1)), int64s(0), [rows * width])
    return add("Reshape", angles, [rows, width])


@composite("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    add: Add,
    x: Operand,
    position_ids: Operand,
    cos_cache: Operand,
    sin_cache: Operand,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Any:
    """As ONNX's own op, but a single position may stand for the first of each sequence."""
    refuse_any(is_packed_batching=is_packed_batching, scale=int(scale != 1))
    shape, cache = described(x).shape, described(cos_cache).shape
    if len(shape) not in (3, 4) or len(cache) != 2 or cache[1] == 0:
        raise ShapeError(f"the input and the cache cannot have the shapes {describe(shape, cache)}")
    if 0 < rotary_embedding_dim < 2 * cache[1]:
        cos_cache, sin_cache = (
            _narrowed(add, angles, rotary_embedding_dim // 2) for angles in (cos_cache, sin_cache)
        )
    if described(position_ids).ndim < 2:
        position_ids = _counted_from(add, add("Reshape", position_ids, int64s(1)), shape[-2])
    return add(
        "RotaryEmbedding",
        *(x, cos_cache, sin_cache, position_ids),
        interleaved=interleaved,
        num_heads=num_heads or int(shape[-1]) // (2 * int(cache[1])),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _unpacked(add: Add, packed: Operand, heads: int, kv_heads: int) -> Any:
    """The queries, keys and values that lie side by side in each row."""
    joined = by_head(add, packed, heads + 2 * kv_heads)
    return add("Split", joined, int64s(heads, kv_heads, kv_heads), axis=1, num_outputs=3)


def _attend(
    add: Add, q: Operand, cache: Sequence[Any], lengths: Operand, *scores: Any, **attributes: Any
) -> Any:
    """CachedAttention. Its kernel takes float32, and the keys and values as float16 too."""
    dtype = described(q).dtype
    if not is_half(dtype):
        return add("ms_dispatch::CachedAttention", q, *cache, lengths, *scores, **attributes)
    q = cast_to(add, q, np.float32)
    wide = [None if x is None else cast_to(add, x, np.float32) for x in scores]
    if dtype != np.float16:
        cache = [cast_to(add, x, np.float32) for x in cache]
    return cast_to(add, _attend(add, q, cache, lengths, *wide, **attributes), dtype)


@composite("com.microsoft::GroupQueryAttention")
def group_query_attention(
    add: Add,
    q: Operand,
    k: Operand | None,
    v: Operand | None,
    past_key: Operand,
    past_value: Operand,
    seqlens_k: Operand,
    total_sequence_length: Operand,
    cos_cache: Operand | None = None,
    sin_cache: Operand | None = None,
    position_ids: Operand | None = None,
    attention_bias: Operand | None = None,
    head_sink: Operand | None = None,
    *extras: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    **others: Any,
) -> Any:
    """Causal attention over a cache, in which `seqlens_k` is each sequence's last position."""
    refuse_any(**dict(zip(_EXTRAS, extras, strict=False)))
    refuse_any(**{name: value for name, value in others.items() if name not in _NORM_EPSILONS})
    refuse_any(k_quant_type=int(k_quant_type != "NONE"), v_quant_type=int(v_quant_type != "NONE"))
    if not causal or local_window_size == 0:
        raise UnsupportedError("neither causal nor local_window_size may be 0")
    if k is None or v is None:
        q, k, v = _unpacked(add, q, num_heads, kv_num_heads)
    else:
        q = by_head(add, q, num_heads)
        k, v = by_head(add, k, kv_num_heads), by_head(add, v, kv_num_heads)
    count, (total,) = described(q).shape[2], ints(described(total_sequence_length))

    # A prompt that is padded on the right has fewer tokens than there are queries.
    lengths = add("Add", cast_to(add, add("Reshape", seqlens_k, int64s(-1)), np.int64), int64s(1))
    if do_rotary:
        places = position_ids
        if places is None:
            places = _counted_from(add, add("Sub", add("Max", lengths, [count]), [count]), count)
        else:
            places = _counted_on_in_prompt(add, places, count, total)
        angles = cos_cache, sin_cache, places
        q, k = (_rotated(add, x, *angles, interleaved=rotary_interleaved) for x in (q, k))
    pasts = [
        add("Slice", x, int64s(0), int64s(0), int64s(2)) if past is None else past
        for past, x in ((past_key, k), (past_value, v))
    ]
    if head_sink is None and smooth_softmax == 1:
        head_sink = number_like(q, 0)
    if attention_bias is not None and described(attention_bias).shape[-1:] != (total,):
        attention_bias = add("Expand", attention_bias, [total])
    presents = [
        add("ms_dispatch::CacheJoin", past, x, lengths, [total])
        for past, x in zip(pasts, (k, v), strict=True)
    ]
    y = _attend(
        add,
        *(q, [*pasts, k, v], lengths, attention_bias, head_sink),
        scale=scale or 1 / math.sqrt(max(int(described(q).shape[3]), 1)),
        softcap=softcap,
        left_window_size=max(local_window_size - 1, -1),
    )
    return heads_joined(add, y), *presents
