"""The elementary functions of C and NumPy that ONNX lacks."""

from __future__ import annotations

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
    return f.hypot(a, b)


@pointwise("ms_dispatch::CopySign")
def copysign(magnitude: Element, sign: Element) -> Element:
    return f.copysign(magnitude, sign)
