"""The algorithms for float32 convolutions. Each becomes a kernel of Conv and of ConvTranspose.

A cost is a share of the time that the direct method takes on the same ISA level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ms_dispatch.graph import Constant, Dim
from ms_dispatch.lowering.bfloat import SPLITS, Split
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last, packed, with_adjacent_channels
from ms_dispatch.operators.conv import _bfloat, _pruned, _winograd
from ms_dispatch.operators.conv._convolve import Convolution, Emit
from ms_dispatch.operators.conv._layer import Layer
from ms_dispatch.operators.linalg.gemm import call_gemm
from ms_dispatch.operators.linalg.paired import call_paired, pairing_of, pays
from ms_dispatch.program import Tensor
from ms_dispatch.storage.builtin import PANEL

#: The cost of an algorithm on a layer that it can run, but is not made for.
_SLOWER = 1.25
#: The floats in a vector, at the levels that have more than four. Those can also permute them.
_LANES = {"avx2": 8, "avx512": 16}
#: The pixels in a tile of the depthwise kernel, for filters other than 3x3.
_STRIP = 8
#: As in kernels/conv/conv_narrow.c.
_MAX_NARROW_FILTERS = 24
#: Over fewer consecutive inputs, adding up lanes costs more than half an idle vector.
_SHORTEST_SPLIT_RUN = 12
_MAX_SEPARATE_CHANNELS = 4
#: A 1x1 layer is a shallow GEMM where it has so many pixels, and so few inputs or weights.
_MIN_SHALLOW_PIXELS = 24
_MAX_SHALLOW_INPUTS = 64
_MAX_SHALLOW_WEIGHTS = 8192
#: As in kernels/conv/shallow_gemm_interface.h.
_MAX_SHALLOW_DEPTH = 512
#: With fewer, putting each sum in its place costs as much as the skipped ones would.
_MIN_PRUNED_INPUTS = 64
#: A smaller layer spends what pairing saves on copies of its windows, or of its filters.
_MIN_UNFOLDED_INPUTS, _MIN_UNFOLDED_OUTPUTS, _MIN_UNFOLDED_PIXELS = 48, 128, 96


class Algorithm(NamedTuple):
    """One way to convolve images."""

    emit: Emit
    #: Whether it can run a layer.
    when: Callable[[Layer], bool]
    #: What it costs on a layer that it can run, at an ISA level.
    cost: Callable[[Layer, str], float]
    #: For one that needs constant filters: whether these suit it, and are those of a ConvTranspose.
    when_filters: Callable[[Constant, bool], bool] | None
    #: The layout in which it reads the filters.
    reads: str
    #: For one that multiplies in bfloat16.
    split: Split | None = None
    #: Whether ConvTranspose has it too.
    transposes: bool = True

    @property
    def name(self) -> str:
        return self.split.name if self.split else self.emit.__name__

    def emit_phase(self, ctx: LoweringContext, conv: Convolution) -> None:
        """Open sizes give a ConvTranspose phases that it lacked when this was picked."""
        (self.emit if self.when(conv.layer) else direct)(ctx, conv)


ALGORITHMS: list[Algorithm] = []


def algorithm(
    when: Callable[[Layer], bool],
    cost: Callable[[Layer, str], float],
    when_filters: Callable[[Constant, bool], bool] | None = None,
    reads: str = "filter_panels",
    transposes: bool = True,
) -> Callable[[Emit], Emit]:
    """Declares `f(ctx, conv)`, whose name ends those of its kernels."""

    def declare(emit: Emit) -> Emit:
        ALGORITHMS.append(Algorithm(emit, when, cost, when_filters, reads, transposes=transposes))
        return emit

    return declare


@algorithm(when=lambda layer: True, cost=lambda layer, level: 1.0)
def direct(ctx: LoweringContext, conv: Convolution) -> None:
    conv.call(ctx, "conv_f32", conv.x, conv.panels(ctx))


def _pointwise_cost(layer: Layer, level: str) -> float:
    weights = layer.inputs * layer.outputs
    is_shallow = layer.inputs <= _MAX_SHALLOW_INPUTS or weights <= _MAX_SHALLOW_WEIGHTS
    suits_shallow_gemm = is_shallow and layer.has_pixels(_MIN_SHALLOW_PIXELS)
    return _SLOWER if suits_shallow_gemm else 0.9


def _is_product(layer: Layer) -> bool:
    return layer.groups == 1 and layer.is_pixelwise


@algorithm(when=_is_product, cost=_pointwise_cost)
def pointwise(ctx: LoweringContext, conv: Convolution) -> None:
    """A 1x1 convolution as a matrix product, with a row for each pixel."""
    if not _is_one_product(conv):
        direct(ctx, conv)
        return
    operands, y = _as_product(ctx, conv)
    tiles = [_bfloat.tiles(ctx, conv.filters)] if ctx.pieces else []
    call_gemm(ctx, [*operands, *tiles], y, conv.epilogue, conv.macs)


def _paired_cost(layer: Layer, level: str) -> float:
    return 0.8 if pays(level, layer.pixels, layer.inputs, layer.outputs) else _SLOWER


@algorithm(when=_is_product, cost=_paired_cost, when_filters=lambda filters, is_transposed: True)
def paired(ctx: LoweringContext, conv: Convolution) -> None:
    """That product in fewer multiplications."""
    if _is_one_product(conv):
        call_paired(ctx, *_as_product(ctx, conv), conv.epilogue, conv.macs)
    else:
        direct(ctx, conv)


def _unfolded_cost(layer: Layer, level: str) -> float:
    is_wide = layer.inputs >= _MIN_UNFOLDED_INPUTS and layer.outputs >= _MIN_UNFOLDED_OUTPUTS
    suits = is_wide and pays(level, layer.pixels, layer.inputs, layer.outputs)
    return 0.93 if suits and layer.has_pixels(_MIN_UNFOLDED_PIXELS) else _SLOWER


@algorithm(
    when=lambda layer: layer.groups == 1 and layer.inputs >= PANEL and not layer.is_pixelwise,
    cost=_unfolded_cost,
    when_filters=lambda filters, is_transposed: True,
    transposes=False,
)
def unfolded(ctx: LoweringContext, conv: Convolution) -> None:
    """Any other layer as a paired product, whose rows are copies of the windows."""
    panels = conv.panels(ctx)
    steps = [_pixel_step(image) if image else 0 for image in (conv.y, conv.residual)]
    pairing = pairing_of(ctx, ctx.reshape(panels, panels.shape[1:]))
    if pairing is None or steps[0] is None or steps[1] is None:
        direct(ctx, conv)
        return
    x, params = with_adjacent_channels(ctx, conv.x), (pairing.block_depth, steps[0], steps[1])
    conv.call(ctx, "conv_unfolded_f32", x, panels, pairing.table, params=params)


def _can_be_pruned(layer: Layer) -> bool:
    return _is_product(layer) and _MIN_PRUNED_INPUTS <= layer.inputs <= _MAX_SHALLOW_DEPTH


@algorithm(when=_can_be_pruned, cost=lambda layer, level: 0.6, when_filters=_pruned.suits)
def pruned(ctx: LoweringContext, conv: Convolution) -> None:
    """That product without the channels and filters whose weights are all zeros."""
    parts = _pruned.live_parts(ctx, conv.filters) if _is_one_product(conv) else None
    if parts is None:
        ctx.note("too few of these weights can be left out")
        pointwise(ctx, conv)
        return
    x, y = _pixel_rows(ctx, conv.x), _pixel_rows(ctx, conv.y)
    panels, channels, filters = parts
    finishers = conv.scale, conv.bias, conv.residual and _pixel_rows(ctx, conv.residual)
    inputs = [x, panels, *finishers, channels, filters]
    ctx.call("conv_pruned_f32", inputs, [y], conv.epilogue.params, macs=conv.macs)
    if not conv.is_redone:
        conv.emit_for_large_inputs(ctx)


def _as_product(ctx: LoweringContext, conv: Convolution) -> tuple[list[Tensor | None], Tensor]:
    """The inputs and the output of a GEMM kernel."""
    x, y = _pixel_rows(ctx, conv.x), _pixel_rows(ctx, conv.y)
    panels, residual = conv.panels(ctx), conv.residual and _pixel_rows(ctx, conv.residual)
    return [x, ctx.reshape(panels, panels.shape[1:]), conv.scale, conv.bias, residual], y


def _is_one_product(conv: Convolution) -> bool:
    """Its outputs must be evenly spaced, and those of a ConvTranspose's phase may not be."""
    return conv.layer.is_pixelwise and _pixel_step(conv.y) is not None


