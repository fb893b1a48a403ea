"""The C around the body of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ms_dispatch.codegen.jit.source import Source, is_straight, spell_dim
from ms_dispatch.graph import Dim


@dataclass(frozen=True)
class Trips:
    """At most `count` of them, while the C variable `going` is true. Either may be None."""

    #: The C variable that numbers them.
    trip: str
    count: Dim | None
    going: str | None
    body: Sequence[str]
    #: The fuel for one.
    cost: int

    def print(self, source: Source, before: Sequence[str], peels: bool, pragma: str) -> None:
        """`before` runs if any trip is made. If it `peels`, the first has its own copy of the body.

        The pragma goes before a loop that the compiler could vectorise.
        """
        peels = peels and not any("POLL" in line for line in self.body)
        with source.block(f"if ({self._test('0')})"):
            source.emit(*before)
            if peels:
                with source.block():
                    source.emit(f"const int64_t {self.trip} = 0;", *self.body)
            if self.count is not None and self.going is None and is_straight(self.body):
                self._print_in_strips(source, int(peels), spell_dim(self.count), pragma)
                return
            start = f"int64_t {self.trip} = {int(peels)}"
            with source.block(f"for ({start}; {self._test(self.trip)}; {self.trip}++)"):
                source.emit(f"fuel -= {self.cost};", "POLL_IF_OUT_OF(fuel)", *self.body)

    def _test(self, trip: str) -> str:
        is_within = None if self.count is None else f"{trip} < {spell_dim(self.count)}"
        return " && ".join(filter(None, (is_within, self.going))) or "1"

    def _print_in_strips(self, source: Source, first: int, count: str, pragma: str) -> None:
        """Polls between strips of trips, which leaves each strip to the vectoriser."""
        start, trip = source.name("strip"), self.trip
        head = f"for (int64_t {start} = {first}; {start} < {count}; {start} += STRIP_TRIPS)"
        with source.block(head):
            end = source.let("int64_t", f"dim_min({start} + STRIP_TRIPS, {count})")
            source.emit(f"fuel -= {self.cost} * ({end} - {start});", "POLL_IF_OUT_OF(fuel)", pragma)
            with source.block(f"for (int64_t {trip} = {start}; {trip} < {end}; {trip}++)"):
                source.emit(*self.body)
