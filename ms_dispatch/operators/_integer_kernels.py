"""Emits the host's kernels for an integer product, and gives each its form of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ms_dispatch import native
from ms_dispatch.graph import Dim, hint
from ms_dispatch.operators._integer import Product, as_int8, bounds_within, centred
from ms_dispatch.operators._spills import Narrowed, narrowed
from ms_dispatch.operators._weights import kept, packed
from ms_dispatch.operators._window import window_params
from ms_dispatch.operators.definition import Array, Lowering
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.memory import aligned_zeros

_QUAD = 4
#: The most taps whose products of 9-bit numbers always sum exactly in float32.
_MOST_EXACT_TAPS = 2**24 // 255**2

#: Twice the matrix that evaluates three taps at the points of kernels/winograd_int8.c.
_AT_POINTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32)
_FEWEST_WINOGRAD_CHANNELS = 16
_FEWEST_WINOGRAD_SIDE = 4
#: Four times any sum must fit int32, so the magnitudes of a filter's weights sum to less than this.
_LARGEST_WINOGRAD_FILTER = 2**31 // (4 * 255)


def lower_product(task: Lowering, product: Product) -> None:
    rows, columns = product.rows, product.columns
    bounds = bounds_within(product.y.dtype, product.low, product.high)
    params = [*window_params(rows, columns), *bounds]
    if product.is_depthwise and rows.kernel * columns.kernel <= _MOST_EXACT_TAPS:
        _emit_depthwise(task, product, params)
        return
    if product.w.is_constant:
        product = replace(product, w=kept(task, product.w, 1, "byte_panels", op=product.op))
    emit = _emit_winograd if _suits_winograd(task, product) else _emit_direct
    emit(task, product, params)


def _zero_key(product: Product) -> bytes | None:
    """What a form of the weights that has their zero points taken off is cached under."""
    zero = product.w_zero and product.w_zero.value
    return None if zero is None else zero.tobytes()


def _emit_depthwise(task: Lowering, product: Product, params: Sequence[Dim | float]) -> None:
    def padded_taps(w: Array) -> Array:
        taps = product.centred_taps(w).astype(np.float32)
        return np.pad(taps, [(0, 0), (0, -taps.shape[1] % PANEL)])

    taps = task.derive(product.w, ("taps", _zero_key(product)), padded_taps)
    x, y = (each.transposed((0, 4, 2, 3, 1)) for each in (product.x, product.y))
    scale, bias = (each and each.transposed((1, 0)) for each in (product.scale, product.bias))
    inputs = [x, taps, None, product.x_zero, None, scale, bias, product.y_zero]
    task.call("integer_depthwise", inputs, [y], params, macs=product.macs)


def _suits_winograd(task: Lowering, product: Product) -> bool:
    """Winograd multiplies words, so it pays only where bytes would have to be widened."""
    if not product.has_fixed_weights or native.sums_byte_products(task.level):
        return False
    groups, _, _, _, channels = product.w.shape
    has_window = all(
        (slide.kernel, slide.stride, slide.dilation) == (3, 1, 1)
        and hint(slide.outputs) >= _FEWEST_WINOGRAD_SIDE
        for slide in (product.rows, product.columns)
    )
    if not has_window or groups > 1 or channels < _FEWEST_WINOGRAD_CHANNELS:
        return False

    def fits(w: Array) -> Array:
        magnitudes = np.abs(_centred_filters(product, w)).sum((1, 2, 3))
        return np.array((magnitudes < _LARGEST_WINOGRAD_FILTER).all())

    return bool(task.derive(product.w, ("fits Winograd", _zero_key(product)), fits).value)


def _centred_filters(product: Product, w: Array) -> Array:
    """The filters of the one group, less their zero points."""
    zero = product.w_zero and product.w_zero.value
    return centred(w[0], None if zero is None else zero.reshape(-1, 1, 1, 1))


def _emit_winograd(task: Lowering, product: Product, params: Sequence[Dim | float]) -> None:
    key = ("points", _zero_key(product))
    points = task.derive(product.w, key, lambda w: _at_points(_centred_filters(product, w)))
    task.note("Winograd with 4x4 points")
    inputs = [product.x, points, None, product.x_zero, None]
    inputs += [product.scale, product.bias, product.y_zero]
    task.call("integer_winograd", inputs, [product.y], params, macs=product.macs)


def _at_points(filters: Array) -> Array:
    """Filters [filter, 3, 3, channel] as int16 [panel, point, pair of channels, 16, 2]."""
    count, _, _, channels = filters.shape
    taps = filters.reshape(count, 9, channels).astype(np.float32)
    points = (np.kron(_AT_POINTS, _AT_POINTS) @ taps).astype(np.int16)
    padded = np.pad(points, [(0, -count % PANEL), (0, 0), (0, -channels % _QUAD)])
    panels = padded.reshape(-1, PANEL, 16, padded.shape[2] // 2, 2).transpose(0, 2, 3, 1, 4)
    result = aligned_zeros(panels.shape, panels.dtype)
    result[...] = panels
    return result


def _emit_direct(task: Lowering, product: Product, params: Sequence[Dim | float]) -> None:
    panels, sums = _panels(task, product)
    narrow = Narrowed(0)
    if panels.buffer.constant is not None and not native.sums_byte_products(task.level):
        narrow = narrowed(panels.buffer.constant, int(_runs(product)[0]))
    panels, *spills = [task.constant(table) for table in narrow.tables] or [panels]
    inputs = [product.x, panels, sums, product.x_zero, _weight_zero(task, product)]
    inputs += [product.scale, product.bias, product.y_zero, *spills]
    task.call("integer_conv", inputs, [product.y], [*params, narrow.quads], macs=product.macs)


def _weight_zero(task: Lowering, product: Product) -> Tensor | None:
    """The weights' zero points, or None where the packed weights are centred as they are."""
    centre = 0 if product.w.dtype == np.int8 else 128
    zero = product.w_zero or task.constant(np.zeros((), product.w.dtype)).view((1, 1), (0, 0))
    known = zero.value
    return None if known is not None and (known == centre).all() else zero


def _runs(product: Product) -> tuple[Dim, Dim]:
    """How many runs of adjacent inputs a sum has, and their length."""
    _, _, rows, columns, channels = product.w.shape
    is_dilated = product.columns.dilation > 1
    return (rows * columns, channels) if is_dilated else (rows, columns * channels)


def _panels(task: Lowering, product: Product) -> tuple[Tensor, Tensor]:
    """The packed weights, and each filter's sum."""
    w, runs = product.w, _runs(product)
    groups, filters = w.shape[:2]
    if not w.is_constant:
        quads = runs[0] * ((runs[1] + _QUAD - 1) // _QUAD)
        shape = (groups, (filters + PANEL - 1) // PANEL, quads, PANEL, _QUAD)
        panels, sums = task.allocate(np.int8, shape), task.allocate(np.int32, (groups, filters))
        task.call("pack_integer_weights", [w], [panels, sums], [product.columns.dilation > 1])
        return panels, sums
    if w.dtype == np.uint8:
        w = task.derive(w, "int8", as_int8)
    panels = packed(task, task.reshape(w, (groups, filters, *runs)), "byte_panels")
    sums = task.derive(panels, "sums", lambda data: data.sum(2, np.int32).sum(3, np.int32))
    padded = (groups, sums.shape[1] * PANEL)
    return panels, sums.view(padded, dense_strides(padded))
