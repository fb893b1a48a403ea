"""Says how a result differs from the expected one."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.dispatch.places import is_floating
from ms_dispatch.dispatch.traits import as_ndarray

Array = np.ndarray[Any, Any]

#: Relative tolerances by the bytes of a float: room for another order of summation.
_TOLERANCES = {1: 0.13, 2: 1e-2, 4: 1e-4}
_FINEST_TOLERANCE = 1e-9


def difference(
    actual: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> str | None:
    """None where the two agree in structure, dtype, shape and values; else the worst mismatch."""
    if isinstance(expected, tuple | list):
        if not isinstance(actual, tuple | list) or len(actual) != len(expected):
            return f"it gave {_spell_kind(actual)}, and the reference {_spell_kind(expected)}"
        pairs = list(enumerate(zip(actual, expected, strict=True)))
    elif isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return f"it gave {_spell_kind(actual)}, and the reference a dict of {list(expected)}"
        pairs = [(key, (actual[key], value)) for key, value in expected.items()]
    elif actual is None or expected is None or isinstance(actual, tuple | list | dict):
        if actual is expected:
            return None
        return f"it gave {_spell_kind(actual)}, and the reference {_spell_kind(expected)}"
    else:
        return _array_difference(as_ndarray(actual), as_ndarray(expected), rtol, atol)
    for key, pair in pairs:
        if found := difference(*pair, rtol, atol):
            return f"in result {key!r}, {found}"
    return None


def absolute_tolerance(expected: Any) -> float | None:
    """The least default `atol` among these results; None unless all are arrays of floats."""
    tolerances = []
    for result in expected if isinstance(expected, tuple) else (expected,):
        if not isinstance(result, np.ndarray | np.generic | float):
            return None
        array = np.asarray(result)
        if not _has_floats(array):
            return None
        tolerances.append(_relative_tolerance(array) * _typical(np.abs(array.astype(complex))))
    return min(tolerances, default=None)


def _has_floats(array: Array) -> bool:
    return array.dtype.kind in "fc" or is_floating(array.dtype.name)


def _relative_tolerance(array: Array) -> float:
    width = array.itemsize // (2 if array.dtype.kind == "c" else 1)
    return _TOLERANCES.get(width, _FINEST_TOLERANCE)


def _typical(sizes: Array) -> float:
    """Sums cancel, so an element may be off in proportion to a typical one.

    The median keeps one huge element from excusing all the others.
    """
    counted = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(counted)) if counted.size else 0.01


def _spell_kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"{len(value)} results"
    return "None" if value is None else f"one {type(value).__name__}"


def _array_difference(
    actual: Array, expected: Array, rtol: float | None, atol: float | None
) -> str | None:
    if actual.dtype != expected.dtype and not np.can_cast(actual.dtype, expected.dtype, "equiv"):
        return f"the dtype is {actual.dtype}, and the reference's {expected.dtype}"
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, and the reference's {expected.shape}"
    with np.errstate(all="ignore"):
        excess = np.asarray(_excess(actual, expected, rtol, atol))
    if not excess.any():
        return None
    worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    return (
        f"{np.count_nonzero(excess)} of {excess.size} elements differ; the worst is at index "
        f"{worst}: {actual[worst]!s} instead of {expected[worst]!s}"
    )


def _excess(actual: Array, expected: Array, rtol: float | None, atol: float | None) -> Array:
    """The error of each element that is out of tolerance, and zero elsewhere."""
    kind = expected.dtype.kind
    agrees = (actual == expected) | ((actual != actual) & (expected != expected))
    if kind in "iu":
        error = np.maximum(np.abs(actual.astype(np.float64) - expected), 1)
        return np.where(agrees | (error <= (atol or 0)), 0, error)
    if not _has_floats(expected):
        return np.logical_not(agrees)
    default = _relative_tolerance(expected)
    wide = np.complex128 if kind == "c" else np.float64
    error, size = np.abs(actual.astype(wide) - expected.astype(wide)), np.abs(expected.astype(wide))
    if atol is None:
        atol = default * _typical(size)
    is_close = np.isfinite(error) & (error <= atol + (default if rtol is None else rtol) * size)
    return np.where(agrees | is_close, 0, np.nan_to_num(error, nan=np.inf))
