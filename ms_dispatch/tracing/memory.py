"""The data that an array shares with its views, and which other data it may be."""

from __future__ import annotations

from collections.abc import Iterable

from ms_dispatch.graph import Value
from ms_dispatch.graph.traced import Coverage
from ms_dispatch.tracing.refusals import Location, Refusal
from ms_dispatch.tracing.trace import Slot, current, tick

UNSURE = "only a run can tell whether an array made here shares memory with one that is written"
UNSURE_OF_RESULT = "only a run can tell which memory an array made here shares, and it is kept"


class Stale:
    """The content of a memory after a write to one that it may or may not be."""

    def __init__(self, location: Location) -> None:
        #: Where the doubt arose. Running that as Python removes it.
        self.location = location


class Memory:
    """The elements behind an array. A write gives them another Value."""

    def __init__(self, value: Value | Stale, is_outside: bool = False) -> None:
        self.is_outside = is_outside
        self.slot = Slot(value, 0 if is_outside else tick())
        self.initial = value
        #: The others that this one is on some runs: after a branch, say, that picks one of two.
        self.aliases: set[Memory] = set()
        #: Those among them that it is only where both are one older array, as after `h = c = x`.
        self.cousins: set[Memory] = set()
        self.location = current().location
        #: What its writes amount to, once there are any.
        self.coverage = Coverage.STORED

    @property
    def value(self) -> Value:
        content: Value | Stale = self.slot.content
        if isinstance(content, Stale):
            raise Refusal(UNSURE, content.location)
        return content

    @property
    def family(self) -> set[Memory]:
        return {self, *self.aliases}

    def may_be(self, others: Iterable[Memory]) -> None:
        for other in others:
            if other is not self:
                self.aliases.add(other)
                other.aliases.add(self)

    def write(self, value: Value, coverage: Coverage) -> None:
        trace = current()
        for other in self.aliases:
            younger = max(self, other, key=lambda memory: memory.slot.born)
            if other.is_outside:
                raise Refusal(UNSURE, younger.location)
            if not isinstance(other.slot.content, Stale):
                trace.write(other.slot, Stale(younger.location))
        trace.write(self.slot, value)
        if coverage is Coverage.ALL and trace.scope.parent is None:
            self.coverage = Coverage.ALL
        elif coverage is Coverage.MASKED and self.coverage is not Coverage.ALL:
            self.coverage = Coverage.MASKED
