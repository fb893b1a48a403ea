"""The phase of a spectrum, which PyTorch exports as `atan(imaginary / real)`."""

from __future__ import annotations

from typing import Any

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Value

_SELECTIONS = ("Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Transpose")


def _transform_behind(g: Editor, value: Any) -> Node | None:
    while node := g.producer(value, *_SELECTIONS):
        value = node.inputs[0]
    return g.producer(value, "STFT", "DFT")


@rewrite("Atan", stage=Stage.NAMED)
def phase_of_an_empty_bin(g: Editor, node: Node) -> Value | None:
    """Makes it 0, as it was in PyTorch, and not the NaN of 0 / 0.

    Such models work elsewhere only because rounding noise keeps a bin from being exactly zero.
    The phase of that noise is arbitrary, so 0 is as right as any.
    """
    quotient = g.producer(node.inputs[0], "Div")
    transform = quotient and _transform_behind(g, quotient.inputs[0])
    if not (quotient and transform and transform is _transform_behind(g, quotient.inputs[1])):
        return None
    imaginary, real = quotient.inputs
    is_empty = g.add("And", g.add("Equal", imaginary, 0.0), g.add("Equal", real, 0.0))
    return g.add("Atan", g.add("Div", imaginary, g.add("Where", is_empty, 1.0, real)))
