"""How NumPy's array would lie in memory. The values in a graph have no such order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ms_dispatch.graph import Array, Dim, same
from ms_dispatch.tracing.refusals import Location, Refusal
from ms_dispatch.tracing.trace import current

UNKNOWN_ORDER = "only a run can tell how NumPy orders this array's axes in memory, and it is kept"
#: Stands for the length of every axis, so that no slice's step lets one axis overtake another.
_LENGTH = 1 << 64


@dataclass(frozen=True)
class Strides:
    """Only how `steps` compare has meaning. They have no sign, and are 0 along a broadcast axis."""

    #: One for each axis, or None where only a run could tell.
    steps: tuple[int, ...] | None
    #: Whether the array is known to be contiguous once its axes are put in order.
    is_packed: bool = False
    #: Where the steps came to be unknown. Running that as Python removes the doubt.
    doubt: Location | None = field(default=None, compare=False)

    @classmethod
    def unknown(cls, sources: Iterable[Strides] = ()) -> Strides:
        doubts = (each.doubt for each in sources if each.doubt)
        return cls(None, doubt=next(doubts, current().location))

    @classmethod
    def ranked(cls, steps: Sequence[int], is_packed: bool) -> Strides:
        """In the one form that all steps have which compare as these do."""
        ranks = sorted({abs(step) for step in steps} - {0})
        return cls(tuple(x and _LENGTH ** ranks.index(abs(x)) for x in steps), is_packed)

    @classmethod
    def of(cls, array: Array) -> Strides:
        if array.flags.c_contiguous:
            return c_order(array.ndim)
        order = sorted(range(array.ndim), key=array.strides.__getitem__)
        return cls.ranked(array.strides, array.transpose(order).flags.f_contiguous)

    def picked(self, axes: Iterable[int | None], is_packed: bool = True) -> Strides:
        """Those of a view with these axes. None is a new one, which repeats the elements."""
        if (steps := self.steps) is None:
            return self
        picked = tuple(0 if axis is None else steps[axis] for axis in axes)
        return Strides(picked, self.is_packed and is_packed)

    def require_known(self) -> tuple[int, ...]:
        if self.steps is None:
            assert self.doubt is not None
            raise Refusal(UNKNOWN_ORDER, self.doubt)
        return self.steps

    def slowest_first(self) -> tuple[int, ...]:
        steps = self.require_known()
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    def copy_of(self, array: Array) -> Array:
        """A real array's elements, packed with its axes in this order."""
        order = self.slowest_first()
        return array.transpose(order).copy().transpose(np.argsort(order))

    def describes(self, other: Strides, dims: Sequence[Dim]) -> bool:
        """Whether both put the axes of such an array in the same order."""
        axes = long_axes(dims)
        if len(axes) < 2:
            return True
        if self.steps is None or other.steps is None:
            return False
        own, theirs = self.steps, other.steps
        return all(
            (own[a] > own[b], own[a] > 0) == (theirs[a] > theirs[b], theirs[a] > 0)
            for a in axes
            for b in axes
        )

    def is_c_ordered(self, dims: Sequence[Dim]) -> bool:
        usual = c_order(len(dims))
        return self is usual or usual.describes(self, dims)


@functools.cache
def c_order(rank: int) -> Strides:
    return Strides.ranked(range(rank, 0, -1), is_packed=True)


def long_axes(dims: Sequence[Dim]) -> list[int]:
    """The axes whose strides may matter. An empty array has none."""
    is_empty = any(same(dim, 0) for dim in dims)
    return [] if is_empty else [at for at, dim in enumerate(dims) if not same(dim, 1)]


def common(arrays: Sequence[tuple[Strides, Sequence[Dim]]]) -> Strides:
    """What is true of each of several arrays of one rank, given their strides and their dims."""
    given = [strides for strides, _ in arrays]
    for each in (c_order(len(arrays[0][1])), *given):
        if each.steps is not None and all(each.describes(*array) for array in arrays):
            return Strides.ranked(each.steps, all(strides.is_packed for strides in given))
    return Strides.unknown(given)
