"""Convolution in bfloat16 pieces. See csrc/kernels/conv/conv_bfloat.c."""

from __future__ import annotations

from functools import partial
from math import gcd, inf, prod

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.lowering.bfloat import MIN_ROWS, Split
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import with_adjacent_channels
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.operators.conv._layer import Layer
from ms_dispatch.program import Tensor
from ms_dispatch.storage.bfloat_tiles import LAYOUT_NAMES, SQUARE, BfloatTiles
from ms_dispatch.storage.layout import DEFAULT_BLOCK

#: The kernel stages all that a window spans, so that must not be much more than it reads.
_MAX_REACH = 64


def can_run(layer: Layer) -> bool:
    slides = layer.rows, layer.columns
    has_weights = layer.inputs * layer.outputs * prod(slide.kernel for slide in slides) > 0
    is_compact = all((slide.kernel - 1) * slide.dilation <= _MAX_REACH for slide in slides)
    return layer.groups == 1 and has_weights and is_compact


def cost(split: Split, layer: Layer, level: str) -> float:
    if not layer.has_pixels(MIN_ROWS):
        return inf
    joined = _joined_columns(layer.inputs, layer.columns.kernel)
    taps = layer.rows.kernel * layer.columns.kernel // joined
    share = split.cost(layer.inputs * joined, layer.outputs, taps)
    return share if layer.is_pixelwise else share * _positions_per_pixel(layer, joined)


def images(ctx: LoweringContext, x: Tensor) -> Tensor:
    """The kernel gathers a first layer's few planes itself."""
    return x if x.shape[1] < SQUARE else with_adjacent_channels(ctx, x)


def tiles(ctx: LoweringContext, filters: Tensor) -> Tensor:
    """The pieces of constant filters, as [strip, tap, chunk, piece, ...]."""
    pieces = ctx.pieces
    return ctx.derive(filters, (_packed, pieces), partial(_packed, pieces), LAYOUT_NAMES[pieces])


def _packed(pieces: int, filters: Array) -> Array:
    outputs, inputs, _, width = filters.shape
    run = inputs * _joined_columns(inputs, width)
    by_tap = filters.transpose(2, 3, 1, 0).reshape(-1, run, outputs)
    padded = np.pad(by_tap, ((0, 0), (0, -run % SQUARE), (0, 0)))
    data = BfloatTiles(pieces).pack(padded.reshape(-1, outputs), DEFAULT_BLOCK)
    return data.reshape(len(data), len(by_tap), -1, *data.shape[2:])


def _joined_columns(inputs: int, width: int) -> int:
    """How many columns of the window make one tap: all, where few channels would leave gaps."""
    return width if inputs <= SQUARE // 2 else 1


def _positions_per_pixel(layer: Layer, joined: int) -> float:
    """Tiles also take what lies between the rows of an image, and end with each image."""
    height, width = layer.rows.outputs, layer.columns.outputs
    if not (isinstance(height, int) and isinstance(width, int) and height * width):
        return 1.0
    halo = 0 if joined > 1 else _halo(layer.columns)
    positions = height * (width + halo) - halo
    return (positions + -positions % (SQUARE // 2)) / (height * width)


def _halo(slide: WindowAxis) -> int:
    common = gcd(slide.stride, slide.dilation)
    return (slide.kernel - 1) // (slide.stride // common) * (slide.dilation // common)
