"""Adds positions to a decoder's keys or values, in a task that a stream can do in place."""

from __future__ import annotations

from ms_dispatch.graph import Dim, maximum, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor


def join_cache(
    ctx: LoweringContext, past: Tensor, new: Tensor, lengths: Tensor | None = None, total: Dim = 0
) -> Tensor:
    """`past` and then `new`, which are [batch, heads, positions, width].

    With `lengths`, each sequence ends there, and zeros fill it up to at least `total` positions.
    """
    past, new = (x if same(x.strides[3], 1) else ctx.dense(x) for x in (past, new))
    length = past.shape[2] + new.shape[2] if lengths is None else maximum(past.shape[2], total)
    cache = ctx.allocate(new.dtype, (*new.shape[:2], length, new.shape[3]))
    ctx.call("cache_join", [past, new, lengths], [cache], (total,))
    return cache
