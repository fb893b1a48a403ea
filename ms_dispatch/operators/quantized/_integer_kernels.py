"""The host's algorithms for an integer product, and the form of the weights that each reads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Dim, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import packed
from ms_dispatch.lowering.window import WindowAxis, has_one_or_two_axes, window_params
from ms_dispatch.opdef.definition import Operator, weights_of
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.quantized._spills import Narrowed, narrowed
from ms_dispatch.operators.quantized.integer import (
    BYTE_TYPES,
    Product,
    as_int8,
    bounds_within,
)
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.memory import aligned_zeros

_QUAD = 4
#: The most taps whose products of 9-bit numbers always sum exactly in float32.
_MAX_EXACT_TAPS = 2**24 // 255**2

#: Twice the matrix that evaluates three taps at the points of kernels/quantized/winograd_int8.c.
_AT_POINTS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32)
_MIN_WINOGRAD_CHANNELS = 16
_MIN_WINOGRAD_SIDE = 4
#: Four times any sum must fit int32, so the magnitudes of a filter's weights sum to less than this.
_LARGEST_WINOGRAD_FILTER = 2**31 // (4 * 255)


#: Costs are shares of the time that products of words take. These are for the CPU features whose
#: instructions multiply bytes exactly.
_BYTE_PRODUCT_COSTS = {"neon": 0.4, "vnni": 0.25, "dotprod": 0.25, "amx": 0.15}
#: With fewer terms or filters than these, AMX's tiles would be mostly empty.
_MIN_AMX_TERMS, _MIN_AMX_FILTERS = 32, 16
_WINOGRAD_COST, _DEPTHWISE_COST = 0.5, 0.1
#: The weights and their zero points.
_WEIGHTS = (1, 3)
#: Its place among the inputs of a kernel.
_RESIDUAL = 10

#: `f(ctx, *inputs, **attributes)`: a node as the kernels see it, and its result.
ProductOf = Callable[..., tuple[Product, Tensor]]
#: `f(w, **attributes)`: how many terms a sum has, and how many filters share them.
SizesOf = Callable[..., tuple[Dim, Dim]]


def register_direct(
    op: Operator, name: str, product_of: ProductOf, when: Callable[..., bool], sizes_of: SizesOf
) -> None:
    """Registers the kernels that take any product: for each ISA level, and each extension."""
    reads = {1: ("byte_panels",)}
    for extension in ("", "vnni", "dotprod", "amx"):
        cost = partial(_direct_cost, extension, sizes_of)
        lower = partial(_lower, partial(_emit_panels, extension=extension), product_of)
        op.native(*BYTE_TYPES, name=name, when=when, cost=cost, reads=reads, extension=extension)(
            lower
        )


def _filter_sizes(w: Shaped, group: int = 1, **attributes: Any) -> tuple[Dim, Dim]:
    return prod(w.shape[1:]), prod(w.shape[:1]) // max(1, group)


def register_convolutions(op: Operator, product_of: ProductOf) -> None:
    in_any_order = partial(product_of, takes_planes=True)
    register_direct(op, "integer_conv", in_any_order, has_one_or_two_axes, _filter_sizes)
    for name, layout, emit, when, cost in (
        ("depthwise", "taps", _emit_depthwise, _is_depthwise, lambda *_, **__: _DEPTHWISE_COST),
        ("winograd", "winograd", _emit_winograd, _suits_winograd, _winograd_cost),
    ):
        native = partial(op.native, name=f"integer_{name}", reads={1: (layout,)}, weights=_WEIGHTS)
        native(*BYTE_TYPES, when=when, cost=cost)(partial(_lower, emit, product_of))


def _lower(
    emit: Callable[[LoweringContext, Product], None],
    product_of: ProductOf,
    ctx: LoweringContext,
    *inputs: Tensor | None,
    **attributes: Any,
) -> Tensor:
    product, result = product_of(ctx, *inputs, **attributes)
    emit(ctx, product)
    return result


def _call(
    ctx: LoweringContext,
    kernel: str,
    product: Product,
    inputs: list[Tensor | None],
    y: Tensor,
    narrow_quads: int = 0,
    extension: str = "",
) -> None:
    """Completes the arguments of csrc/kernels/quantized/integer_window.h."""
    if product.residual:
        inputs = [*inputs, *[None] * (_RESIDUAL - len(inputs)), product.residual]
    bounds = bounds_within(y.dtype, product.low, product.high)
    window = window_params(product.rows, product.columns)
    params = [*window, *bounds, narrow_quads, *product.residual_params]
    ctx.call(kernel, inputs, [y], params, macs=product.macs, extension=extension)


def _zero_key(product: Product) -> bytes | None:
    """What a form of the weights that has their zero points taken off is cached under."""
    zero = product.w_zero and product.w_zero.value
    return None if zero is None else zero.tobytes()


def _is_depthwise(x: Shaped, w: Shaped, *others: Any, group: int = 1, **attributes: Any) -> bool:
    is_depthwise = has_one_or_two_axes(x) and group != 1 and tuple(w.shape[:2]) == (group, 1)
    return is_depthwise and prod(w.shape[2:]) <= _MAX_EXACT_TAPS


def _emit_depthwise(ctx: LoweringContext, product: Product) -> None:
    def padded_taps(w: Array) -> Array:
        taps = product.centred_taps(w).astype(np.float32)
        return np.pad(taps, [(0, 0), (0, -taps.shape[1] % PANEL)])

    taps = ctx.derive(product.w, ("taps", _zero_key(product)), padded_taps, "taps")
    x, y = (each.transposed((0, 4, 2, 3, 1)) for each in (product.x, product.y))
    scale, bias = (each and each.transposed((1, 0)) for each in (product.scale, product.bias))
    inputs = [x, taps, None, product.x_zero, None, scale, bias, product.y_zero]
    _call(ctx, "integer_depthwise", product, inputs, y)


def _has_winograds_window(x: Shaped, w: Shaped, **attributes: Any) -> bool:
    steps = (np.ravel(attributes.get(name, 1)) for name in ("group", "strides", "dilations"))
    if x.ndim != 4 or tuple(w.shape[2:]) != (3, 3) or w.shape[1] < _MIN_WINOGRAD_CHANNELS:
        return False
    return all(step in (1, None) for each in steps for step in each)


def _suits_winograd(x: Any, w: Any, *others: Any, **attributes: Any) -> bool:
    filters, zero = weights_of(w), weights_of([*others, None, None][1])
    if filters is None or not _has_winograds_window(x, w, **attributes):
        return False
    zeros = np.zeros(1) if zero is None else zero.array.reshape(-1, 1)

    def fits() -> bool:
        rows = filters.array.reshape(filters.shape[0], -1)
        sizes = np.abs(np.subtract(rows, zeros.astype(np.int16), dtype=np.int16))
        return bool((sizes.sum(1, np.int64) < _LARGEST_WINOGRAD_FILTER).all())

    is_well_formed = filters.shape[0] > 0 and len(zeros) in (1, filters.shape[0])
    return is_well_formed and filters.derive(("fits Winograd", zeros.tobytes()), fits)


def _winograd_cost(level: str, x: Shaped, w: Shaped, *others: Any, **attributes: Any) -> float:
    """It multiplies words, in patches of 2x2 outputs that a small image does not fill."""
    if not _has_winograds_window(x, w, **attributes):
        return inf
    return _WINOGRAD_COST if all(side >= _MIN_WINOGRAD_SIDE for side in x.shape[2:]) else 1.25


def _emit_winograd(ctx: LoweringContext, product: Product) -> None:
    key = ("points", _zero_key(product))
    zeros = product.w_zero and product.w_zero.value
    points = ctx.derive(product.w, key, lambda w: _at_points(w[0], zeros), "winograd")
    ctx.note("Winograd with 4x4 points")
    inputs = [product.x, points, None, product.x_zero, None]
    inputs += [product.scale, product.bias, product.y_zero]
    _call(ctx, "integer_winograd", product, inputs, product.y)


def _at_points(filters: Array, zeros: Array | None) -> Array:
    """Filters [filter, 3, 3, channel], centred, as int16 [panel, point, channel pair, 16, 2].

    It goes panel by panel, so that the temporaries stay in the cache.
    """
    count, _, _, channels = filters.shape
    centres = np.broadcast_to(0 if zeros is None else zeros.reshape(-1, 1, 1), (count, 1, 1))
    matrix, pairs = np.kron(_AT_POINTS, _AT_POINTS), (channels + -channels % _QUAD) // 2
    result = aligned_zeros((-(-count // PANEL), 16, pairs, PANEL, 2), np.dtype(np.int16))
    points = np.zeros((PANEL, 16, 2 * pairs), np.int16)
    for start, panel in zip(range(0, count, PANEL), result.view(np.int32)[..., 0], strict=True):
        taps = filters[start : start + PANEL].astype(np.float32, "C").reshape(-1, 9, channels)
        taps -= centres[start : start + PANEL].astype(np.float32)
        points[: len(taps), :, :channels] = matrix @ taps
        panel[..., : len(taps)] = points[: len(taps)].view(np.int32).transpose(1, 2, 0)
    return result


def _direct_cost(
    extension: str,
    sizes_of: SizesOf,
    level: str,
    x: Shaped,
    w: Shaped,
    *others: Any,
    **attributes: Any,
) -> float:
    if extension == "amx":
        terms, filters = sizes_of(w, **attributes)
        if terms < _MIN_AMX_TERMS or filters < _MIN_AMX_FILTERS:
            return 2.0
    return _BYTE_PRODUCT_COSTS.get(extension or level, 1.0)


def _without_skipped_pixels(product: Product) -> Product:
    """A stride along which the window is one pixel, as a view of the pixels that it reads."""
    x, slides = product.x, [product.rows, product.columns]
    for at, slide in enumerate(slides):
        is_unpadded = same(slide.before, 0) and same(slide.after, 0)
        if slide.kernel == 1 and slide.stride > 1 and is_unpadded and same(x.strides[-1], 1):
            x, slides[at] = (
                x.sliced(2 + at, 0, slide.outputs, slide.stride),
                WindowAxis(slide.outputs),
            )
    return product._replace(x=x, rows=slides[0], columns=slides[1])


def _emit_panels(ctx: LoweringContext, product: Product, extension: str) -> None:
    product = _without_skipped_pixels(product)
    is_dilated = product.columns.dilation > 1
    panels, sums = byte_panels(ctx, product.w, is_dilated)
    narrow = Narrowed(0)
    if panels.buffer.constant is not None and (extension or ctx.level) not in _BYTE_PRODUCT_COSTS:
        narrow = narrowed(panels.buffer.constant, int(_runs(product.w, is_dilated)[0]))
    panels, *spills = [ctx.constant(table) for table in narrow.tables] or [panels]
    inputs = [product.x, panels, sums, product.x_zero, weight_zero(ctx, product.w, product.w_zero)]
    inputs += [product.scale, product.bias, product.y_zero, *spills]
    _call(ctx, "integer_conv", product, inputs, product.y, narrow.quads, extension)


def weight_zero(ctx: LoweringContext, w: Tensor, zero: Tensor | None) -> Tensor | None:
    """The weights' zero points, or None where the packed weights are centred as they are."""
    centre = 0 if w.dtype == np.int8 else 128
    zero = zero or ctx.constant(np.zeros((), w.dtype)).view((1, 1), (0, 0))
    known = zero.value
    return None if known is not None and (known == centre).all() else zero