def _pixel_step(image: Tensor) -> Dim | None:
    """How far apart its pixels are, if that is even."""
    batch, channels, height, width = image.shape
    rows = image.transposed(channels_last(4)).reshaped((batch * height * width, channels))
    return None if rows is None else rows.strides[0]


def _pixel_rows(ctx: LoweringContext, image: Tensor) -> Tensor:
    batch, channels, height, width = image.shape
    pixels = with_adjacent_channels(ctx, image).transposed(channels_last(4))
    rows = ctx.reshape(pixels, (batch * height * width, channels))
    return rows.view(rows.shape, (rows.strides[0], 1))


def _is_narrow(layer: Layer) -> bool:
    rows, columns = layer.rows, layer.columns
    # The kernel stages any padding, which for a very dilated window would be huge.
    is_sparse = rows.kernel > 1 and rows.dilation * columns.dilation > 4
    has_weights = layer.outputs * layer.inputs * rows.kernel * columns.kernel > 0
    return has_weights and layer.outputs <= _MAX_NARROW_FILTERS and not is_sparse


def _narrow_cost(layer: Layer, level: str) -> float:
    lanes, outputs, columns = _LANES.get(level, 4), layer.outputs, layer.columns
    run = layer.inputs * (columns.kernel if layer.groups == 1 and columns.dilation == 1 else 1)
    fills_better = (outputs <= lanes * 3 // 4 and run > 1) or (
        lanes < outputs <= lanes * 3 // 2 and run >= _SHORTEST_SPLIT_RUN
    )
    # Each call arranges the filters, which takes some pixels to repay.
    fewest_pixels = outputs + 1 if outputs <= 4 else 8 * outputs
    pays = fills_better and layer.has_pixels(fewest_pixels)
    return 0.75 if pays else _SLOWER


