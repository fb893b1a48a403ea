"""Conversions between real numbers and their quantised form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Constant, Dim, Spec, constant_of, same
from ms_dispatch.graph.dtypes import dtype_of, onnx_name
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import split_around
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, constant, frozen, normalize_axis
from ms_dispatch.opdef.widening import cast
from ms_dispatch.operators.quantized.integer import BYTE_TYPES
from ms_dispatch.program import Tensor

_ARITHMETIC_TYPES = ("float16", "bfloat16", "float32", "float64")


def is_per_tensor(scale: Shaped) -> bool:
    return all(same(dim, 1) for dim in scale.shape)


def _check_parameters(
    x: Shaped, scale: Shaped, zero: Shaped | None, axis: int, block_size: int
) -> None:
    if zero is not None and zero.size != scale.size:
        raise ShapeError(f"the scale has shape {scale.shape}, but the zero point {zero.shape}")
    if block_size < 0:
        raise ShapeError(f"block_size is {block_size}")
    if scale.size == 1 and not (block_size and scale.ndim):
        return
    axis = normalize_axis(axis if x.ndim > 1 else 0, x.ndim)
    wanted: tuple[Dim, ...] = (x.shape[axis],)
    if block_size:
        blocks = (x.shape[axis] + block_size - 1) // block_size
        wanted = (*x.shape[:axis], blocks, *x.shape[axis + 1 :])
    if tuple(scale.shape) != wanted:
        raise ShapeError(f"the scale has shape {scale.shape}, where {wanted} is needed")


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point in a shape that broadcasts against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis if x.ndim > 1 else 0, x.ndim)
    if block_size:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape(-1, *[1] * (x.ndim - axis - 1))


def _quantized_dtype(zero: Shaped | None, output_dtype: int) -> np.dtype[Any]:
    if zero is not None and output_dtype and zero.dtype != dtype_of(output_dtype):
        raise InputError(f"output_dtype is {dtype_of(output_dtype)}, the zero point {zero.dtype}")
    return dtype_of(output_dtype or 2) if zero is None else np.dtype(zero.dtype)


def saturated(steps: Array, zero: Array | int, dtype: np.dtype[Any], saturate: int = 1) -> Array:
    """`steps` from `zero` as the nearest value of `dtype`. As an integer, NaN is the lowest."""
    if dtype.kind in "iu":
        limits: Any = np.iinfo(dtype)
    else:
        import ml_dtypes

        if "float" in dtype.name:
            values = steps.astype(np.float32)
            values = np.where(zero == 0, values, values + np.asarray(zero, np.float32))
            if saturate or not onnx_name(dtype).startswith("float8"):
                most = float(ml_dtypes.finfo(dtype).max)
                values = np.clip(values, -most, most)
            return np.asarray(values).astype(dtype)
        limits = ml_dtypes.iinfo(dtype)
    values = np.rint(steps.astype(np.float64)) + np.asarray(zero).astype(np.float64)
    bounded = np.fmin(np.fmax(values, int(limits.min)), int(limits.max))
    return np.asarray(bounded).astype(np.int64).astype(dtype)


def _quantize_shape(
    x: Spec,
    y_scale: Spec,
    y_zero_point: Spec | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Spec:
    _check_parameters(x, y_scale, y_zero_point, axis, block_size)
    return Spec(_quantized_dtype(y_zero_point, output_dtype), x.shape)


@operator("QuantizeLinear", shape=_quantize_shape, operands=(1, 2))
def quantize_linear(
    x: Array,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    _check_parameters(x, y_scale, y_zero_point, axis, block_size)
    working = dtype_of(precision) if precision else y_scale.dtype
    if working.name not in _ARITHMETIC_TYPES:
        working = np.dtype(np.float64 if working.kind == "i" else np.float32)
    with np.errstate(all="ignore"):
        steps = x.astype(working) / _spread(y_scale, x, axis, block_size).astype(working)
        zero = 0 if y_zero_point is None else _spread(y_zero_point, x, axis, block_size)
        dtype = _quantized_dtype(y_zero_point, output_dtype)
        return saturated(np.asarray(steps), zero, dtype, saturate)


def _dequantized_dtype(scale: Shaped, output_dtype: int) -> np.dtype[Any]:
    if output_dtype or scale.dtype.name not in _ARITHMETIC_TYPES:
        return dtype_of(output_dtype or 1)
    return np.dtype(scale.dtype)


def _dequantize_shape(
    x: Spec,
    x_scale: Spec,
    x_zero_point: Spec | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Spec:
    _check_parameters(x, x_scale, x_zero_point, axis, block_size)
    if x_zero_point is not None and x_zero_point.dtype != x.dtype:
        raise InputError(f"x is {x.dtype}, but its zero point is {x_zero_point.dtype}")
    return Spec(_dequantized_dtype(x_scale, output_dtype), x.shape)


@operator("DequantizeLinear", shape=_dequantize_shape, operands=(1,), fold_late=True)
def dequantize_linear(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    _check_parameters(x, x_scale, x_zero_point, axis, block_size)
    exact = np.float64 if x.dtype.itemsize > 2 else np.float32
    steps = x.astype(exact)
    if x_zero_point is not None:
        steps = steps - _spread(x_zero_point, x, axis, block_size).astype(exact)
    scale = _spread(x_scale, x, axis, block_size).astype(np.float32)
    with np.errstate(all="ignore"):
        real = np.asarray(steps.astype(np.float32) * scale)
        return real.astype(_dequantized_dtype(x_scale, output_dtype), copy=False)


@dequantize_linear.expansion
def _expand_wide_integers(
    g: Builder, x: Any, scale: Any, zero: Any = None, *, axis: int = 1, **attributes: int
) -> Any:
    """No integer kernel takes more than 8 bits, so these are arithmetic from the start."""
    is_wide = x.spec.dtype.kind in "iu" and x.spec.dtype.itemsize > 1
    if not is_wide or not dequantizes_to_float32(x.spec, scale.spec, **attributes):
        return None
    given = [value.spec for value in (x, scale, zero) if value is not None]
    if x.spec.ndim == 1 and all(map(constant_of, given)):
        return g.constant(_dequantized_bias(given, axis))
    # Every difference of 16-bit integers is exact in float32.
    exact = np.float32 if x.spec.dtype.itemsize == 2 else np.int64
    steps, shape = cast(g, x, exact), _broadcasting_shape(x.spec, scale.spec, axis)
    if zero is not None:
        steps = g.add("Sub", steps, g.add("Reshape", cast(g, zero, exact), shape))
    return g.add("Mul", cast(g, steps, np.float32), g.add("Reshape", scale, shape))


@quantize_linear.expansion
def _expand_to_words(
    g: Builder, x: Any, scale: Any, zero: Any = None, *, axis: int = 1, **attributes: int
) -> Any:
    """Likewise, 16-bit results are arithmetic, which fuses with the nodes around it."""
    dtype = _quantized_dtype(zero and zero.spec, attributes.get("output_dtype", 0))
    is_plain = x.spec.dtype == np.float32 and _divides_in_float32(scale.spec, **attributes)
    if not is_plain or dtype.name not in ("int16", "uint16"):
        return None
    shape, limits = _broadcasting_shape(x.spec, scale.spec, axis), np.iinfo(dtype)
    steps = g.add("Round", g.add("Div", x, g.add("Reshape", scale, shape)))
    if zero is not None:
        steps = g.add("Add", steps, g.add("Reshape", cast(g, zero, np.float32), shape))
    lowest, highest = np.float32(limits.min), np.float32(limits.max)
    # Unlike Clip, this takes NaN to the lowest value.
    steps = g.add("Where", g.add("Greater", steps, lowest), g.add("Min", steps, highest), lowest)
    return cast(g, steps, dtype)


def _broadcasting_shape(x: Shaped, scale: Shaped, axis: int) -> list[int]:
    """In which a scale or zero point lies along its axis of `x`."""
    if is_per_tensor(scale):
        return []
    return [-1, *[1] * (x.ndim - 1 - normalize_axis(axis if x.ndim > 1 else 0, x.ndim))]


def _dequantized_bias(given: Sequence[Spec], axis: int) -> Constant:
    """Each layer has one, and planning its arithmetic would take as long as the layer."""
    source, arrays = constant_of(given[0]), [*map(constant, given)]
    assert source is not None
    key = "dequantized", *map(frozen, arrays[1:])
    return source.derive(key, lambda: Constant(dequantize_linear(*arrays, axis=axis)))


def _divides_in_float32(scale: Shaped, precision: int = 0, block_size: int = 0, **_: int) -> bool:
    return scale.dtype == np.float32 and precision in (0, 1) and not block_size


def quantizes_to_bytes(x: Any, scale: Shaped, zero: Any = None, **attributes: int) -> bool:
    dtype = _quantized_dtype(zero, attributes.get("output_dtype", 0))
    return _divides_in_float32(scale, **attributes) and dtype.name in BYTE_TYPES


def dequantizes_to_float32(x: Any, scale: Shaped, zero: Any = None, **attributes: int) -> bool:
    plain = attributes.get("output_dtype", 0) in (0, 1) and not attributes.get("block_size")
    return plain and scale.dtype == np.float32


def _convert(
    ctx: LoweringContext, kernel: str, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int
) -> Tensor:
    if is_per_tensor(scale):
        order = x.order
        shape: tuple[Dim, ...] = (1, 1, x.size)
    else:
        order, axis = tuple(range(x.ndim)), normalize_axis(axis if x.ndim > 1 else 0, x.ndim)
        shape = split_around(x.shape, axis, axis)
    x, y = ctx.dense(x, order), ctx.output(0, order)
    strides = (shape[1] * shape[2], shape[2], 1)
    parameters = [
        each and ctx.reshape(each, (each.size,)).broadcast_to(shape[1:2]) for each in (scale, zero)
    ]
    ctx.call(kernel, [x.view(shape, strides), *parameters], [y.view(shape, strides)])
    return y


@quantize_linear.native("float32", when=quantizes_to_bytes)
def lower_quantize(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    **_: int,
) -> Tensor:
    return _convert(ctx, "quantize_f32", x, scale, zero, axis)


@dequantize_linear.native(*BYTE_TYPES, when=dequantizes_to_float32)
def lower_dequantize(
    ctx: LoweringContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    **_: int,
) -> Tensor:
    return _convert(ctx, "dequantize_f32", x, scale, zero, axis)


def _dynamic_shape(x: Spec) -> tuple[Spec, Spec, Spec]:
    if x.dtype != np.float32:
        raise InputError(f"x must be float32, not {x.dtype}")
    return Spec(np.uint8, x.shape), Spec(np.float32, ()), Spec(np.uint8, ())


@operator("DynamicQuantizeLinear", shape=_dynamic_shape)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    least, most = np.fmin.reduce(x, None, initial=0), np.fmax.reduce(x, None, initial=0)
    with np.errstate(all="ignore"):
        scale = np.array(1 if least == most else (most - least) / np.float32(255), np.float32)
        zero = saturated(np.asarray(-least / scale), 0, np.dtype(np.uint8))
    return quantize_linear(x, scale, zero), scale, zero


@dynamic_quantize_linear.native("float32")
def lower_dynamic_quantize(ctx: LoweringContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y = ctx.allocate(np.uint8, x.shape, x.order)
    results = (y, ctx.allocate(np.float32, ()), ctx.allocate(np.uint8, ()))
    ctx.call("dynamic_quantize_f32", [ctx.dense(x, x.order)], results)
    return results
