"""The com.microsoft ops that onnxruntime's quantiser writes beside QLinearConv and QLinearMatMul.

Each is an ordinary op between a DequantizeLinear and a QuantizeLinear, and is rewritten as one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.lowering.window import is_same_padding, per_axis
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    cast_like,
    composite,
    described,
    number_like,
)


def _quantized(
    add: Add, real: Operand, like: Operand, scale: Operand, zero: Operand | None = None
) -> Any:
    """A result without a zero point has the type of the input `like`."""
    if zero is not None:
        return add("QuantizeLinear", real, scale, zero)
    return add("QuantizeLinear", real, scale, output_dtype=number_of(described(like).dtype))


def _unary(add: Add, op: str, inputs: tuple[Any, ...], **attributes: Any) -> Any:
    result = add(op, add("DequantizeLinear", *inputs[:3]), **attributes)
    return _quantized(add, result, inputs[0], *inputs[3:])


def _with_channels_first(
    add: Add, x: Operand, channels_last: int, layer: Callable[[Any], Any]
) -> Any:
    """Applies a layer that takes (N, C, ...) to images that may be (N, ..., C)."""
    if not channels_last:
        return layer(x)
    rank = described(x).ndim
    y = layer(add("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1))))
    return add("Transpose", y, perm=(0, *range(2, rank), 1))


def _pool(add: Add, op: str, inputs: tuple[Any, ...], channels_last: int, **window: Any) -> Any:
    return _with_channels_first(
        add, inputs[0], channels_last, lambda x: _unary(add, op, (x, *inputs[1:]), **window)
    )


@composite("com.microsoft::QLinearConv")
def qlinear_conv(add: Add, x: Operand, *others: Any, channels_last: int = 0, **window: Any) -> Any:
    """As ONNX's own op, on images whose channels may come last."""
    return _with_channels_first(
        add, x, channels_last, lambda images: add("QLinearConv", images, *others, **window)
    )


@composite("com.microsoft::NhwcMaxPool")
def nhwc_max_pool(add: Add, x: Operand, **window: Any) -> Any:
    """MaxPool of quantised images whose channels come last."""
    return _with_channels_first(add, x, 1, lambda images: add("MaxPool", images, **window))


@composite("com.microsoft::QuantizeLinear")
def quantize_linear(
    add: Add, x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1
) -> Any:
    """Brings the 4-bit and 16-bit types to the opsets in which ONNX's own op lacks them."""
    return add("QuantizeLinear", x, scale, zero, axis=axis)


@composite("com.microsoft::DequantizeLinear", fold_late=True)
def dequantize_linear(
    add: Add, x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1
) -> Any:
    """As ONNX's own op, for the same types."""
    return add("DequantizeLinear", x, scale, zero, axis=axis)


@composite("com.microsoft::QLinearAdd")
def qlinear_add(add: Add, *inputs: Any) -> Any:
    """The sum of two quantised tensors."""
    a, b = add("DequantizeLinear", *inputs[:3]), add("DequantizeLinear", *inputs[3:6])
    return _quantized(add, add("Add", a, b), inputs[0], *inputs[6:])


@composite("com.microsoft::QLinearMul")
def qlinear_mul(
    add: Add,
    a: Operand,
    a_scale: Operand,
    a_zero: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand,
    y_scale: Operand,
    y_zero: Operand | None = None,
) -> Any:
    """The product of two quantised tensors."""
    # The scales are joined first: an attention mask's, taken alone, overflows its operand.
    scale, one = add("Div", add("Mul", a_scale, b_scale), y_scale), number_like(y_scale, 1)
    factors = add("DequantizeLinear", a, scale, a_zero), add("DequantizeLinear", b, one, b_zero)
    return _quantized(add, add("Mul", *factors), a, one, y_zero)


@composite("com.microsoft::QLinearWhere")
def qlinear_where(add: Add, condition: Operand, *inputs: Any) -> Any:
    """Chooses between two quantised tensors."""
    a, b = add("DequantizeLinear", *inputs[:3]), add("DequantizeLinear", *inputs[3:6])
    return _quantized(add, add("Where", condition, a, b), inputs[0], *inputs[6:])


