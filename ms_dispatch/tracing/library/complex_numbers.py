"""Complex arithmetic, as real arithmetic on the parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike
from ms_dispatch.tracing.inference import broadcast_dims
from ms_dispatch.tracing.table import Translation, traces
from ms_dispatch.tracing.trace import current
from ms_dispatch.tracing.tracer import Tracer, broadcast, lift, node, require, typed_node

Parts = tuple[Tracer, Tracer]


def pairs_of(z: Tracer) -> Tracer:
    """The real and imaginary parts along a new last axis."""
    key = ("pairs", z.value)
    return Tracer(current().cached(key, lambda: node("ms_dispatch::Parts", z).value))


def from_pairs(pairs: Tracer) -> Tracer:
    dtype = np.result_type(pairs.dtype, np.complex64)
    z = typed_node("ms_dispatch::Complex", [pairs], dtype, pairs.dims[:-1])
    current().cached(("pairs", z.value), lambda: pairs.value)
    return z


def parts_of(z: Tracer) -> Parts:
    def take_apart() -> list[ArrayLike]:
        if (known := z.known()) is not None:
            return [lift(known.real).value, lift(known.imag).value]
        return [views.index(pairs_of(z), [..., at]).value for at in (0, 1)]

    real, imag = current().cached(("parts", z.value), take_apart)
    return Tracer(real), Tracer(imag)


def from_parts(real: Tracer, imag: Tracer) -> Tracer:
    """Taking the result apart again costs nothing, so a chain of operations stays real."""
    dims = broadcast_dims(real.dims, imag.dims)
    parts = [broadcast(part, dims) for part in (real, imag)]
    z = from_pairs(node("Concat", *(views.reshaped(x, (*dims, 1)) for x in parts), axis=len(dims)))
    current().cached(("parts", z.value), lambda: [part.value for part in parts])
    return z


@traces("complex cast")
def _cast(x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    if dtype.kind != "c":
        if dtype.kind != "b":
            raise TypeError("a cast would drop an imaginary part")
        real, imag = parts_of(x)
        return lift((real != 0) | (imag != 0))
    if (known := x.known()) is not None:
        return lift(known.astype(dtype))
    parts = parts_of(x) if x.dtype.kind == "c" else (x, lift(0.0))
    return from_parts(*(lift(part, np.finfo(dtype).dtype) for part in parts))


def linear(function: Translation, *operands: Tracer) -> Tracer:
    """Applies what treats the real and the imaginary parts alike."""
    return from_parts(*map(function, *map(parts_of, operands)))


def _product(
    multiply: Callable[[ArrayLike, ArrayLike], ArrayLike],
) -> Callable[[Tracer, Tracer], Tracer]:
    def apply(first: Tracer, second: Tracer) -> Tracer:
        (a, b), (c, d) = parts_of(first), parts_of(second)
        return from_parts(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    return apply


def _divide(first: Tracer, second: Tracer) -> Tracer:
    """Smith's method, which NumPy uses too."""
    (a, b), (c, d) = parts_of(first), parts_of(second)
    is_wide = abs(c) >= abs(d)
    large, small = np.where(is_wide, c, d), np.where(is_wide, d, c)
    ratio = np.where((large == 0) & (small == 0), 0, small / large)
    scale = 1 / np.where(large == 0, 0, large + small * ratio)
    real = np.where(large == 0, a, np.where(is_wide, a + b * ratio, a * ratio + b))
    imag = np.where(large == 0, b, np.where(is_wide, b - a * ratio, b * ratio - a))
    return from_parts(lift(real * scale), lift(imag * scale))


def _absolute(z: Tracer) -> Tracer:
    real, imag = parts_of(z)
    size = lift(np.hypot(real, imag))
    current().cached(("sides", size.value), lambda: (real.value, imag.value))
    return size


def squared(x: Tracer) -> Tracer:
    """`x * x`. Where `x` is a magnitude, as in a power spectrum, that takes no root."""
    sides = current().cached(("sides", x.value), lambda: None)
    if sides is None:
        return lift(x * x)
    real, imag = map(Tracer, sides)
    return lift(np.where(np.isinf(real) | np.isinf(imag), np.inf, real * real + imag * imag))


def _exp(z: Tracer) -> Tracer:
    real, imag = parts_of(z)
    size: ArrayLike = np.exp(real)
    require(np.isfinite(size) & np.isfinite(imag))
    return from_parts(size * np.cos(imag), size * np.sin(imag))


def _log(z: Tracer) -> Tracer:
    return from_parts(lift(np.log(abs(z))), lift(np.angle(z)))


def _sqrt(z: Tracer) -> Tracer:
    real, imag = parts_of(z)
    large: ArrayLike = np.sqrt((abs(z) + abs(real)) / 2)
    require(np.isfinite(large))
    small = np.where(large == 0, 0, abs(imag) / (2 * large))
    is_right = real >= 0
    root = np.copysign(np.where(is_right, small, large), imag)
    return from_parts(lift(np.where(is_right, large, small)), lift(root))


def _power(z: Tracer, exponent: Tracer) -> Tracer | None:
    known = exponent.known()
    if known is None or known.ndim or known not in range(1, 9):
        return None
    result = z
    for _ in range(int(known.real) - 1):
        result = result * z
    return result


def _equal(first: Tracer, second: Tracer) -> ArrayLike:
    (a, b), (c, d) = parts_of(first), parts_of(second)
    return (a == c) & (b == d)


#: By the name of the ufunc.
FORMULAS: dict[str, Translation] = {
    "absolute": _absolute,
    "add": lambda a, b: linear(np.add, a, b),
    "conjugate": lambda z: from_parts(parts_of(z)[0], -parts_of(z)[1]),
    "divide": _divide,
    "equal": _equal,
    "exp": _exp,
    "isfinite": lambda z: np.logical_and(*map(np.isfinite, parts_of(z))),
    "isinf": lambda z: np.logical_or(*map(np.isinf, parts_of(z))),
    "isnan": lambda z: np.logical_or(*map(np.isnan, parts_of(z))),
    "log": _log,
    "matmul": _product(np.matmul),
    "multiply": _product(np.multiply),
    "negative": lambda z: linear(np.negative, z),
    "not_equal": lambda a, b: ~_equal(a, b),
    "positive": lambda z: z,
    "power": _power,
    "sqrt": _sqrt,
    "square": lambda z: z * z,
    "subtract": lambda a, b: linear(np.subtract, a, b),
}


def part(z: Tracer, at: int) -> Tracer:
    """`z.real` or `z.imag`, which are views."""
    if z.is_scalar:
        return parts_of(z)[at]

    def write(whole: Tracer, content: Tracer) -> Tracer:
        real, imag = parts_of(whole)
        return from_parts(real, content) if at else from_parts(content, imag)

    view = z.viewed(lambda whole: parts_of(whole)[at], write, (np.imag if at else np.real,))
    view.strides = z.strides.picked(range(z.ndim), is_packed=False)
    return view


@traces(np.angle)
def _angle(z: Tracer, deg: bool = False) -> ArrayLike:
    real, imag = parts_of(z) if z.dtype.kind == "c" else (z, 0)
    return np.degrees(np.arctan2(imag, real)) if deg else np.arctan2(imag, real)
