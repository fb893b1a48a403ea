"""Interval arithmetic for float32 graphs: where each result may lie if only rounding changes.

A step that is exact in float32 widens nothing, so an exact cancellation must stay exact.
"""

from dataclasses import dataclass

import numpy as np

#: The relative error allowed to each step that rounds.
ROUNDING = 16 * float(np.finfo(np.float32).eps)
UNDERFLOW, OVERFLOW = 1e-43, 3e38
#: A scale may move across a product, so its sums need this much room below an overflow.
HEADROOM = 2**8


@dataclass
class Interval:
    """NaN bounds stand for a certain NaN, and infinite ones for any result at all."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def at(cls, x):
        x = np.asarray(x, np.float64)
        return cls(np.where(np.isinf(x), -np.inf, x), np.where(np.isinf(x), np.inf, x))

    @property
    def is_free(self):
        return np.isinf(self.low)

    @property
    def is_nan(self):
        return np.isnan(self.low)

    @property
    def size(self):
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def moved(self, move):
        return Interval(move(self.low), move(self.high))

    def blurred(self, slack=0.0):
        """With room for a rounding, even where it is exact."""
        with np.errstate(invalid="ignore"):
            low, high = (ROUNDING * np.abs(x) + slack for x in (self.low, self.high))
            return Interval(self.low - low, self.high + high)

    def excludes(self, y):
        is_inside = np.where(self.is_nan, np.isnan(y), (self.low <= y) & (y <= self.high))
        return ~(is_inside | self.is_free)


def _settled(low, high, is_free, is_nan):
    is_free = is_free | ~((np.abs(low) < OVERFLOW) & (np.abs(high) < OVERFLOW))
    low, high = np.where(is_free, -np.inf, low), np.where(is_free, np.inf, high)
    return Interval(np.where(is_nan, np.nan, low), np.where(is_nan, np.nan, high))


def _rounded(low, high, may_be_exact=True):
    """Rounding never changes a sign."""
    is_exact = may_be_exact & (low == high) & (low.astype(np.float32) == low)
    wide = Interval(low, high).blurred(UNDERFLOW)
    below = np.where(low >= 0, np.maximum(wide.low, 0), wide.low)
    above = np.where(high <= 0, np.minimum(wide.high, 0), wide.high)
    return np.where(is_exact, low, below), np.where(is_exact, high, above)


@np.errstate(all="ignore")
def combined(function, a, b):
    """A sum, difference, product or quotient."""
    corners = np.array([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)])
    is_free = a.is_free | b.is_free
    if function is np.divide:
        is_free = is_free | ((b.low <= 0) & (b.high >= 0))
    # Even float64 loses a term that is this small.
    is_lost = (a.size * b.size != 0) & (np.abs(np.log2(a.size / b.size)) > 28)
    may_be_exact = ~is_lost if function in (np.add, np.subtract) else True
    low, high = _rounded(corners.min(0), corners.max(0), may_be_exact)
    return _settled(low, high, is_free, a.is_nan | b.is_nan)


@np.errstate(all="ignore")
def increasing(function, x, least=-np.inf, most=np.inf, slack=0.0):
    """An increasing function whose results lie from `least` to `most`."""
    low, high = _rounded(function(x.low) - slack, function(x.high) + slack)
    return _settled(np.maximum(low, least), np.minimum(high, most), x.is_free, x.is_nan)


@np.errstate(all="ignore")
def product(multiply, x, w):
    """A matrix product or a convolution, whose terms may be added in any order."""
    w = w.astype(np.float64)
    is_free, is_nan = (multiply(1.0 * each, np.ones_like(w)) > 0 for each in (x.is_free, x.is_nan))
    x = x.moved(lambda bound: np.where(np.isfinite(bound), bound, 0))
    middle, radius = multiply((x.low + x.high) / 2, w), multiply((x.high - x.low) / 2, np.abs(w))
    reach, terms = multiply(x.size, np.abs(w)), multiply(1.0 * (x.size != 0), 1.0 * (w != 0))
    is_whole = all((each == np.rint(each)).all() for each in (x.low, x.high)) & (reach < 2**22)
    is_exact = (4 * w == np.rint(4 * w)).all() & (is_whole | (terms <= 1))
    noise = np.where(is_exact, 0, ROUNDING * reach + UNDERFLOW)
    low, high = _rounded(middle - radius - noise, middle + radius + noise)
    return _settled(low, high, is_free | (reach * HEADROOM > OVERFLOW), is_nan)


@np.errstate(all="ignore")
def softmax(x):
    """Along the last axis."""

    def share(own, others):
        gaps = others[..., None, :] - own[..., None]
        return 1 / np.where(np.eye(own.shape[-1], dtype=bool), 1, np.exp(gaps)).sum(-1)

    x = x.blurred()
    low, high = _rounded(share(x.low, x.high), share(x.high, x.low))
    is_free, is_nan = (each.any(-1, keepdims=True) for each in (x.is_free, x.is_nan))
    return _settled(low, high, is_free, is_nan)
