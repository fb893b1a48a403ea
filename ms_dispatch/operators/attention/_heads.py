"""What the ops of attention share. Their tensors are [batch, heads, positions, width]."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, describe, same
from ms_dispatch.lowering.bfloat import MIN_ROWS, SPLITS, Split
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.widening import widened
from ms_dispatch.operators.linalg.gemm import with_dense_rows
from ms_dispatch.program import Tensor

#: Swaps heads and positions.
HEADS_SECOND = (0, 2, 1, 3)
#: The size of a window that has no end.
UNBOUNDED = -1
#: How many queries and keys a head has, the depth of both, and the width of a value.
Sizes = tuple[Dim, Dim, Dim, Dim]


class Undefined(enum.IntEnum):
    """What becomes of weights that are NaN. Numbered as in attention_job.h."""

    STAYS_NAN = 0
    ZERO_IF_BLIND = 1
    ZERO = 2


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def for_each_query_head(x: Array, heads: int) -> Array:
    """Keys or values in float64, with each head repeated for the query heads that share it."""
    return np.repeat(widened(x), heads // max(x.shape[1], 1), axis=1)


def check_heads(q: Shape, k: Shape, v: Shape) -> None:
    fits = len(q) == len(k) == len(v) == 4 and k[:3] == v[:3] and (q[0], q[3]) == (k[0], k[3])
    if not fits or k[1] == 0 or q[1] % k[1] != 0:
        raise ShapeError(f"queries, keys and values of {describe(q, k, v)} do not fit together")


def emit_attention(
    ctx: LoweringContext,
    operands: tuple[Tensor, Tensor, Tensor],
    y: Tensor,
    masks: tuple[Tensor | None, Tensor | None],
    lengths: Tensor | None,
    params: tuple[Dim | float, ...],
) -> None:
    """Calls the kernel, with masks that broadcast to the scores."""
    q, k, v = operands
    scores = (*y.shape[:3], k.shape[2])
    inputs = [with_dense_rows(ctx, q), k, v, *(x and mask_rows(ctx, x, scores) for x in masks)]
    macs = math.prod(scores) * (q.shape[3] + y.shape[3])
    call_attention(ctx, "attention_f32", [*inputs, lengths], y, params, macs)


def call_attention(
    ctx: LoweringContext,
    kernel: str,
    inputs: Sequence[Tensor | None],
    y: Tensor,
    params: tuple[Dim | float, ...],
    macs: Dim,
) -> None:
    """Calls a kernel of attention.c, in its build for AMX if such a kernel was picked."""
    if ctx.pieces:
        ctx.call(kernel, inputs, [y], (*params, ctx.pieces), macs=macs, extension="amx")
    else:
        ctx.call(kernel, inputs, [y], params, macs=macs)


def attention_kernels(
    op: Operator, sizes: Callable[..., Sizes], when: Callable[..., bool] | None = None
) -> Callable[[Callable[..., object]], None]:
    """Registers a lowering for float32 and for bfloat16. `sizes` takes the op's arguments."""

    def cost(split: Split, level: str, /, *inputs: object, **attributes: object) -> float:
        queries, keys, depth, width = sizes(*inputs, **attributes)
        if queries < MIN_ROWS:
            return math.inf
        mixing = split.cost(keys, width)
        return mixing if same(depth, 0) else (split.cost(depth, keys) + mixing) / 2

    def register(lower: Callable[..., object]) -> None:
        native = partial(op.native, "float32", layouts=ANY_LAYOUT, when=when)
        native(cost=lambda *_, **__: 1.0)(lower)
        stem = lower.__name__.removeprefix("lower_")
        for split in SPLITS:
            native(name=f"{stem}_{split.name}", cost=partial(cost, split), split=split)(lower)

    return register


def mask_rows(ctx: LoweringContext, mask: Tensor, scores: Shape) -> Tensor:
    """The mask with a contiguous row for each row of scores."""
    rows = with_dense_rows(ctx, mask.broadcast_to((*mask.shape[:-1], scores[3])))
    return rows.broadcast_to(scores)


def order_like(queries: Tensor) -> tuple[int, ...]:
    """Heads that were split off the last axis lie so that joining them again costs nothing."""
    last = queries.ndim - 1
    return (*(axis for axis in queries.order if axis != last), last)
