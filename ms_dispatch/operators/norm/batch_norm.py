"""BatchNormalization, by stored statistics."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Array, Spec, constant_of
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.widening import at_least_float32, cast, require_float, widened
from ms_dispatch.operators.norm._normalizing import (
    affine,
    build_affine,
    channel_shape,
    check_per_channel,
    mean_over,
)

#: A mean of at most this many deviations is taken off after scaling, as a part of the bias. The
#: rounding of a larger one would show in the result.
_MAX_DEVIATIONS = 16


def _batch_norm_shape(
    x: Spec, scale: Spec, bias: Spec, mean: Spec, var: Spec, *, training_mode: int = 0, **_: Any
) -> tuple[Spec, ...]:
    check_per_channel(x, scale, bias, mean, var)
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
    check_per_channel(x, scale, bias, mean, var)
    spread, wide = channel_shape(x), widened(x)
    centre, variance = widened(mean).reshape(spread), widened(var).reshape(spread)
    with np.errstate(all="ignore"):
        if training_mode:
            axes = [axis for axis in range(x.ndim) if axis != 1]
            centre = mean_over(wide, axes)
            variance = mean_over((wide - centre) ** 2, axes)
        unit = (wide - centre) / np.sqrt(variance + epsilon)
    y = affine(unit, scale.reshape(spread), bias.reshape(spread), x.dtype)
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


def _build_with_constants(
    g: Builder, x: Any, scale: Array, bias: Array, mean: Array, variance: Array
) -> Any:
    dtype = x.spec.dtype
    with np.errstate(all="ignore"):
        factor = (scale / np.sqrt(variance)).astype(dtype)
        # Rounded as the product with the data is, so that the mean itself standardises to zero.
        shifted = (bias - mean.astype(dtype) * factor).astype(dtype)
        is_near_zero = (np.abs(mean) <= _MAX_DEVIATIONS * np.sqrt(variance)).all()
    if is_near_zero and np.isfinite(shifted).all():
        return build_affine(g, x, g.constant(factor), g.constant(shifted))
    centred = g.add("Sub", x, g.constant(mean, dtype))
    return build_affine(g, centred, g.constant(factor), g.constant(bias, dtype))


@batch_normalization.expansion
def _expand_batch_norm(
    g: Builder, x: Any, *parameters: Any, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> Any:
    """Pointwise steps, which a convolution's epilogue or a fused kernel can absorb."""
    if training_mode:
        return None
    require_float(x.spec)
    check_per_channel(x.spec, *(each.spec for each in parameters))
    wide, spread = at_least_float32(g, x), channel_shape(x.spec)
    if all(constant_of(each.spec) for each in parameters):
        scale, bias, mean, var = (widened(each.spec.value).reshape(spread) for each in parameters)
        y = _build_with_constants(g, wide, scale, bias, mean, var + epsilon)
    else:
        scale, bias, mean, var = (
            g.add("Reshape", cast(g, each, wide.spec.dtype), spread) for each in parameters
        )
        factor = g.add("Div", scale, g.add("Sqrt", g.add("Add", var, epsilon)))
        y = build_affine(g, g.add("Sub", wide, mean), factor, bias)
    return cast(g, y, x.spec.dtype)


batch_normalization.expand_eagerly(
    "float32", "float64", when=lambda *inputs, training_mode=0, **_: not training_mode
)
