"""LayerNormalization and RMSNormalization, over the trailing axes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, same
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, split_around
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, as_tuple, broadcast_shapes, normalize_axis
from ms_dispatch.opdef.widening import at_least_float32, cast, require_float, widened
from ms_dispatch.operators.norm._normalizing import (
    affine,
    build_affine,
    mean_over,
    standardize,
)
from ms_dispatch.program import Tensor

_FLOAT = 1


def _build_standardized(g: Builder, x: Any, axes: list[int], epsilon: float) -> tuple[Any, ...]:
    """`standardize`, as nodes."""
    mean = g.add("ReduceMean", x, axes)
    deviation = g.add("Sub", x, mean)
    inverse = _build_inverse_root_mean_square(g, deviation, axes, epsilon)
    return g.add("Mul", deviation, inverse), mean, inverse


def _build_inverse_root_mean_square(g: Builder, x: Any, axes: list[int], epsilon: float) -> Any:
    mean_square = g.add("ReduceMean", g.add("Mul", x, x), axes)
    return g.add("Reciprocal", g.add("Sqrt", g.add("Add", mean_square, epsilon)))


def _trailing_axes(x: Shaped, axis: int, *parameters: Any) -> list[int]:
    """The normalised axes, after checking that the parameters broadcast to `x`."""
    for parameter in parameters:
        if parameter is not None and broadcast_shapes(x.shape, parameter.shape) != tuple(x.shape):
            raise ShapeError(
                f"a parameter and the input, {describe(parameter.shape, x.shape)}, differ"
            )
    return list(range(normalize_axis(axis, x.ndim), x.ndim))


def _is_same_for_all_rows(
    x: Shaped,
    scale: Shaped | None = None,
    bias: Shaped | None = None,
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
    unit, *statistics = standardize(x, _trailing_axes(x, axis, scale, bias), epsilon)
    y = affine(unit, scale, bias, x.dtype)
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
    is_row_wise = _is_same_for_all_rows(*specs, axis=axis, stash_type=stash_type)
    is_float32 = all(spec is None or spec.dtype == np.float32 for spec in specs)
    if is_row_wise and is_float32:
        return None
    wide, axes = at_least_float32(g, x), _trailing_axes(x.spec, axis, *specs[1:])
    if wide.spec.dtype == np.float32:
        unit, *statistics = as_tuple(
            g.add("LayerNormalization", wide, axis=axis, epsilon=epsilon, num_outputs=num_outputs)
        )
    else:
        require_float(x.spec)
        unit, *statistics = _build_standardized(g, wide, axes, epsilon)
    y = cast(g, build_affine(g, unit, scale, bias), x.spec.dtype)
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
        unit = wide / np.sqrt(mean_over(wide * wide, axes) + epsilon)
    return affine(unit, scale, None, x.dtype if scale is None else scale.dtype)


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
    return cast(g, build_affine(g, unit, scale, None), dtype)


@layer_normalization.native("float32", when=_is_same_for_all_rows, layouts=ANY_LAYOUT)
@rms_normalization.native("float32", when=_is_same_for_all_rows, layouts=ANY_LAYOUT)
def lower_row_norm(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    num_outputs: int = 1,
) -> tuple[Tensor, ...]:
    axis, is_centred = normalize_axis(axis, x.ndim), ctx.node.op == "LayerNormalization"
    row_axes, order = tuple(range(axis, x.ndim)), x.order
    first = order.index(axis)
    if num_outputs > 1 or order[first : first + len(row_axes)] != row_axes:
        order, first = (*(at for at in order if at < axis), *row_axes), axis
    lines = split_around([x.shape[at] for at in order], first, first + len(row_axes) - 1)
    if same(lines[2], 1):
        kernel, lines = "layer_norm_f32" if is_centred else "rms_norm_f32", lines[:2]
    else:
        kernel = "column_norm_f32"

    y, per_row = ctx.output(0, order), (*x.shape[:axis], *[1] * len(row_axes))
    source, target = (ctx.reshape(ctx.dense(t, order).transposed(order), lines) for t in (x, y))
    parameters = [each and _as_row(ctx, each, x.shape[axis:]) for each in (scale, bias)]
    statistics = [ctx.allocate(x.dtype, per_row, order) for _ in range(2) if num_outputs > 1]
    params = (float(epsilon), int(is_centred))
    ctx.call(kernel, [source, *parameters], [target, *statistics], params, in_place=(0,))
    return (y, *statistics)[:num_outputs]


def _as_row(ctx: LoweringContext, parameter: Tensor, shape: Sequence[Dim]) -> Tensor:
    return ctx.dense(ctx.reshape(parameter, parameter.shape[-len(shape) :]).broadcast_to(shape))
