"""Where Winograd's minimal filtering wins, and the filters' side of its transforms."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Constant, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.conv._layer import Layer
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage import pack
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.memory import aligned_zeros

#: The positive roots for each number of points, as in kernels/conv/winograd_transforms.h.
_ROOTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
#: The points across that kernels/conv/winograd.c has for one row of so many taps.
_POINTS_FOR_TAPS = {3: 6, 4: 8, 5: 8}

_MIN_CHANNELS = 16
_MIN_PATCHES = 12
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
#: A factor of two, in the levels of kernels/conv/winograd_range.h.
_OCTAVE = 1 << 23


class Scheme(NamedTuple):
    """The points of the transforms, and how many chunks a row of the filter is cut into."""

    down: int
    across: int
    chunks: int = 1


class Estimate(NamedTuple):
    """A layer's best scheme, and its cost as a share of what would make it worthwhile."""

    share: float
    scheme: Scheme


@cache
def _schemes(height: int, width: int) -> list[Scheme]:
    if (height, width) == (3, 3):
        return [Scheme(6, 6), Scheme(4, 4)]
    if (height, width) == (2, 2):
        return [Scheme(6, 6)]
    if height != 1 or width < 3:
        return []
    cuts = sorted({-(-width // taps) for taps in _POINTS_FOR_TAPS})
    return [Scheme(1, _POINTS_FOR_TAPS[t], n) for n in cuts if (t := -(-width // n)) >= 3]


def has_schemes(layer: Layer) -> bool:
    rows, columns = layer.rows, layer.columns
    is_plain = layer.groups == rows.stride == columns.stride == 1
    is_wide = min(layer.inputs, layer.outputs) >= _MIN_CHANNELS
    return is_plain and is_wide and bool(_schemes(rows.kernel, columns.kernel))


def estimate(layer: Layer) -> Estimate:
    """The cheapest scheme for a layer that has some."""
    worthwhile: dict[Scheme | None, Estimate] = {}

    def judge(sized: Layer) -> Scheme | None:
        schemes = _schemes(layer.rows.kernel, layer.columns.kernel)
        costs = sorted((*_cost(sized, scheme), scheme) for scheme in schemes)
        estimates = [Estimate(share, scheme) for _, share, scheme in costs]
        best = next((each for each in estimates if each.share < 1), estimates[0])
        verdict = best.scheme if best.share < 1 else None
        worthwhile.setdefault(verdict, best)
        return verdict

    return worthwhile[layer.judged(judge)]


def _cost(layer: Layer, scheme: Scheme) -> tuple[int, float]:
    """In multiply-adds, and as a share of what the scheme may cost to be worthwhile."""
    rows, columns, inputs, outputs = layer.rows, layer.columns, layer.inputs, layer.outputs
    # The narrow method can fill a vector and a half.
    direct_outputs = outputs + -outputs % (PANEL // 2 if outputs < 2 * PANEL else PANEL)
    direct = int(layer.pixels) * rows.kernel * columns.kernel * inputs * direct_outputs
    outputs += -outputs % PANEL
    taps, depth = -(-columns.kernel // scheme.chunks), scheme.chunks * inputs
    down = _patches(int(rows.outputs), scheme.down - rows.kernel + 1, rows.dilation)
    across = _patches(int(columns.outputs), scheme.across - taps + 1, columns.dilation)
    patches, points = int(layer.images) * down * across, scheme.down * scheme.across
    transforms = _TRANSFORM_COST * (depth + outputs) * patches
    weights = points * depth * outputs
    is_cached = weights <= _CACHED_WEIGHTS
    per_weight = patches if is_cached else max(patches, _WEIGHT_COST)
    cost = weights * per_weight + points * transforms + patches * _PATCH_COST
    share = cost / max(1, direct * (_WORTHWHILE_IF_CACHED if is_cached else _WORTHWHILE))
    return cost, share if patches >= _MIN_PATCHES else max(share, _MIN_PATCHES / (patches + 0.5))


def _patches(outputs: int, size: int, dilation: int) -> int:
    return -(-outputs // (size * dilation)) * dilation


def suits(filters: Constant, is_transposed: bool) -> bool:
    """Whether the errors of these filters can be kept to each output's own window."""
    return _levels_of_whole(filters, is_transposed).shape != (0,)


def levels_of(ctx: LoweringContext, filters: Tensor) -> Tensor | None:
    """The table for a view of constant filters, if they are suitable."""
    whole = filters.buffer.constant
    if whole is None or not filters.is_constant:
        return None
    is_whole = same(filters.size, prod(whole.shape)) and filters.shape[:2] == whole.shape[:2]
    if is_whole and filters.strides[:2] == dense_strides(whole.shape)[:2]:
        levels = ctx.constant(_levels_of_whole(whole, False))
    else:
        levels = ctx.derive(filters, "Winograd's levels", input_levels)
    return levels if levels.size else None


def _levels_of_whole(filters: Constant, is_transposed: bool) -> Constant:
    def work_out() -> Constant:
        return Constant(input_levels(filters.array.swapaxes(0, int(is_transposed))))

    return filters.derive(("Winograd's levels", is_transposed), work_out)


def input_levels(filters: Array) -> Array:
    """The table by which kernels/conv/winograd_range.h judges inputs. Empty for unsuitable filters.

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


def transformed(filters: Array, scheme: Scheme) -> Array:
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
