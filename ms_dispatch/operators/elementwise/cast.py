"""Conversions between element types."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, Value, formulas
from ms_dispatch.graph.dtypes import dtype_of, number_of
from ms_dispatch.graph.formulas import Term
from ms_dispatch.lowering.bytecode import DOMAIN_OF
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.pointwise import ANYTHING, add_kernels, kind_of
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor

_TEXT = "OUST"


def _target(to: Any) -> np.dtype[Any]:
    """`to` is ONNX's number for a type; an eager call may also give a dtype."""
    return dtype_of(int(to) if isinstance(to, (int, np.integer)) else number_of(to))


def _cast_shape(x: Spec, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Spec:
    return Spec(_target(to), x.shape)


@operator("Cast", shape=_cast_shape)
def cast(input: Array, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Array:
    """`saturate` applies to the 8-bit floats, and `round_mode` to float8e8m0 alone."""
    dtype = _target(to)
    if dtype.kind in _TEXT:
        return _as_text(input)
    if input.dtype == dtype:
        return input
    with np.errstate(all="ignore"):
        x = _parsed(input, dtype) if input.dtype.kind in _TEXT else _standard(input)
        if dtype in DOMAIN_OF or dtype.kind == "c":
            return np.asarray(formulas.cast(x, dtype))
        if kind_of(dtype) != "f":
            return formulas.cast(x, np.int64).astype(dtype)
        x = x if x.dtype == np.float32 else x.astype(np.float64)
        if dtype.name == "float8_e8m0fnu":
            return _as_power_of_two(x, saturate, round_mode).view(dtype)
        if saturate and dtype.name.startswith("float8"):
            import ml_dtypes

            largest = float(ml_dtypes.finfo(dtype).max)
            x = np.asarray(np.clip(x, -largest, largest))
        return x.astype(dtype)


def _traced_cast(x: Term, *, to: Any, **narrow_float_options: Any) -> Term:
    result: Term = formulas.cast(x, _target(to))
    return result


def _has_native_target(x: Any, *, to: Any, **narrow_float_options: Any) -> bool:
    return _target(to) in DOMAIN_OF


add_kernels(cast, _traced_cast, ANYTHING, when=_has_native_target)


def _standard(x: Array) -> Array:
    """The same numbers in one of NumPy's own types."""
    if x.dtype.type.__module__ == "numpy":
        return x
    return x.astype(np.float32 if kind_of(x.dtype) == "f" else np.int32)


def _as_power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """The bits of float8e8m0: the exponent plus 127, and 255 for NaN."""
    fraction, exponent = np.frexp(np.abs(x.astype(np.float64)))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}
    if round_mode not in rounds_up:
        raise ShapeError(f"round_mode must be 'up', 'down' or 'nearest', not {round_mode!r}")
    bits = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + 126 + rounds_up[round_mode]))
    bits = np.clip(bits, 0, 254) if saturate else np.where((bits < 0) | (bits > 254), 255, bits)
    return np.where(np.isnan(x), 255, bits).astype(np.uint8)


def _as_text(x: Array) -> Array:
    if x.dtype.kind in _TEXT:
        return x.astype(object)
    spell = _spell_float if kind_of(x.dtype) == "f" else "{:d}".format
    return np.array([spell(n) for n in _standard(x).ravel().tolist()], object).reshape(x.shape)


def _spell_float(number: float) -> str:
    """Eight significant digits, as onnxruntime writes."""
    if math.isfinite(number):
        return f"{number:.8g}"
    return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"


def _parsed(x: Array, dtype: np.dtype[Any]) -> Array:
    """Strings as float64, or exactly where they are to become integers."""
    is_integer = kind_of(dtype) in "iu"
    numbers = []
    for text in x.ravel().tolist():
        try:
            numbers.append(_parse_integer(text) % 2**64 if is_integer else float(text))
        except (ValueError, OverflowError):
            raise InputError(f"the string {text!r} cannot be cast to {dtype}") from None
    return np.array(numbers, np.uint64 if is_integer else np.float64).reshape(x.shape)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _cast_like_shape(x: Spec, target_type: Spec, **options: Any) -> Spec:
    return Spec(target_type.dtype, x.shape)


@operator("CastLike", shape=_cast_like_shape, operands=(1,))
def cast_like(
    input: Array, target_type: Array, *, saturate: int = 1, round_mode: str = "up"
) -> Array:
    result: Array = cast(input, to=target_type.dtype, saturate=saturate, round_mode=round_mode)
    return result


@cast_like.expansion
def _expand_cast_like(g: Builder, x: Value, target_type: Value, **options: Any) -> Any:
    if target_type.spec is None:
        return None
    return g.add("Cast", x, to=number_of(target_type.spec.dtype), **options)


def _bits(dtype: np.dtype[Any]) -> int:
    """The types narrower than a byte are kept one to a byte, and say their width in their name."""
    named = re.search(r"\d+", dtype.name)
    return int(named.group()) if named else 8 * dtype.itemsize


def _bit_cast_shape(x: Shaped, *, to: Any) -> Spec:
    dtype = _target(to)
    if dtype.kind in _TEXT or x.dtype.kind in _TEXT or _bits(dtype) != _bits(x.dtype):
        raise ShapeError(f"the bits of {x.dtype} cannot be read as {dtype}")
    return Spec(dtype, x.shape)


@operator("BitCast", shape=_bit_cast_shape)
def bit_cast(input: Array, *, to: Any) -> Array:
    dtype = _bit_cast_shape(input, to=to).dtype
    return input.astype(input.dtype.newbyteorder("="), copy=False).view(dtype)


@bit_cast.native("any")
def lower_bit_cast(ctx: LoweringContext, x: Tensor, *, to: Any) -> Tensor:
    return x.reinterpreted(_target(to))
