"""Keeps in integers the layers that the 8-bit kernels do not take: 16-bit data, 4-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.codegen.narrow_weights import levels_of
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.quantization import clamp_bounds, makes_new_values, pooling_order
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Node, Value, constant_of
from ms_dispatch.operators.quantized.stepped import STEPPED, Steps

_TYPES = ("int8", "uint8", "int16", "uint16")
_MOVEMENTS = (
    *(*RESHAPES, "Transpose", "Slice", "Gather", "Expand"),
    *("Tile", "DepthToSpace", "SpaceToDepth", "Split", "Pad", "Resize"),
)


class _Data(NamedTuple):
    value: Value
    steps: Steps


def keep_integers(g: Editor) -> None:
    if "DequantizeLinear" in g.ops:
        g.run({"QuantizeLinear": [_layer]} | {op: [_move_integers] for op in _MOVEMENTS})


def _steps_of(g: Editor, node: Node, data: Value | None) -> Steps | None:
    """Those of a QuantizeLinear or a DequantizeLinear that has one constant scale."""
    scale, zero = (*node.inputs, None)[1:3]
    dtype, size, offset = g.spec(data).dtype, g.scalar(scale), g.scalar(zero) if zero else 0
    if dtype.name not in _TYPES or size is None or offset is None or not 1e-30 < size < 1e30:
        return None
    return Steps(dtype.name, size, offset, np.iinfo(dtype).min, np.iinfo(dtype).max)


def _source(g: Editor, value: Value | None) -> _Data | None:
    """The integers that a value stands for. Those of a constant have been folded away."""
    if node := g.producer(value, "DequantizeLinear"):
        data = node.inputs[0]
        steps = _steps_of(g, node, data)
        return data and steps and _Data(data, steps)
    levels = value and levels_of(value.spec)
    if not levels or levels.steps.dtype.kind == "f" or not levels.steps.size:
        return None
    if np.ptp(levels.scales) or levels.scales.min() <= 0:
        return None
    least = min(int(levels.steps.min()), 0)
    codes = (levels.steps - least).astype(np.uint16)
    steps = Steps("uint16", float(levels.scales.flat[0]), -least, 0, 2**16 - 1)
    return _Data(g.constant(codes), steps)


def _move_integers(g: Editor, node: Node) -> Any:
    x, (_, *others) = _source(g, node.inputs[0]), node.inputs
    if x is None or constant_of(x.value.spec) or makes_new_values(node):
        return None
    zero = g.constant(x.steps.zero, x.steps.dtype)
    if node.op == "Pad":
        if others[1:] and others[1] and g.scalar(others[1]) != 0:
            return None
        others[1:2] = [zero]
    moved = g.add(node.op, x.value, *others, **node.attributes)
    parts = moved if isinstance(moved, tuple) else (moved,)
    return tuple(g.add("DequantizeLinear", y, np.float32(x.steps.scale), zero) for y in parts)


def _layer(g: Editor, quantize: Node) -> Value | None:
    y, value = _steps_of(g, quantize, quantize.outputs[0]), quantize.inputs[0]
    if y is None:
        return None
    clamp = g.sole_producer(value, "Relu", "Clip")
    if clamp and (bounds := clamp_bounds(g, clamp)):
        value, y = clamp.inputs[0], _within(y, bounds)
    if x := _source(g, value):
        return _requantized(g, x, y)
    layer = g.sole_producer(value, *_LAYERS)
    return layer and _LAYERS[layer.op](g, layer, y)


def _within(y: Steps, bounds: tuple[float, float]) -> Steps:
    low, high = (np.rint(np.array(bounds) / y.scale) + y.zero).clip(y.low, y.high).tolist()
    return y._replace(low=int(low), high=int(high))


def _stepped(
    g: Editor, op: str, data: list[_Data], y: Steps, *others: Value | None, **attributes: Any
) -> Value:
    ends = {"origin": op, "sources": tuple(x.steps for x in data), "target": y}
    result: Value = g.add(STEPPED, *(x.value for x in data), *others, **ends, **attributes)
    return result


def _requantized(g: Editor, x: _Data, y: Steps) -> Value:
    return x.value if x.steps == y else _stepped(g, "Identity", [x], y)


def _product(g: Editor, node: Node, y: Steps) -> Value | None:
    x = _source(g, node.inputs[0])
    return x and _stepped(g, node.op, [x], y, *node.inputs[1:], **node.attributes)


def _of_integers(g: Editor, node: Node, y: Steps) -> Value | None:
    data = [x for value in node.inputs if (x := _source(g, value))]
    if len(data) < len(node.inputs) or len(node.outputs) > 1:
        return None
    if node.op == "Concat":
        return g.add("Concat", *(_requantized(g, x, y) for x in data), **node.attributes)
    return _stepped(g, node.op, data, y, **node.attributes)


def _sum(g: Editor, node: Node, y: Steps) -> Value | None:
    """A bias joins the matrix product before it."""
    for value, bias in (node.inputs, node.inputs[::-1]):
        product, shape = g.sole_producer(value, "MatMul"), g.spec(node.outputs[0]).shape
        x = product and _source(g, product.inputs[0])
        if product and x and g.spec(bias).shape == shape[-1:] == g.spec(value).shape[-1:]:
            rows = g.add("Reshape", x.value, [-1, g.spec(x.value).shape[-1]])
            weights = product.inputs[1]
            if g.spec(weights).ndim == 2:
                sums = _stepped(g, "Gemm", [x._replace(value=rows)], y, weights, bias)
                return g.add("Reshape", sums, [*shape])
    return _of_integers(g, node, y)


def _mean(g: Editor, node: Node, y: Steps) -> Value | None:
    x, order = _source(g, node.inputs[0]), pooling_order(g, node)
    if x is None or order is None:
        return None
    image = x._replace(value=g.add("Transpose", x.value, perm=order))
    mean = _stepped(g, "GlobalAveragePool", [image], y)
    return g.add("Reshape", mean, [*g.spec(node.outputs[0]).shape], allowzero=1)


_LAYERS: dict[str, Callable[[Editor, Node, Steps], Value | None]] = {
    **dict.fromkeys(("Conv", "MatMul", "Gemm"), _product),
    **dict.fromkeys(
        ("Sub", "Mul", "Concat", "LeakyRelu", "Sigmoid", "Tanh", "Softmax"), _of_integers
    ),
    **dict.fromkeys(("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"), _of_integers),
    "Add": _sum,
    "ReduceMean": _mean,
}
