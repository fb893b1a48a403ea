"""Ops that standardise their input: by rows, by groups of channels, or by stored statistics."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import Dim, Spec, constant_of, same
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.operators._lines import ANY_LAYOUT, split_around
from ms_dispatch.operators._widening import at_least_float32, cast, require_float, widened
from ms_dispatch.operators.definition import (
    Array,
    Builder,
    Lowering,
    broadcast_shapes,
    normalize_axis,
    operator,
)
from ms_dispatch.operators.rules import as_tuple, describe
from ms_dispatch.program import Tensor

_FLOAT = 1


def _mean(x: Array, axes: Sequence[int]) -> Array:
    """As ndarray.mean, but silent about an empty set."""
    return np.asarray(x.sum(tuple(axes), keepdims=True) / prod(x.shape[axis] for axis in axes))


def _standardize(x: Array, axes: Sequence[int], epsilon: float) -> tuple[Array, Array, Array]:
    """The standardised elements, their mean and their inverse deviation, in float64."""
    require_float(x)
    with np.errstate(all="ignore"):
        mean = _mean(widened(x), axes)
        deviation = widened(x) - mean
        inverse = 1 / np.sqrt(_mean(deviation * deviation, axes) + epsilon)
        return deviation * inverse, mean, inverse


def _build_standardized(g: Builder, x: Any, axes: list[int], epsilon: float) -> tuple[Any, ...]:
    """`_standardize`, as nodes."""
    mean = g.add("ReduceMean", x, axes)
    deviation = g.add("Sub", x, mean)
    inverse = _build_inverse_root_mean_square(g, deviation, axes, epsilon)
    return g.add("Mul", deviation, inverse), mean, inverse


def _build_inverse_root_mean_square(g: Builder, x: Any, axes: list[int], epsilon: float) -> Any:
    mean_square = g.add("ReduceMean", g.add("Mul", x, x), axes)
    return g.add("Reciprocal", g.add("Sqrt", g.add("Add", mean_square, epsilon)))


def _affine(y: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        y = y if scale is None else y * widened(scale)
        return np.asarray(y if bias is None else y + widened(bias)).astype(dtype)


def _build_affine(g: Builder, y: Any, scale: Any, bias: Any) -> Any:
    y = y if scale is None else g.add("Mul", y, cast(g, scale, y.spec.dtype))
    return y if bias is None else g.add("Add", y, cast(g, bias, y.spec.dtype))


# Over the trailing axes


def _trailing_axes(x: Any, axis: int, *parameters: Any) -> list[int]:
    """The normalised axes, after checking that the parameters broadcast to `x`."""
    for parameter in parameters:
        if parameter is not None and broadcast_shapes(x.shape, parameter.shape) != tuple(x.shape):
            raise ShapeError(
                f"a parameter and the input, {describe(parameter.shape, x.shape)}, differ"
            )
    return list(range(normalize_axis(axis, x.ndim), x.ndim))


def _is_same_for_all_rows(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    stash_type: int = _FLOAT,
    **_: Any,
) -> bool:
    """Whether the row kernels serve. They take one scale and one bias for all the rows."""
    width = -axis if axis < 0 else x.ndim - axis
    parameters = (each for each in (scale, bias) if each is not None)
    return stash_type == _FLOAT and all(same(prod(each.shape[:-width]), 1) for each in parameters)


def _layer_norm_shape(
    x: Spec,
    scale: Spec | None = None,
    bias: Spec | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    num_outputs: int = 1,
) -> tuple[Spec, ...]:
    axes = _trailing_axes(x, axis, scale, bias)
    statistic = Spec(dtype_of(stash_type), [*x.shape[: axes[0]], *[1] * len(axes)])
    return (Spec(x.dtype, x.shape), statistic, statistic)[:num_outputs]


@operator("LayerNormalization", shape=_layer_norm_shape)
def layer_normalization(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    num_outputs: int = 1,
) -> Any:
    """Standardises over the axes from `axis` on. Further outputs: mean and inverse deviation."""
    unit, *statistics = _standardize(x, _trailing_axes(x, axis, scale, bias), epsilon)
    y = _affine(unit, scale, bias, x.dtype)
    if num_outputs == 1:
        return y
    return (y, *(each.astype(dtype_of(stash_type)) for each in statistics))[:num_outputs]


@layer_normalization.expansion
def _expand_layer_norm(
    g: Builder,
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    num_outputs: int = 1,
) -> Any:
    specs = [each and each.spec for each in (x, scale, bias)]
    is_row_wise = _is_same_for_all_rows(*specs, axis=axis)
    is_float32 = all(spec is None or spec.dtype == np.float32 for spec in specs)
    if is_row_wise and is_float32 and stash_type == _FLOAT:
        return None
    wide, axes = at_least_float32(g, x), _trailing_axes(x.spec, axis, *specs[1:])
    if wide.spec.dtype == np.float32:
        unit, *statistics = as_tuple(
            g.add("LayerNormalization", wide, axis=axis, epsilon=epsilon, num_outputs=num_outputs)
        )
    else:
        require_float(x.spec)
        unit, *statistics = _build_standardized(g, wide, axes, epsilon)
    y = cast(g, _build_affine(g, unit, scale, bias), x.spec.dtype)
    return (y, *(cast(g, each, dtype_of(stash_type)) for each in statistics[: num_outputs - 1]))


def _rms_norm_shape(
    x: Spec,
    scale: Spec | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> Spec:
    _trailing_axes(x, axis, scale)
    return Spec((scale or x).dtype, x.shape)


@operator("RMSNormalization", shape=_rms_norm_shape)
def rms_normalization(
    x: Array,
    scale: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> Array:
    """Divides by the root of the mean square over the axes from `axis` on."""
    require_float(x)
    axes, wide = _trailing_axes(x, axis, scale), widened(x)
    with np.errstate(all="ignore"):
        unit = wide / np.sqrt(_mean(wide * wide, axes) + epsilon)
    return _affine(unit, scale, None, x.dtype if scale is None else scale.dtype)


@rms_normalization.expansion
def _expand_rms_norm(
    g: Builder,
    x: Any,
    scale: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> Any:
    dtype, specs = (scale or x).spec.dtype, (x.spec, scale and scale.spec)
    is_row_wise = _is_same_for_all_rows(*specs, axis=axis, stash_type=stash_type)
    if is_row_wise and x.spec.dtype == dtype == np.float32:
        return None
    wide, axes = at_least_float32(g, x), _trailing_axes(x.spec, axis, specs[1])
    if wide.spec.dtype == np.float32:
        unit = g.add("RMSNormalization", wide, axis=axis, epsilon=epsilon)
    else:
        require_float(x.spec)
        unit = g.add("Mul", wide, _build_inverse_root_mean_square(g, wide, axes, epsilon))
    unit = cast(g, unit, np.float64) if dtype == np.float64 else unit
    return cast(g, _build_affine(g, unit, scale, None), dtype)


@layer_normalization.native("float32", when=_is_same_for_all_rows, layouts=ANY_LAYOUT)
@rms_normalization.native("float32", when=_is_same_for_all_rows, layouts=ANY_LAYOUT)
def lower_row_norm(
    task: Lowering,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    num_outputs: int = 1,
) -> tuple[Tensor, ...]:
    axis, is_centred = normalize_axis(axis, x.ndim), task.node.op == "LayerNormalization"
    row_axes, order = tuple(range(axis, x.ndim)), x.order
    first = order.index(axis)
    if num_outputs > 1 or order[first : first + len(row_axes)] != row_axes:
        order, first = (*(at for at in order if at < axis), *row_axes), axis
    lines = split_around([x.shape[at] for at in order], first, first + len(row_axes) - 1)
    if same(lines[2], 1):
        kernel, lines = "layer_norm_f32" if is_centred else "rms_norm_f32", lines[:2]
    else:
        kernel = "column_norm_f32"

    y, per_row = task.output(0, order), (*x.shape[:axis], *[1] * len(row_axes))
    source, target = (task.reshape(task.dense(t, order).transposed(order), lines) for t in (x, y))
    parameters = [each and _as_row(task, each, x.shape[axis:]) for each in (scale, bias)]
    statistics = [task.allocate(x.dtype, per_row, order) for _ in range(2 * (num_outputs > 1))]
    params = (float(epsilon), int(is_centred))
    task.call(kernel, [source, *parameters], [target, *statistics], params, in_place=(0,))
    return (y, *statistics)[:num_outputs]


def _as_row(task: Lowering, parameter: Tensor, shape: Sequence[Dim]) -> Tensor:
    return task.dense(task.reshape(parameter, parameter.shape[-len(shape) :]).broadcast_to(shape))


# Over groups of channels


def _check_per_channel(x: Any, *parameters: Any) -> None:
    channels = x.shape[1] if x.ndim > 1 else 1
    for parameter in parameters:
        if tuple(parameter.shape) != (channels,):
            shapes = describe(parameter.shape, x.shape)
            raise ShapeError(f"a parameter needs one element for each channel, but got {shapes}")


def _channel_shape(x: Any, channels: Dim = -1) -> list[Dim]:
    """The shape in which a vector broadcasts along the channels of `x`."""
    return [channels, *[1] * (x.ndim - 2)]


def _group_norm_shape(x: Spec, scale: Spec, bias: Spec, *, num_groups: Dim, **_: Any) -> Spec:
    if x.ndim < 2:
        raise ShapeError(f"the input needs a batch and a channel axis, but has rank {x.ndim}")
    _check_per_channel(x, scale, bias)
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
    _group_norm_shape(*(Spec(a.dtype, a.shape) for a in (x, scale, bias)), num_groups=num_groups)
    groups = x.reshape(x.shape[0], num_groups, prod(x.shape[1:]) // num_groups)
    unit = _standardize(groups, [2], epsilon)[0].reshape(x.shape)
    spread = (-1, *[1] * (x.ndim - 2))
    return _affine(unit, scale.reshape(spread), bias.reshape(spread), x.dtype)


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
    scale, bias = (g.add("Reshape", each, _channel_shape(x.spec)) for each in (scale, bias))
    return cast(g, _build_affine(g, unit, scale, bias), x.spec.dtype)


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
    task: Lowering,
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
    y = task.output(0, order)
    source, target = (task.reshape(task.dense(t, order).transposed(order), shape) for t in (x, y))
    task.call(
        kernel,
        [source, task.dense(scale), task.dense(bias)],
        [target],
        params=(float(epsilon), channels if num_groups is None else num_groups),
        in_place=(0,),
    )
    return y


# By stored statistics


def _batch_norm_shape(
    x: Spec, scale: Spec, bias: Spec, mean: Spec, var: Spec, *, training_mode: int = 0, **_: Any
) -> tuple[Spec, ...]:
    _check_per_channel(x, scale, bias, mean, var)
    return tuple(
        Spec(each.dtype, each.shape) for each in (x, mean, var)[: 3 if training_mode else 1]
    )


@operator("BatchNormalization", shape=_batch_norm_shape)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    """Standardises each channel. In training mode, also gives the updated `mean` and `var`."""
    require_float(x)
    _check_per_channel(x, scale, bias, mean, var)
    spread, wide = (-1, *[1] * (x.ndim - 2)), widened(x)
    centre, variance = widened(mean).reshape(spread), widened(var).reshape(spread)
    with np.errstate(all="ignore"):
        if training_mode:
            axes = [axis for axis in range(x.ndim) if axis != 1]
            centre = _mean(wide, axes)
            variance = _mean((wide - centre) ** 2, axes)
        unit = (wide - centre) / np.sqrt(variance + epsilon)
    y = _affine(unit, scale.reshape(spread), bias.reshape(spread), x.dtype)
    if not training_mode:
        return y
    return y, *(
        (widened(stored) * momentum + current.ravel() * (1 - momentum)).astype(stored.dtype)
        for stored, current in ((mean, centre), (var, variance))
    )


@batch_normalization.upgrade(before=14)
def _batch_norm_7(
    g: Builder, x: Any, *parameters: Any, epsilon: float = 1e-5, num_outputs: int = 1, **old: Any
) -> Any:
    """Further outputs meant training. With `spatial=0`, each position has its own statistics."""
    if num_outputs > 1:
        raise UnsupportedError("the training outputs of opsets before 14 are not supported")
    shape = x.spec.shape
    if old.get("spatial", 1) or parameters[0].spec.ndim == 1:
        return g.add("BatchNormalization", x, *parameters, epsilon=epsilon)
    flat = g.add("Reshape", x, [shape[0], prod(shape[1:])], allowzero=1)
    vectors = (g.add("Reshape", each, [-1]) for each in parameters)
    y = g.add("BatchNormalization", flat, *vectors, epsilon=epsilon)
    return g.add("Reshape", y, list(shape), allowzero=1)


@batch_normalization.expansion
def _expand_batch_norm(
    g: Builder, x: Any, *parameters: Any, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> Any:
    """A product and a sum, which a convolution's weights or a fused kernel can absorb."""
    if training_mode:
        return None
    require_float(x.spec)
    _check_per_channel(x.spec, *(each.spec for each in parameters))
    wide, spread = at_least_float32(g, x), _channel_shape(x.spec)
    if all(constant_of(each.spec) for each in parameters):
        scale, bias, mean, var = (widened(each.spec.value).reshape(spread) for each in parameters)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(var + epsilon)
            terms = [each.astype(wide.spec.dtype) for each in (factor, bias - mean * factor)]
        y = _build_affine(g, wide, *map(g.constant, terms))
    else:
        scale, bias, mean, var = (
            g.add("Reshape", cast(g, each, wide.spec.dtype), spread) for each in parameters
        )
        factor = g.add("Div", scale, g.add("Sqrt", g.add("Add", var, epsilon)))
        y = _build_affine(g, g.add("Sub", wide, mean), factor, bias)
    return cast(g, y, x.spec.dtype)


batch_normalization.expand_eagerly(
    "float32", "float64", when=lambda *inputs, training_mode=0, **_: not training_mode
)
