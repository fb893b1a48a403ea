"""Attention, and the op that written-out attention is fused into."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, describe, same
from ms_dispatch.lowering.caches import join_cache
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes
from ms_dispatch.opdef.widening import (
    at_least_float32,
    cast,
    is_half,
    require_float,
    widened,
)
from ms_dispatch.operators.attention._heads import (
    HEADS_SECOND,
    UNBOUNDED,
    Sizes,
    Undefined,
    attention_kernels,
    check_heads,
    emit_attention,
    for_each_query_head,
    order_like,
    softmax,
)
from ms_dispatch.operators.linalg.gemm import with_axis
from ms_dispatch.program import Tensor


@dataclass(frozen=True, kw_only=True, slots=True)
class _Options:
    """The attributes of Attention."""

    is_causal: int = 0
    kv_num_heads: int | None = None
    left_window_size: int = UNBOUNDED
    q_num_heads: int | None = None
    qk_matmul_output_mode: int = 0
    right_window_size: int = UNBOUNDED
    scale: float | None = None
    softcap: float = 0.0
    softmax_precision: int | None = None

    @property
    def window(self) -> tuple[int, int]:
        """How many earlier and later keys a query sees."""
        sizes = self.left_window_size, 0 if self.is_causal else self.right_window_size
        if min(sizes) < UNBOUNDED:
            raise ShapeError(f"a window size must be at least -1, not {min(sizes)}")
        return min(sizes[0], 2**40), min(sizes[1], 2**40)

    def factor(self, depth: Dim) -> float:
        return 1 / math.sqrt(max(int(depth), 1)) if self.scale is None else float(self.scale)

    def split(self, q: Shaped, k: Any, v: Any, reshape: Callable[[Any, Shape], Any]) -> list[Any]:
        """The three as [batch, heads, positions, width]. `reshape` also swaps the middle axes."""
        if q.ndim != 3:
            return [q, k, v]
        results = []
        for x, heads in zip((q, k, v), (self.q_num_heads, *[self.kv_num_heads] * 2), strict=True):
            if not heads or heads < 0 or x.ndim != 3 or x.shape[2] % heads != 0:
                raise ShapeError(f"the shape {describe(x.shape)} does not split into {heads} heads")
            results.append(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)))
        return results


def _attention_shape(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    attn_mask: Shaped | None = None,
    past_key: Shaped | None = None,
    past_value: Shaped | None = None,
    nonpad_kv_seqlen: Shaped | None = None,
    *,
    num_outputs: int = 1,
    **attributes: Any,
) -> tuple[Spec, ...]:
    require_float(q)
    is_joined = q.ndim == 3
    q, k, v = _Options(**attributes).split(
        q, k, v, lambda x, shape: Spec(x.dtype, [shape[axis] for axis in HEADS_SECOND])
    )
    check_heads(q.shape, k.shape, v.shape)
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or nonpad_kv_seqlen is not None:
            raise InputError("past_key and past_value go together, and without nonpad_kv_seqlen")
        check_heads(q.shape, past_key.shape, past_value.shape)
        if (past_value.shape[1], past_value.shape[3]) != (v.shape[1], v.shape[3]):
            raise ShapeError(f"the values {describe(past_value.shape, v.shape)} cannot be joined")
        keys = keys + past_key.shape[2]
    if attn_mask is not None:
        *rows, covered = attn_mask.shape or (keys,)
        if covered > keys or broadcast_shapes(q.shape[:3], rows) != tuple(q.shape[:3]):
            shapes = describe(attn_mask.shape, (batch, heads, queries, keys))
            raise ShapeError(f"the shapes of the mask and the scores, {shapes}, do not fit")
    if nonpad_kv_seqlen is not None and (
        nonpad_kv_seqlen.dtype != np.int64 or tuple(nonpad_kv_seqlen.shape) != (batch,)
    ):
        raise ShapeError(f"nonpad_kv_seqlen must be int64 of shape {describe((batch,))}")
    width = v.shape[3]
    y = (batch, queries, heads * width) if is_joined else (batch, heads, queries, width)
    present = [Spec(x.dtype, (*x.shape[:2], keys, x.shape[3])) for x in (k, v)]
    return (Spec(q.dtype, y), *present, Spec(q.dtype, (*q.shape[:3], keys)))[:num_outputs]


def _additive(mask: Array, keys: int) -> Array:
    """A mask as numbers to add, with minus infinity for the keys beyond its end."""
    bias = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
    if not bias.ndim:
        return bias
    padding = [(0, 0)] * (bias.ndim - 1) + [(0, keys - bias.shape[-1])]
    return np.pad(bias, padding, constant_values=-np.inf)


def _visible(options: _Options, scores: Array, past: int, lengths: Array | None) -> Array:
    """Which keys each query sees by their positions."""
    queries, keys = np.arange(scores.shape[2])[:, None], np.arange(scores.shape[3])
    visible, positions = np.ones(scores.shape[2:], bool), queries + past
    if lengths is not None:
        lengths = lengths[:, None, None, None]
        visible, positions = visible & (keys < lengths), queries + lengths - len(queries)
    left, right = options.window
    if left != UNBOUNDED:
        visible = visible & (keys >= positions - left)
    if right != UNBOUNDED:
        visible = visible & (keys <= positions + right)
    return visible


@operator("Attention", shape=_attention_shape, operands=(3, 6))
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    num_outputs: int = 1,
    **attributes: Any,
) -> Any:
    """Scaled dot-product attention; then all keys, all values and the scores, on request."""
    inputs = (q, k, v, attn_mask, past_key, past_value, nonpad_kv_seqlen)
    (spec,), options = _attention_shape(*inputs, **attributes), _Options(**attributes)
    q, k, v = options.split(q, k, v, lambda x, shape: x.reshape(shape).transpose(HEADS_SECOND))
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], axis=2), np.concatenate([past_value, v], axis=2)
    with np.errstate(all="ignore"):
        raw = widened(q) @ for_each_query_head(k, q.shape[1]).swapaxes(2, 3)
        raw = capped = raw * options.factor(q.shape[3])
        if options.softcap > 0:
            capped = options.softcap * np.tanh(raw / options.softcap)
        masked = capped if attn_mask is None else capped + _additive(attn_mask, k.shape[2])
        masked = np.where(_visible(options, raw, past, nonpad_kv_seqlen), masked, -np.inf)
        weights = np.where((masked == -np.inf).all(-1, keepdims=True), 0, softmax(masked))
        y = weights @ for_each_query_head(v, q.shape[1])
        y = (y.transpose(HEADS_SECOND).reshape(spec.shape) if spec.ndim == 3 else y).astype(q.dtype)
        scores = (raw, capped, masked, weights)[options.qk_matmul_output_mode].astype(q.dtype)
    return (y, k, v, scores)[:num_outputs] if num_outputs > 1 else y


@attention.upgrade(before=24)
def _attention_23(g: Builder, *inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
    """Here a mask that is one key wide broadcasts, rather than hiding the other keys."""
    q, k, v, *optional = inputs
    mask, past_key, past_value = (*optional, None, None, None)[:3]
    if mask is not None and mask.spec.shape[-1:] == (1,):
        keys = k.spec.shape[-2] + (past_key.spec.shape[2] if past_key else 0)
        mask = g.add("Expand", mask, [keys])
    return g.add(
        "Attention", q, k, v, mask, past_key, past_value, num_outputs=num_outputs, **attributes
    )


@attention.expansion
def _attention_in_float32(g: Builder, *inputs: Any, **attributes: Any) -> Any:
    q, k, v = inputs[:3]
    if not any(x and is_half(x.spec.dtype) for x in inputs):
        return None
    results = g.add("Attention", *(x and at_least_float32(g, x) for x in inputs), **attributes)
    pairs = zip(results if isinstance(results, tuple) else [results], (q, k, v, q), strict=False)
    return tuple(cast(g, result, like.spec.dtype) for result, like in pairs)


def _is_native(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    attn_mask: Shaped | None = None,
    *others: Any,
    num_outputs: int = 1,
    **_: Any,
) -> bool:
    """The kernel never holds all the scores, so it cannot give them."""
    return num_outputs < 4 and (attn_mask is None or attn_mask.dtype in (bool, np.float32))


def _sizes(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *others: Any,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    **_: Any,
) -> Sizes:
    """A past is left out: it is open, and only makes tiles the better."""
    of_queries, of_values = (q_num_heads, kv_num_heads) if q.ndim == 3 else (1, 1)
    return q.shape[-2], k.shape[-2], q.shape[-1] // of_queries, v.shape[-1] // of_values


@attention_kernels(attention, _sizes, when=_is_native)
def lower_attention(
    ctx: LoweringContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    num_outputs: int = 1,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    options, is_joined = _Options(**attributes), q.ndim == 3
    q, k, v = options.split(q, k, v, lambda x, to: ctx.reshape(x, to).transposed(HEADS_SECOND))
    if past_key and past_value:
        k, v = join_cache(ctx, past_key, k), join_cache(ctx, past_value, v)
    order = HEADS_SECOND if is_joined else order_like(q)
    y = ctx.allocate(q.dtype, (*q.shape[:3], v.shape[3]), order)
    covered = attn_mask.shape[-1] if attn_mask and attn_mask.ndim else k.shape[2]
    operands = q, k.sliced(2, 0, covered), v.sliced(2, 0, covered)
    masks = (attn_mask, None) if attn_mask and attn_mask.dtype == bool else (None, attn_mask)
    scoring = options.factor(q.shape[3]), max(float(options.softcap), 0.0), -math.inf
    past = past_key.shape[2] if past_key else 0
    params = (*scoring, past, *options.window, int(Undefined.ZERO_IF_BLIND))
    emit_attention(ctx, operands, y, masks, nonpad_kv_seqlen, params)
    return ctx.reshape(y.transposed(HEADS_SECOND), ctx.specs[0].shape) if is_joined else y, k, v


def _fused_attention_shape(
    q: Spec, k: Spec, v: Spec, *masks: Any, group: int = 1, **attributes: Any
) -> Spec:
    shared = [x.shape[:-2] if group == 1 else (x.shape[0], x.shape[1] * group) for x in (k, v)]
    batch = broadcast_shapes(q.shape[:-2], *shared)
    return Spec(q.dtype, (*batch, q.shape[-2], v.shape[-1]))


@operator("ms_dispatch::FusedAttention", shape=_fused_attention_shape, operands=(3,))
def fused_attention(
    q: Array,
    k: Array,
    v: Array,
    keep: Array | None = None,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    fill: float = -math.inf,
    zeroes_nan: bool = False,
    group: int = 1,
) -> Array:
    """`softmax(where(keep, q @ k * scale, fill) + bias) @ v`, at ranks up to 4.

    At rank 4, each head of `k` and `v` may serve a `group` of successive heads.
    """
    if group != 1:
        k, v = np.repeat(k, group, axis=1), np.repeat(v, group, axis=1)
    with np.errstate(all="ignore"):
        scores = (widened(q) @ widened(k) * scale).astype(q.dtype)
        if keep is not None:
            scores = np.where(keep, scores, fill)
        weights = softmax(widened(scores if bias is None else scores + bias))
        if zeroes_nan:
            weights = np.where(np.isnan(weights), 0, weights)
        return np.asarray(weights @ widened(v), q.dtype)


def _fused_sizes(q: Shaped, k: Shaped, v: Shaped, *masks: Any, **_: Any) -> Sizes:
    return q.shape[-2], k.shape[-1], q.shape[-1], v.shape[-1]


@attention_kernels(fused_attention, _fused_sizes)
def lower_fused_attention(
    ctx: LoweringContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    fill: float = -math.inf,
    zeroes_nan: bool = False,
    group: int = 1,
) -> Tensor:
    batch = ctx.specs[0].shape[:-2]
    y = heads = ctx.output(0, order_like(q.broadcast_to((*batch, *q.shape[-2:]))))
    while heads.ndim < 4:
        heads = with_axis(heads, 0)
    q = q.broadcast_to((*heads.shape[:2], *q.shape[-2:]))
    is_shared = all(x.ndim < 3 or same(x.shape[-3], 1) for x in (k, v))
    shared = heads.shape[0], 1 if is_shared else heads.shape[1] // group
    k, v = (x.broadcast_to((*shared, *x.shape[-2:])) for x in (k, v))
    undefined = Undefined.ZERO if zeroes_nan else Undefined.STAYS_NAN
    params = (float(scale), 0.0, float(fill), 0, UNBOUNDED, UNBOUNDED, int(undefined))
    emit_attention(ctx, (q, k.transposed((0, 1, 3, 2)), v), heads, (keep, bias), None, params)
    return y
