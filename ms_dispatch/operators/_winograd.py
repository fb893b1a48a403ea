"""Where Winograd's minimal filtering wins, and the filters' side of its transforms."""

from __future__ import annotations

from math import inf, prod
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Dim
from ms_dispatch.operators._window import Slide, likely_size
from ms_dispatch.operators.rules import Array
from ms_dispatch.storage import pack
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.memory import aligned_zeros

#: The positive roots for each number of points, as in kernels/winograd_transforms.h.
_ROOTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
#: The points across that kernels/winograd.c has for one row of so many taps.
_POINTS_FOR_TAPS = {3: 6, 4: 8, 5: 8}

_FEWEST_CHANNELS = 16
_FEWEST_PATCHES = 12
#: Costs in multiply-adds: of fetching a weight from memory, transforming a value, placing a patch.
_WEIGHT_COST = 36

_TRANSFORM_COST = 14
_PATCH_COST = 2000
_CACHED_WEIGHTS = 300_000
#: What Winograd may cost, as a share of the direct method, to be worth its memory.
_WORTHWHILE = 0.8
#: The same for few weights, where the direct method has overheads too.
_WORTHWHILE_IF_CACHED = 1.04

#: How much smaller than a filter's other taps one may be, over all channels.
_TAP_RANGE = 32
#: How far a filter's taps for one channel, and any one weight, may fall short of the other filters'
#: and still count as the same. Trained filters are within these.
_KERNEL_SLACK = 64
_WEIGHT_SLACK = 2**16
#: The share of the channels that every filter must read with all its taps.
_SHARED_CHANNELS = 1 / 4
#: The transforms enlarge a sum by less than 2 ** 24.
_LARGEST_SUM = 2.0**100
#: A factor of two, in the levels of kernels/winograd_range.h.
_OCTAVE = 1 << 23


class Scheme(NamedTuple):
    """The points of the transforms, and how many chunks a row of the filter is cut into."""

    down: int
    across: int
    chunks: int = 1


