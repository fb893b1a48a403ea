"""Finds the 1x1 layers in which pruning or weight decay has left most channels or filters idle."""

from __future__ import annotations

import numpy as np

from ms_dispatch.graph import Array, Constant
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor
from ms_dispatch.storage import pack

#: Weights below this are likely to become zeros in `without_tiny_weights`.
_FAINT = 2.0**-80
#: The share of the weights that may be live.
_MOST_LIVE = 0.5
#: A look at so many weights dismisses ordinary filters.
_SAMPLES = 61


def suits(filters: Constant, is_transposed: bool) -> bool:
    def judge() -> bool:
        weights = filters.array.reshape(filters.shape[0], -1)
        samples = weights.flat[:: weights.size // _SAMPLES + 1]
        is_suspect = np.count_nonzero(np.abs(samples) < _FAINT) > len(samples) // 4
        return bool(is_suspect) and _is_mostly_idle(~(np.abs(weights) < _FAINT))

    return 0 not in filters.shape and filters.derive("is mostly idle", judge)


def live_parts(ctx: LoweringContext, filters: Tensor) -> list[Tensor] | None:
    """Panels of the live weights, and their channels and filters. None unless those are few."""
    if not filters.is_constant:
        return None
    is_idle = ctx.derive(filters, "is idle", lambda w: np.array(_is_mostly_idle(_matrix(w) != 0)))
    if not is_idle.value:
        return None
    return [
        ctx.derive(filters, "live panels", _live_panels),
        ctx.derive(filters, "live channels", lambda w: _live(_matrix(w) != 0, 0)),
        ctx.derive(filters, "live filters", lambda w: _live(_matrix(w) != 0, 1)),
    ]


def _matrix(filters: Array) -> Array:
    return filters.reshape(filters.shape[:2])


def _live(is_used: Array, across: int) -> Array:
    """The first always counts, as the kernel needs."""
    is_live = np.array(is_used.any(across))
    is_live[0] = True
    return np.flatnonzero(is_live).astype(np.int64)


def _is_mostly_idle(is_used: Array) -> bool:
    return len(_live(is_used, 0)) * len(_live(is_used, 1)) <= _MOST_LIVE * is_used.size


def _live_panels(filters: Array) -> Array:
    weights = _matrix(filters)
    live = np.ix_(_live(weights != 0, 1), _live(weights != 0, 0))
    return pack(weights[live].T, "panels").data
