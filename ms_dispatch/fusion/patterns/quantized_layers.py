"""Keeps the ops without weights between a DequantizeLinear and a QuantizeLinear in 8 bits."""

from __future__ import annotations

from math import inf, prod
from typing import Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.quantization import (
    Quantized,
    any_source_of,
    clamp_bounds,
    evaluate,
    input_at,
    known_value,
    makes_new_values,
    pooling_order,
    source_of,
    target_of,
)
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Array, Node, Value, same, same_shape
from ms_dispatch.opdef.rules import normalize_axes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES

_LOOKUP = "ms_dispatch::Lookup"
_MOVEMENTS = (*RESHAPES, "Slice", "Gather", "Expand", "Tile")
#: How many nodes deep a function of one element may be, to be tabulated.
_DEEPEST_TABLE = 12
#: A larger window could pass the range of int32.
_MAX_POOLED = 2**23


@rewrite(*_MOVEMENTS, "DepthToSpace", "SpaceToDepth", "Resize", stage=Stage.QUANTIZED)
def move_before_dequantizing(g: Editor, node: Node) -> Value | None:
    x = source_of(g, node.inputs[0])
    if x is None or makes_new_values(node):
        return None
    return x.dequantized(g, g.add(node.op, x.data, *node.inputs[1:], **node.attributes))


@rewrite("Transpose", stage=Stage.QUANTIZED)
def transpose_before_dequantizing(g: Editor, node: Node) -> Value | None:
    x = any_source_of(g, node.inputs[0])
    if x is None:
        return None
    rank = g.spec(x.data).ndim
    order = normalize_axes(node.attributes.get("perm") or range(rank)[::-1], rank)
    data = g.add("Transpose", x.data, **node.attributes)
    axis = 0 if x.axis is None else order.index(x.axis)
    result: Value = g.add("DequantizeLinear", data, x.scales, x.zeros, axis=axis)
    return result


@rewrite("Pad", stage=Stage.QUANTIZED)
def pad_before_dequantizing(g: Editor, node: Node) -> Value | None:
    x, filler = source_of(g, node.inputs[0]), input_at(node, 2)
    known = known_value(g, filler) if filler else np.zeros(())
    if x is None or known is None or known.tolist() not in (0, [0]):
        return None
    padded = g.add("Pad", x.data, node.inputs[1], x.zeros, input_at(node, 3), **node.attributes)
    return x.dequantized(g, padded)


@rewrite("MaxPool", stage=Stage.QUANTIZED)
def pool_before_dequantizing(g: Editor, node: Node) -> Value | None:
    x = source_of(g, node.inputs[0])
    if x is None or len(node.outputs) > 1:
        return None
    return x.dequantized(g, g.add("ms_dispatch::IntegerMaxPool", x.data, **node.attributes))


@rewrite("Cast", stage=Stage.QUANTIZED)
def pool_without_widening(g: Editor, node: Node) -> Value | None:
    """A MaxPool of bytes reaches the planner as one of floats between two Casts."""
    pool, dtype = g.sole_producer(node.inputs[0], "MaxPool"), g.spec(node.outputs[0]).dtype
    widening = pool and g.producer(pool.inputs[0], "Cast")
    if not (pool and widening and dtype.name in BYTE_TYPES) or len(pool.outputs) > 1:
        return None
    if g.spec(widening.inputs[0]).dtype != dtype or g.spec(pool.inputs[0]).dtype != np.float32:
        return None
    result: Value = g.add("ms_dispatch::IntegerMaxPool", widening.inputs[0], **pool.attributes)
    return result


@rewrite("QuantizeLinear", stage=Stage.QUANTIZED)
def integer_layer(g: Editor, node: Node) -> Value | None:
    y, value = target_of(g, node), node.inputs[0]
    if y is None:
        return None
    tabulated = _tabulated(g, value, y)
    if tabulated is not None:
        return tabulated
    clamp, bounds = g.sole_producer(value, "Relu", "Clip"), (-inf, inf)
    if clamp and (found := clamp_bounds(g, clamp)):
        value, bounds = clamp.inputs[0], found
    layer = g.sole_producer(value, *_LAYERS)
    result: Value | None = layer and _LAYERS[layer.op](g, layer, y, bounds)
    return result


