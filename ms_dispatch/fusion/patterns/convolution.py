"""Rewrites around convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch.fusion.rewriting import Editor, Stage, rewrite
from ms_dispatch.graph import Node
from ms_dispatch.operators.rules import normalize_axes


@rewrite("Conv", "ConvTranspose", stage=Stage.STRUCTURE)
def open_epilogue(g: Editor, node: Node) -> Any:
    """Restates a convolution as the fused op, into whose epilogue later nodes can move."""
    x, w, bias = [*node.inputs, None][:3]
    attributes = node.attributes
    if node.op == "Conv" and (unpadded := _without_pad(g, node)):
        x, pads = unpadded
        attributes = {**attributes, "auto_pad": "NOTSET", "pads": pads}
    return g.add(f"ms_dispatch::Fused{node.op}", x, w, None, bias, **attributes)


def _without_pad(g: Editor, conv: Node) -> tuple[Any, tuple[int, ...]] | None:
    """The input of a Pad that adds only zeros round the image, and the pads that replace it."""
    pad = g.producer(conv.inputs[0], "Pad")
    auto_pad = conv.attributes.get("auto_pad", "NOTSET")
    if pad is None or pad.attributes.get("mode", "constant") != "constant" or "SAME" in auto_pad:
        return None
    x, amounts, filler, axes = [*pad.inputs, None, None][:4]
    rank, widths = g.spec(x).ndim, g.spec(amounts).value
    listed = range(rank) if axes is None else g.spec(axes).value
    if widths is None or listed is None or (filler is not None and g.scalar(filler) != 0):
        return None
    added = np.zeros((2, rank), np.int64)
    added[:, normalize_axes(listed, rank)] = widths.reshape(2, -1)
    if added[:, :2].any() or (added < 0).any():
        return None
    own = conv.attributes.get("pads") if auto_pad != "VALID" else None
    return x, tuple((added[:, 2:].ravel() + (own or 0)).tolist())
