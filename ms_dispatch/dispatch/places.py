"""Where a kernel works: a target, a precision and a layout."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple, Self

import numpy as np

from ms_dispatch.dispatch import providers
from ms_dispatch.errors import RegistrationError

ANY = "any"
#: The layouts that an ndarray can have. Any other is that of a `Packed`.
ARRAY_LAYOUTS = ("contiguous", "nhwc", "strided")

#: What is given for a target when the target has been forgotten.
_NOT_TARGETS = {*ARRAY_LAYOUTS, "nchw", "bool", "bfloat16"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}

#: Each layout, with the rank that it is for, or None where it is for several.
_layout_ranks: dict[str, int | None] = {
    ANY: None,
    "contiguous": None,
    "strided": None,
    "nhwc": 4,
    "nc1hwc0": 4,
    "fractal_z": 4,
    "fractal_nz": None,
    "ndc1hwc0": 5,
}
#: Names that `precision_of` gave; NumPy cannot parse all of them back.
_precisions = {ANY}


def register_layout(name: str, rank: int | None = None) -> None:
    """Lets Places name the layout of a `Packed`; `rank` is the one it is for, if it has one."""
    _layout_ranks.setdefault(name, rank)


def rank_of_layout(layout: str) -> int | None:
    return _layout_ranks.get(layout)


@functools.lru_cache(maxsize=1024)
def precision_of(dtype: np.dtype[Any]) -> str:
    """A name that equal dtypes share: "float32", "datetime64[ns]", or ">f4" if byte-swapped."""
    name = str(dtype)
    _precisions.add(name)
    return name


def is_floating(precision: str) -> bool:
    return precision.startswith(("float", "bfloat"))


def dtype_of(precision: Any) -> np.dtype[Any]:
    try:
        return np.dtype(precision)
    except TypeError:
        if not isinstance(precision, str):
            raise
    # Importing it teaches NumPy such names as "bfloat16".
    import ml_dtypes  # noqa: F401

    return np.dtype(precision)


def _precision_name(precision: Any) -> str:
    if isinstance(precision, str) and precision in _precisions:
        return precision
    problem = f"{precision!r} is not a precision: give a dtype, its name, or 'any'"
    if precision is None:
        raise RegistrationError(problem)
    try:
        dtype = dtype_of(precision)
    except (TypeError, ValueError, SyntaxError, ImportError):
        raise RegistrationError(problem) from None
    if dtype.kind in "SU" and not dtype.itemsize:
        raise RegistrationError(
            f"no array has the precision {precision!r}: give a length, as in U8"
        )
    return precision_of(dtype)


def _layout_name(layout: Any) -> str:
    if not isinstance(layout, str):
        raise RegistrationError(f"a layout is a name, not {layout!r}")
    if layout == "nchw":
        return "contiguous"
    if layout not in _layout_ranks:
        providers.installed.load_layouts()
    if layout not in _layout_ranks:
        known = ", ".join(sorted({*_layout_ranks, "nchw"}))
        raise RegistrationError(f"unknown layout {layout!r}; the layouts are {known}")
    return layout


class _Fields(NamedTuple):
    target: str
    precision: str
    layout: str


class Place(_Fields):
    """A target such as "cpu", a dtype or its name, and a layout. "any" asks for nothing."""

    __slots__ = ()

    def __new__(cls, target: str, precision: Any = ANY, layout: str = ANY) -> Self:
        if not isinstance(target, str) or not target:
            raise RegistrationError(f"a target is a name such as 'cpu', not {target!r}")
        if target in _NOT_TARGETS:
            raise RegistrationError(f"a place starts with a target such as 'cpu', not {target!r}")
        # Interned names let a lookup compare by identity.
        parts = target, _precision_name(precision), _layout_name(layout)
        return super().__new__(cls, *[sys.intern(str(part)) for part in parts])

    def __repr__(self) -> str:
        return f"Place({self.target!r}, {self.precision!r}, {self.layout!r})"

    def __str__(self) -> str:
        return "/".join(self)


@functools.lru_cache(maxsize=1024)
def overlap(a: Place, b: Place) -> bool:
    """Whether something can be at both places."""
    return all(x == y or ANY in (x, y) for x, y in zip(a, b, strict=True))


def as_place(place: Place | str) -> Place:
    """A Place, or the Place of everything on a target."""
    if isinstance(place, Place):
        return place
    if isinstance(place, str):
        return Place(place)
    raise RegistrationError(f"expected a Place or the name of a target, not {place!r}")
