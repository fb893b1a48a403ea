"""Complex numbers as pairs of real ones, and back. Neither way needs a task."""

from __future__ import annotations

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor, dense_strides


def _parts_shape(z: Shaped) -> Spec:
    if z.dtype.kind != "c":
        raise ShapeError(f"complex numbers are needed, not {z.dtype}")
    return Spec(np.finfo(z.dtype).dtype, (*z.shape, 2))


@operator("ms_dispatch::Parts", shape=_parts_shape)
def parts(z: Array) -> Array:
    """The real and the imaginary parts, along a new last axis."""
    _parts_shape(z)
    return np.stack([z.real, z.imag], -1)


@parts.native("complex64", "complex128")
def lower_parts(ctx: LoweringContext, z: Tensor) -> Tensor:
    spec, strides = _parts_shape(z), [2 * stride for stride in z.strides]
    return Tensor(z.buffer, spec.dtype, spec.shape, (*strides, 1), 2 * z.offset)


def _complex_shape(pairs: Shaped) -> Spec:
    if pairs.dtype.name not in ("float32", "float64") or not pairs.ndim or pairs.shape[-1] != 2:
        given = f"{pairs.dtype} of shape {describe(pairs.shape)}"
        raise ShapeError(f"pairs of float32 or float64 are needed, not {given}")
    return Spec(np.result_type(pairs.dtype, np.complex64), pairs.shape[:-1])


@operator("ms_dispatch::Complex", shape=_complex_shape)
def complex_(pairs: Array) -> Array:
    """The numbers whose real and imaginary parts lie along the last axis."""
    return np.array(pairs, order="C").view(_complex_shape(pairs).dtype)[..., 0]


@complex_.native("float32", "float64", name="complex")
def lower_complex(ctx: LoweringContext, pairs: Tensor) -> Tensor:
    spec, pairs = _complex_shape(pairs), ctx.dense(pairs)
    if not same(pairs.offset, 0):
        pairs = ctx.relayout(pairs, tuple(range(pairs.ndim)))
    return Tensor(pairs.buffer, spec.dtype, spec.shape, dense_strides(spec.shape))
