"""Whether padded positions drop out where a node sums or normalises over the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from ms_dispatch.fusion.padding import intervals
from ms_dispatch.fusion.padding.attention import Attention
from ms_dispatch.fusion.padding.facts import Cell
from ms_dispatch.fusion.padding.intervals import SLACK, UNIT, UNKNOWN, ZERO, Interval, hull, within
from ms_dispatch.fusion.subgraph import spec_of

#: A score so far below another has a weight of exactly 0 in float32.
_VANISHING_GAP = {2: 110, 4: 110, 8: 750}

Cells = Sequence[Cell | None]


class Terms(NamedTuple):
    """A node's inputs for one element of its result, along the axis that it contracts."""

    real: Cells
    padded: Cells
    #: At one real token that every row has: the query itself, where that is real.
    certain: Cells


class Outcome(NamedTuple):
    interval: Interval
    #: Whether the result is the same whatever the padded positions hold.
    hides_padding: bool


def _of(cells: Cells, position: int = 0) -> Interval:
    cell = cells[position]
    assert cell is not None
    return cell.interval


def of_sum(terms: Terms) -> Outcome:
    return Outcome(UNKNOWN, _of(terms.padded).is_zero)


def of_maximum(terms: Terms) -> Outcome:
    real, padded = _of(terms.real), _of(terms.padded)
    return Outcome(hull(real, padded), padded.high <= real.low)


def of_product(terms: Terms, is_mean: bool) -> Outcome:
    """`is_mean` where each row of the first operand adds up to 1."""
    factors = hull(_of(terms.real, 1), _of(terms.padded, 1))
    has_weights = hull(_of(terms.real), _of(terms.padded)).is_finite
    interval = within(SLACK * factors.magnitude) if is_mean and has_weights else UNKNOWN
    return Outcome(interval, intervals.multiply(_of(terms.padded), _of(terms.padded, 1)).is_zero)


def of_softmax(real: Interval, padded: Interval, certain: Interval, itemsize: int) -> Outcome:
    """For the weights of the real tokens."""
    is_defined = real.high < inf and padded.high < inf and certain.low > -inf
    is_hidden = padded.high == -inf or certain.low - padded.high > _VANISHING_GAP[itemsize]
    return Outcome(UNIT if is_defined else UNKNOWN, is_hidden)


def of_attention(attention: Attention, terms: Terms, product: Callable[[Cells], float]) -> Outcome:
    """`product` bounds that of a query and a key."""
    dtype = spec_of(attention.node.outputs[0]).dtype

    def scores(cells: Cells) -> Interval:
        unscaled = intervals.rounded(within(SLACK * product(cells)), dtype)
        x = within(unscaled.magnitude * abs(attention.scale))
        keep, bias = attention.masks(cells)
        if keep:
            x = intervals.where(keep.interval, x, Interval(attention.fill, attention.fill))
        return intervals.rounded(intervals.add(x, bias.interval) if bias else x, dtype)

    real, padded, certain = map(scores, terms)
    weights = of_softmax(real, padded, certain, dtype.itemsize)
    is_a_number = real.high < inf and padded.high < inf
    is_defined = weights.interval.is_finite and not attention.is_causal
    is_defined = is_defined or (is_a_number and attention.zeroes_blind_rows)
    values = hull(_of(terms.real, 2), _of(terms.padded, 2), ZERO)
    interval = within(SLACK * values.magnitude) if is_defined else UNKNOWN
    return Outcome(interval, weights.hides_padding and _of(terms.padded, 2).is_finite)