def _runs(w: Tensor, is_dilated: bool) -> tuple[Dim, Dim]:
    """How many runs of adjacent inputs a sum has, and their length."""
    _, _, rows, columns, channels = w.shape
    return (rows * columns, channels) if is_dilated else (rows, columns * channels)


def byte_panels(ctx: LoweringContext, w: Tensor, is_dilated: bool = False) -> tuple[Tensor, Tensor]:
    """Weights [group, filter, row, column, channel] as panels, and each filter's sum."""
    runs = _runs(w, is_dilated)
    groups, filters = w.shape[:2]
    if not w.is_constant:
        quads = runs[0] * ((runs[1] + _QUAD - 1) // _QUAD)
        shape = (groups, (filters + PANEL - 1) // PANEL, quads, PANEL, _QUAD)
        panels, sums = ctx.allocate(np.int8, shape), ctx.allocate(np.int32, (groups, filters))
        ctx.call("pack_integer_weights", [w], [panels, sums], [is_dilated])
        return panels, sums
    if w.dtype == np.uint8:
        w = ctx.derive(w, "int8", as_int8)
    panels = packed(ctx, ctx.reshape(w, (groups, filters, *runs)), "byte_panels")
    sums = ctx.derive(panels, "sums", lambda data: data.sum(2, np.int32).sum(3, np.int32))
    padded = (groups, sums.shape[1] * PANEL)
    return panels, sums.view(padded, dense_strides(padded))
