"""Reads a signal's frames where they lie, so that neither they nor their indices take room."""

from __future__ import annotations

import numpy as np

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.graph import Array, Node, Value


def view_frames(g: Editor) -> None:
    if "Gather" in g.ops:
        g.run({"Gather": [_as_frames]})


def _progression(indices: Array | None) -> Array | None:
    """The first index, the step from row to row and that along a row, if they are even."""
    if indices is None or indices.ndim > 2 or not indices.size:
        return None
    table = np.atleast_2d(indices).astype(np.int64)
    first = table[0, 0]
    hop, step = table[1 % len(table), 0] - first, table[0, 1 % table.shape[1]] - first
    rows, columns = np.ogrid[: len(table), : table.shape[1]]
    is_even = np.array_equal(table, first + hop * rows + step * columns)
    return np.array([first, hop, step]) if is_even else None


def _as_frames(g: Editor, node: Node) -> Value | None:
    """The indices of a long signal's windows are a sum that is too large to have been folded."""
    x, indices = node.inputs
    total = g.producer(indices, "Add")
    terms = [_progression(g.spec(each).value) for each in (total.inputs if total else [indices])]
    if g.spec(indices).ndim != 2 or any(term is None for term in terms):
        return None
    first, hop, step = np.sum([term for term in terms if term is not None], axis=0).tolist()
    count, length = map(int, g.spec(indices).shape)
    axis = node.attributes.get("axis", 0) % g.spec(x).ndim
    last = first + hop * (count - 1) + step * (length - 1)
    if min(first, hop, step) < 0 or last >= g.spec(x).shape[axis]:
        return None
    how = {"axis": axis, "first": first, "sizes": (count, length), "steps": (hop, step)}
    frames: Value = g.add("ms_dispatch::Frames", x, **how)
    return frames
