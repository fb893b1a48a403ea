"""Gives a file's numbers the type of an input. Floats may be rounded; nothing else may change."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ms_dispatch.errors import InputError

#: JSON has no such numbers, so they travel as strings, as in protobuf's JSON.
NOT_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}

_JSON_NAMES = {type(None): "null", dict: "an object", list: "lists of unequal length or depth"}


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a type of NumPy's own, where the array has one of ml_dtypes'."""
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return array
    return array.astype(np.int8 if _is_integer(array.dtype) else np.float32)


def cast(content: object, dtype: np.dtype) -> np.ndarray:
    """An array, or JSON's number or nested lists, as an array of a numeric `dtype`."""
    if isinstance(content, np.ndarray):
        if content.dtype == dtype:
            return content
        array = widened(content)
        if array.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
            came = "strings" if array.dtype.kind in "OUS" else array.dtype
            raise InputError(f"it holds {came}, where {dtype} is expected")
    else:
        array = _json_numbers(content, dtype)
    with np.errstate(all="ignore"):
        return _to_integers(array, dtype) if _is_integer(dtype) else _to_floats(array, dtype)


def _is_integer(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def _json_numbers(content: object, dtype: np.dtype) -> np.ndarray:
    """Python's own numbers, as no one type of NumPy's holds them all."""
    try:
        array = np.array(content, object)
    except ValueError:
        raise InputError(f"it holds {_JSON_NAMES[list]}") from None
    items = array.reshape(-1)
    for at, item in enumerate(items):
        if isinstance(item, str) and item in NOT_FINITE:
            items[at] = NOT_FINITE[item]
        elif not isinstance(item, int | float):
            came = _JSON_NAMES.get(type(item)) or f"the string {item[:40]!r}"
            raise InputError(f"it holds {came}, where an array of {dtype} is expected")
    return array


def _to_integers(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "b" or array.dtype.name in ("float16", "float32"):
        array = array.astype(np.float64)
    # NumPy 2.0 crashes on comparing swapped or scattered integers with one that they cannot hold.
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    info = None if dtype.kind == "b" else ml_dtypes.iinfo(dtype)
    least, most = (int(info.min), int(info.max)) if info else (0, 1)
    _require(array % 1 == 0, array, f"is no whole number, as {dtype} needs")
    _require((array >= least) & (array < most + 1), array, f"does not fit {dtype}")
    return array.astype(np.int64 if least else np.uint64).astype(dtype)


def _to_floats(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.hasobject:
        try:
            array = array.astype(np.float64)
        except OverflowError:
            raise InputError("it holds an integer that is too large for any float") from None
    converted = array.astype(dtype)
    result = widened(converted)
    if array.dtype.kind in "iu":
        # Such a number is a count or a key, which rounding would turn into another.
        is_exact = result.real.astype(np.float64).astype(array.dtype) == array
        _require(is_exact & np.isfinite(result), array, f"{dtype} cannot hold exactly")
    else:
        # The narrowest types have no infinity, and saturate.
        largest = float(ml_dtypes.finfo(dtype).max)
        fits = np.isfinite(result) & (abs(array.real) < 1.25 * np.float64(largest))
        is_kept = (result == array) | (np.isnan(result) & np.isnan(array))
        _require(fits | is_kept, array, f"does not fit {dtype}")
    return converted


def _require(holds: np.ndarray, array: np.ndarray, problem: str) -> None:
    wrong = np.argwhere(np.logical_not(holds))
    if len(wrong):
        where = f" at {wrong[0].tolist()}" if array.ndim else ""
        raise InputError(f"it holds {array[tuple(wrong[0])]}{where}, which {problem}")
