"""MaxUnpool, which puts the results of a MaxPool back where they came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import Ints, per_axis
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, ints
from ms_dispatch.program import Tensor


def _unpooled_shape(
    x: Shaped, *, kernel_shape: Sequence[int], pads: Ints = None, strides: Ints = None
) -> list[Any]:
    if (rank := x.ndim - 2) < 0:
        raise ShapeError(f"{describe(x.shape)} has no channel axis")
    kernels = per_axis("kernel_shape", kernel_shape, rank, 1)
    steps, margins = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    sizes = [
        (size - 1) * steps[axis] + kernels[axis] - margins[axis] - margins[rank + axis]
        for axis, size in enumerate(x.shape[2:])
    ]
    return [*x.shape[:2], *sizes]


def _max_unpool_shape(
    x: Shaped, indices: Shaped, output_shape: Shaped | None = None, **window: Any
) -> Spec:
    if tuple(x.shape) != tuple(indices.shape):
        raise ShapeError(f"values and indices of {describe(x.shape, indices.shape)} differ")
    least = _unpooled_shape(x, **window)
    shape = least if output_shape is None else ints(output_shape)
    if len(shape) != len(least) or any(a < b for a, b in zip(shape, least, strict=True)):
        raise ShapeError(f"an output of {describe(shape)} cannot hold {describe(least)}")
    return Spec(x.dtype, shape)


@operator("MaxUnpool", shape=_max_unpool_shape, operands=(1, 2))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Zeros, with `x` at the flat `indices` that MaxPool gave."""
    window: dict[str, Any] = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    shape = _max_unpool_shape(x, indices, output_shape, **window).shape
    y = np.zeros([int(size) for size in shape], x.dtype)
    if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
        raise InputError(f"an index of MaxUnpool lies outside its output of {y.shape}")
    y.flat[indices.ravel()] = x.ravel()
    return y


def _has_long_indices(x: Shaped, indices: Shaped, *others: Any, **window: Any) -> bool:
    return bool(indices.dtype == np.int64)


@max_unpool.native("any", when=_has_long_indices)
def lower_max_unpool(
    ctx: LoweringContext, x: Tensor, indices: Tensor, *others: Any, **window: Any
) -> Tensor:
    y = ctx.output()
    ctx.call("max_unpool", [ctx.dense(x), ctx.dense(indices)], [y])
    return y
