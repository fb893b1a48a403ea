"""DequantizePacked: the block formats of GGUF files. Those that need a codebook are refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Array, Spec
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import is_float

#: The values that the 4-bit codes of two non-linear formats stand for.
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


class _Format(NamedTuple):
    elements: int
    #: The width in bytes of each field of a block, and the function from fields to values.
    fields: tuple[int, ...]
    decode: Callable[..., Array]


FORMATS: dict[str, _Format] = {}


def _format(elements: int, *fields: int) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    def register(decode: Callable[..., Array]) -> Callable[..., Array]:
        FORMATS[f"gguf:{decode.__name__[1:]}"] = _Format(elements, fields, decode)
        return decode

    return register


def _half(field: Array) -> Array:
    return np.ascontiguousarray(field).view("<f2").astype(np.float32)


def _codes(field: Array, bits: int, run: int) -> Array:
    """Unsigned codes. Each `run` bytes hold a code apiece in their lowest bits, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = field.reshape(len(field), -1, 1, run) >> shifts & (1 << bits) - 1
    return codes.reshape(len(field), -1).astype(np.float32)


def _looked_up(values: Sequence[float], codes: Array) -> Array:
    return np.array(values, np.float32)[codes.astype(np.intp)]


def _each(scales: Array, count: int) -> Array:
    return scales.repeat(count, axis=1)


def _scales_and_minima(field: Array) -> tuple[Array, Array]:
    """Eight pairs of 6-bit numbers from twelve bytes."""
    scales, minima, rest = field[:, :4], field[:, 4:8], field[:, 8:]
    return (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]).astype(np.float32),
        np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]).astype(np.float32),
    )


def _trits(field: Array, count: int) -> Array:
    """The first `count` base-3 digits of each byte, read as a fraction of 256."""
    powers = 3 ** np.arange(count)[:, None]
    return ((field[:, None] * powers % 256 * 3) >> 8).reshape(len(field), -1).astype(np.float32)


@_format(32, 2, 16)
def _q4_0(scale: Array, low: Array) -> Array:
    return _half(scale) * (_codes(low, 4, 16) - 8)


@_format(32, 2, 2, 16)
def _q4_1(scale: Array, minimum: Array, low: Array) -> Array:
    return _half(scale) * _codes(low, 4, 16) + _half(minimum)


@_format(32, 2, 4, 16)
def _q5_0(scale: Array, high: Array, low: Array) -> Array:
    return _half(scale) * (_codes(low, 4, 16) + 16 * _codes(high, 1, 1) - 16)


@_format(32, 2, 2, 4, 16)
def _q5_1(scale: Array, minimum: Array, high: Array, low: Array) -> Array:
    return _half(scale) * (_codes(low, 4, 16) + 16 * _codes(high, 1, 1)) + _half(minimum)


@_format(32, 2, 32)
def _q8_0(scale: Array, codes: Array) -> Array:
    return _half(scale) * codes.view(np.int8)


@_format(32, 2, 2, 32)
def _q8_1(scale: Array, total: Array, codes: Array) -> Array:
    return _q8_0(scale, codes)


@_format(256, 16, 64, 2, 2)
def _q2_k(packed: Array, codes: Array, scale: Array, minimum: Array) -> Array:
    scales, minima = _half(scale) * (packed & 15), _half(minimum) * (packed >> 4)
    return _each(scales, 16) * _codes(codes, 2, 32) - _each(minima, 16)


@_format(256, 32, 64, 8, 4, 2)
def _q3_k(high: Array, low: Array, scales_low: Array, scales_high: Array, scale: Array) -> Array:
    scales = _half(scale) * (_codes(scales_low, 4, 8) + 16 * _codes(scales_high, 2, 4) - 32)
    return _each(scales, 16) * (_codes(low, 2, 32) + 4 * _codes(high, 1, 32) - 4)


def _affine(scale: Array, minimum: Array, packed: Array, codes: Array) -> Array:
    scales, minima = _scales_and_minima(packed)
    return _each(_half(scale) * scales, 32) * codes - _each(_half(minimum) * minima, 32)


@_format(256, 2, 2, 12, 128)
def _q4_k(scale: Array, minimum: Array, packed: Array, low: Array) -> Array:
    return _affine(scale, minimum, packed, _codes(low, 4, 32))


