"""float32 convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from ms_dispatch.codegen.rows.cuts import RowWindow
from ms_dispatch.codegen.targets.portable.lowering import call, coder, row_window, window_fields
from ms_dispatch.graph import Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.lowering.window import WindowAxis, has_one_or_two_axes
from ms_dispatch.operators.conv.conv import conv_axes
from ms_dispatch.operators.conv.conv_transpose import spreads_of
from ms_dispatch.operators.conv.pool import pool_axes
from ms_dispatch.operators.quantized.integer_conv import upright
from ms_dispatch.operators.quantized.integer_pool import pooled_images
from ms_dispatch.program import Tensor


def two_axes(slides: Sequence[WindowAxis]) -> tuple[WindowAxis, WindowAxis]:
    return slides[0], slides[1] if len(slides) > 1 else WindowAxis(1)


def emit_conv(
    ctx: LoweringContext,
    family: str,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    """Calls conv_`family` or depthwise_`family`."""
    slides, groups = two_axes(conv_axes(x, w, **attributes)), attributes.get("group", 1)
    y, source, into = pooled_images(ctx, x)
    channels, filters = w.shape[1], w.shape[0] // groups
    is_depthwise = channels == filters == 1
    weights = ctx.dense(upright(w), (2, 3, 1, 0))
    fields = window_fields(source, into, *slides, groups, channels, filters)
    function = f"{'depthwise' if is_depthwise else 'conv'}_{family}"
    inputs, rows = [source, weights, b and ctx.dense(b)], row_window(source, into, slides[0])
    macs = y.size * prod(w.shape[1:])
    call(ctx, function, "Window", fields, inputs, [into], macs=macs, rows=rows)
    return y


@coder("Conv", "float32", when=has_one_or_two_axes)
def lower_conv(ctx: LoweringContext, *inputs: Any, **attributes: Any) -> Tensor:
    return emit_conv(ctx, "f32", *inputs, **attributes)


@coder("ConvTranspose", "float32", when=has_one_or_two_axes)
def lower_conv_transpose(
    ctx: LoweringContext, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any
) -> Tensor:
    slides, groups = two_axes(spreads_of(x, w, **attributes)), attributes.get("group", 1)
    y, source, into = pooled_images(ctx, x)
    fields = window_fields(into, source, *slides, groups, w.shape[1], w.shape[0] // groups)
    inputs = [source, ctx.dense(upright(w), channels_last(4)), b and ctx.dense(b)]
    macs = x.size * prod(w.shape[1:])
    call(ctx, "conv_transpose_f32", "Window", fields, inputs, [into], macs=macs)
    return y


def pool_fields(
    source: Tensor, into: Tensor, slides: Sequence[WindowAxis], averages: bool, counts_padding: int
) -> dict[str, object]:
    """A Pool of csrc/embedded/pool_layer.h."""
    rows, columns = two_axes(slides)
    return {
        "window": window_fields(source, into, rows, columns, source.shape[3], 1, 1),
        "averages": averages,
        "counts_padding": counts_padding,
        "pad_bottom": rows.after,
        "pad_right": columns.after,
    }


def pool_rows(source: Tensor, into: Tensor, rows: WindowAxis) -> RowWindow:
    """A pool to one pixel folds, so that its input need never be whole."""
    if prod(into.shape[:3]) != 1 or rows.dilation != 1 or source.size == 0:
        return row_window(source, into, rows)
    height, width = map(int, source.shape[1:3])
    return RowWindow(height, width, height, folds=True)


def emit_pool(
    ctx: LoweringContext,
    source: Tensor,
    into: Tensor,
    slides: Sequence[WindowAxis],
    averages: bool,
    counts_padding: int = 0,
) -> None:
    fields = pool_fields(source, into, slides, averages, counts_padding)
    rows = pool_rows(source, into, slides[0])
    function = "global_pool_f32" if rows.folds else "pool_f32"
    call(ctx, function, "Pool", fields, [source], [into], rows=rows)


def _has_one_output(x: Spec, *, num_outputs: int = 1, **attributes: object) -> bool:
    return has_one_or_two_axes(x) and num_outputs == 1


@coder("AveragePool MaxPool", "float32", when=_has_one_output)
def lower_pool(ctx: LoweringContext, x: Tensor, **attributes: Any) -> Tensor:
    y, source, into = pooled_images(ctx, x)
    counting = ctx.node.op == "AveragePool", attributes.get("count_include_pad", 0)
    emit_pool(ctx, source, into, pool_axes(x, **attributes), *counting)
    return y
