"""The com.microsoft layers that come with an activation, or with quantised weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ms_dispatch.errors import ShapeError, UnsupportedError
from ms_dispatch.graph import describe
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.operators.contrib._composite import (
    Add,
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


def _activated(add: Add, x: Any, activation: str, **attributes: float) -> Any:
    if activation and activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r} is not supported")
    return add(activation, x, **attributes) if activation else x


@composite("com.microsoft::FusedConv")
def fused_conv(
    add: Add,
    x: Any,
    w: Any,
    b: Any = None,
    z: Any = None,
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
    add: Add, a: Any, b: Any, c: Any = None, *, activation: str = "", **attributes: Any
) -> Any:
    """The activation of a Gemm. Its own attributes have the prefix `activation_`."""
    given = {name: attributes.pop(f"activation_{name}", None) for name in _PARAMETERS}
    taken = _ACTIVATIONS.get(activation, ())
    parameters = {name: given[name] for name in taken if given[name] is not None}
    return _activated(add, add("Gemm", a, b, c, **attributes), activation, **parameters)


def _as_type_of(add: Add, x: Any, like: Any) -> Any:
    return add("Cast", x, to=number_of(described(like).dtype))


def _recurrent_weights(add: Add, levels: Any, scale: Any, zero: Any) -> Any:
    """As LSTM takes them. Each direction, or each of its columns, has a scale and a zero point."""
    shape = described(levels).shape
    if len(shape) != 3 or scale is None or zero is None:
        raise ShapeError(f"weights of {describe(shape)} need a rank of 3, scales and zero points")
    scale, zero = (add("Reshape", x, int64s(int(shape[0]), 1, -1)) for x in (scale, zero))
    steps = add("Sub", _as_type_of(add, levels, scale), _as_type_of(add, zero, scale))
    return add("Transpose", add("Mul", steps, scale), perm=(0, 2, 1))


@composite("com.microsoft::DynamicQuantizeLSTM")
def dynamic_quantize_lstm(add: Add, x: Any, *inputs: Any, **attributes: Any) -> Any:
    """An LSTM with quantised weights, which quantises its input and each state by their ranges."""
    if len(inputs) != 11:
        raise ShapeError(f"it takes 12 inputs, not {1 + len(inputs)}")
    w, r, *optional, w_scale, w_zero, r_scale, r_zero = inputs
    x = add("DequantizeLinear", *add("DynamicQuantizeLinear", x))
    w, r = _recurrent_weights(add, w, w_scale, w_zero), _recurrent_weights(add, r, r_scale, r_zero)
    return add("ms_dispatch::QuantizedStateLSTM", x, w, r, *optional, **attributes)
