"""Computes only the row that is read, as where a classifier takes a sequence's first token."""

from __future__ import annotations

from collections.abc import Sequence

from ms_dispatch.fusion.axes import (
    ATTENTIONS,
    PRODUCTS,
    Factor,
    Flow,
    picked_index,
    resized,
    restated,
)
from ms_dispatch.fusion.editor import Editor, Rebuilder
from ms_dispatch.fusion.rewriting import Stage, graph_rewrite
from ms_dispatch.fusion.subgraph import spec_of
from ms_dispatch.graph import Node, Value
from ms_dispatch.graph.dims import bounds
from ms_dispatch.opdef.rules import as_tuple


class _Row:
    __slots__ = ("factor", "index")

    def __init__(self, factor: Factor, index: int) -> None:
        self.factor = factor
        #: The first or the last, which every size has.
        self.index = index

    def matches(self, other: _Row | None) -> bool:
        return other is not None and self.index == other.index and self.factor.matches(other.factor)


#: For each node that is to compute or to pick one row: that row of each input that has it.
_Reads = dict[Node, list[_Row | None]]


@graph_rewrite(stage=Stage.ROWS, priority=10)
def skip_unread_rows(g: Editor) -> None:
    reads: _Reads = {}
    for node in g.nodes:
        axis, index = picked_index(node) or (0, None)
        if isinstance(index, int) and index in (0, -1):
            size = spec_of(node.inputs[0]).shape[axis]
            if bounds(size)[0] > 0:
                reads[node] = [_Row(Factor(axis, size), index)]
    narrowed = _narrowed(g, reads) if reads else {}
    if any(node.op in PRODUCTS for node in narrowed):
        _narrow(g, reads, narrowed)


def _narrowed(g: Editor, reads: _Reads) -> dict[Node, _Row]:
    """Goes back from the picks, through the nodes of which all readers want the same row."""
    narrowed: dict[Node, _Row] = {}
    for node in reversed(g.nodes):
        wanted = [each for value in node.writes() for each in _rows_read(g, reads, value)]
        first = wanted[0] if wanted else None
        if first is None or not all(map(first.matches, wanted)) or _needs_positions(node):
            continue
        if node in reads:
            continue
        factors = Flow(node).backward(first.factor)
        # A product's columns are not rows: its weights would have to be cut.
        if any(factors) and not (node.op in PRODUCTS and factors[0] is None):
            reads[node] = [_Row(factor, first.index) if factor else None for factor in factors]
            narrowed[node] = first
    return narrowed


def _rows_read(g: Editor, reads: _Reads, value: Value) -> list[_Row | None]:
    """What each use of the value takes; None for all of it."""
    rows: list[_Row | None] = [None] if g.is_output(value) else []
    for reader in g.consumers(value):
        known = reads.get(reader, [])
        uses = [at for at, given in enumerate(reader.inputs) if given is value]
        rows += [known[at] if at < len(known) else None for at in uses]
    return rows


def _needs_positions(node: Node) -> bool:
    """Causal attention counts its queries, and a lookup checks every index."""
    is_causal = node.op in ATTENTIONS and node.attributes.get("is_causal")
    return bool(is_causal) or "Gather" in node.op


def _narrow(g: Editor, reads: _Reads, narrowed: dict[Node, _Row]) -> None:
    rebuilder, single = Rebuilder(g), dict[Value, Value]()

    def operand(value: Value | None, row: _Row | None) -> Value | None:
        if value is None or row is None:
            return value and rebuilder.current(value)
        return single.get(value) or _row_of(g, rebuilder.current(value), row)

    for node in g.nodes:
        if node not in narrowed and not (node in reads and node.inputs[0] in single):
            rebuilder.keep(node)
            continue
        if node in narrowed:
            inputs = [*map(operand, node.inputs, reads[node])]
            shape = resized(spec_of(node.outputs[0]).shape, [(narrowed[node].factor, 1)])
            results: Sequence[Value] = as_tuple(restated(g, node, inputs, shape))
            single.update((a, b) for a, b in zip(node.outputs, results, strict=False) if a)
        else:
            (result,), source = node.writes(), operand(node.inputs[0], reads[node][0])
            shape = list(spec_of(result).shape)
            rebuilder.replace(result, g.add("Reshape", source, shape, allowzero=1))
        rebuilder.take(node)
    rebuilder.commit()


def _row_of(g: Editor, value: Value, row: _Row) -> Value:
    shape, factor = spec_of(value).shape, row.factor
    axis, outer = factor.axis, shape[factor.axis] // (factor.size * factor.inner)
    start = factor.size - 1 if row.index else 0
    if factor.is_whole(shape):
        picked: Value = g.add("Slice", value, [start], [start + 1], [axis])
        return picked
    split = [*shape[:axis], outer, factor.size, factor.inner, *shape[axis + 1 :]]
    picked = g.add("Reshape", value, split, allowzero=1)
    picked = g.add("Slice", picked, [start], [start + 1], [axis + 1])
    picked = g.add("Reshape", picked, resized(shape, [(factor, 1)]), allowzero=1)
    return picked