@algorithm(when=_is_narrow, cost=_narrow_cost, reads="nhwc")
def narrow(ctx: LoweringContext, conv: Convolution) -> None:
    """Few filters, with lanes along their depth."""
    conv.call(ctx, "conv_narrow_f32", conv.x, packed(ctx, conv.filters, "nhwc"))


def _winograd_cost(layer: Layer, level: str) -> float:
    """Its estimate is a share of the better of the direct and the narrow method."""
    share = _winograd.estimate(layer).share
    return share * min(1, _narrow_cost(layer, level)) if _is_narrow(layer) else share


@algorithm(
    when=_winograd.has_schemes, cost=_winograd_cost, when_filters=_winograd.suits, reads="winograd"
)
def winograd(ctx: LoweringContext, conv: Convolution) -> None:
    levels = _winograd.levels_of(ctx, conv.filters)
    if levels is None:
        ctx.note("this part of the filters needs the direct method")
        direct(ctx, conv)
        return
    scheme = _winograd.estimate(conv.layer).scheme
    x = with_adjacent_channels(ctx, conv.x)
    points = ctx.derive(
        conv.filters, scheme, partial(_winograd.transformed, scheme=scheme), "winograd"
    )
    ctx.note(f"Winograd with {scheme.down}x{scheme.across} points")
    conv.call(ctx, "winograd_f32", x, conv.panels(ctx), points, levels)


