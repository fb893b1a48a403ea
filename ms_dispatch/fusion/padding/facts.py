"""What is known of a value in a trimmed row of the batch, by which of its positions are padded."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ms_dispatch.fusion.axes import CONTRACTED, Factor, Flow
from ms_dispatch.fusion.padding.intervals import Interval

#: Attention's scores have two.
_MAX_TOKEN_AXES = 2


class Token(enum.Enum):
    REAL = enum.auto()
    PADDED = enum.auto()
    #: On both of two axes: one and the same real token.
    SAME = enum.auto()
    #: Position 0 of an anchored row. A value of one token axis may tell that case apart.
    FIRST = enum.auto()


class Role(enum.Enum):
    """What integers stand for, where their interval cannot tell it."""

    POSITION = enum.auto()
    ROW = enum.auto()
    #: Where a row starts in the flattened batch, and where a token lies in it.
    ROW_START = enum.auto()
    FLAT_INDEX = enum.auto()
    #: Pairs of a row and a position.
    COORDINATES = enum.auto()
    #: The number of real tokens in the row.
    LENGTH = enum.auto()
    #: Token ids, of which a real one is never the mark of padding.
    ID = enum.auto()


#: The kind of token on each of a value's token axes.
Case = tuple[Token, ...]


class Cell(NamedTuple):
    """The elements of one case. The interval holds both with and without the rewrite."""

    interval: Interval
    #: Whether they may differ once padding is skipped.
    is_changed: bool = False


@dataclass(frozen=True, slots=True)
class Facts:
    cells: Mapping[Case, Cell]
    #: Where the row's index lies. None if the value is alike in all rows, or there is just one.
    batch: Factor | None = None
    tokens: tuple[Factor, ...] = ()
    role: Role | None = None

    @property
    def is_changed(self) -> bool:
        return any(cell.is_changed for cell in self.cells.values())


def cases(axes: int) -> list[Case]:
    plain = list(itertools.product((Token.REAL, Token.PADDED), repeat=axes))
    return [*plain, (Token.SAME,) * axes] if axes == _MAX_TOKEN_AXES else plain


class Joint:
    """The facts of a node's inputs, lined up with the axes of its outputs.

    `strays` are the inputs whose batch or tokens the node mixes, or which clash with another's.
    """

    def __init__(self, flow: Flow, inputs: Sequence[Facts | None]) -> None:
        self.inputs, self.strays = inputs, list[int]()
        self.batch: Factor | None = None
        self.tokens: list[Factor] = []
        #: For each input, which of the tokens its own are.
        self._places: dict[int, list[int]] = {}
        # Where inputs clash, those that have changed must prevail.
        present = [(position, facts) for position, facts in enumerate(inputs) if facts]
        for position, facts in sorted(present, key=lambda pair: not pair[1].is_changed):
            if not self._admit(flow, position, facts):
                self.strays.append(position)

    def _admit(self, flow: Flow, position: int, facts: Facts) -> bool:
        batch = facts.batch and flow.forward(position, facts.batch)
        if facts.batch and (batch is None or batch.axis == CONTRACTED):
            return False
        if batch and self.batch and not batch.matches(self.batch):
            return False
        tokens, places = list(self.tokens), []
        for own in facts.tokens:
            if (token := flow.forward(position, own)) is None:
                return False
            if not any(map(token.matches, tokens)):
                tokens.append(token)
            places.append([*map(token.matches, tokens)].index(True))
        if len(tokens) > _MAX_TOKEN_AXES or sum(each.axis == CONTRACTED for each in tokens) > 1:
            return False
        self.batch, self.tokens, self._places[position] = self.batch or batch, tokens, places
        return True

    @property
    def contracted(self) -> int | None:
        """Which of the tokens the node sums over."""
        return next((at for at, x in enumerate(self.tokens) if x.axis == CONTRACTED), None)

    def cases(self) -> list[Case]:
        first = (Token.FIRST,)
        is_told = len(self.tokens) == 1 and any(first in x.cells for x in self.inputs if x)
        return [*cases(len(self.tokens)), *[first] * is_told]

    def cells(self, case: Case) -> list[Cell | None]:
        """Each input's elements in one case of the joint tokens."""
        found: list[Cell | None] = []
        for position, facts in enumerate(self.inputs):
            own = tuple(case[place] for place in self._places.get(position, ()))
            found.append((facts.cells.get(own) or facts.cells[(Token.REAL,)]) if facts else None)
        return found
