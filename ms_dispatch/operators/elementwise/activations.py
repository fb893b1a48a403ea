"""Activation functions, and the gated units that are built from them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import formulas as f
from ms_dispatch.graph.formulas import Element
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.pointwise import NUMBERS, pointwise


@pointwise("Relu", NUMBERS)
def relu(x: Element) -> Element:
    return f.maximum(x, 0)


@pointwise("LeakyRelu")
def leaky_relu(x: Element, *, alpha: float = 0.01) -> Element:
    return f.where(x < 0, x * alpha, x)


@pointwise("PRelu", NUMBERS)
def prelu(x: Element, slope: Element) -> Element:
    return f.where(x < 0, x * slope, x)


@prelu.upgrade(before=7)
def _prelu_6(g: Builder, x: Any, slope: Any) -> Any:
    """A vector of slopes lay along the channels, not along the last axis."""
    if slope.spec.ndim == 1 and x.spec.ndim > 2:
        slope = g.add("Reshape", slope, [-1, *[1] * (x.spec.ndim - 2)])
    return g.add("PRelu", x, slope)


@pointwise("ThresholdedRelu")
def thresholded_relu(x: Element, *, alpha: float = 1.0) -> Element:
    return f.where(x > alpha, x, 0)


@pointwise("Elu")
def elu(x: Element, *, alpha: float = 1.0) -> Element:
    return f.where(x < 0, alpha * f.expm1(x), x)


@pointwise("Selu")
def selu(
    x: Element,
    *,
    alpha: float = 1.67326319217681884765625,
    gamma: float = 1.05070102214813232421875,
) -> Element:
    return gamma * elu.formula(x, alpha=alpha)


@selu.upgrade(before=6)
def _selu_1(g: Builder, x: Any, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Any:
    return g.add("Selu", x, alpha=alpha, gamma=gamma)


@pointwise("Celu")
def celu(x: Element, *, alpha: float = 1.0) -> Element:
    return f.maximum(x, 0) + f.minimum(alpha * f.expm1(f.divide(x, alpha)), 0)


@pointwise("Sigmoid")
def sigmoid(x: Element) -> Element:
    return f.sigmoid(x)


@pointwise("HardSigmoid")
def hard_sigmoid(x: Element, *, alpha: float = 0.2, beta: float = 0.5) -> Element:
    return f.minimum(f.maximum(x * alpha + beta, 0), 1)


@pointwise("HardSwish")
def hard_swish(x: Element) -> Element:
    return x * hard_sigmoid.formula(x, alpha=1 / 6)


@pointwise("Swish")
def swish(x: Element, *, alpha: float = 1.0) -> Element:
    return x * f.sigmoid(x if alpha == 1 else x * alpha)


@pointwise("Gelu")
def gelu(x: Element, *, approximate: str = "none") -> Element:
    if approximate not in ("none", "tanh"):
        raise ShapeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return f.gelu(x) if approximate == "none" else f.gelu_tanh(x)


@pointwise("Softplus")
def softplus(x: Element) -> Element:
    return f.maximum(x, 0) + f.log1p(f.exp(-abs(x)))


@pointwise("Softsign")
def softsign(x: Element) -> Element:
    return f.divide(x, 1 + abs(x))


@pointwise("Mish")
def mish(x: Element) -> Element:
    return x * f.tanh(softplus.formula(x))


@pointwise("Shrink", NUMBERS)
def shrink(x: Element, *, bias: float = 0.0, lambd: float = 0.5) -> Element:
    real = x if x.dtype.kind == "f" else f.cast(x, np.float64)
    shrunk = f.where(real < -lambd, real + bias, f.where(real > lambd, real - bias, 0))
    return f.cast(shrunk, x.dtype)


@pointwise("SwiGLU", broadcasts=False)
def swiglu(a: Element, b: Element, *, alpha: float = 1.0) -> Element:
    return swish.formula(a, alpha=alpha) * b


@pointwise("GeGLU", broadcasts=False)
def geglu(a: Element, b: Element, *, approximate: str = "none") -> Element:
    return gelu.formula(a, approximate=approximate) * b
