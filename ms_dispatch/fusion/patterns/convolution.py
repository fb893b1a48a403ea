"""Rewrites around convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.fusion.editor import Editor, is_pinned
from ms_dispatch.fusion.patterns._affine import is_finite
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Shape, Value, constant_of, hint, same_shape
from ms_dispatch.lowering.epilogue import UNCHANGED
from ms_dispatch.lowering.window import likely_size
from ms_dispatch.opdef.rules import normalize_axes
from ms_dispatch.operators.conv.tiny_weights import holds_tiny

_FUSED_CONV = "ms_dispatch::FusedConv"
#: An image of more floats than this leaves the second-level cache between two layers.
_CACHED_FLOATS = 100_000
#: Threads share an image by its rows.
_MIN_ROWS = 28
#: A layer that is deeper, or that widens its image less, is bound by arithmetic anyway.
_MAX_EXPANDED_INPUTS = 64
_LEAST_EXPANSION = 3


@rewrite("Conv", "ConvTranspose", stage=Stage.STRUCTURE)
def open_epilogue(g: Editor, node: Node) -> Value | None:
    """Restates a convolution as the fused op, into whose epilogue later nodes can move."""
    x, w, bias = [*node.inputs, None][:3]
    attributes = node.attributes
    if node.op == "Conv" and not is_pinned(node) and (unpadded := without_pad(g, node)):
        x, pads = unpadded
        attributes = {**attributes, "auto_pad": "NOTSET", "pads": pads}
    return g.add(f"ms_dispatch::Fused{node.op}", x, w, None, bias, **attributes)


def without_pad(g: Editor, conv: Node, zero: int = 0) -> tuple[Any, tuple[int, ...]] | None:
    """The input of a Pad that adds only `zero` round the image, and the pads that replace it."""
    transpose = g.producer(conv.inputs[0], "Transpose")
    pad = g.producer((transpose or conv).inputs[0], "Pad")
    auto_pad = conv.attributes.get("auto_pad", "NOTSET")
    if pad is None or pad.attributes.get("mode", "constant") != "constant" or "SAME" in auto_pad:
        return None
    # A kernel may skip its own padding, where the model makes NaN of zero times infinity.
    w = constant_of(g.spec(conv.inputs[1]))
    if w is None or not is_finite(w):
        return None
    x, amounts, filler, axes = [*pad.inputs, None, None][:4]
    rank, widths = g.spec(x).ndim, g.spec(amounts).value
    listed = range(rank) if axes is None else g.spec(axes).value
    if widths is None or listed is None or (g.scalar(filler) if filler else 0) != zero:
        return None
    added = np.zeros((2, rank), np.int64)
    added[:, normalize_axes(listed, rank)] = widths.reshape(2, -1)
    if transpose:
        added = added[
            :, normalize_axes(transpose.attributes.get("perm") or range(rank)[::-1], rank)
        ]
    if added[:, :2].any() or (added < 0).any():
        return None
    x = g.add("Transpose", x, **transpose.attributes) if transpose else x
    own = conv.attributes.get("pads") if auto_pad != "VALID" else None
    return x, tuple((added[:, 2:].ravel() + (own or 0)).tolist())


@rewrite(_FUSED_CONV, stage=Stage.MERGE)
def expand_in_bands(g: Editor, node: Node) -> Value | None:
    """Joins a depthwise layer to the 1x1 layer before it, where the image between them is large."""
    expanded, w, scale, bias, residual = _fused_inputs(node)
    first, shape = g.sole_producer(expanded, _FUSED_CONV), g.spec(expanded).shape
    if first is None or residual or not _is_large_image(shape) or not _is_expansion(g, first):
        return None
    window = dict(node.attributes)
    if not same_shape((window.pop("group", 1), g.spec(w).shape[0]), (shape[1], shape[1])):
        return None
    x, *expansion, _ = _fused_inputs(first)
    if any(holds_tiny(constant_of(g.spec(filters))) for filters in (w, expansion[0])):
        return None
    expands_as_usual = _runs_as(first, "conv_direct") or _runs_as(first, "conv_paired")
    if not (expands_as_usual and _runs_as(node, "conv_depthwise")):
        return None
    return g.add(
        "ms_dispatch::ExpandedDepthwise",
        *(x, w, scale, bias, *expansion),
        expansion_epilogue=first.attributes.get("epilogue", UNCHANGED),
        **window,
    )


def _runs_as(node: Node, algorithm: str) -> bool:
    """Whether a node runs that algorithm, unpinned and at the best level, as the joined op does."""
    best = f"{algorithm}[{native.levels()[-1]}]"
    kernel = node.choice and node.choice.kernel
    return kernel is None or (kernel.name == best and not is_pinned(node))


def _fused_inputs(node: Node) -> list[Any]:
    """The image, the filters, the scale, the bias and the residual."""
    return [*node.inputs, None, None, None][:5]


def _is_large_image(shape: Shape) -> bool:
    if len(shape) != 4:
        return False
    rows = hint(shape[0]) * likely_size(shape[2])
    return rows >= _MIN_ROWS and rows * hint(shape[1]) * likely_size(shape[3]) > _CACHED_FLOATS


def _is_expansion(g: Editor, node: Node) -> bool:
    """Whether a fused convolution is a plain 1x1 one, from few channels to many."""
    x, w, *_, residual = _fused_inputs(node)
    (outputs, *filter_shape), inputs = g.spec(w).shape, g.spec(x).shape[1]
    return (
        residual is None
        and same_shape(tuple(filter_shape), (inputs, 1, 1))
        and max(node.attributes.get("strides") or [1]) == 1
        and not any(node.attributes.get("pads") or ())
        and hint(inputs) <= min(_MAX_EXPANDED_INPUTS, hint(outputs) // _LEAST_EXPANSION)
    )
