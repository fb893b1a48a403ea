"""The com.microsoft layers that come with an activation, or with quantised weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import describe
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    composite,
    described,
    int64s,
    number_like,
    plus,
)

#: The attributes that each activation takes its parameters as.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "Softplus": (),
    "Softsign": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_PARAMETERS = ("alpha", "beta", "gamma")


def _activated(add: Add, x: Operand, activation: str, **attributes: float) -> Any:
    if activation and activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r} is not supported")
    return add(activation, x, **attributes) if activation else x


@composite("com.microsoft::FusedConv")
def fused_conv(
    add: Add,
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    z: Operand | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Any:
    """The activation of a Conv plus `z`."""
    y = plus(add, add("Conv", x, w, b, **attributes), z)
    if activation == "Clip":
        return add("Clip", y, *(number_like(x, bound) for bound in activation_params[:2]))
    named = zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activated(add, y, activation, **dict(named))


@composite("com.microsoft::FusedGemm")
def fused_gemm(
    add: Add,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> Any:
    """The activation of a Gemm. Its own attributes have the prefix `activation_`."""
    given = {name: attributes.pop(f"activation_{name}", None) for name in _PARAMETERS}
    taken = _ACTIVATIONS.get(activation, ())
    parameters = {name: given[name] for name in taken if given[name] is not None}
    return _activated(add, add("Gemm", a, b, c, **attributes), activation, **parameters)


def _by_direction(
    add: Add, levels: Operand, scale: Operand | None, zero: Operand | None
) -> list[Any]:
    """Scales and zero points as [direction, column], where a direction may have just one."""
    shape = described(levels).shape
    if len(shape) != 3 or scale is None or zero is None:
        raise ShapeError(f"weights of {describe(shape)} need a rank of 3, scales and zero points")
    return [add("Reshape", x, int64s(int(shape[0]), -1)) for x in (scale, zero)]


def _projected(
    add: Add, x: Operand, w: Operand, scale: Operand, zero: Operand, b: Operand | None
) -> Any:
    """One integer product for all steps and directions, with both of an LSTM's biases."""
    parameters = _by_direction(add, w, scale, zero)
    directions, depth, width = map(int, described(w).shape)
    scale, zero = (
        add("Reshape", add("Expand", each, int64s(directions, width)), int64s(-1))
        for each in parameters
    )
    w = add("Reshape", add("Transpose", w, perm=(1, 0, 2)), int64s(depth, directions * width))
    if b is not None:
        if tuple(described(b).shape) != (directions, 2 * width):
            wanted, given = describe((directions, 2 * width)), describe(described(b).shape)
            raise ShapeError(f"B must be {wanted}, not {given}")
        halves = add("Reshape", b, int64s(directions, 2, width))
        b = add("Reshape", add("ReduceSum", halves, int64s(1)), int64s(-1))
    levels, x_scale, x_zero = add("DynamicQuantizeLinear", x)
    return add("ms_dispatch::IntegerMatMul", levels, w, x_zero, zero, add("Mul", x_scale, scale), b)


@composite("com.microsoft::DynamicQuantizeLSTM")
def dynamic_quantize_lstm(add: Add, x: Operand, *inputs: Any, **attributes: Any) -> Any:
    """An LSTM with quantised weights, which quantises its input and each state by their ranges."""
    if len(inputs) != 11:
        raise ShapeError(f"it takes 12 inputs, not {1 + len(inputs)}")
    w, r, b, *others, w_scale, w_zero, r_scale, r_zero = inputs
    parameters = _by_direction(add, r, r_scale, r_zero)
    projected = _projected(add, x, w, w_scale, w_zero, b)
    return add("ms_dispatch::IntegerLSTM", projected, r, *parameters, *others, **attributes)
