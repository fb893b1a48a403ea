"""Ops that only restate where elements lie. In a Program they are stride rules, not tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Shape, Spec, Value, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, broadcast_shapes, ints, normalize_axes, normalize_axis
from ms_dispatch.program import Tensor
from ms_dispatch.runtime.references import Binding


@operator("Identity", shape=lambda input: Spec(input.dtype, input.shape))
def identity(input: Shaped) -> Any:
    """The input itself."""
    return input


@identity.expansion
def _skip_identity(g: Builder, input: Value) -> Value:
    return input


@identity.native("any", layouts=ANY_LAYOUT)
def lower_identity(ctx: LoweringContext, input: Tensor) -> Tensor:
    return input


def _lower_reshaping(
    ctx: LoweringContext, data: Tensor, *operands: Any, **attributes: Any
) -> Tensor:
    return ctx.reshape(data, ctx.specs[0].shape)


def _reshaped(data: Shaped, shape: Any, allowzero: int) -> Shape:
    dims = list(ints(shape))
    for axis, dim in enumerate(dims):
        if not allowzero and dim == 0:
            if axis >= data.ndim:
                raise ShapeError(f"a 0 at axis {axis} has no size to copy from rank {data.ndim}")
            dims[axis] = data.shape[axis]
    free = [axis for axis, dim in enumerate(dims) if dim < 0]
    rest = prod(dim for axis, dim in enumerate(dims) if axis not in free)
    if len(free) == 1 and dims[free[0]] == -1 and rest != 0:
        dims[free.pop()] = data.size // rest
    if free or prod(dims) != data.size:
        raise ShapeError(f"{describe(data.shape)} cannot be reshaped to {describe(ints(shape))}")
    return tuple(dims)


def _reshape_shape(data: Spec, shape: Spec, *, allowzero: int = 0) -> Spec:
    return Spec(data.dtype, _reshaped(data, shape, allowzero))


@operator("Reshape", shape=_reshape_shape, operands=(1,))
def reshape(data: Array, shape: Array, *, allowzero: int = 0) -> Array:
    """The same elements in another shape. -1 is inferred, and 0 copies unless `allowzero`."""
    return data.reshape(_reshaped(data, shape, allowzero))


@reshape.on_objects("object")
def _bind_reshape(objects: ModuleType, *, allowzero: int = 0) -> Binding:
    return (objects.reshape,)


def _flattened(shape: Shape, axis: int) -> Shape:
    axis = axis if axis == len(shape) else normalize_axis(axis, len(shape))
    return prod(shape[:axis]), prod(shape[axis:])


@operator("Flatten", shape=lambda input, axis=1: Spec(input.dtype, _flattened(input.shape, axis)))
def flatten(input: Array, *, axis: int = 1) -> Array:
    """A matrix whose rows span the axes before `axis`."""
    return input.reshape(_flattened(input.shape, axis))


@flatten.on_objects("object")
def _bind_flatten(objects: ModuleType, *, axis: int = 1) -> Binding:
    return objects.flatten, axis


def _squeezed(shape: Shape, axes: Any) -> Shape:
    chosen = {normalize_axis(axis, len(shape)) for axis in (() if axes is None else ints(axes))}
    if not chosen:
        return tuple(dim for dim in shape if dim != 1)
    if any(shape[axis] != 1 for axis in chosen):
        raise ShapeError(f"the axes {sorted(chosen)} of {describe(shape)} are not all of size 1")
    return tuple(dim for axis, dim in enumerate(shape) if axis not in chosen)


def _squeeze_shape(data: Spec, axes: Spec | None = None) -> Spec:
    return Spec(data.dtype, _squeezed(data.shape, axes))


@operator("Squeeze", shape=_squeeze_shape, operands=(1,))
def squeeze(data: Array, axes: Array | None = None) -> Array:
    """Drops the given axes of size 1, or all of them."""
    return data.reshape(_squeezed(data.shape, axes))


def _unsqueezed(shape: Shape, axes: Any) -> Shape:
    rank = len(shape) + len(ints(axes))
    added, dims = normalize_axes(ints(axes), rank), iter(shape)
    return tuple(1 if axis in added else next(dims) for axis in range(rank))


def _unsqueeze_shape(data: Spec, axes: Spec) -> Spec:
    return Spec(data.dtype, _unsqueezed(data.shape, axes))


@operator("Unsqueeze", shape=_unsqueeze_shape, operands=(1,))
def unsqueeze(data: Array, axes: Array) -> Array:
    """Inserts axes of size 1."""
    return data.reshape(_unsqueezed(data.shape, axes))


squeeze.promote(before=13, attributes=("axes",))
unsqueeze.promote(before=13, attributes=("axes",))
for _reshaping in (reshape, flatten, squeeze, unsqueeze):
    _reshaping.native("any", layouts=ANY_LAYOUT)(_lower_reshaping)


def _permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if perm is None:
        return tuple(reversed(range(rank)))
    if len(perm) != rank:
        raise ShapeError(f"perm {tuple(perm)} does not fit rank {rank}")
    return normalize_axes(perm, rank)


def _transpose_shape(data: Spec, *, perm: Sequence[int] | None = None) -> Spec:
    return Spec(data.dtype, [data.shape[axis] for axis in _permutation(perm, data.ndim)])


@operator("Transpose", shape=_transpose_shape)
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    """Reorders the axes; by default, reverses them."""
    return data.transpose(_permutation(perm, data.ndim))


@transpose.native("any", layouts=ANY_LAYOUT)
def lower_transpose(
    ctx: LoweringContext, data: Tensor, *, perm: Sequence[int] | None = None
) -> Tensor:
    return data.transposed(_permutation(perm, data.ndim))


def _expand_shape(input: Shaped, shape: Shaped) -> Spec:
    return Spec(input.dtype, broadcast_shapes(input.shape, ints(shape)))


@operator("Expand", shape=_expand_shape, operands=(1,))
def expand(input: Array, shape: Array) -> Array:
    """The input broadcast against `shape`."""
    return np.broadcast_to(input, [int(dim) for dim in _expand_shape(input, shape).shape])


@expand.native("any", layouts=ANY_LAYOUT)
def lower_expand(ctx: LoweringContext, input: Tensor, shape: Tensor) -> Tensor:
    return input.broadcast_to(ctx.specs[0].shape)
