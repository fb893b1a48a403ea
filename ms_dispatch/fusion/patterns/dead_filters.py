"""Leaves out the filters that pruning or weight decay has made all zeros.

Each gives one number everywhere, or NaN where an input is not finite. So one of them can stand for
them all, if the next layer weighs it as it did them together.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_pinned
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Array, Constant, Node, Value, constant_of
from ms_dispatch.lowering.epilogue import UNCHANGED
from ms_dispatch.storage.builtin import PANEL

_FUSED_CONV = "ms_dispatch::FusedConv"


@rewrite(_FUSED_CONV, stage=Stage.MERGE, priority=1)
def merge_dead_filters(g: Editor, node: Node) -> Value | None:
    """Narrows the image between two convolutions, by whole panels of filters."""
    first = g.sole_producer(node.inputs[0], _FUSED_CONV)
    if first is None or not (_is_plain(g, first) and _is_plain(g, node)):
        return None
    x, w, scale, bias, residual = [*first.inputs, None, None, None][:5]
    image, next_w, *finishers = node.inputs
    filters: Any = constant_of(g.spec(w))
    merged = filters.derive("merged dead filters", lambda: _dead_filters(filters.array))
    if not len(merged) or residual or image in finishers:
        return None
    vectors = [vector and g.spec(vector).value for vector in (scale, bias)]
    if any(given and known is None for given, known in zip((scale, bias), vectors, strict=True)):
        return None
    epilogue = first.attributes.get("epilogue", UNCHANGED)
    levels = epilogue.apply(np.zeros(filters.shape[0], np.float32), *vectors)
    if not np.isfinite(levels[merged]).all():
        return None
    carrier = int(merged[np.abs(levels[merged]).argmax()])
    kept = np.append(np.delete(np.arange(len(levels)), merged), carrier)
    shares = levels[merged].astype(np.float64) / (float(levels[carrier]) or 1)
    readers: Any = constant_of(g.spec(next_w))
    narrowed = readers.derive(
        ("merged inputs", kept.tobytes(), shares.tobytes()),
        lambda: _with_merged_inputs(readers.array, kept, merged, shares),
    )
    if narrowed is None:
        return None
    fewer = filters.derive(("kept filters", carrier), lambda: Constant(filters.array[kept]))
    vectors = [None if vector is None else vector[kept] for vector in vectors]
    image = g.add(_FUSED_CONV, x, g.constant(fewer), *vectors, **first.attributes)
    return g.add(_FUSED_CONV, image, g.constant(narrowed), *finishers, **node.attributes)


def _is_plain(g: Editor, conv: Node) -> bool:
    """An export has no kernels. Its quantised filters stay packed, as new ones would not."""
    is_free = conv.choice is not None and conv.choice.kernel is not None and not is_pinned(conv)
    has_constant_filters = constant_of(g.spec(conv.inputs[1])) is not None
    return is_free and has_constant_filters and conv.attributes.get("group", 1) == 1


def _dead_filters(filters: Array) -> Array:
    """As many of the filters of zeros as it takes to save whole panels, with one left for them."""
    if len(filters) <= PANEL or not filters.size:
        return np.empty(0, np.intp)
    rows = filters.reshape(len(filters), -1)
    suspects = np.flatnonzero(rows[:, 0] == 0)
    dead = suspects[~rows[suspects].any(1)]
    live = len(rows) - len(dead)
    saved = len(rows) - (live // PANEL + 1) * PANEL
    return dead[: saved + 1 if saved > 0 else 0]


def _with_merged_inputs(
    filters: Array, kept: Array, merged: Array, shares: Array
) -> Constant | None:
    """The filters over the `kept` channels, of which the last stands for the `merged` ones."""
    narrowed = filters.take(kept, 1)
    with np.errstate(all="ignore"):
        narrowed[:, -1] = (np.moveaxis(filters[:, merged], 1, -1) * shares).sum(-1)
    return Constant(narrowed) if np.isfinite(narrowed[:, -1]).all() else None
