"""A 1x1 convolution and the depthwise one that reads it, which pass their image in the cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Node, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.joins import image_output
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.lowering.weights import channels_last, packed
from ms_dispatch.lowering.window import window_params
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.conv._filters import fixed_filters
from ms_dispatch.operators.conv.conv import conv_axes, conv_shape, fused_conv
from ms_dispatch.program import Tensor

#: As in kernels/conv/shallow_gemm_interface.h.
_MAX_INPUTS = 512


def _expanded(x: Shaped, w: Shaped, expansion: Shaped) -> Spec:
    if (
        x.ndim != 4
        or tuple(expansion.shape[2:]) != (1, 1)
        or w.ndim != 4
        or w.shape[1] != 1
        or w.shape[0] != expansion.shape[0]
    ):
        shapes = describe(x.shape, expansion.shape, w.shape)
        raise ShapeError(f"{shapes} are not images, 1x1 filters and depthwise ones")
    return conv_shape(x, expansion)


def _shape(
    x: Spec,
    w: Spec,
    scale: Spec | None,
    bias: Spec | None,
    expansion: Spec,
    *finishers: Spec | None,
    expansion_epilogue: Epilogue = UNCHANGED,
    epilogue: Epilogue = UNCHANGED,
    **window: Any,
) -> Spec:
    return conv_shape(_expanded(x, w, expansion), w, group=int(w.shape[0]), **window)


@operator("ms_dispatch::ExpandedDepthwise", shape=_shape)
def expanded_depthwise(
    x: Array,
    w: Array,
    scale: Array | None,
    bias: Array | None,
    expansion: Array,
    expansion_scale: Array | None = None,
    expansion_bias: Array | None = None,
    *,
    expansion_epilogue: Epilogue = UNCHANGED,
    epilogue: Epilogue = UNCHANGED,
    **window: Any,
) -> Array:
    """A FusedConv of the 1x1 filters `expansion`, and then one of the depthwise filters `w`."""
    _expanded(x, w, expansion)
    x = fused_conv(x, expansion, expansion_scale, expansion_bias, epilogue=expansion_epilogue)
    y: Array = fused_conv(x, w, scale, bias, epilogue=epilogue, group=len(w), **window)
    return y


def _has_few_inputs(x: Shaped, *others: Any, **attributes: Any) -> bool:
    return x.ndim == 4 and x.shape[1] <= _MAX_INPUTS


@expanded_depthwise.native(
    "float32",
    when=_has_few_inputs,
    layouts=ANY_LAYOUT,
    reads=dict.fromkeys((1, 4), ("filter_panels",)),
)
def lower_expanded_depthwise(
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    expansion: Tensor,
    expansion_scale: Tensor | None = None,
    expansion_bias: Tensor | None = None,
    *,
    expansion_epilogue: Epilogue = UNCHANGED,
    epilogue: Epilogue = UNCHANGED,
    **window: Any,
) -> Tensor:
    channels = int(w.shape[0])
    slides = conv_axes(_expanded(x, w, expansion), w, group=channels, **window)
    x = ctx.dense(x, channels_last(4))
    first = _weights(ctx, expansion, expansion_scale, expansion_bias)
    second = _weights(ctx, w, scale, bias)
    y = image_output(ctx)
    params = (*window_params(*slides), channels, *epilogue.params, *expansion_epilogue.params)
    macs = x.size * channels + y.size * w.shape[2] * w.shape[3]
    ctx.call("expanded_depthwise_f32", [x, *second, None, *first], [y], params, macs=macs)
    return y


def _convolutions(node: Node) -> dict[int, tuple[Node, int]]:
    x, w, _, _, expansion, *_ = node.inputs
    assert w is not None and w.spec is not None
    first = replace(node, op="Conv", inputs=[x, expansion], attributes={})
    attributes = {**node.attributes, "group": w.spec.shape[0]}
    second = replace(node, op="Conv", inputs=[x, w], attributes=attributes)
    return {0: (first, 0), 4: (first, 1), 1: (second, 1)}


expanded_depthwise.parts = _convolutions


def _weights(
    ctx: LoweringContext, filters: Tensor, scale: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    panels = packed(ctx, fixed_filters(filters), "filter_panels")
    return [panels, scale and ctx.dense(scale), bias and ctx.dense(bias)]
