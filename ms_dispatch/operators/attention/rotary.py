"""RotaryEmbedding."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Shape, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes
from ms_dispatch.opdef.widening import (
    require_float,
    widen_half_inputs,
    widened,
)
from ms_dispatch.operators.attention._heads import HEADS_SECOND
from ms_dispatch.operators.linalg.gemm import with_dense_rows
from ms_dispatch.program import Tensor


def _by_position(shape: Shape, num_heads: int | None) -> Shape:
    """The input's shape as [batch, positions, heads, width]."""
    if len(shape) == 4:
        return tuple(shape[axis] for axis in HEADS_SECOND)
    if len(shape) != 3 or not num_heads or num_heads < 0 or shape[2] % num_heads != 0:
        raise ShapeError(f"the shape {describe(shape)} does not split into {num_heads} heads")
    return (*shape[:2], num_heads, shape[2] // num_heads)


def _rotary_shape(
    x: Shaped,
    cos_cache: Shaped,
    sin_cache: Shaped,
    position_ids: Shaped | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Spec:
    require_float(x)
    *tokens, _, width = _by_position(x.shape, num_heads)
    rotated, cache = rotary_embedding_dim or width, tuple(cos_cache.shape)
    if len(cache) != (3 if position_ids is None else 2) or cache != tuple(sin_cache.shape):
        raise ShapeError(f"the caches cannot have the shapes {describe(cache, sin_cache.shape)}")
    if rotated > width or 2 * cache[-1] != rotated:
        raise ShapeError(f"a cache of {describe(cache)} cannot rotate {describe((rotated, width))}")
    if position_ids is not None and position_ids.dtype != np.int64:
        raise InputError(f"position_ids must be int64, not {position_ids.dtype}")
    given = cache[:2] if position_ids is None else tuple(position_ids.shape)
    if broadcast_shapes(tokens, given) != tuple(tokens):
        raise ShapeError(f"the positions and the tokens differ in shape: {describe(given, tokens)}")
    return Spec(x.dtype, x.shape)


@operator("RotaryEmbedding", shape=_rotary_shape, operands=(3,))
def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    """Turns pairs of each head's features by the angles of their token's position."""
    sizes = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    _rotary_shape(x, cos_cache, sin_cache, position_ids, **sizes)  # type: ignore[arg-type]
    if position_ids is not None:
        if ((position_ids < 0) | (position_ids >= len(cos_cache))).any():
            raise InputError("a position lies outside the caches")
        cos_cache, sin_cache = cos_cache[position_ids], sin_cache[position_ids]
    cos, sin = widened(cos_cache)[..., None, :], widened(sin_cache)[..., None, :]
    y, half = x.copy(), cos.shape[-1]
    shape: Any = _by_position(x.shape, num_heads)
    heads = y.transpose(HEADS_SECOND) if x.ndim == 4 else y.reshape(shape)
    rotated = heads[..., : 2 * half]
    pair = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else np.split(rotated, 2, axis=-1)
    first, second = (part.astype(np.float64) for part in pair)
    with np.errstate(all="ignore"):
        pair[0][...], pair[1][...] = first * cos - second * sin, first * sin + second * cos
    return y


widen_half_inputs(rotary_embedding)


@rotary_embedding.native("float32", layouts=ANY_LAYOUT)
def lower_rotary_embedding(
    ctx: LoweringContext,
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    shape, last = _by_position(x.shape, num_heads), x.ndim - 1
    y = ctx.output(0, (*(axis for axis in x.order if axis != last), last) if x.ndim == 4 else None)
    source, result = (
        each.transposed(HEADS_SECOND) if x.ndim == 4 else ctx.reshape(each, shape)
        for each in (with_dense_rows(ctx, x), y)
    )
    caches = [with_dense_rows(ctx, cache) for cache in (cos_cache, sin_cache)]
    if position_ids is None:
        caches = [cache.broadcast_to((*shape[:2], cache.shape[2])) for cache in caches]
    positions = position_ids and position_ids.broadcast_to(shape[:2])
    ctx.call("rotary_f32", [source, *caches, positions], [result], (int(bool(interleaved)),))
    return y
