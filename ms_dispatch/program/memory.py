"""Where the memory of a buffer comes from."""

import enum
from typing import NamedTuple


class BufferKind(enum.Enum):
    """Who provides a buffer's memory."""

    ARENA = "arena"
    INPUT = "input"
    OUTPUT = "output"
    #: The next value of a stream's state. The stream has two copies: a step reads one as an input
    #: and writes the other, and its Store swaps them if it succeeds.
    STATE = "state"
    CONSTANT = "constant"
    #: An array of this process that kernels update in every run, such as a random stream's count.
    SHARED = "shared"


class WeightKey(NamedTuple):
    """Names an array in a weight store."""

    #: The number of the constant that it was made from.
    source: int
    #: The steps that made it, with slashes between; none for the constant as it came.
    layout: str = ""
    #: Which of the last step's arrays it is, where that gives several: codes and scales, say.
    part: str = ""

    @property
    def stored_as(self) -> str:
        """The layout that the last step gave the array. A step in brackets is none."""
        steps = self.layout.rstrip("'")
        return "" if steps.endswith(")") else steps.rpartition("/")[2]
