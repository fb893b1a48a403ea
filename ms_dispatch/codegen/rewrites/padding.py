"""Lets a convolution do the padding before it, so that no padded image is ever made."""

from __future__ import annotations

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns.convolution import without_pad
from ms_dispatch.graph import Node, Value
from ms_dispatch.operators.quantized.stepped import STEPPED

_INTEGER_CONV = "ms_dispatch::IntegerConv"


def fold_pads(g: Editor) -> None:
    if "Pad" in g.ops:
        g.run({op: [_absorb_pad] for op in ("Conv", _INTEGER_CONV, STEPPED)})


def _absorb_pad(g: Editor, node: Node) -> Value | None:
    zero = 0
    if node.op == STEPPED:
        if node.attributes["origin"] != "Conv":
            return None
        zero = node.attributes["sources"][0].zero
    elif node.op == _INTEGER_CONV and node.inputs[2:] and node.inputs[2]:
        zero = g.scalar(node.inputs[2])
    if zero is None or (unpadded := without_pad(g, node, zero)) is None:
        return None
    x, pads = unpadded
    attributes = node.attributes | {"auto_pad": "NOTSET", "pads": pads}
    result: Value = g.add(node.op, x, *node.inputs[1:], **attributes)
    return result