def _schemes(height: int, width: int) -> list[Scheme]:
    if (height, width) == (3, 3):
        return [Scheme(6, 6), Scheme(4, 4)]
    if (height, width) == (2, 2):
        return [Scheme(6, 6)]
    if height != 1 or width < 3:
        return []
    cuts = sorted({-(-width // taps) for taps in _POINTS_FOR_TAPS})
    return [Scheme(1, _POINTS_FOR_TAPS[t], n) for n in cuts if (t := -(-width // n)) >= 3]


def best_scheme(
    batch: Dim, inputs: int, outputs: int, rows: Slide, columns: Slide
) -> Scheme | None:
    """The cheapest scheme, or None if a direct convolution is about as cheap."""
    if rows.stride * columns.stride > 1 or min(inputs, outputs) < _FEWEST_CHANNELS:
        return None
    # The direct method can fill a vector and a half.
    direct_outputs = outputs + -outputs % (PANEL // 2 if outputs < 2 * PANEL else PANEL)
    outputs += -outputs % PANEL
    # The kernel convolves directly where a size that was left open turns out to be small.
    images = batch if isinstance(batch, int) else 1
    height, width = (likely_size(slide.outputs) for slide in (rows, columns))
    direct = images * height * width * rows.kernel * columns.kernel * inputs * direct_outputs
    best, lowest = None, inf
    for scheme in _schemes(rows.kernel, columns.kernel):
        taps, depth = -(-columns.kernel // scheme.chunks), scheme.chunks * inputs
        down = _patches(height, scheme.down - rows.kernel + 1, rows.dilation)
        patches = images * down * _patches(width, scheme.across - taps + 1, columns.dilation)
        transforms = _TRANSFORM_COST * (depth + outputs) * patches
        points = scheme.down * scheme.across
        weights = points * depth * outputs
        is_cached = weights <= _CACHED_WEIGHTS
        per_weight = patches if is_cached else max(patches, _WEIGHT_COST)
        cost = weights * per_weight + points * transforms + patches * _PATCH_COST
        limit = direct * (_WORTHWHILE_IF_CACHED if is_cached else _WORTHWHILE)
        if patches >= _FEWEST_PATCHES and cost < min(lowest, limit):
            best, lowest = scheme, cost
    return best


def _patches(outputs: int, size: int, dilation: int) -> int:
    return -(-outputs // (size * dilation)) * dilation


def input_levels(filters: Array) -> Array:
    """The table by which kernels/winograd_range.h judges inputs. Empty for unsuitable filters.

    A patch's error comes from every input that a filter weighs, but an output's tolerance only from
    those that its own taps weigh. So a channel has two weights: the most and the least that any
    filter gives it. Filters of one sign cancel nothing, and their direct sums are far more exact.
    """
    unsuitable = np.empty(0, np.int32)
    outputs, inputs = filters.shape[:2]
    flat = filters.reshape(outputs, -1)
    lowest, highest = flat.min(1), flat.max(1)
    is_live = (lowest != 0) | (highest != 0)
    largest = np.maximum(highest, -lowest)[is_live, None]
    is_mixed = (lowest < 0) & (highest > 0)
    if not is_live.any() or (is_live & ~is_mixed).any() or not (largest < _LARGEST_SUM).all():
        return unsuitable
    sizes = np.abs(flat if is_live.all() else flat[is_live])
    taps = sizes.shape[1] // inputs
    with np.errstate(all="ignore"):
        sizes /= largest
        kernels = (sizes.reshape(-1, taps) @ np.ones(taps, np.float32)).reshape(-1, inputs)
        means = kernels.mean(1, keepdims=True)
        most = (kernels / means).max(0)
        least = np.minimum(most, _KERNEL_SLACK * (kernels / means).min(0))
        sizes *= taps / means
        least = np.minimum(least, _WEIGHT_SLACK * sizes.min(0).reshape(inputs, taps).min(1))
        by_tap = (1 / np.maximum(most, 2.0**-60)) @ sizes.reshape(-1, inputs, taps)
        if (by_tap.min(1) * _TAP_RANGE < by_tap.max(1)).any():
            return unsuitable
        if least.sum() < _SHARED_CHANNELS * most.sum():
            return unsuitable
        octaves = np.log2(np.concatenate([most, least]) / most.max()).clip(-255, 0)
    ceiling = np.float32(_LARGEST_SUM / max(1.0, float(largest.max()) * sizes.shape[1]))
    return np.append((octaves * _OCTAVE).astype(np.int32), ceiling.view(np.int32))


def transformed_filters(filters: Array, scheme: Scheme) -> Array:
    """Filters (M, C, H, W) as panels of (points across, points down, chunks * C, M)."""
    outputs, inputs, height, width = filters.shape
    taps = -(-width // scheme.chunks)
    if scheme.chunks > 1:
        filters = np.pad(filters, [(0, 0)] * 3 + [(0, scheme.chunks * taps - width)])
    by_tap = filters.reshape(outputs, inputs, height, scheme.chunks, taps).transpose(2, 4, 3, 1, 0)
    # Packing first keeps the product's rows in the order in which they are stored.
    panels = pack(by_tap.reshape(height * taps, -1, outputs), "panels").data
    down, across = _evaluation(scheme.down, height), _evaluation(scheme.across, taps)
    both = np.einsum("ih,jw->jihw", down, across).reshape(-1, len(panels)).astype(np.float32)
    result = aligned_zeros((scheme.across, scheme.down, *panels.shape[1:]), panels.dtype)
    with np.errstate(all="ignore"):
        np.matmul(both, panels.reshape(len(panels), -1), out=result.reshape(len(both), -1))
    return result


def _evaluation(points: int, taps: int) -> Array:
    """The matrix that evaluates a filter at each point, over that point's Lagrange divisor."""
    if points == 1:
        return np.ones((1, 1))
    finite = [0.0, *(sign * root for root in _ROOTS[points] for sign in (1, -1))]
    matrix = np.zeros((points, taps))
    for row, at in enumerate(finite):
        matrix[row] = at ** np.arange(taps) / prod(at - other for other in finite if other != at)
    matrix[-1, -1] = 1
    return matrix
