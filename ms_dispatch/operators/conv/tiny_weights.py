"""Restates filters whose weights have decayed so far that multiplying by them is slow.

An x86 core may take a hundred times as long over a subnormal number. While no input is above
INPUT_LIMIT, a weight that cannot move its filter's bias by a rounding can be left out, and a filter
can be scaled up by a power of two, which its epilogue takes off again, without overflow.
"""

from __future__ import annotations

import numpy as np

from ms_dispatch.graph import Array, Constant
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor

#: Below this, a weight's product with an ordinary input may be subnormal.
TINY = 2.0**-99
INPUT_LIMIT = 2.0**40
#: The share of a bias that is lost in its rounding.
_ROUNDING = 2.0**-26
#: The power of two that takes the smallest subnormal well above TINY.
_LIFT = 64
_LARGEST_SUM = 2.0**120
_SMALLEST_NORMAL = 2.0**-126
#: The elements scanned at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 15


def is_tiny(numbers: Array) -> Array:
    return np.logical_and(np.abs(numbers) < TINY, numbers != 0)


def holds_tiny(weights: Constant | None) -> bool:
    if weights is None or weights.dtype != np.float32:
        return False

    def scan() -> bool:
        flat = weights.array.reshape(-1)
        chunks = (flat[at : at + _CHUNK] for at in range(0, flat.size, _CHUNK))
        return any(np.abs(chunk).min() < TINY and is_tiny(chunk).any() for chunk in chunks)

    return weights.derive("holds tiny weights", scan)


def without_tiny_weights(
    ctx: LoweringContext, filters: Tensor, scale: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None] | None:
    """Filters and a scale that give the same results up to INPUT_LIMIT. None where those serve."""
    if not filters.is_constant or not holds_tiny(filters.buffer.constant) or filters.size == 0:
        return None
    count = int(filters.shape[0])
    scales = np.ones(count, np.float32) if scale is None else scale.value
    biases = None if bias is None else bias.value
    if scales is None:
        return None
    if biases is None:
        biases = np.zeros(count, np.float32)

    def pruned(weights: Array) -> Array:
        rows = weights.reshape(count, -1)
        with np.errstate(all="ignore"):
            reach = np.abs(scales, dtype=np.float64) * rows.shape[1] * INPUT_LIMIT
            negligible = np.abs(biases) / reach * _ROUNDING
        return np.where(np.abs(rows) < negligible[:, None], np.float32(0), rows)

    def restated(weights: Array) -> Array:
        return np.ldexp(pruned(weights), lifts[:, None]).reshape(weights.shape)

    key = scales.tobytes(), biases.tobytes()
    lifts = np.asarray(
        ctx.derive(filters, ("lifts", key), lambda w: _lifts(pruned(w), scales)).value
    )
    if lifts.any():
        scale = ctx.derive(filters, ("scales", key), lambda _: np.ldexp(scales, -lifts))
    return ctx.derive(filters, ("without tiny weights", key), restated), scale


def _lifts(rows: Array, scales: Array) -> Array:
    """The power of two for each filter: as far as its sums stay finite, and its scale normal."""
    with np.errstate(all="ignore"):
        above = _LARGEST_SUM / INPUT_LIMIT / np.abs(rows).sum(1, dtype=np.float64)
        below = np.abs(scales, dtype=np.float64) / _SMALLEST_NORMAL
        room = np.floor(np.log2(np.minimum(above, np.where(scales == 0, np.inf, below))))
    return np.where(is_tiny(rows).any(1) & (room > 0), np.minimum(room, _LIFT), 0).astype(np.int32)
