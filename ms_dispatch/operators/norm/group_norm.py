"""GroupNormalization and InstanceNormalization, over the channels of each image."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import at_least_float32, cast
from ms_dispatch.operators.norm._normalizing import (
    affine,
    build_affine,
    channel_shape,
    check_per_channel,
    standardize,
)
from ms_dispatch.program import Tensor

_FLOAT = 1


def _group_norm_shape(x: Shaped, scale: Shaped, bias: Shaped, *, num_groups: Dim, **_: Any) -> Spec:
    if x.ndim < 2:
        raise ShapeError(f"the input needs a batch and a channel axis, but has rank {x.ndim}")
    check_per_channel(x, scale, bias)
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise ShapeError(f"{int(x.shape[1])} channels do not make {int(num_groups)} equal groups")
    return Spec(x.dtype, x.shape)


@operator("GroupNormalization", shape=_group_norm_shape)
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> Array:
    """Standardises each image's groups of channels, then scales and shifts each channel."""
    _group_norm_shape(x, scale, bias, num_groups=num_groups)
    groups = x.reshape(x.shape[0], num_groups, prod(x.shape[1:]) // num_groups)
    unit = standardize(groups, [2], epsilon)[0].reshape(x.shape)
    spread = channel_shape(x)
    return affine(unit, scale.reshape(spread), bias.reshape(spread), x.dtype)


@group_normalization.upgrade(before=21)
def _group_norm_18(
    g: Builder, x: Any, scale: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5
) -> Any:
    """This version has a scale and a bias for each group."""
    _group_norm_shape(x.spec, *[Spec(x.spec.dtype, x.spec.shape[1:2])] * 2, num_groups=num_groups)
    members = [num_groups, x.spec.shape[1] // num_groups]
    columns = (g.add("Reshape", each, [num_groups, 1]) for each in (scale, bias))
    scale, bias = (g.add("Reshape", g.add("Expand", each, members), [-1]) for each in columns)
    return g.add("GroupNormalization", x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@group_normalization.expansion
def _expand_group_norm(
    g: Builder, x: Any, scale: Any, bias: Any, *, num_groups: Dim, epsilon: float = 1e-5, **_: Any
) -> Any:
    if all(each.spec.dtype == np.float32 for each in (x, scale, bias)):
        return None
    shape = _group_norm_shape(x.spec, scale.spec, bias.spec, num_groups=num_groups).shape
    grouped = [shape[0], num_groups, prod(shape[1:]) // num_groups]
    groups = g.add("Reshape", at_least_float32(g, x), grouped, allowzero=1)
    unit = g.add("LayerNormalization", groups, epsilon=epsilon)
    unit = g.add("Reshape", unit, list(shape), allowzero=1)
    scale, bias = (g.add("Reshape", each, channel_shape(x.spec)) for each in (scale, bias))
    return cast(g, build_affine(g, unit, scale, bias), x.spec.dtype)


def _instance_norm_shape(x: Spec, scale: Spec, bias: Spec, *, epsilon: float = 1e-5) -> Spec:
    return _group_norm_shape(x, scale, bias, num_groups=1)


@operator("InstanceNormalization", shape=_instance_norm_shape)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    """Standardises each channel of each image, then scales and shifts it."""
    groups = max(scale.size, 1)
    return np.asarray(group_normalization(x, scale, bias, num_groups=groups, epsilon=epsilon))


@instance_normalization.expansion
def _expand_instance_norm(
    g: Builder, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5
) -> Any:
    return _expand_group_norm(g, x, scale, bias, num_groups=scale.spec.size, epsilon=epsilon)


@group_normalization.native("float32", layouts=ANY_LAYOUT)
@instance_normalization.native("float32", layouts=ANY_LAYOUT)
def lower_group_norm(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: Dim | None = None,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> Tensor:
    images, channels, pixels = x.shape[0], x.shape[1], prod(x.shape[2:])
    order = (0, *range(2, x.ndim), 1)
    if x.is_dense(order) and not x.is_dense():
        kernel, shape = "group_norm_channels_last_f32", (images, pixels, channels)
    else:
        kernel, shape, order = "group_norm_f32", (images, channels, pixels), tuple(range(x.ndim))
    y = ctx.output(0, order)
    source, target = (ctx.reshape(ctx.dense(t, order).transposed(order), shape) for t in (x, y))
    ctx.call(
        kernel,
        [source, ctx.dense(scale), ctx.dense(bias)],
        [target],
        params=(float(epsilon), channels if num_groups is None else num_groups),
        in_place=(0,),
    )
    return y
