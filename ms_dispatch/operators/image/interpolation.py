"""Reading an image between its pixels, for references."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ms_dispatch.graph import Array

#: Along one axis: a pixel for each point, which may lie outside the image, and its weight.
Tap = tuple[Array, Array]

#: Farther out than this, in pixels, a coordinate is taken to be this far. So is a NaN, below.
_FARTHEST = 2.0**30


def bounded(at: Array) -> Array:
    return np.where(np.isnan(at), -_FARTHEST, at.clip(-_FARTHEST, _FARTHEST))


def linear_taps(at: Array) -> list[Tap]:
    low = np.floor(at)
    return [(low.astype(np.int64), 1 - (at - low)), (low.astype(np.int64) + 1, at - low)]


def interpolate(image: Array, taps: Sequence[Sequence[Tap]]) -> Array:
    """(channels, points...) from (channels, axes...) and each axis's taps. Outside, it is zero."""
    total = np.zeros(())
    for corner in itertools.product(*taps):
        pixels, weights = zip(*corner, strict=True)
        within = [at.clip(0, size - 1) for at, size in zip(pixels, image.shape[1:], strict=True)]
        inside = functools.reduce(np.logical_and, map(np.equal, pixels, within))
        weighted = image[:, *within] * functools.reduce(np.multiply, weights)
        total = total + np.where(inside, weighted, 0)
    return total
