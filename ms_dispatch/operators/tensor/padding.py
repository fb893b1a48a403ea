"""Pad, as strided copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, Value
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axes
from ms_dispatch.program import Tensor

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _margins(shape: Shape, pads: Any, axes: Any, mode: str) -> list[tuple[Dim, Dim]]:
    """What each axis gains before and after; a negative margin crops."""
    if mode not in _PAD_MODES:
        raise ShapeError(f"mode must be one of {_PAD_MODES}, not {mode!r}")
    chosen = range(len(shape)) if axes is None else normalize_axes(ints(axes), len(shape))
    amounts = ints(pads)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"{len(amounts)} pads do not fit {len(chosen)} axes")
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * len(shape)
    for index, axis in enumerate(chosen):
        before, after = margins[axis] = (amounts[index], amounts[len(chosen) + index])
        kept = shape[axis] + min(before, 0) + min(after, 0)
        if mode != "constant" and max(before, after) > 0 and kept <= 0:
            raise ShapeError(f"axis {axis} has no elements to pad from in {mode} mode")
    return margins


def _kept(size: Dim, before: Dim, after: Dim) -> tuple[Dim, Dim]:
    """The start and length of what cropping leaves of an axis."""
    start = min(max(-before, 0), size)
    return start, max(size - start + min(after, 0), 0)


def _pad_shape(
    data: Shaped,
    pads: Shaped,
    constant_value: Shaped | None = None,
    axes: Shaped | None = None,
    *,
    mode: str = "constant",
) -> Spec:
    if constant_value is not None and constant_value.size > 1:
        raise ShapeError("constant_value must have one element")
    margins = zip(data.shape, _margins(data.shape, pads, axes, mode), strict=True)
    return Spec(data.dtype, [before + size + after for size, (before, after) in margins])


@operator("Pad", shape=_pad_shape, operands=(1, 3))
def pad(
    data: Array,
    pads: Array,
    constant_value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """The data with margins: `pads` lists those before each axis, then those after."""
    margins = _margins(data.shape, pads, axes, mode)
    kept = [_kept(size, *margin) for size, margin in zip(data.shape, margins, strict=True)]
    crop: Any = (..., *(slice(start, start + length) for start, length in kept))
    inner = data[crop]
    widths: Any = [(max(before, 0), max(after, 0)) for before, after in margins]
    if mode != "constant":
        return np.pad(inner, widths, mode) if data.ndim else data  # type: ignore[call-overload]
    result = np.zeros(_pad_shape(data, pads, None, axes).shape, data.dtype)
    if constant_value is not None and constant_value.size:
        result[...] = constant_value.reshape(())
    elif data.dtype == object and isinstance(next(iter(data.flat), ""), str):
        result[...] = ""
    result[tuple(slice(w[0], w[0] + n) for w, n in zip(widths, inner.shape, strict=True))] = inner
    return result


@pad.upgrade(before=11)
def _pad_2(
    g: Builder, data: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Any:
    return g.add("Pad", data, list(pads), value, mode=mode)


@pad.native("any", layouts=ANY_LAYOUT)
def lower_pad(
    ctx: LoweringContext,
    data: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    margins = _margins(data.shape, pads, axes, mode)
    for axis, margin in enumerate(margins):
        data = data.sliced(axis, *_kept(data.shape[axis], *margin))
    if all(before <= 0 and after <= 0 for before, after in margins):
        return data
    if constant_value is None or constant_value.size == 0:
        constant_value = ctx.constant(np.zeros((), data.dtype))
    filler, result = constant_value.view((), ()), ctx.output(order=data.order)
    if mode == "constant" and data.size == 0:
        ctx.copy(filler, result)
        return result
    # Each region spans one more axis in full than the last, whose elements it pads.
    regions = [result]
    for axis, (before, _) in enumerate(margins):
        regions.append(regions[-1].sliced(axis, max(before, 0), data.shape[axis]))
    ctx.copy(data, regions.pop())
    for axis in reversed(range(data.ndim)):
        region, size = regions.pop(), data.shape[axis]
        before, after = (max(margin, 0) for margin in margins[axis])
        backwards = region.sliced(axis, before + size - 1, before + size, -1)
        for line in (region.sliced(axis, before, size + after), backwards):
            _continue_line(ctx, line, axis, size, mode, filler)
    return result


def _continue_line(
    ctx: LoweringContext, line: Tensor, axis: int, size: Dim, mode: str, filler: Tensor
) -> None:
    """Fills `line` along `axis` from its first `size` elements onwards."""
    done, total = size, line.shape[axis]
    while total - done > 0:
        count = total - done
        if mode == "constant":
            source = filler
        elif mode == "edge" or (mode == "reflect" and size == 1):
            source = line.sliced(axis, size - 1, 1)
        elif mode == "wrap":
            count = min(count, done)
            source = line.sliced(axis, 0, count)
        else:
            count = min(count, done - 1)
            source = line.sliced(axis, done - 2, count, -1)
        ctx.copy(source, line.sliced(axis, done, count))
        done = done + count
