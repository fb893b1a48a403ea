"""Two more forms that run on attention's kernel, whose weights are never subnormal."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes
from ms_dispatch.opdef.widening import require_float, widened
from ms_dispatch.operators.attention._heads import (
    UNBOUNDED,
    Sizes,
    Undefined,
    attention_kernels,
    call_attention,
    check_heads,
    emit_attention,
    mask_rows,
    order_like,
    softmax,
)
from ms_dispatch.operators.linalg.gemm import swap_last_axes, with_axis, with_dense_rows
from ms_dispatch.program import Tensor


def _params(scale: float) -> tuple[float, ...]:
    return float(scale), 0.0, -math.inf, 0, UNBOUNDED, UNBOUNDED, int(Undefined.STAYS_NAN)


def _windowed_shape(
    q: Shaped, k: Shaped, v: Shaped, mask: Shaped, bias: Shaped | None = None, **_: Any
) -> Spec:
    require_float(q)
    check_heads(q.shape, (*k.shape[:-2], *k.shape[:-3:-1]), v.shape)
    scores = (*q.shape[:3], v.shape[2])
    fits = q.shape[1] == k.shape[1] and mask.ndim == 4 and mask.shape[0] > 0
    fits = fits and scores[0] % mask.shape[0] == 0
    addends = mask.shape[1:], () if bias is None else bias.shape
    if not fits or broadcast_shapes(scores, *addends) != scores:
        raise ShapeError(f"the masks do not fit scores of {describe(scores)}")
    return Spec(q.dtype, (*q.shape[:3], v.shape[3]))


@operator("ms_dispatch::WindowedAttention", shape=_windowed_shape)
def windowed_attention(
    q: Array, k: Array, v: Array, mask: Array, bias: Array | None = None, *, scale: float = 1.0
) -> Array:
    """`softmax(q @ k * scale + bias + mask) @ v` on [images * windows, heads, ...], as in Swin.

    The first axis of `mask` has the windows of one image.
    """
    _windowed_shape(q, k, v, mask, bias)
    with np.errstate(all="ignore"):
        scores = (widened(q) @ widened(k) * scale).astype(q.dtype)
        scores = scores if bias is None else scores + bias
        scores = scores + mask[np.arange(len(q)) % len(mask)]
        return np.asarray(softmax(widened(scores)) @ widened(v), q.dtype)


def _windowed_sizes(q: Shaped, k: Shaped, v: Shaped, *masks: Any, **_: Any) -> Sizes:
    return q.shape[2], v.shape[2], q.shape[3], v.shape[3]


@attention_kernels(windowed_attention, _windowed_sizes)
def lower_windowed_attention(
    ctx: LoweringContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    y, scores = ctx.output(0, order_like(q)), (*q.shape[:3], v.shape[2])
    bias, mask = (
        bias and mask_rows(ctx, bias, scores),
        mask_rows(ctx, mask, (mask.shape[0], *scores[1:])),
    )
    inputs = [with_dense_rows(ctx, q), swap_last_axes(k), v, None, bias, *[None] * 4, mask]
    macs = math.prod(scores) * (q.shape[3] + v.shape[3])
    call_attention(ctx, "attention_f32", inputs, y, _params(scale), macs)
    return y


def _softmax_product_shape(scores: Shaped, v: Shaped) -> Spec:
    require_float(scores)
    *batch, _, keys = scores.shape if scores.ndim in (3, 4) else (0, -1)
    if tuple(v.shape[:-1]) != (*batch, keys):
        raise ShapeError(f"scores and values of {describe(scores.shape, v.shape)} do not fit")
    return Spec(scores.dtype, (*scores.shape[:-1], v.shape[-1]))


@operator("ms_dispatch::SoftmaxProduct", shape=_softmax_product_shape)
def softmax_product(scores: Array, v: Array) -> Array:
    """`softmax(scores) @ v`, for batches of one or two axes that are the same on both sides."""
    _softmax_product_shape(scores, v)
    with np.errstate(all="ignore"):
        return np.asarray(softmax(widened(scores)) @ widened(v), scores.dtype)


def _product_sizes(scores: Shaped, v: Shaped) -> Sizes:
    return scores.shape[-2], scores.shape[-1], 0, v.shape[-1]


@attention_kernels(softmax_product, _product_sizes)
def lower_softmax_product(ctx: LoweringContext, scores: Tensor, v: Tensor) -> Tensor:
    """As attention whose queries and keys are empty, and whose bias is the scores."""
    y = ctx.output(0, order_like(v))
    scores, v, heads = (x if x.ndim == 4 else with_axis(x, 0) for x in (scores, v, y))
    q, k = (x.view((*x.shape[:3], 0), (0, 0, 0, 1)) for x in (scores, v))
    emit_attention(ctx, (q, k, v), heads, (None, scores), None, _params(1.0))
    return y
