"""Experimental ops that ONNX has withdrawn, and that converters from Core ML and Keras wrote."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Shape, describe
from ms_dispatch.opdef.widening import require_float
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    composite,
    described,
    int64s,
    number_like,
)


def _scaled(add: Add, x: Operand, factor: float) -> Any:
    require_float(described(x))
    return add("Mul", x, number_like(x, factor))


def _image_shape(x: Operand) -> Shape:
    shape: Shape = described(x).shape
    if len(shape) != 4:
        raise ShapeError(f"images of (N, C, H, W) are needed, not {describe(shape)}")
    return shape


@composite("Affine")
def affine(add: Add, x: Operand, *, alpha: float = 1.0, beta: float = 0.0) -> Any:
    """`alpha * x + beta`."""
    return add("Add", _scaled(add, x, alpha), number_like(x, beta))


@composite("ScaledTanh")
def scaled_tanh(add: Add, x: Operand, *, alpha: float, beta: float) -> Any:
    """`alpha * tanh(beta * x)`."""
    return _scaled(add, add("Tanh", _scaled(add, x, beta)), alpha)


@composite("ParametricSoftplus")
def parametric_softplus(add: Add, x: Operand, *, alpha: float, beta: float) -> Any:
    """`alpha * softplus(beta * x)`."""
    return _scaled(add, add("Softplus", _scaled(add, x, beta)), alpha)


@composite("ImageScaler")
def image_scaler(add: Add, x: Operand, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Any:
    """`scale * x`, plus a bias for each channel."""
    shape, scaled = _image_shape(x), _scaled(add, x, scale)
    if not len(bias):
        return scaled
    if shape[1] != len(bias):
        raise ShapeError(f"{len(bias)} biases do not fit the channels of {describe(shape)}")
    return add("Add", scaled, np.array(bias, described(x).dtype).reshape(-1, 1, 1))


@composite("Crop")
def crop(add: Add, x: Operand, *, border: Sequence[int], scale: Sequence[int] = ()) -> Any:
    """Images without their left, top, right and bottom borders, or `scale` high and wide."""
    *_, height, width = shape = _image_shape(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ShapeError("border needs 4 sizes and scale 2, none of them negative")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if len(scale) else [height - bottom, width - right]
    if height < top + bottom or width < left + right or height < ends[0] or width < ends[1]:
        raise ShapeError(f"the crop does not lie within images of {describe(shape)}")
    return add("Slice", x, int64s(top, left), ends, int64s(2, 3))


@composite("DynamicSlice")
def dynamic_slice(
    add: Add, data: Operand, starts: Operand, ends: Operand, axes: Operand | None = None
) -> Any:
    """Slice, from before it took its bounds as inputs."""
    return add("Slice", data, starts, ends, axes)
