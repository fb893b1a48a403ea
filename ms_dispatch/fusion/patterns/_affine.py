"""Decides when a further constant may be merged into `x * scale + bias`.

Merging changes the order of the arithmetic. Where `x + bias` cancels, the model's order is exact
and the merged form is off by a rounding of the bias. That is harmless only if `x` carries an
error of that size already, as a sum over trained weights does.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Constant

#: Scales within this factor of 1 leave the range of float32 only for data that is near its ends.
_MAX_SCALE = 2.0**32
#: A larger bias is an offset that the model means to cancel, or a constant that rounds to integers.
_MAX_BIAS = 2.0**12
#: A smaller one may be a guard for a difference that comes out as zero.
_LEAST_BIAS = 2.0**-8
#: An addend below this share of the bias is a guard, whose digits a merged sum would lose.
_LEAST_ADDEND = 2.0**-16
#: The bits of a float32 that come after its first six significant ones.
_LATER_BITS = (1 << 18) - 1
#: How many weights of each filter are looked at before all of them are.
_GLANCE = 8
#: Beside trained filters, one whose weights are all below this has decayed, whatever its digits.
_DECAYED = 2.0**-10


class Precision(enum.Enum):
    """What is known of the values that a scale and a bias apply to."""

    #: They may well be exact: the weights select, count or take differences.
    EXACT = enum.auto()
    UNKNOWN = enum.auto()
    #: They carry rounding errors of their own.
    ROUNDED = enum.auto()


def precision_of_sums(weights: Constant | None, axis: int) -> Precision:
    """Of the products with float32 weights, whose filters lie along `axis`."""
    if weights is None:
        return Precision.UNKNOWN
    return weights.derive(("precision of sums", axis), lambda: _judge_filters(weights.array, axis))


def _judge_filters(weights: Array, axis: int) -> Precision:
    filters = np.moveaxis(weights, axis, 0)
    doubtful = filters[~_has_long_fraction(filters[:, :_GLANCE])]
    plain = doubtful[~_has_long_fraction(doubtful)]
    is_trained = len(plain) < len(filters) and _largest(plain) < _DECAYED
    return Precision.ROUNDED if is_trained else Precision.EXACT


def _has_long_fraction(filters: Array) -> Array:
    is_long = (filters.view(np.uint32) & _LATER_BITS) != 0
    is_whole = (filters == np.rint(filters)) & (np.abs(filters) < 2**24)
    return np.asarray((is_long & ~is_whole).any(tuple(range(1, filters.ndim))))


def is_finite(constant: Constant) -> bool:
    return constant.derive("is finite", lambda: bool(np.isfinite(constant.array).all()))


def scales_exactly(factor: Array | float) -> bool:
    """Whether it holds only powers of two and zeros, of either sign."""
    fraction = np.abs(np.frexp(factor)[0])
    return bool(((fraction == 0.5) | (fraction == 0)).all())


def is_moderate(scale: Array | float) -> bool:
    """Judged by the largest element, as training leaves some channels with next to no scale."""
    return bool(1 / _MAX_SCALE <= np.abs(scale).max(initial=0) <= _MAX_SCALE)


def may_pass_residual(addend: Array, precision: Precision) -> bool:
    """Whether `(x + residual) + addend` may become `(x + addend) + residual`."""
    is_bias = _LEAST_BIAS <= _largest(addend) <= _MAX_BIAS
    return not addend.any() or (is_bias and precision is Precision.ROUNDED)


class Affine(NamedTuple):
    """`x * scale + bias`. Each is one float32 or one for each channel, or None for no such step."""

    precision: Precision
    scale: Array | None = None
    bias: Array | None = None

    def times(self, factor: Array) -> Affine | None:
        """The product with a finite constant, which is float64 where it stands for a divisor."""
        with np.errstate(all="ignore"):
            exact = np.asarray(factor, np.float64) * (1 if self.scale is None else self.scale)
            scale = exact.astype(np.float32)
            bias = None if self.bias is None else np.asarray(self.bias * factor).astype(np.float32)
        is_rounded = self.scale is not None or (scale != exact).any()
        if is_rounded and not self._may_merge_scale(factor, exact):
            return None
        if _largest(self.bias) != 0 and not self._may_distribute(factor, _largest(bias)):
            return None
        return Affine(self.precision, scale, bias)

    def plus(self, addend: Array) -> Affine | None:
        """The sum with a finite constant."""
        addend = np.asarray(addend, np.float32)
        if self.bias is None:
            return Affine(self.precision, self.scale, addend)
        if ((self.bias != 0) & (addend != 0)).any() and not self._may_merge_addend(addend):
            return None
        return Affine(self.precision, self.scale, np.asarray(self.bias + addend))

    @property
    def may_join_sums(self) -> bool:
        """Whether a kernel may start its sums at the bias, and move the scale into its filters."""
        is_ordinary = self.scale is None or is_moderate(self.scale)
        is_exact = self.precision is Precision.EXACT
        return is_ordinary and not is_exact and _largest(self.bias) <= _MAX_BIAS

    def _may_merge_scale(self, factor: Array, merged: Array) -> bool:
        if self.precision is Precision.EXACT and not scales_exactly(factor):
            return False
        return is_moderate(merged) and (self.scale is None or is_moderate(self.scale))

    def _may_distribute(self, factor: Array, largest_bias: float) -> bool:
        if scales_exactly(factor):
            return is_moderate(factor) and math.isfinite(largest_bias)
        return self._has_rounded_sum() and largest_bias <= _MAX_BIAS

    def _may_merge_addend(self, addend: Array) -> bool:
        is_alike = _LEAST_ADDEND * _largest(self.bias) <= _largest(addend) <= _MAX_BIAS
        return is_alike and self._has_rounded_sum()

    def _has_rounded_sum(self) -> bool:
        """Whether a rounding of the bias is lost among the errors that `x + bias` has anyway."""
        return self.precision is Precision.ROUNDED and _largest(self.bias) <= _MAX_BIAS


def _largest(values: Array | None) -> float:
    return 0.0 if values is None else float(np.abs(values).max(initial=0))
