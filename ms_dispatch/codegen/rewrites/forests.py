"""Takes float64 out of forests, and moves into a tree's leaves what follows from them alone."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ms_dispatch import operators
from ms_dispatch.errors import Error
from ms_dispatch.fusion.editor import Editor, is_fusable
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Array, Node, Value, same_shape
from ms_dispatch.operators.ml.compact import leaf_sums, with_leaves

_FOREST, _ROUNDED = "ms_dispatch::Forest", "ms_dispatch::RoundedForest"
#: No sum of weights whose magnitudes add up to less comes near the end of float32's range.
_MAX_TOTAL = 1e37


def simplify_forests(g: Editor) -> None:
    if _FOREST in g.ops:
        g.run({"Cast": [_count_in_float32]})
        _tabulate_leaves(g)


def _count_in_float32(g: Editor, cast: Node) -> Value | None:
    scores, base = cast.inputs[0], np.zeros(())
    if add := g.sole_producer(scores, "Add"):
        scores, base = add.inputs[0], g.spec(add.inputs[1]).value  # type: ignore[assignment]
    forest = g.sole_producer(scores, _FOREST)
    if forest is None or base is None or forest.attributes["aggregate"] != "SUM":
        return None
    is_single = g.spec(forest.inputs[0]).dtype == g.spec(cast.outputs[0]).dtype == np.float32
    total = np.abs(np.append(g.spec(forest.inputs[5]).value, base)).sum()  # type: ignore[arg-type]
    if not (
        is_single and base.shape in ((), (forest.attributes["targets"],)) and total < _MAX_TOTAL
    ):
        return None
    result: Value = g.add(_ROUNDED, *forest.inputs, base, **forest.attributes)
    return result


def _constants(g: Editor, tree: Node) -> list[Array]:
    return [np.asarray(g.spec(value).value) for value in tree.inputs[1:]]


def _tabulate_leaves(g: Editor) -> None:
    """An isolation forest's trees give the numbers of their leaves, which a long formula reads."""
    #: For each value, the tree that decides it, and what it is at each of the leaves.
    known: dict[Value | None, tuple[Node, Array]] = {}
    for node in filter(is_fusable, g.nodes):
        if node.op == _ROUNDED and node.attributes["targets"] == g.spec(node.inputs[3]).size == 1:
            *tables, base = _constants(g, node)
            known[node.outputs[0]] = node, (leaf_sums(tables) + base).astype(np.float32)
        elif len(trees := {known[x][0] for x in node.inputs if x in known}) == 1:
            tree = trees.pop()
            is_as_large = g.spec(node.outputs[0]).size == g.spec(tree.outputs[0]).size
            if is_as_large and (table := _at_leaves(g, node, known)) is not None:
                known[node.outputs[0]] = tree, table

    ends: dict[Node, list[Value]] = defaultdict(list)
    for value, (tree, _) in known.items():
        assert value is not None
        if g.is_output(value) or any(each.outputs[0] not in known for each in g.consumers(value)):
            ends[tree].append(value)

    def as_tree(g: Editor, node: Node) -> Value | None:
        value = node.outputs[0]
        if value not in known or ends[known[value][0]] != [value]:
            return None
        tree, table = known[value]
        if table.dtype != np.float32 or not np.isfinite(table).all():
            return None
        tables = with_leaves(_constants(g, tree)[:-1], table)
        scores = g.add(_ROUNDED, tree.inputs[0], *tables, np.zeros(()), **tree.attributes)
        shape = g.spec(value).shape
        is_alike = same_shape(shape, g.spec(scores).shape)
        return scores if is_alike else g.add("Reshape", scores, [*shape])

    g.run({op: [as_tree] for op in g.ops - {_ROUNDED}})


def _at_leaves(
    g: Editor, node: Node, known: dict[Value | None, tuple[Node, Array]]
) -> Array | None:
    """The node's result for each leaf, if each element of it follows from one of a tree's."""
    if node.op in (*RESHAPES, "Identity") and node.inputs[0] in known:
        return known[node.inputs[0]][1]
    definition, inputs = operators.load(node.op), []
    if definition is None or not (definition.formula or node.op == "Gather"):
        return None
    for at, value in enumerate(node.inputs):
        array = known[value][1] if value in known else value and g.spec(value).value
        if value is not None and array is None:
            return None
        if node.op == "Gather" and at == 0:
            if value in known or g.spec(value).ndim != 1:
                return None
        elif isinstance(array, np.ndarray) and value not in known:
            if array.size != 1:
                return None
            array = array.reshape(())
        inputs.append(array)
    try:
        with np.errstate(all="ignore"):
            return np.asarray(definition(*inputs, **node.attributes))
    except (Error, IndexError):  # The run must fail at that leaf.
        return None
