"""Attention without a cache, as two products round a softmax."""

from __future__ import annotations

from math import inf, sqrt

import numpy as np

from ms_dispatch.codegen.targets.portable.indexing import diagonals
from ms_dispatch.codegen.targets.portable.lowering import coder, compute
from ms_dispatch.codegen.targets.portable.products import emit_product
from ms_dispatch.graph import Dim, Spec
from ms_dispatch.graph.formulas import Term, cast, divide, exp, reduce_rows, spread, tanh, where
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.linalg.gemm import swap_last_axes
from ms_dispatch.program import Tensor

_PLAIN_ATTRIBUTES = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softcap"}


def _is_plain(
    q: Spec, k: Spec, v: Spec, mask: Spec | None = None, *cache: Spec | None, **attributes: float
) -> bool:
    covers_keys = mask is None or mask.shape[-1:] in ((), k.shape[-2:-1])
    is_single = k.dtype == v.dtype == np.float32 and attributes.pop("num_outputs", 1) == 1
    return covers_keys and is_single and not any(cache) and attributes.keys() <= _PLAIN_ATTRIBUTES


def _by_heads(ctx: LoweringContext, x: Tensor, groups: Dim, heads: Dim) -> Tensor:
    """[batch, group, head within the group, position, width]."""
    if x.ndim == 4:
        return ctx.reshape(x, (x.shape[0], groups, heads // groups, *x.shape[2:]))
    split = ctx.reshape(x, (*x.shape[:2], groups, heads // groups, x.shape[2] // heads))
    return split.transposed((0, 2, 3, 1, 4))


@coder("Attention", "float32", when=_is_plain)
def lower_attention(
    ctx: LoweringContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *cache: None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    num_outputs: int = 1,
) -> Tensor:
    def weigh(score: Term, allowed: Term | None, ahead: Term | None) -> Term:
        score = tanh(divide(score, softcap)) * softcap if softcap > 0 else score
        if allowed is not None and allowed.dtype == np.bool_:
            score = where(allowed, score, -inf)
        elif allowed is not None:
            score = score + cast(allowed, np.float32)
        score = score if ahead is None else where(ahead > 0, -inf, score)
        peak = reduce_rows("max", score)
        powers = exp(score - spread(peak))
        # A query that may see no key gives zeros.
        return where(spread(peak) == -inf, 0, divide(powers, spread(reduce_rows("sum", powers))))

    y = ctx.output()
    heads, groups = (q.shape[1], k.shape[1]) if q.ndim == 4 else (q_num_heads, kv_num_heads)
    q, into = (_by_heads(ctx, x, groups, heads) for x in (q, y))
    k, v = (_by_heads(ctx, x, groups, groups) for x in (k, v))
    scores = ctx.allocate(np.float32, (*q.shape[:4], k.shape[3]))
    factor = 1 / sqrt(max(1, int(q.shape[4]))) if scale is None else scale
    emit_product(ctx, q, swap_last_axes(k), scores, alpha=factor)
    if mask is not None:
        mask = mask.broadcast_to((q.shape[0], heads, *scores.shape[3:]))
        mask = _by_heads(ctx, mask, groups, heads)
    ahead = diagonals(ctx, *scores.shape[3:]) if is_causal else None
    emit_product(ctx, compute(ctx, weigh, scores, mask, ahead)[0], v, into)
    return y
