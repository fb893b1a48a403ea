"""Resize, and Upsample, which it replaced."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Real, Spec, Value, describe, hint, maximum, minimum, scaled
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.joins import image_output
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axes, reals
from ms_dispatch.opdef.widening import widen_halves
from ms_dispatch.operators.image.coordinates import (
    AxisResize,
    Coordinates,
    Rounding,
    cubic,
    filtered,
    nearest_inputs,
    source_coordinates,
    triangle,
)
from ms_dispatch.program import Tensor, dense_strides

Member = TypeVar("Member", bound=enum.Enum)

_POLICIES = {"stretch": None, "not_larger": minimum, "not_smaller": maximum}
_LIKE_UPSAMPLE: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}


def _member(kind: type[Member], name: str) -> Member:
    if name.upper() not in kind.__members__:
        known = ", ".join(member.lower() for member in kind.__members__)
        raise ShapeError(f"{name!r} is none of {known}")
    return kind[name.upper()]


def axis_resizes(
    x: Shaped,
    scales: Any,
    sizes: Any,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    **sampling: Any,
) -> dict[int, AxisResize]:
    """What becomes of each axis that `axes` lists, in their order."""
    scales, sizes = (
        None if given is None or given.size == 0 else given for given in (scales, sizes)
    )
    listed = normalize_axes(axes or range(x.ndim), x.ndim)
    if mode not in ("nearest", "linear", "cubic") or keep_aspect_ratio_policy not in _POLICIES:
        raise ShapeError(f"there is no mode {mode!r} with the policy {keep_aspect_ratio_policy!r}")
    if (scales is None) == (sizes is None):
        raise ShapeError("either scales or sizes are needed, and not both")
    if (sizes if scales is None else scales).size != len(listed):
        raise ShapeError(f"{len(listed)} axes need as many scales or sizes")
    inputs = [x.shape[axis] for axis in listed]
    if scales is not None:
        factors = [_float32_factor(scale) for scale in reals(scales)]
        if not all(factor.is_between(0, 2**31) for factor in factors):
            raise ShapeError(f"scales must be positive and finite, not {factors}")
        result = [AxisResize(n, scaled(n, f), f) for n, f in zip(inputs, factors, strict=True)]
    else:
        result = [AxisResize(n, size) for n, size in zip(inputs, ints(sizes), strict=True)]
        if any(s.outputs < 0 or (s.inputs == 0 and s.outputs > 0) for s in result):
            raise ShapeError(f"{describe(x.shape)} cannot be resized to {describe(ints(sizes))}")
        if (pick := _POLICIES[keep_aspect_ratio_policy]) is not None:
            # Floats that are not negative sort as their bits.
            factor = Real(reduce(pick, (change.factor.bits for change in result)))
            lengths = [(Real.of(n).as_float32() * factor).as_float32() for n in inputs]
            rounded = [(length + 0.5).as_float32().floor() for length in lengths]
            result = [AxisResize(n, size, factor) for n, size in zip(inputs, rounded, strict=True)]
    return dict(zip(listed, result, strict=True))


def _float32_factor(scale: Real) -> Real:
    """An axis that is left alone keeps its very dim, and costs no pass."""
    factor = scale.as_float32()
    return Real.of(1) if factor.equals(1) else factor


def _resize_shape(
    x: Spec,
    roi: Spec | None = None,
    scales: Spec | None = None,
    sizes: Spec | None = None,
    **attributes: Any,
) -> Spec:
    changes = axis_resizes(x, scales, sizes, **attributes)
    shape = [changes[axis].outputs if axis in changes else n for axis, n in enumerate(x.shape)]
    return Spec(x.dtype, shape)


@operator("Resize", shape=_resize_shape, operands=(1, 2, 3))
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    """Resamples `x` to `sizes`, or by `scales`.

    As in onnxruntime, linear interpolation with no `antialias` rounds integers towards zero. The
    other filters round to the nearest, and halves away from zero.
    """
    policy = keep_aspect_ratio_policy
    changes = axis_resizes(x, scales, sizes, axes=axes, keep_aspect_ratio_policy=policy, mode=mode)
    coordinates = _member(Coordinates, coordinate_transformation_mode)
    crops = coordinates is Coordinates.TF_CROP_AND_RESIZE
    if crops and (roi is None or roi.size != 2 * len(changes)):
        raise ShapeError(f"the roi needs a start and an end for each of {len(changes)} axes")
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else None
    weigh, radius = (partial(cubic, a=cubic_coeff_a), 2) if mode == "cubic" else (triangle, 1)
    y, outside = x, {}
    for number, (axis, change) in enumerate(changes.items()):
        start, end = regions[number] if regions else (0, 1)
        if change.is_identity and (start, end) == (0, 1):
            continue
        with np.errstate(all="ignore"):
            at = source_coordinates(change, coordinates, start, end)
            if mode == "nearest" or not len(at):
                rounding = _member(Rounding, nearest_mode)
                y = y.take(nearest_inputs(at, rounding, x.shape[axis]), axis)
            else:
                width = max(1.0, 1 / float(change.ratio)) if antialias else 1.0
                lines = y.swapaxes(axis, -1).astype(np.float64)
                y = filtered(lines, at, weigh, radius, width, bool(exclude_outside)).swapaxes(
                    axis, -1
                )
        outside[axis] = (at < 0) | (at > x.shape[axis] - 1)
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        if mode == "cubic" or antialias:
            y = y + np.copysign(0.5, y)
        # A blend of equal integers must not fall a rounding error short of them.
        y = np.clip(y.round(6), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    y = y.astype(x.dtype, order="C")
    for axis in outside if crops else ():
        y.swapaxes(0, axis)[outside[axis]] = extrapolation_value
    return y


widen_halves(resize)


@resize.upgrade(before=11)
def _resize_10(g: Builder, x: Value, scales: Any, *, mode: str = "nearest") -> Any:
    """Samples at index / scale. The nearest input lies below that, or above on a shrinking axis."""
    if mode == "nearest" and any(factor.is_between(0, 1) for factor in reals(scales.spec)):
        shrinking, scales = g.add("Min", scales, 1.0), g.add("Max", scales, 1.0)
        x = g.add("Resize", x, None, shrinking, nearest_mode="ceil", **_LIKE_UPSAMPLE)
    return g.add("Resize", x, None, scales, mode=mode, nearest_mode="floor", **_LIKE_UPSAMPLE)


def _has_kernel(
    x: Shaped,
    *others: Any,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    **attributes: Any,
) -> bool:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    return not crops and (mode == "nearest" or x.dtype in (np.float32, np.int8, np.uint8))


def _axis_to_filter(changing: dict[int, AxisResize]) -> int:
    """An inner axis costs most for each element, so it is filtered while there are fewest."""
    shrinking = [axis for axis, s in changing.items() if hint(s.outputs) < hint(s.inputs)]
    return min(shrinking) if shrinking else max(changing)


@resize.native("any", when=_has_kernel, layouts=ANY_LAYOUT)
def lower_resize(
    ctx: LoweringContext,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    **attributes: Any,
) -> Tensor:
    """Resizes, in each pass, one axis or two that are neighbours in memory. A filter takes one."""
    scales_spec = None if scales is None else ctx.node.input_specs[2]
    changes = axis_resizes(x, scales_spec, sizes, mode=mode, **attributes)
    kernel = "resize_nearest" if mode == "nearest" else "resize_linear_f32"
    filtering: tuple[float, ...] = ()
    between = x.dtype if mode == "nearest" or x.dtype == np.float32 else np.dtype(np.float64)
    if mode == "cubic" or (mode == "linear" and antialias) or between != x.dtype:
        kernel = "resize_filtered"
        filtering = (int(mode == "cubic"), float(cubic_coeff_a), antialias, exclude_outside)
    modes = _member(Coordinates, coordinate_transformation_mode), _member(Rounding, nearest_mode)
    order = x.order
    changing = {order.index(axis): s for axis, s in changes.items() if not s.is_identity}
    stored = ctx.dense(x, order).transposed(order) if changing else x.transposed(order)
    while changing:
        last = _axis_to_filter(changing) if filtering else max(changing)
        columns, rows = changing.pop(last), None if filtering else changing.pop(last - 1, None)
        first = last if rows is None else last - 1
        outer, inner = stored.shape[:first], stored.shape[last + 1 :]
        changed = [columns.outputs] if rows is None else [rows.outputs, columns.outputs]
        rows = rows or AxisResize(1, 1)
        result = ctx.allocate(between if changing else x.dtype, (*outer, *changed, *inner))
        if not changing and order == channels_last(x.ndim) and len(inner) == 1:
            result = image_output(ctx).transposed(order)
        step, shape = result.strides[last], (prod(outer), rows.outputs, columns.outputs)
        strides = [stride * step for stride in dense_strides(shape)]
        ctx.call(
            kernel,
            [ctx.reshape(stored, (prod(outer), rows.inputs, columns.inputs, prod(inner)))],
            [result.view((*shape, prod(inner)), (*strides, 1))],
            (*map(int, modes), rows.scale_param, columns.scale_param, *filtering),
        )
        stored = result
    return stored.transposed([order.index(axis) for axis in range(x.ndim)])


def _upsample_shape(x: Spec, scales: Spec, *, mode: str = "nearest") -> Spec:
    return _resize_shape(x, None, scales, mode=mode)


@operator("Upsample", shape=_upsample_shape, operands=(1,))
def upsample(x: Array, scales: Array, *, mode: str = "nearest") -> Array:
    """Enlarges `x` by `scales`, sampling at index / scale."""
    y: Array = resize(x, None, scales, mode=mode, nearest_mode="floor", **_LIKE_UPSAMPLE)
    return y


@upsample.expansion
def _upsample_as_resize(g: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Any:
    return g.add("Resize", x, None, scales, mode=mode, nearest_mode="floor", **_LIKE_UPSAMPLE)


@upsample.upgrade(before=9)
def _upsample_7(g: Builder, x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Any:
    return g.add("Upsample", x, g.constant(scales, np.float32), mode=mode)


@upsample.upgrade(before=7)
def _upsample_1(
    g: Builder, x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Any:
    scales = g.constant([1, 1, height_scale, width_scale], np.float32)
    return g.add("Upsample", x, scales, mode=mode.removeprefix("bi"))
