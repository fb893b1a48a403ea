"""The factors of symbolic dims: symbols, and the operations that leave polynomials."""

from __future__ import annotations

import enum
import itertools
import math
import struct
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ms_dispatch.text import printable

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
        return printable(self.name)


class Operation(enum.Enum):
    """The steps that leave polynomials. Division and remainder round as Python's do."""

    FLOOR_DIVIDE = "floordiv"
    MODULO = "mod"
    MINIMUM = "min"
    MAXIMUM = "max"
    #: These hold a float64 as the int64 of its bits. Those of one operand ignore `right`.
    REAL_OF_INTEGER = "real"
    REAL_OF_FLOAT32 = "widen"
    REAL_ADD = "fadd"
    REAL_MULTIPLY = "fmul"
    REAL_DIVIDE = "fdiv"
    ROUND_TO_FLOAT32 = "narrow"
    FLOOR = "floor"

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
            case Operation.REAL_OF_INTEGER:
                return bits_of(float(_saturated(left)))
            case Operation.REAL_OF_FLOAT32:
                return bits_of(struct.unpack("f", struct.pack("I", left))[0])
            case Operation.REAL_ADD:
                return bits_of(real_of(left) + real_of(right))
            case Operation.REAL_MULTIPLY:
                return bits_of(real_of(left) * real_of(right))
            case Operation.REAL_DIVIDE:
                with np.errstate(all="ignore"):
                    return bits_of(np.float64(real_of(left)) / real_of(right))
            case Operation.ROUND_TO_FLOAT32:
                with np.errstate(all="ignore"):
                    return bits_of(float(np.float32(real_of(left))))
            case Operation.FLOOR:
                real = real_of(left)
                if math.isfinite(real):
                    return _saturated(math.floor(real))
                return INT64_BOUNDS[0] if real < 0 else INT64_BOUNDS[1]

    def bounds(self, left: Bounds, right: Bounds) -> Bounds:
        """A range that holds the result for all operands in these ranges."""
        if self is Operation.MODULO:
            return min(0, right[0] + 1), max(0, right[1] - 1)
        if self not in (Operation.FLOOR_DIVIDE, Operation.MINIMUM, Operation.MAXIMUM):
            return INT64_BOUNDS
        if self is Operation.FLOOR_DIVIDE and right[0] <= 0 <= right[1]:
            largest = max(map(abs, left))
            return (0 if min(left[0], right[0]) >= 0 else -largest), largest
        corners = [self.apply(a, b) for a in left for b in right]
        return min(corners), max(corners)


def bits_of(real: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", real))[0]
    return bits


def real_of(bits: int) -> float:
    real: float = struct.unpack("d", struct.pack("q", bits))[0]
    return real


def _saturated(value: int) -> int:
    return min(max(value, INT64_BOUNDS[0]), INT64_BOUNDS[1])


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
