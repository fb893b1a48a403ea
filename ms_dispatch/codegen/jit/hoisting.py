"""Takes checks out of a loop, which leaves its body to the compiler's vectoriser.

A run that will fail may as well fail early, as it then changes nothing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ms_dispatch.codegen.jit.arrays import View
from ms_dispatch.codegen.jit.source import Source, is_straight, spell_dim
from ms_dispatch.graph import Dim, Expr
from ms_dispatch.graph.formulas_c import c_type

#: With a step below this, an index that stays within an array does not overflow.
_MAX_STEP = 1 << 16


class Progression(NamedTuple):
    """The values that an integer takes in the trips of a loop."""

    first: Dim
    step: int
    last: Dim


class CountedLoop:
    """A loop that makes all of `count` trips. Make it just before its body is printed."""

    def __init__(self, source: Source, count: Dim, trip: str) -> None:
        self._source, self._count = source, count
        self._invariant = source.variables()
        self.trip = source.as_dim(trip, 0)
        #: What runs before the loop, if that makes any trip.
        self.lines: list[str] = []
        #: The elements that every trip writes.
        self.written: list[View] = []

    def progression(self, dim: Dim) -> Progression | None:
        """None unless the dim changes by a constant on each trip."""
        step = dim.terms.get((self.trip.symbol,), 0) if isinstance(dim, Expr) else 0
        first = dim - step * self.trip
        atoms = [x for atoms in first.terms for x in atoms] if isinstance(first, Expr) else []
        if abs(step) > _MAX_STEP or not self._invariant.issuperset(atoms):
            return None
        return Progression(first, step, first + step * (self._count - 1))

    def check_index(self, index: Dim, size: Dim) -> bool:
        """Has the run fail unless each trip's index lies within `size`. Gives whether it could."""
        indices, sizes = self.progression(index), self.progression(size)
        if indices is None or sizes is None or sizes.step:
            return False
        ends = (indices.first, indices.last, self._count - 1) if indices.step else (index,)
        with self._source.diverted(self.lines):
            for end in ends:
                self._source.require(f"is_inside({spell_dim(end)}, {spell_dim(size)})")
        return True

    def with_recurrences_in_variables(self, body: list[str]) -> list[str]:
        """The body, reading from a variable each element that the trip before it wrote.

        A load would wait for that store, which doubles the time of a tight recurrence.
        """
        for element in self.written if is_straight(body) else ():
            name, places = element.buffer.name, self.progression(element.offset)
            stores = [at for at, line in enumerate(body) if line.lstrip().startswith(f"{name}[")]
            if places is None or not places.step or len(stores) > 1:
                continue
            load = f" = {replace(element, offset=element.offset - places.step).element(())};"
            for at in stores:
                if any(line.startswith("const") and line.endswith(load) for line in body[:at]):
                    first = replace(element, offset=places.first - places.step).element(())
                    with self._source.diverted(self.lines):
                        kept = self._source.declare(c_type(element.dtype), first)
                    before = [line.replace(load, f" = {kept};") for line in body[:at]]
                    body = [*before, *body[at:], f"{kept} = {element.element(())};"]
        return body