@composite("com.microsoft::QLinearSigmoid")
def qlinear_sigmoid(add: Add, *inputs: Any) -> Any:
    """Sigmoid of a quantised tensor."""
    return _unary(add, "Sigmoid", inputs)


@composite("com.microsoft::QLinearLeakyRelu")
def qlinear_leaky_relu(add: Add, *inputs: Any, alpha: float = 0.01) -> Any:
    """LeakyRelu of a quantised tensor."""
    return _unary(add, "LeakyRelu", inputs, alpha=alpha)


@composite("com.microsoft::QLinearSoftmax")
def qlinear_softmax(add: Add, *inputs: Any, opset: int, axis: int = -1) -> Any:
    """Softmax of a quantised tensor: along one axis, or before opset 13 all from that one on."""
    if opset >= 13:
        return _unary(add, "Softmax", inputs, axis=axis)
    rows = _unary(add, "Softmax", (add("Flatten", inputs[0], axis=axis), *inputs[1:]))
    return add("Reshape", rows, list(described(inputs[0]).shape), allowzero=1)


def _with_overhang_as_padding(*, auto_pad: str = "NOTSET", **window: Any) -> dict[str, Any]:
    """The windows that `ceil_mode` gives, at any size, by more padding at the end."""
    if is_same_padding(auto_pad):
        return window | {"auto_pad": auto_pad}
    kernel = window.get("kernel_shape", ())
    rank = len(kernel)
    strides = per_axis("strides", window.get("strides"), rank, 1)
    pads = per_axis("pads", None if auto_pad == "VALID" else window.get("pads"), 2 * rank, 0)
    # Padding that is shorter than the window lets none start in it.
    after = [
        max(pad, min(pad + stride - 1, size - 1))
        for pad, stride, size in zip(pads[rank:], strides, kernel, strict=True)
    ]
    return window | {"ceil_mode": 0, "pads": (*pads[:rank], *after)}


@composite("com.microsoft::QLinearAveragePool")
def qlinear_average_pool(add: Add, *inputs: Any, channels_last: int = 0, **window: Any) -> Any:
    """AveragePool of a quantised tensor, in which `count_include_pad` counts the whole window."""
    if window.get("ceil_mode") and window.get("count_include_pad"):
        window = _with_overhang_as_padding(**window)
    return _pool(add, "AveragePool", inputs, channels_last, **window)


@composite("com.microsoft::QLinearGlobalAveragePool")
def qlinear_global_average_pool(add: Add, *inputs: Any, channels_last: int = 0) -> Any:
    """GlobalAveragePool of a quantised tensor."""
    return _pool(add, "GlobalAveragePool", inputs, channels_last)


@composite("com.microsoft::QLinearConcat")
def qlinear_concat(add: Add, scale: Operand, zero: Operand, *inputs: Any, axis: int) -> Any:
    """Joins tensors that are each followed by their scale and zero point."""
    parts = [add("DequantizeLinear", *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return add("QuantizeLinear", add("Concat", *parts, axis=axis), scale, zero)


@composite("com.microsoft::QGemm")
def qgemm(add: Add, *inputs: Any, **attributes: Any) -> Any:
    """Gemm of quantised matrices, with an int32 bias. Without a scale the result is float32."""
    a_scale, b_scale = inputs[1], inputs[4]
    bias, y_scale, y_zero, *_ = (*inputs[6:], None, None, None)
    a = add("DequantizeLinear", *inputs[:3])
    b = add("DequantizeLinear", *inputs[3:6], axis=0 if attributes.get("transB") else 1)
    if bias is not None:
        bias = add("Mul", cast_like(add, bias, a_scale), add("Mul", a_scale, b_scale))
    y = add("Gemm", a, b, bias, **attributes | {"beta": attributes.get("alpha", 1.0)})
    return y if y_scale is None else _quantized(add, y, inputs[0], y_scale, y_zero)
