"""ONNX's element types as NumPy dtypes. Strings are object arrays of str."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.errors import UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

#: ONNX's number for a type: its name there, and its name in NumPy or ml_dtypes.
_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    14: ("complex64", "complex64"),
    15: ("complex128", "complex128"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6e2m3", "float6_e2m3fn"),
    28: ("float6e3m2", "float6_e3m2fn"),
}
_LAST_NUMPY_TYPE = 15
_NUMBERS = {numpy_name: number for number, (_, numpy_name) in _TYPES.items()}


@functools.cache
def dtype_of(number: int) -> np.dtype[Any]:
    """The dtype for one of TensorProto's type numbers."""
    if number not in _TYPES:
        raise UnsupportedError(f"{number} is not an ONNX element type that ms_dispatch knows")
    name = _TYPES[number][1]
    if number <= _LAST_NUMPY_TYPE:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype for one of ONNX's names, such as "float"."""
    return dtype_of(next(number for number, names in _TYPES.items() if names[0] == name))


def number_of(dtype: DTypeLike) -> int:
    """TensorProto's type number for a dtype."""
    dtype = np.dtype(dtype)
    name = "object" if dtype.kind in "UST" else dtype.name
    if name not in _NUMBERS:
        raise UnsupportedError(f"ONNX has no element type for {dtype}")
    return _NUMBERS[name]


def onnx_name(dtype: DTypeLike) -> str:
    """ONNX's name for a dtype, such as "float" or "double"."""
    return _TYPES[number_of(dtype)][0]


@functools.cache
def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether elements are plain numbers of one of ONNX's types, and so may live in an arena."""
    return dtype.name in _NUMBERS and not dtype.hasobject
