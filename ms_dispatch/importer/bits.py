"""Elements narrower than a byte. ONNX packs them end to end, lowest bits first; NumPy does not."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ms_dispatch.graph.sub_bytes import split_bytes

Array = np.ndarray[Any, Any]

_NARROW_BITS = {
    "uint4": 4,
    "int4": 4,
    "float4_e2m1fn": 4,
    "uint2": 2,
    "int2": 2,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


@functools.cache
def bits_of(dtype: np.dtype[Any]) -> int:
    """The width of one element, as ONNX stores it."""
    return _NARROW_BITS.get(dtype.name, 8 * dtype.itemsize)


def stored_size(dtype: np.dtype[Any], count: int) -> int:
    """The bytes in which ONNX stores so many elements."""
    return -(-count * bits_of(dtype) // 8)


def unpack_bits(data: Array, dtype: np.dtype[Any], count: int) -> Array:
    """The first `count` elements in these bytes, each in a byte of its own."""
    bits = bits_of(dtype)
    if 8 % bits == 0:
        return split_bytes(data, bits)[:count].view(dtype)
    stream = np.unpackbits(data, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little").view(dtype).ravel()


def pack_bits(array: Array) -> Array:
    """The bytes that store an array of narrow elements. Spare bits of the last are zeros."""
    elements = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
    stream = np.unpackbits(elements, axis=1, count=bits_of(array.dtype), bitorder="little")
    return np.packbits(stream, bitorder="little")
