"""The factors of symbolic dims: symbols, and the operations that leave polynomials."""

from __future__ import annotations

import enum
import itertools
import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from ms_dispatch.graph.dims import Dim

#: The least and the greatest value.
Bounds: TypeAlias = tuple[int, int]

INT64_BOUNDS = (-(2**63), 2**63 - 1)
_serials = itertools.count()


class Atom:
    """A factor that arithmetic cannot take apart."""

    __slots__ = ("high", "hint", "low", "serial")

    def __init__(self, hint: int, low: int, high: int) -> None:
        self.hint, self.low, self.high, self.serial = hint, low, high, next(_serials)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


class Symbol(Atom):
    """An integer that is read from the inputs of each run."""

    __slots__ = ("name",)

    def __init__(self, name: str, hint: int, low: int, high: int) -> None:
        super().__init__(hint, low, high)
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Operation(enum.Enum):
    """The steps that leave polynomials. Division and remainder round as Python's do."""

    FLOOR_DIVIDE = "floordiv"
    MODULO = "mod"
    MINIMUM = "min"
    MAXIMUM = "max"
    #: floor(float32(left) * scale) in float32; `right` holds the bits of the float32 scale.
    SCALE = "scale"

    def apply(self, left: int, right: int) -> int:
        match self:
            case Operation.FLOOR_DIVIDE:
                return left // right
            case Operation.MODULO:
                return left % right
            case Operation.MINIMUM:
                return min(left, right)
            case Operation.MAXIMUM:
                return max(left, right)
            case Operation.SCALE:
                return math.floor(np.float32(left) * np.uint32(right).view(np.float32))

    def bounds(self, left: Bounds, right: Bounds) -> Bounds:
        """A range that holds the result for all operands in these ranges."""
        if self is Operation.MODULO:
            return min(0, right[0] + 1), max(0, right[1] - 1)
        if self is Operation.SCALE:
            return (0, INT64_BOUNDS[1]) if left[0] >= 0 and right[1] < 2**31 else INT64_BOUNDS
        if self is Operation.FLOOR_DIVIDE and right[0] <= 0 <= right[1]:
            largest = max(map(abs, left))
            return (0 if min(left[0], right[0]) >= 0 else -largest), largest
        corners = [self.apply(a, b) for a in left for b in right]
        return min(corners), max(corners)


class Application(Atom):
    """An operation on two dims."""

    __slots__ = ("left", "operation", "right")

    def __init__(
        self, operation: Operation, left: Dim, right: Dim, hint: int, low: int, high: int
    ) -> None:
        super().__init__(hint, low, high)
        self.operation, self.left, self.right = operation, left, right

    def __repr__(self) -> str:
        return f"{self.operation.value}({self.left}, {self.right})"
