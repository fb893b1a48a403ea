"""Finds the layers that the model quantises, and that the export computes or keeps in float."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ms_dispatch.codegen.narrow_weights import levels_of
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Node, Value, constant_of
from ms_dispatch.program import Task, Tensor

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_VIEWS = ("Identity", *RESHAPES, "Transpose")


def _floats(values: Iterable[Value]) -> set[Value]:
    return {x for x in values if x.spec and x.spec.dtype.kind == "f" and not constant_of(x.spec)}


def computed_in_float(nodes: Sequence[Node]) -> Iterator[str]:
    """The names of the nodes through which dequantised data flows to be quantised again.

    A product of dequantised data with quantised weights counts, whatever follows it.
    """
    dequantized: set[Value] = set()
    for node in nodes:
        if node.op == "DequantizeLinear" or not dequantized.isdisjoint(node.reads()):
            dequantized |= _floats(node.writes())
    direct = {node.outputs[0] for node in nodes if node.op == "DequantizeLinear"}
    requantized: set[Value] = set()
    for node in reversed(nodes):
        is_before = not requantized.isdisjoint(node.writes())
        if is_before or node.op == "QuantizeLinear":
            requantized |= _floats(node.reads())
        is_product = node.op in ("Conv", "MatMul", "Gemm") and node.inputs[0] in direct
        is_quantized = is_before or (is_product and levels_of(node.input_specs[1]))
        is_layer = node.op not in (*_CONVERSIONS, *_VIEWS)
        if is_layer and is_quantized and not dequantized.isdisjoint(node.writes()):
            yield from node.names


def widens_weights(node: Node, task: Task) -> bool:
    """Whether the task has a float table as large as a quantised matrix that its node reads."""
    sizes = {x.size for x in node.input_specs if x and x.ndim > 1 and x.size > 1 and levels_of(x)}
    tables = (x for x in task.inputs if isinstance(x, Tensor) and x.is_constant)
    return any(x.dtype.kind == "f" and x.buffer.size // x.dtype.itemsize in sizes for x in tables)
