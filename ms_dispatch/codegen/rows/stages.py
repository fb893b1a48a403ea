"""Lets neighbouring tasks take turns in one loop, each making a band of rows when that is due.

An image that only the stage uses lies in a queue of its latest rows. Each band is written at the
queue's end, once the rows that are still needed have slid down. All turns are periodic, so every
reader finds its window at a fixed place in the queue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd

import numpy as np

from ms_dispatch.codegen.rows.cuts import Cut
from ms_dispatch.program import Buffer, Tensor
from ms_dispatch.program.arena import Lifetime

#: A band of fewer pixels would spend more on its call than on its sums.
_FEWEST_PIXELS = 4


@dataclass(eq=False, slots=True)
class Turn:
    """A task's part in a stage: it makes band b, of `height` rows, on trip `delay + b * period`."""

    cut: Cut
    height: int
    period: int
    delay: int = 0
    readers: list[Turn] = field(default_factory=list)
    #: The rows of the queue that its result lies in, or 0 if that is kept whole.
    capacity: int = 0
    #: A pointwise reader that works in place, and in whose result this one is therefore made.
    host: Turn | None = None

    @property
    def home(self) -> Turn:
        """The turn in whose buffer its bands are written."""
        return self.host.home if self.host else self

    @property
    def bands(self) -> int:
        return -(-self.cut.window.rows // self.height)

    @property
    def last_trip(self) -> int:
        return self.delay + (self.bands - 1) * self.period

    @property
    def row_bytes(self) -> int:
        return int(self.cut.result.size) // self.cut.window.rows if self.cut.result else 0

    @property
    def is_passing(self) -> bool:
        """Whether each band of its queue is read on the trip that makes it, and never again."""
        lags = (reader.delay - self.delay for reader in self.readers)
        return self.capacity == self.height and not any(lag % self.period for lag in lags)

    def earliest_for(self, reader: Turn) -> int:
        """The first trip on which there are all the rows that the reader's first band needs."""
        window = reader.cut.window
        needed = (reader.height - 1) * window.stride - window.pad + window.span
        return self.delay + (needed - 1) // self.height * self.period

    def reach_of(self, reader: Turn) -> int:
        """How many rows before the end of the queue the reader's window starts."""
        made = (reader.delay - self.delay) // self.period + 1
        return made * self.height + reader.cut.window.pad


@dataclass(frozen=True, eq=False, slots=True)
class Stage:
    """The tasks from index `first` on, interleaved."""

    first: int
    turns: tuple[Turn, ...]

    @property
    def last(self) -> int:
        return self.first + len(self.turns) - 1

    @property
    def trips(self) -> int:
        return 1 + max(turn.last_trip for turn in self.turns)

    @property
    def calls(self) -> int:
        return sum(turn.bands for turn in self.turns)

    def first_writer(self, turn: Turn) -> Turn:
        return next(each for each in self.turns if each.home is turn.home)

    def leads(self) -> Iterator[tuple[Buffer, Buffer, int]]:
        """Whole results and inputs, and by how many bytes the result must start before the input
        so that it is written only over rows that have been read for the last time.
        """
        made = {turn.cut.result for turn in self.turns}
        unfit = made.union(*(turn.cut.others for turn in self.turns))
        sources = dict.fromkeys(x for turn in self.turns for x in turn.cut.streamed)
        for writer in self.turns:
            if writer.cut.result and not writer.capacity:
                for source in sources:
                    if source not in unfit:
                        yield writer.cut.result, source, self._lead(writer, source)

    def _lead(self, writer: Turn, source: Buffer) -> int:
        bands, position = np.arange(writer.bands), self.turns.index(self.first_writer(writer))
        trips = writer.delay + bands * writer.period
        written = np.minimum((bands + 1) * writer.height, writer.cut.window.rows) * writer.row_bytes
        lead = 0
        for at, reader in enumerate(self.turns):
            if source in reader.cut.streamed:
                window, last_done = reader.cut.window, trips - (at >= position)
                pending = np.maximum((last_done - reader.delay) // reader.period + 1, 0)
                dead_rows = np.maximum(pending * reader.height * window.stride - window.pad, 0)
                ahead = written - dead_rows * (int(source.size) // window.x_rows)
                lead = int(ahead[pending < reader.bands].max(initial=lead))
        return lead


def schedule(
    cuts: Sequence[Cut], first: int, lifetimes: Mapping[Buffer, Lifetime], coarseness: int = 1
) -> Stage | None:
    """The stage of these tasks, or None if they cannot take turns.

    Its bands are `coarseness` times as high as the lowest that are worth a call.
    """
    strides = _total_strides(cuts)
    if strides is None:
        return None
    grain = 1  # The rows of a trip, for a task of the least stride.
    for cut, stride in zip(cuts, strides, strict=True):
        while grain // gcd(grain, stride) * cut.window.columns < _FEWEST_PIXELS:
            grain *= 2
    grain *= coarseness
    turns: list[Turn] = []
    writers: dict[Buffer | None, Turn] = {}
    for cut, stride in zip(cuts, strides, strict=True):
        turn = Turn(cut, grain // gcd(grain, stride), stride // gcd(grain, stride))
        sources = [writers[buffer] for buffer in cut.streamed if buffer in writers]
        turn.delay = max((source.earliest_for(turn) for source in sources), default=0)
        for source in sources:
            source.readers.append(turn)
        turns.append(turn)
        writers[cut.result] = turn
    _settle_delays(turns)
    for turn in turns:
        if turn.cut.result and lifetimes[turn.cut.result][1] < first + len(turns):
            turn.capacity = max([turn.height, *map(turn.reach_of, turn.readers)])
            if _can_be_hosted(turn) and not any(each.host is turn.readers[0] for each in turns):
                turn.host = turn.readers[0]
    return Stage(first, tuple(turns))


def _can_be_hosted(turn: Turn) -> bool:
    if len(turn.readers) != 1:
        return False
    (reader,) = turn.readers
    task, is_in_step = reader.cut.task, (reader.delay, reader.height) == (turn.delay, turn.height)
    spent = [x.buffer for at in task.in_place if isinstance(x := task.inputs[at], Tensor)]
    return is_in_step and reader.row_bytes == turn.row_bytes and turn.cut.result in spent


def _total_strides(cuts: Sequence[Cut]) -> list[int] | None:
    """For each task, how many rows of the finest image pass for each row of its own."""
    made: dict[Buffer | None, tuple[int, int]] = {}
    strides = []
    for cut in cuts:
        sources = {made[buffer] for buffer in cut.streamed if buffer in made}
        if len(sources) > 1 or any(buffer in made for buffer in cut.others):
            return None
        stride, rows = sources.pop() if sources else (1, cut.window.x_rows)
        if rows != cut.window.x_rows or None in made:  # Nothing follows a fold.
            return None
        strides.append(stride * cut.window.stride)
        made[cut.result] = strides[-1], cut.window.rows
    common = gcd(*strides)
    return [stride // common for stride in strides]


def _settle_delays(turns: Sequence[Turn]) -> None:
    """Each task starts as late as it can without lengthening a queue. The first trip is 0."""
    sources = defaultdict(list)
    for turn in turns:
        for reader in turn.readers:
            sources[reader].append(turn)
    for turn in reversed(turns):
        if turn.readers:
            slack = [reader.delay - turn.earliest_for(reader) for reader in turn.readers]
            for source in sources[turn]:
                spare_rows = max(map(source.reach_of, source.readers)) - source.reach_of(turn)
                slack.append(spare_rows // source.height * source.period)
            turn.delay += min(slack)
    start = min(turn.delay for turn in turns)
    for turn in turns:
        turn.delay -= start
