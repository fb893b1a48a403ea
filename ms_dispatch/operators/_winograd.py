"""Where Winograd's minimal filtering wins, and the filters' side of its transforms."""

from __future__ import annotations

from math import prod

import numpy as np

from ms_dispatch.graph import Dim
from ms_dispatch.operators._window import Slide
from ms_dispatch.operators.rules import Array
from ms_dispatch.storage import pack
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.layout import aligned_zeros

#: The positive roots for each number of points, as in kernels/winograd_transforms.h.
_ROOTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
#: For each size of filter, the points down and across that kernels/winograd.c has transforms for.
_SCHEMES = {(3, 3): ((6, 6), (4, 4)), (1, 3): ((1, 6),), (1, 5): ((1, 8),), (1, 7): ((1, 8),)}

_FEWEST_CHANNELS = 24
_FEWEST_PATCHES = 12
_ASSUMED_SIZE = 160
#: Costs in multiply-adds: of fetching a weight, and of transforming a value along one axis.
_WEIGHT_COST = 36
_TRANSFORM_COST = 24


def best_points(
    batch: Dim, inputs: int, outputs: int, rows: Slide, columns: Slide
) -> tuple[int, int] | None:
    """The points down and across of the cheapest scheme, or None if a direct one is cheaper."""
    slides = (rows, columns)
    if any(s.kernel > 1 and s.dilation > 1 for s in slides) or rows.stride * columns.stride > 1:
        return None
    if min(inputs, outputs) < _FEWEST_CHANNELS:
        return None
    outputs += -outputs % PANEL
    # The kernel convolves directly where a size that was left open turns out to be small.
    images = batch if isinstance(batch, int) else 1
    sizes = [s.outputs if isinstance(s.outputs, int) else _ASSUMED_SIZE for s in slides]
    pixels = images * prod(sizes)
    best, lowest = None, 0.85 * pixels * rows.kernel * columns.kernel * inputs * outputs
    for points in _SCHEMES.get((rows.kernel, columns.kernel), ()):
        patch = [n - s.kernel + 1 for s, n in zip(slides, points, strict=True)]
        patches = images * prod(-(-size // step) for size, step in zip(sizes, patch, strict=True))
        transforms = _TRANSFORM_COST * sum(n > 1 for n in points) * (inputs + outputs) * patches
        cost = prod(points) * (max(patches, _WEIGHT_COST) * inputs * outputs + transforms)
        if patches >= _FEWEST_PATCHES and cost < lowest:
            best, lowest = points, cost
    return best


def transformed_filters(filters: Array, points: tuple[int, int]) -> Array:
    """Filters (M, C, H, W) as panels of (points across, points down, C, M)."""
    height, width = filters.shape[2:]
    down, across = _evaluation(points[0], height), _evaluation(points[1], width)
    both = np.einsum("ih,jw->jihw", down, across).reshape(-1, height * width)
    # Packing first keeps the product's rows in the order in which they are stored.
    panels = pack(filters.transpose(2, 3, 1, 0), "panels")
    result = aligned_zeros((points[1], points[0], *panels.data.shape[2:]), panels.dtype)
    with np.errstate(all="ignore"):
        np.matmul(
            both.astype(np.float32),
            panels.data.reshape(height * width, -1),
            out=result.reshape(len(both), -1),
        )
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
