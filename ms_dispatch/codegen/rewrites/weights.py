"""Follows quantised weights to the layers that read them, while they are folded into float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.codegen.narrow_weights import Levels, levels_of, remember
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Array, Constant, Node, Value, constant_of
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.storage.code_panels import Coding

_MOVEMENTS = (*RESHAPES, "Identity", "Transpose", "Slice", "Split", "Gather", "Concat")


def fold_weights(g: Editor) -> None:
    """Folds the graph's constants, and remembers the levels of those that were quantised."""
    found: dict[Value | None, Levels] = {}
    for node in g.nodes:
        if not (node.choice and node.choice.overrides):
            found |= zip(node.outputs, _results(node, found), strict=False)
    readers = [
        (node, at, found[value])
        for node in g.nodes
        for at, value in enumerate(node.inputs)
        if value is not None and value in found
    ]
    g.fold()
    for node, at, levels in readers:
        value = node.inputs[at]
        if constant := value and constant_of(value.spec):
            remember(constant, levels)


def _run(node: Node, *inputs: Array | None) -> tuple[Array, ...]:
    return as_tuple(operators.definition(node.op)(*inputs, **node.attributes))


def _results(node: Node, found: dict[Value | None, Levels]) -> list[Levels]:
    """The levels of a node's outputs, if it dequantises constants or moves what was."""
    if node.op != "DequantizeLinear" and node.op not in _MOVEMENTS:
        return []
    moved = len(node.inputs) if node.op == "Concat" else int(node.op in _MOVEMENTS)
    parts = [found[x] for x in node.inputs[:moved] if x in found]
    if len(parts) < moved or not all(constant_of(x.spec) for x in node.inputs[moved:] if x):
        return []
    others = [x and x.spec and x.spec.value for x in node.inputs[moved:]]
    if moved:
        steps, scales = (_run(node, *arrays, *others) for arrays in zip(*parts, strict=True))
        return [*map(Levels, steps, scales)]
    codes, scale, zero = (*others, None)[:3]
    assert isinstance(codes, np.ndarray) and isinstance(scale, np.ndarray)
    result = node.outputs[0] and node.outputs[0].spec
    is_narrow = "int" in codes.dtype.name and codes.itemsize <= 2
    if not (is_narrow and result and result.dtype == np.float32):
        return []
    (integers,) = _run(node, codes, np.ones(scale.shape, np.float32), zero)
    (spread,) = _run(node, np.ones(codes.shape, np.int8), scale)
    return [Levels(integers.astype(np.int32), spread)]


def _weights(g: Builder, steps: Array, scales: Array) -> Value:
    weights = Constant(steps.astype(np.float32) * scales)
    steps = steps.astype(np.int32) if np.array_equal(steps, np.rint(steps)) else steps
    remember(weights, Levels(steps, np.broadcast_to(scales, steps.shape)))
    return g.constant(weights)


def _arrays(*values: Value | None) -> list[Any] | None:
    """None unless all that are present are constant."""
    if not all(constant_of(value.spec) for value in values if value):
        return None
    return [value and value.spec and value.spec.value for value in values]


def _unpacked(coding: Coding, parts: list[Any]) -> tuple[Array, Array]:
    """Steps and scales, with a row for each column of the product."""
    weights, scales, zeros, groups = [*parts, None, None][:4]
    assert weights is not None and scales is not None
    steps = coding.expanded(weights, np.ones(scales.shape, np.float32), zeros, groups)[0]
    by_block = coding.scales_by_block(scales)[0].astype(np.float32)
    owners = np.arange(coding.depth) // coding.block if groups is None else groups.ravel()
    return steps, by_block[:, owners[: coding.depth]]


def _multiply(
    g: Builder,
    x: Value,
    weights: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    residual: Value | None = None,
    scales: Value | None = None,
    zeros: Value | None = None,
    groups: Value | None = None,
    *,
    coding: Coding,
    origin: str = "MatMul",
    **others: object,
) -> Value | None:
    parts = _arrays(weights, scales, zeros, groups)
    is_plain = scales and not (scale or residual) and origin not in ("MatMul", "Gemm")
    if not (parts and is_plain and x.spec and x.spec.dtype == np.float32):
        return None
    y: Value = g.add("MatMul", x, _weights(g, *(each.T for each in _unpacked(coding, parts))))
    return y if bias is None else g.add("Add", y, bias)


def _gather(
    g: Builder, weights: Value, indices: Value, *others: Value | None, coding: Coding
) -> Value | None:
    parts = _arrays(weights, *others)
    if parts is None:
        return None
    # An index out of range gives zeros, so the table gets a row of those at its end.
    steps, scales = _unpacked(coding, parts)
    table = _weights(g, np.pad(steps, [(0, 1), (0, 0)]), np.pad(scales, [(0, 1), (0, 0)], "edge"))
    row = g.add("Where", g.add("Less", indices, 0), g.add("Add", indices, coding.columns), indices)
    row = g.add("Min", g.add("Max", row, -1), coding.columns)
    rows: Value = g.add("Gather", table, row)
    return rows


def _dequantize(g: Builder, x: Value, scale: Value, *others: Value | None, **how: int) -> object:
    """16-bit integers stay for the rewrites and the coders to see."""
    expand = operators.definition("DequantizeLinear").expand
    assert expand is not None
    is_short = x.spec is not None and x.spec.dtype.itemsize == 2
    return None if is_short else expand(g, x, scale, *others, **how)


def _quantize(g: Builder, *inputs: Value | None, **how: int) -> None:
    """So do the nodes that make them."""


def reads_narrow_weights(node: Node) -> bool:
    return any(levels_of(spec) for spec in node.input_specs)


#: For the ops that would otherwise become float arithmetic at once.
EXPANSIONS: dict[str, Callable[..., object]] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "ms_dispatch::PackedGather": _gather,
    "ms_dispatch::PackedMatMul": _multiply,
}
