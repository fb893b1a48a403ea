"""TensorFlow's crop_and_resize, as com.microsoft has it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Dim, describe
from ms_dispatch.opdef.rules import ints
from ms_dispatch.opdef.widening import require_float
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    cast_to,
    composite,
    described,
    int64s,
    number_like,
    positions_up_to,
)

_MODES = ("bilinear", "nearest")


def _sample_points(add: Add, boxes: Operand, axis: int, size: Dim, count: int) -> tuple[Any, Any]:
    """Where each box's samples lie along an image's axis 0 or 1, and which are on the image.

    Both are [box, row, column, channel], to be broadcast. A point off the image is given as 0.
    """
    dtype, zero = described(boxes).dtype, number_like(boxes, 0)
    start, end = (add("Gather", boxes, int64s(axis + at), axis=1) for at in (0, 2))
    last = cast_to(add, add("Sub", [size], int64s(1)), dtype)
    if count == 1:
        points = add("Mul", add("Mul", add("Add", start, end), number_like(boxes, 0.5)), last)
    else:
        step = add("Div", add("Mul", add("Sub", end, start), last), number_like(boxes, count - 1))
        offsets = add("Mul", cast_to(add, positions_up_to(add, count - 1), dtype), step)
        # The last point comes from the box's end, so that rounding cannot take it off the image.
        points = add("Add", add("Mul", start, last), offsets)
        points = add("Concat", points, add("Mul", end, last), axis=1)
    points = add("Unsqueeze", points, int64s(2 - axis, 3))
    is_inside = add("And", add("GreaterOrEqual", points, zero), add("LessOrEqual", points, last))
    return add("Where", is_inside, points, zero), is_inside


def _interpolated(add: Add, points: Operand, mode: str, read: Add) -> Any:
    """What `read(whole positions)` gives at `points`. Halves round up, as in TensorFlow."""
    below = add("Floor", points)
    fraction = add("Sub", points, below)
    if mode == "nearest":
        is_below = add("Less", fraction, number_like(points, 0.5))
        return read(cast_to(add, add("Where", is_below, below, add("Ceil", points)), np.int64))
    low, high = (read(cast_to(add, at, np.int64)) for at in (below, add("Ceil", points)))
    fraction = cast_to(add, fraction, described(low).dtype)
    return add("Add", low, add("Mul", add("Sub", high, low), fraction))


@composite("com.microsoft::CropAndResize")
def crop_and_resize(
    add: Add,
    x: Operand,
    rois: Operand,
    batch_indices: Operand,
    crop_size: Operand,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Any:
    """Samples of boxes whose top, left, bottom and right run from 0 to 1 over their image."""
    shape, boxes, owners = (described(each).shape for each in (x, rois, batch_indices))
    sizes, mode = [int(size) for size in ints(described(crop_size))], mode.lower()
    require_float(described(x))
    if len(shape) != 4 or len(owners) != 1 or tuple(boxes) != (owners[0], 4):
        raise ShapeError(f"{describe(shape, boxes, owners)} are not images, boxes and indices")
    if len(sizes) != 2 or min(sizes) < 1:
        raise ShapeError(f"crop_size must be a positive height and width, not {sizes}")
    if mode not in _MODES:
        raise InputError(f"the mode {mode!r} is none of {_MODES}")
    batch, channels, height, width = shape
    pixels = add("Transpose", x, perm=(0, 2, 3, 1))
    pixels = add("Reshape", pixels, [batch * height * width, channels], allowzero=1)
    images = add("Unsqueeze", cast_to(add, batch_indices, np.int64), int64s(1, 2, 3))
    # Gather would count a negative index from the end. One beyond the end is an error.
    images = add("Where", add("Less", images, int64s(0)), [batch], images)
    rois = cast_to(add, rois, np.promote_types(described(rois).dtype, np.float32))
    rows, has_row = _sample_points(add, rois, 0, height, sizes[0])
    columns, has_column = _sample_points(add, rois, 1, width, sizes[1])

    def along_row(row: Any) -> Any:
        start = add("Mul", add("Add", add("Mul", images, [height]), row), [width])

        def pixel(column: Any) -> Any:
            return add("Gather", pixels, add("Squeeze", add("Add", start, column), int64s(3)))

        return _interpolated(add, columns, mode, pixel)

    samples, outside = (
        _interpolated(add, rows, mode, along_row),
        number_like(x, extrapolation_value),
    )
    y = add("Where", add("And", has_row, has_column), samples, outside)
    return add("Transpose", y, perm=(0, 3, 1, 2))
