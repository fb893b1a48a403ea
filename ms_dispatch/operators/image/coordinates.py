"""Where Resize samples its input along one axis, and with which weights."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Dim, Real, same


class Coordinates(enum.IntEnum):
    """The coordinate_transformation_modes, as kernels/image/resize_job.h numbers them."""

    HALF_PIXEL = 0
    HALF_PIXEL_SYMMETRIC = 1
    PYTORCH_HALF_PIXEL = 2
    ALIGN_CORNERS = 3
    ASYMMETRIC = 4
    TF_HALF_PIXEL_FOR_NN = 5
    TF_CROP_AND_RESIZE = 6


class Rounding(enum.IntEnum):
    """The nearest_modes, as kernels/image/resize_job.h numbers them."""

    ROUND_PREFER_FLOOR = 0
    ROUND_PREFER_CEIL = 1
    FLOOR = 2
    CEIL = 3


@dataclass(frozen=True, slots=True)
class AxisResize:
    """What becomes of one axis. With no scale, that is the ratio of the sizes."""

    inputs: Dim
    outputs: Dim
    scale: Real | None = None

    @property
    def is_identity(self) -> bool:
        return (self.scale is None or self.scale.equals(1)) and same(self.inputs, self.outputs)

    @property
    def factor(self) -> Real:
        """The scale in force, as a float32."""
        if self.scale is not None:
            return self.scale
        inputs, outputs = Real.of(self.inputs).as_float32(), Real.of(self.outputs).as_float32()
        return (outputs / inputs).as_float32()

    @property
    def ratio(self) -> np.float32:
        return np.float32(float(self.factor))

    @property
    def scale_param(self) -> Dim:
        """The scale as kernels/image/resize_job.h takes it."""
        return 0 if self.scale is None else self.scale.bits


def source_coordinates(change: AxisResize, mode: Coordinates, start: float, end: float) -> Array:
    """The input coordinate of each output. Rounding decides ties, so this is all in float32."""
    scale, inputs, outputs = change.ratio, np.float32(int(change.inputs)), int(change.outputs)
    length = scale * inputs if change.scale else np.float32(outputs)
    at: Array = np.arange(outputs, dtype=np.float32)
    if mode is Coordinates.TF_CROP_AND_RESIZE:
        if outputs == 1:
            return at + (start + end) / 2 * (inputs - 1)
        return start * (inputs - 1) + at * (end - start) * (inputs - 1) / (outputs - 1)
    if outputs == 1 and mode in (Coordinates.ALIGN_CORNERS, Coordinates.PYTORCH_HALF_PIXEL):
        return at
    match mode:
        case Coordinates.ALIGN_CORNERS:
            return at * (inputs - 1) / (outputs - 1)
        case Coordinates.ASYMMETRIC:
            return at / scale
        case Coordinates.TF_HALF_PIXEL_FOR_NN:
            return (at + 0.5) / scale
        case Coordinates.HALF_PIXEL_SYMMETRIC:
            return inputs / 2 * (1 - outputs / length) + (at + 0.5) / scale - 0.5
    return (at + 0.5) / scale - 0.5


def nearest_inputs(at: Array, rounding: Rounding, size: int) -> Array:
    low = np.floor(at)
    rounds_up: Any = {
        Rounding.ROUND_PREFER_FLOOR: at - low > 0.5,
        Rounding.ROUND_PREFER_CEIL: at - low >= 0.5,
        Rounding.FLOOR: False,
        Rounding.CEIL: at > low,
    }[rounding]
    return np.clip(low.astype(np.int64) + rounds_up, 0, size - 1)


def triangle(distance: Array) -> Array:
    return np.maximum(0, 1 - distance)


def cubic(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def filtered(
    x: Array,
    at: Array,
    weigh: Callable[[Array], Array],
    radius: int,
    width: float,
    exclude_outside: bool,
) -> Array:
    """Samples the last axis with a filter of that radius, stretched to `width` times its own."""
    size, reach = x.shape[-1], ceil(radius * width)
    if radius == 1 and width == 1:
        at = np.clip(at, 0, size - 1)
    positions = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    weights = weigh(np.abs(positions - at.astype(np.float64)) / width)
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < size))
    weights = weights / weights.sum(0)
    y = np.zeros((*x.shape[:-1], len(at)))
    for tap, weight in zip(np.clip(positions, 0, size - 1), weights, strict=True):
        y += np.where(weight == 0, 0, x[..., tap] * weight)
    return y