def _tabulated(g: Editor, value: Value | None, y: Quantized) -> Value | None:
    """`value` quantised as `y` by a table, if each element follows from one 8-bit element."""
    sources: list[Value] = []
    tables: dict[Value | None, Array | None] = {}
    #: The 8-bit values that were met, each as a table over its source.
    met: dict[Value, Array] = {}

    def codes_of(data: Value) -> Array:
        """A quantiser rounds within a function such as x * sigmoid(x), which leaves a table."""
        lookup = g.producer(data, _LOOKUP)
        source = lookup and lookup.inputs[0]
        codes = lookup and known_value(g, lookup.inputs[1])
        if source is None or codes is None:
            source, codes = data, np.arange(256, dtype=np.uint8).view(g.spec(data).dtype)
        sources.append(source)
        met[data] = codes
        return codes

    def table_of(each: Value | None, depth: int) -> Array | None:
        if each not in tables:
            tables[each] = compute(each, depth)
        return tables[each]

    def compute(each: Value | None, depth: int) -> Array | None:
        if same(g.spec(each).size, 1) and (known := known_value(g, each)) is not None:
            return known.reshape(())
        if x := source_of(g, each):
            return np.asarray((codes_of(x.data).astype(np.float32) - x.zero) * x.scales)
        node = g.producer(each)
        definition = node and operators.load(node.op)
        if not (node and definition and definition.formula and depth):
            return None
        inputs = []
        for operand in node.inputs:
            inputs.append(operand and table_of(operand, depth - 1))
            if operand is not None and inputs[-1] is None:
                return None
        return evaluate(node, inputs)

    real = table_of(value, _DEEPEST_TABLE)
    if real is None or len(set(sources)) != 1:
        return None
    if not same_shape(g.spec(sources[0]).shape, g.spec(value).shape):
        return None
    table = evaluate(Node("QuantizeLinear", [], []), [real, y.scales, y.zeros])
    for existing, codes in met.items():
        if table.dtype == codes.dtype and np.array_equal(table, codes):
            return existing
    result: Value = g.add(_LOOKUP, sources[0], table)
    return result


Bounds = tuple[float, float]


def _arithmetic(g: Editor, node: Node, y: Quantized, bounds: Bounds) -> Any:
    a, b = (source_of(g, value) for value in node.inputs)
    if a is None or b is None:
        return None
    op, scales = "Add", (a.scale / y.scale, (-b.scale if node.op == "Sub" else b.scale) / y.scale)
    if node.op == "Mul":
        op, scales = "Mul", (a.scale * b.scale / y.scale, 1.0)
    # Beyond this, the rounding of large terms could show in their small difference.
    if max(map(abs, scales)) > 1024:
        return None
    attributes = {"zeros": (a.zero, b.zero), "scales": scales, **y.as_target(*bounds)}
    return g.add(f"ms_dispatch::Integer{op}", a.data, b.data, **attributes)


def _concatenation(g: Editor, node: Node, y: Quantized, bounds: Bounds) -> Any:
    if bounds != (-inf, inf) or not all(source_of(g, value) for value in node.inputs):
        return None
    parts = [_tabulated(g, value, y) for value in node.inputs]
    return g.add("Concat", *parts, **node.attributes) if all(parts) else None


def _average(
    g: Editor, x: Quantized, data: Value, y: Quantized, bounds: Bounds, **window: Any
) -> Any:
    scale = x.scale / y.scale
    if scale > 1024 or prod(g.spec(data).shape[2:]) > _MAX_POOLED:
        return None
    attributes = {"x_zero": x.zero, "scale": scale, **y.as_target(*bounds), **window}
    return g.add("ms_dispatch::IntegerAveragePool", data, **attributes)


def _average_pool(g: Editor, node: Node, y: Quantized, bounds: Bounds) -> Any:
    x = source_of(g, node.inputs[0])
    return x and _average(g, x, x.data, y, bounds, **node.attributes)


def _mean(g: Editor, node: Node, y: Quantized, bounds: Bounds) -> Any:
    x = source_of(g, node.inputs[0])
    if x is None or (order := pooling_order(g, node)) is None:
        return None
    mean = _average(g, x, g.add("Transpose", x.data, perm=order), y, bounds)
    return mean and g.add("Reshape", mean, list(g.spec(node.outputs[0]).shape), allowzero=1)


def _softmax(g: Editor, node: Node, y: Quantized, bounds: Bounds) -> Any:
    x = source_of(g, node.inputs[0])
    if x is None or y.scale < 2**-16:
        return None
    order = list(range(g.spec(x.data).ndim))
    axis = node.attributes.get("axis", -1)
    order[axis], order[-1] = order[-1], order[axis]
    attributes = {"x_scale": x.scale, "steps_in_one": 1 / y.scale, **y.as_target(*bounds)}
    rows = g.add("Transpose", x.data, perm=tuple(order))
    shares = g.add("ms_dispatch::IntegerSoftmax", rows, **attributes)
    return g.add("Transpose", shares, perm=tuple(order))


_LAYERS = {
    "Add": _arithmetic,
    "Sub": _arithmetic,
    "Mul": _arithmetic,
    "Concat": _concatenation,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _average_pool,
    "ReduceMean": _mean,
    "Softmax": _softmax,
}
