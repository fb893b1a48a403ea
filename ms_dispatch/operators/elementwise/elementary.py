"""The elementary functions of C and NumPy that ONNX lacks."""

from __future__ import annotations

import math

from ms_dispatch.graph import formulas as f
from ms_dispatch.graph.formulas import Element
from ms_dispatch.opdef.pointwise import pointwise


@pointwise("ms_dispatch::Log2")
def log2(x: Element) -> Element:
    """Exact at powers of two."""
    return f.log2(x)


@pointwise("ms_dispatch::Log10")
def log10(x: Element) -> Element:
    """Exact at powers of ten."""
    return f.log10(x)


@pointwise("ms_dispatch::Exp2")
def exp2(x: Element) -> Element:
    return f.exp2(x)


@pointwise("ms_dispatch::Cbrt")
def cbrt(x: Element) -> Element:
    return f.cbrt(x)


@pointwise("ms_dispatch::Erfc")
def erfc(x: Element) -> Element:
    return f.erfc(x)


@pointwise("ms_dispatch::Atan2")
def atan2(y: Element, x: Element) -> Element:
    return f.atan2(y, x)


@pointwise("ms_dispatch::Hypot")
def hypot(a: Element, b: Element) -> Element:
    """Powers of two keep the squares in range. Unlike libm's, this runs on whole vectors."""
    limit, step = (2.0**500, 2.0**600) if a.dtype.itemsize == 8 else (2.0**50, 2.0**90)
    a, b = abs(a), abs(b)
    is_large, is_small = a + b > limit, a + b < 1 / limit
    x, y = (f.where(is_large, v * (1 / step), f.where(is_small, v * step, v)) for v in (a, b))
    length = f.sqrt(x * x + y * y)
    length = f.where(is_large, length * step, f.where(is_small, length * (1 / step), length))
    return f.where((a == math.inf) | (b == math.inf), math.inf, length)


@pointwise("ms_dispatch::CopySign")
def copysign(magnitude: Element, sign: Element) -> Element:
    return f.copysign(magnitude, sign)
