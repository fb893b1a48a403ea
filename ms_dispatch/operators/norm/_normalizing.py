"""What the normalisations share: their statistics, and their scale and bias."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, describe
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import cast, require_float, widened


def mean_over(x: Array, axes: Sequence[int]) -> Array:
    """As ndarray.mean, but silent about an empty set."""
    return np.asarray(x.sum(tuple(axes), keepdims=True) / prod(x.shape[axis] for axis in axes))


def standardize(x: Array, axes: Sequence[int], epsilon: float) -> tuple[Array, Array, Array]:
    """The standardised elements, their mean and their inverse deviation, in float64."""
    require_float(x)
    with np.errstate(all="ignore"):
        mean = mean_over(widened(x), axes)
        deviation = widened(x) - mean
        inverse = 1 / np.sqrt(mean_over(deviation * deviation, axes) + epsilon)
        return deviation * inverse, mean, inverse


def affine(y: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        y = y if scale is None else y * widened(scale)
        return np.asarray(y if bias is None else y + widened(bias)).astype(dtype)


def build_affine(g: Builder, y: Any, scale: Any, bias: Any) -> Any:
    y = y if scale is None else g.add("Mul", y, cast(g, scale, y.spec.dtype))
    return y if bias is None else g.add("Add", y, cast(g, bias, y.spec.dtype))


def check_per_channel(x: Shaped, *parameters: Any) -> None:
    channels = x.shape[1] if x.ndim > 1 else 1
    for parameter in parameters:
        if tuple(parameter.shape) != (channels,):
            shapes = describe(parameter.shape, x.shape)
            raise ShapeError(f"a parameter needs one element for each channel, but got {shapes}")


def channel_shape(x: Shaped, channels: Dim = -1) -> list[Dim]:
    """The shape in which a vector broadcasts along the channels of `x`."""
    return [channels, *[1] * (x.ndim - 2)]
