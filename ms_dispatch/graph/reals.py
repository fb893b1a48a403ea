"""Symbolic floats, for sizes that follow from a float input, such as Resize's scales."""

from __future__ import annotations

from typing import final

from ms_dispatch.graph.atoms import Operation, bits_of, real_of
from ms_dispatch.graph.dims import Dim, Expr

_INFINITY_BITS = bits_of(float("inf"))


@final
class Real:
    """A float64, held as the dim of its bits. That is also how a kernel gets a float param.

    Like a dim it records guards: `float(real)` ties the plan to one value, and arithmetic does not.
    """

    __slots__ = ("bits",)

    def __init__(self, bits: Dim) -> None:
        self.bits = bits

    @classmethod
    def of(cls, number: Real | Dim | float) -> Real:
        if isinstance(number, Real):
            return number
        if isinstance(number, Expr):
            return cls(_apply(Operation.REAL_OF_INTEGER, number))
        return cls(bits_of(float(number)))

    @classmethod
    def of_float32_bits(cls, bits: Dim) -> Real:
        return cls(_apply(Operation.REAL_OF_FLOAT32, bits))

    def __add__(self, other: Real | Dim | float) -> Real:
        return Real(_apply(Operation.REAL_ADD, self.bits, Real.of(other).bits))

    def __sub__(self, other: Real | Dim | float) -> Real:
        return self + Real.of(other) * -1

    def __mul__(self, other: Real | Dim | float) -> Real:
        return Real(_apply(Operation.REAL_MULTIPLY, self.bits, Real.of(other).bits))

    def __truediv__(self, other: Real | Dim | float) -> Real:
        return Real(_apply(Operation.REAL_DIVIDE, self.bits, Real.of(other).bits))

    def __float__(self) -> float:
        return real_of(int(self.bits))

    def __repr__(self) -> str:
        """The value being planned for."""
        return repr(real_of(self.bits.hint if isinstance(self.bits, Expr) else self.bits))

    def as_float32(self) -> Real:
        """Rounded to float32. One operation on float32s, so rounded, is that of float32 itself."""
        return Real(_apply(Operation.ROUND_TO_FLOAT32, self.bits))

    def floor(self) -> Dim:
        """Rounded down, and saturated to int64. NaN gives the largest."""
        return _apply(Operation.FLOOR, self.bits)

    def ceil(self) -> Dim:
        return -(self * -1).floor()

    def is_finite(self) -> bool:
        return self.bits % 2**63 < _INFINITY_BITS

    def is_between(self, low: float, high: float) -> bool:
        """low < self < high, for limits that are not negative: such floats sort as their bits."""
        return bits_of(low) < self.bits < bits_of(high)

    def equals(self, number: float) -> bool:
        """Whether it has the very bits of `number`."""
        return self.bits == bits_of(number)


def scaled(dim: Dim, scale: Real | float) -> Dim:
    """floor(dim * scale), computed in float32 as Resize asks."""
    factor = Real.of(scale).as_float32()
    if isinstance(dim, Expr) and not isinstance(factor.bits, Expr):
        numerator, denominator = float(factor).as_integer_ratio()
        if numerator < 2**8 and dim * numerator < 2**24:
            # The float32 product is exact, and this form cancels against other dims.
            return dim * numerator // denominator
    return (Real.of(dim).as_float32() * factor).as_float32().floor()


def _apply(operation: Operation, left: Dim, right: Dim = 0) -> Dim:
    if isinstance(left, Expr):
        return left.assumptions.apply(operation, left, right)
    if isinstance(right, Expr):
        return right.assumptions.apply(operation, left, right)
    return operation.apply(left, right)
