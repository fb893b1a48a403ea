"""Moves slices in front of the pointwise ops that feed them, so that the ops on both sides fuse.

The gates of a recurrent cell are computed as one tensor, cut up, and combined. Cutting first
leaves a single loop over the size of one gate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ms_dispatch.fusion.patterns._pointwise import POINTWISE_OPS
from ms_dispatch.fusion.rewriting import Editor, Stage, is_fusable, rewrite
from ms_dispatch.graph import Node, Value, hint, same_shape
from ms_dispatch.operators.rules import as_tuple

#: The gain is that of fewer tasks, which larger tensors would not notice.
_MOST_ELEMENTS = 16384
_MOST_DEPTH, _MOST_PARTS = 8, 16


@rewrite("Slice", "Split", stage=Stage.MERGE)
def slice_before_computing(g: Editor, node: Node) -> tuple[Value, ...] | None:
    whole = node.inputs[0]
    if whole is None or not g.producer(whole, *POINTWISE_OPS) or g.is_output(whole):
        return None
    if g.uses(whole) > _MOST_PARTS or len(node.outputs) > _MOST_PARTS:
        return None
    cuts = g.consumers(whole)
    if not all(is_fusable(cut) and cut.op in ("Slice", "Split") for cut in cuts):
        return None
    parts = [part for cut in cuts for part in cut.writes()]
    used = [part for part in parts if g.uses(part)]
    is_worth_it = (
        all(cut.inputs[0] is whole for cut in cuts)
        and sum(hint(g.spec(part).size) for part in used)
        <= hint(g.spec(whole).size)
        <= _MOST_ELEMENTS
        and all(reader.op in POINTWISE_OPS for part in used for reader in g.consumers(part))
    )
    if not is_worth_it:
        return None
    computed = dict(zip(parts, _compute_parts(g, whole, cuts, _MOST_DEPTH), strict=True))
    for part in parts:
        if part not in node.outputs:
            g.replace(part, computed[part])
    return tuple(computed[part] for part in node.writes())


def _compute_parts(g: Editor, whole: Value, cuts: Sequence[Node], depth: int) -> list[Value]:
    node = g.producer(whole)
    assert node is not None
    count = sum(len(cut.outputs) for cut in cuts)
    shape = g.spec(whole).shape
    parts: dict[Value | None, Sequence[Any]] = {}
    for x in dict.fromkeys(node.inputs):
        if x is None or (g.spec(x).ndim == 0 and len(node.inputs) > 1 and shape):
            parts[x] = [x] * count
        elif not same_shape(g.spec(x).shape, shape):
            parts[x] = _cut(g, g.add("Expand", x, list(shape)), cuts)
        elif depth and g.sole_producer(x, *POINTWISE_OPS):
            parts[x] = _compute_parts(g, x, cuts, depth - 1)
        else:
            parts[x] = _cut(g, x, cuts)
    return [
        g.add(node.op, *(parts[x][index] for x in node.inputs), **node.attributes)
        for index in range(count)
    ]


def _cut(g: Editor, x: Value, cuts: Sequence[Node]) -> list[Value]:
    return [
        part
        for cut in cuts
        for part in as_tuple(g.add(cut.op, x, *cut.inputs[1:], **cut.attributes))[
            : len(cut.outputs)
        ]
    ]
