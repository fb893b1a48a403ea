"""GridSample, which reads an image at computed positions, and the grids for it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, ints
from ms_dispatch.opdef.widening import cast, is_half, widened
from ms_dispatch.operators.image.coordinates import cubic
from ms_dispatch.operators.image.interpolation import Tap, bounded, interpolate, linear_taps
from ms_dispatch.program import Tensor

#: How many pixels along each axis a mode reads. Opset 16 has the names with "bi".
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
#: In the order in which kernels/image/sampling.c numbers them.
_PADDINGS = ("zeros", "border", "reflection")


def _grid_sample_shape(
    x: Shaped,
    grid: Shaped,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Spec:
    if mode not in _TAPS or padding_mode not in _PADDINGS:
        raise ShapeError(f"the mode {mode!r} or the padding {padding_mode!r} is not known")
    fits = x.ndim == grid.ndim > 2 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.ndim - 2)
    if not fits or any(size < 1 for size in x.shape[2:]):
        raise ShapeError(f"the images and the grid, {describe(x.shape, grid.shape)}, clash")
    return Spec(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))


def _reflected(at: Array, low: float, high: float) -> Array:
    """`at` folded back between two mirrors."""
    span = high - low
    phase = np.abs(at - low) % (2 * span) if span else np.zeros_like(at)
    return np.where((at >= low) & (at <= high), at, low + np.minimum(phase, 2 * span - phase))


def _axis_taps(coordinate: Array, size: int, width: int, padding: str, aligns: int) -> list[Tap]:
    """The position is worked out in the grid's precision, which decides ties."""
    at = bounded((coordinate + 1) / 2 * (size - 1) if aligns else ((coordinate + 1) * size - 1) / 2)
    mirrors = (0.0, size - 1.0) if aligns else (-0.5, size - 0.5)
    at = widened(_reflected(at, *mirrors) if padding == "reflection" else at)
    if width == 1:
        taps = [(np.rint(at).astype(np.int64), np.ones(at.shape))]
    elif width == 2:
        taps = linear_taps(at)
    else:
        pixels = [np.floor(at).astype(np.int64) + shift for shift in range(-1, 3)]
        taps = [(pixel, cubic(np.abs(at - pixel), -0.75)) for pixel in pixels]
    if padding == "reflection":
        taps = [(_reflected(pixel, *mirrors).astype(np.int64), weight) for pixel, weight in taps]
    return taps if padding == "zeros" else [(pixel.clip(0, size - 1), w) for pixel, w in taps]


@operator("GridSample", shape=_grid_sample_shape, operands=(1,))
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Array:
    """Each image at its grid's points, whose coordinates run from -1 to 1, last axis first."""
    shape = _grid_sample_shape(x, grid, mode=mode, padding_mode=padding_mode).shape
    y = np.empty([int(dim) for dim in shape], x.dtype)
    grid = grid.astype(np.float32) if is_half(grid.dtype) else grid
    with np.errstate(all="ignore"):
        for item, points in enumerate(grid):
            taps = [
                _axis_taps(points[..., -1 - axis], size, _TAPS[mode], padding_mode, align_corners)
                for axis, size in enumerate(x.shape[2:])
            ]
            y[item] = interpolate(widened(x[item]), taps)
    return y


@grid_sample.expansion
def _grid_sample_through_float32(g: Builder, x: Any, grid: Any, **attributes: Any) -> Any:
    if not (is_half(x.spec.dtype) and is_half(grid.spec.dtype)):
        return None
    y = g.add("GridSample", cast(g, x, np.float32), cast(g, grid, np.float32), **attributes)
    return cast(g, y, x.spec.dtype)


def _suits_grid_kernel(x: Shaped, grid: Shaped, **_: Any) -> bool:
    return bool(x.ndim <= 5 and grid.dtype == np.float32)


@grid_sample.native("float32", when=_suits_grid_kernel, layouts=ANY_LAYOUT)
def lower_grid_sample(
    ctx: LoweringContext,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    order = (0, *range(2, x.ndim), 1)
    y, images = ctx.output(0, order), ctx.dense(x, order).transposed(order)
    points = ctx.reshape(ctx.dense(grid), (x.shape[0], prod(grid.shape[1:-1]), x.ndim - 2))
    params = (_TAPS[mode], _PADDINGS.index(padding_mode), int(align_corners))
    ctx.call("grid_sample_f32", [images, points], [y.transposed(order)], params)
    return y


def _affine_grid_shape(theta: Shaped, size: Shaped, *, align_corners: int = 0) -> Spec:
    batch, _, *extents = ints(size)
    if tuple(theta.shape) != (batch, len(extents), len(extents) + 1):
        raise ShapeError(f"theta and the size, {describe(theta.shape, ints(size))}, clash")
    return Spec(theta.dtype, (batch, *extents, len(extents)))


def _pixel_centres(extents: Sequence[int], align_corners: int) -> Array:
    """(points, rank + 1): each pixel's coordinates, last axis first, and then a one."""
    axes = [
        np.linspace(-1, 1, size) if align_corners else (2 * np.arange(size) + 1) / size - 1
        for size in extents
    ]
    columns = [*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(extents)]
    return np.stack(columns, -1).reshape(prod(extents), len(columns))


@operator("AffineGrid", shape=_affine_grid_shape, operands=(1,))
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    """The grid with which GridSample applies the affine maps `theta` to images of `size`."""
    shape = [int(dim) for dim in _affine_grid_shape(theta, size).shape]
    points = _pixel_centres(shape[1:-1], align_corners) @ widened(theta).transpose(0, 2, 1)
    return np.asarray(points.reshape(shape), theta.dtype)


@affine_grid.expansion
def _expand_affine_grid(g: Builder, theta: Any, size: Any, *, align_corners: int = 0) -> Any:
    spec = _affine_grid_shape(theta.spec, size.spec)
    if is_half(spec.dtype):
        return None
    centres = _pixel_centres([int(dim) for dim in spec.shape[1:-1]], align_corners)
    points = g.add("MatMul", centres.astype(spec.dtype), g.add("Transpose", theta, perm=(0, 2, 1)))
    return g.add("Reshape", points, list(spec.shape), allowzero=1)