@_format(256, 2, 2, 12, 32, 128)
def _q5_k(scale: Array, minimum: Array, packed: Array, high: Array, low: Array) -> Array:
    return _affine(scale, minimum, packed, _codes(low, 4, 32) + 16 * _codes(high, 1, 32))


@_format(256, 128, 64, 16, 2)
def _q6_k(low: Array, high: Array, scales: Array, scale: Array) -> Array:
    codes = _codes(low, 4, 64) + 16 * _codes(high, 2, 32) - 32
    return _each(_half(scale) * scales.view(np.int8), 16) * codes


@_format(256, 4, 256, 32)
def _q8_k(scale: Array, codes: Array, totals: Array) -> Array:
    return np.ascontiguousarray(scale).view("<f4") * codes.view(np.int8)


@_format(32, 2, 16)
def _iq4_nl(scale: Array, codes: Array) -> Array:
    return _half(scale) * _looked_up(_IQ4_VALUES, _codes(codes, 4, 16))


@_format(256, 2, 2, 4, 128)
def _iq4_xs(scale: Array, scales_high: Array, scales_low: Array, codes: Array) -> Array:
    scales = _half(scale) * (_codes(scales_low, 4, 1) + 16 * _codes(scales_high, 2, 1) - 32)
    return _each(scales, 32) * _looked_up(_IQ4_VALUES, _codes(codes, 4, 16))


@_format(256, 32, 16, 4, 2)
def _tq1_0(first: Array, second: Array, last: Array, scale: Array) -> Array:
    return _half(scale) * (np.hstack([_trits(first, 5), _trits(second, 5), _trits(last, 4)]) - 1)


@_format(256, 64, 2)
def _tq2_0(codes: Array, scale: Array) -> Array:
    return _half(scale) * (_codes(codes, 2, 32) - 1)


@_format(32, 1, 16)
def _mxfp4(exponent: Array, codes: Array) -> Array:
    return np.ldexp(_looked_up(_E2M1_VALUES, _codes(codes, 4, 16)), exponent.astype(np.intc) - 127)


@_format(64, 4, 32)
def _nvfp4(packed: Array, codes: Array) -> Array:
    """The scales are unsigned float8 E4M3, where the code of NaN stands for 0."""
    exponent, fraction = (packed >> 3 & 15).astype(np.intc), (packed & 7).astype(np.float32)
    scales = np.where(exponent == 0, fraction / 512, np.ldexp(8 + fraction, exponent - 10))
    scales[packed == 0x7F] = 0
    return _each(scales, 16) * _looked_up(_E2M1_VALUES, _codes(codes, 4, 8))


@_format(128, 2, 16)
def _q1_0(scale: Array, signs: Array) -> Array:
    return _half(scale) * (2 * _codes(signs, 1, 1) - 1)


@_format(64, 2, 16)
def _q2_0(scale: Array, codes: Array) -> Array:
    return _half(scale) * (_codes(codes, 2, 1) - 1)


def _unpacked_shape(x: Shaped, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Spec:
    if format not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not among {', '.join(FORMATS)}")
    elements, fields, _ = FORMATS[format]
    if x.dtype != np.uint8 or not is_float(dtype_of(output_dtype)):
        raise InputError(f"it turns uint8 into floats, not {x.dtype} into {dtype_of(output_dtype)}")
    if not len(shape) or min(shape) < 0 or shape[-1] % elements:
        raise ShapeError(f"the shape {tuple(shape)} must end in a multiple of {elements}")
    size = prod(shape) // elements * sum(fields)
    if x.shape != (size,):
        raise ShapeError(f"{format} of shape {tuple(shape)} takes {size} bytes, not {x.shape}")
    return Spec(dtype_of(output_dtype), shape)


@operator("DequantizePacked", shape=_unpacked_shape)
def dequantize_packed(
    x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Array:
    dtype = _unpacked_shape(x, format=format, shape=shape, output_dtype=output_dtype).dtype
    if not x.size:
        return np.empty(shape, dtype)
    _, fields, decode = FORMATS[format]
    blocks = np.ascontiguousarray(x).reshape(-1, sum(fields))
    with np.errstate(all="ignore"):
        values = decode(*np.split(blocks, np.cumsum(fields[:-1]), axis=1))
        return values.reshape(shape).astype(dtype)
