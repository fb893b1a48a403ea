"""Moves slices in front of the pointwise ops that feed them, so that the ops on both sides fuse.

The gates of a recurrent cell are computed as one tensor, cut up, and combined. Cutting first
leaves a single loop over the size of one gate. A reduction along a very short axis, such as the
two parts of complex numbers, is the same kind of thing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.patterns._pointwise import POINTWISE_OPS
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Value, hint, same_shape
from ms_dispatch.opdef.rules import as_tuple, reduced_axes

#: The gain is that of fewer tasks, which larger tensors would not notice.
_MAX_ELEMENTS = 16384
_MAX_DEPTH, _MAX_PARTS = 8, 16
#: Many rows this short are reduced faster column by column than one at a time.
_LONGEST_ROW, _MIN_ROWS = 4, 64
_JOINS = {"ReduceSum": "Add", "ReduceMean": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}

#: Gives the parts of a value.
Cut = Callable[[Any], Sequence[Value]]


@rewrite("Slice", "Split", stage=Stage.MERGE)
def slice_before_computing(g: Editor, node: Node) -> tuple[Value, ...] | None:
    whole = node.inputs[0]
    if whole is None or not g.producer(whole, *POINTWISE_OPS) or g.is_output(whole):
        return None
    if g.uses(whole) > _MAX_PARTS or len(node.outputs) > _MAX_PARTS:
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
        <= _MAX_ELEMENTS
        and all(reader.op in POINTWISE_OPS for part in used for reader in g.consumers(part))
    )
    if not is_worth_it:
        return None
    results = _compute_parts(g, whole, functools.partial(_cut_like, g, cuts), len(parts))
    computed = dict(zip(parts, results, strict=True))
    for part in parts:
        if part not in node.outputs:
            g.replace(part, computed[part])
    return tuple(computed[part] for part in node.writes())


@rewrite(*_JOINS, stage=Stage.MERGE)
def join_the_columns_of_short_rows(g: Editor, node: Node) -> Value | None:
    whole, axes = [*node.inputs, None][:2]
    x = g.spec(whole)
    if axes is None or x.dtype.kind != "f" or not g.sole_producer(whole, *POINTWISE_OPS):
        return None
    if x.ndim < 2 or reduced_axes(x.ndim, g.spec(axes)) != (x.ndim - 1,):
        return None
    length = x.shape[-1]
    if not isinstance(length, int) or not 2 <= length <= _LONGEST_ROW:
        return None
    if hint(x.size) < _MIN_ROWS * length or x.dtype.itemsize < 4:
        return None

    def columns(value: Any) -> Any:
        return g.add("Split", value, [1] * length, axis=-1, num_outputs=length)

    parts = _compute_parts(g, whole, columns, length)
    total = functools.reduce(functools.partial(g.add, _JOINS[node.op]), parts)
    if node.op == "ReduceMean":
        total = g.add("Div", total, float(length))
    return total if node.attributes.get("keepdims", 1) else g.add("Squeeze", total, [-1])


def _compute_parts(
    g: Editor, whole: Value | None, cut: Cut, count: int, depth: int = _MAX_DEPTH
) -> list[Value]:
    """The `count` parts of a pointwise op's result, each computed from the parts of its inputs."""
    node = g.producer(whole)
    assert node is not None
    shape = g.spec(whole).shape
    parts: dict[Value | None, Sequence[Any]] = {}
    for x in dict.fromkeys(node.inputs):
        if x is None or (g.spec(x).ndim == 0 and len(node.inputs) > 1 and shape):
            parts[x] = [x] * count
        elif not same_shape(g.spec(x).shape, shape):
            parts[x] = cut(g.add("Expand", x, list(shape)))
        elif depth and g.sole_producer(x, *POINTWISE_OPS):
            parts[x] = _compute_parts(g, x, cut, count, depth - 1)
        else:
            parts[x] = cut(x)
    return [
        g.add(node.op, *(parts[x][index] for x in node.inputs), **node.attributes)
        for index in range(count)
    ]


def _cut_like(g: Editor, cuts: Sequence[Node], x: Value) -> list[Value]:
    return [
        part
        for cut in cuts
        for part in as_tuple(g.add(cut.op, x, *cut.inputs[1:], **cut.attributes))[
            : len(cut.outputs)
        ]
    ]