def _depthwise_cost(layer: Layer, level: str) -> float:
    """With many filters for each channel, a layer is better off as groups."""
    return (2 * layer.outputs + 1) / PANEL


@algorithm(when=lambda layer: layer.is_depthwise and layer.outputs > 0, cost=_depthwise_cost)
def depthwise(ctx: LoweringContext, conv: Convolution) -> None:
    height, width = conv.y.shape[2:]
    is_fixed = isinstance(height, int) and isinstance(width, int)
    if is_fixed and conv.filters.shape[2:] != (3, 3) and width < _STRIP <= height // 2:
        conv = conv.with_axes_swapped()
    x, multiplier = conv.x, conv.filters.shape[0] // conv.groups
    if multiplier > 1:
        batch, channels, *sizes = x.shape
        repeats = x.view((batch, channels, multiplier, *sizes), (*x.strides[:2], 0, *x.strides[2:]))
        x = ctx.allocate(x.dtype, (batch, channels * multiplier, *sizes), channels_last(4))
        with ctx.converting("repeats each channel of the input"):
            ctx.copy(repeats, ctx.reshape(x, repeats.shape))
    filters = packed(ctx, conv.filters, "filter_panels")
    conv.call(ctx, "depthwise_f32", with_adjacent_channels(ctx, x), filters)


def _has_few_channels(layer: Layer) -> bool:
    is_plain = layer.outputs == 1 and layer.columns.dilation == 1 and _is_narrow(layer)
    return layer.is_depthwise and layer.groups <= _MAX_SEPARATE_CHANNELS and is_plain


def _channelwise_cost(layer: Layer, level: str) -> float:
    return layer.groups / (2 * PANEL) if layer.columns.kernel >= 2 * PANEL else _SLOWER


@algorithm(when=_has_few_channels, cost=_channelwise_cost, reads="nhwc")
def channelwise(ctx: LoweringContext, conv: Convolution) -> None:
    """A depthwise layer of few channels and long filters, one channel at a time."""
    for at in range(conv.groups):
        channel = conv._replace(
            x=conv.x.sliced(1, at, 1),
            filters=conv.filters.sliced(0, at, 1),
            y=conv.y.sliced(1, at, 1),
            groups=1,
            scale=conv.scale and conv.scale.sliced(0, at, 1),
            bias=conv.bias and conv.bias.sliced(0, at, 1),
            residual=conv.residual and conv.residual.sliced(1, at, 1),
        )
        narrow(ctx, channel)


def _has_small_groups(layer: Layer) -> bool:
    return layer.groups > 1 and layer.inputs == layer.outputs and layer.inputs in (2, 4, 8)


def _grouped_cost(layer: Layer, level: str) -> float:
    lanes = _LANES.get(level, 0)
    return layer.inputs / lanes if layer.inputs < lanes else _SLOWER


@algorithm(when=_has_small_groups, cost=_grouped_cost)
def grouped(ctx: LoweringContext, conv: Convolution) -> None:
    """Several groups to a vector."""
    filters = packed(ctx, conv.filters, "filter_panels")
    conv.call(ctx, "conv_groups_f32", with_adjacent_channels(ctx, conv.x), filters)


def _in_pieces(ctx: LoweringContext, conv: Convolution) -> None:
    """The panels serve to redo the pixels whose sums are not finite."""
    if _is_one_product(conv):
        pointwise(ctx, conv)
        return
    x, tiles = _bfloat.images(ctx, conv.x), _bfloat.tiles(ctx, conv.filters)
    conv.call(ctx, "conv_bfloat", x, conv.panels(ctx), tiles, extension="amx")


ALGORITHMS += [
    Algorithm(
        _in_pieces,
        when=_bfloat.can_run,
        cost=partial(_bfloat.cost, split),
        when_filters=lambda filters, is_transposed: True,
        reads=split.layout,
        split=split,
    )
    for split in SPLITS
]
