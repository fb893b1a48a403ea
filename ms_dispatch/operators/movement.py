"""Ops that move elements without looking at them, built on the strided copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import KernelError, ShapeError
from ms_dispatch.graph import Dim, Shape, Spec, Value, ceil_div, hint, same, whole_of
from ms_dispatch.operators.definition import (
    Array,
    Builder,
    Lowering,
    constant,
    ints,
    normalize_axes,
    normalize_axis,
    operator,
)
from ms_dispatch.operators.rules import describe
from ms_dispatch.operators.views import ANY_LAYOUT
from ms_dispatch.program import Tensor


def _concat_shape(*inputs: Any, axis: int) -> Spec:
    first = inputs[0]
    axis = normalize_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in inputs[1:]:
        if other.dtype != first.dtype:
            raise ShapeError(f"{first.dtype} and {other.dtype} cannot be joined")
        if other.ndim != first.ndim or (other.shape[:axis], other.shape[axis + 1 :]) != (
            before,
            after,
        ):
            raise ShapeError(f"{describe(first.shape, other.shape)} do not join along axis {axis}")
    return Spec(first.dtype, (*before, sum(x.shape[axis] for x in inputs), *after))


@operator("Concat", shape=_concat_shape)
def concat(*inputs: Array, axis: int) -> Array:
    """The inputs, one after another along `axis`."""
    return np.concatenate(inputs, axis)


@concat.native("any", layouts=ANY_LAYOUT)
def lower_concat(task: Lowering, *inputs: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, inputs[0].ndim)
    parts = [x for x in inputs if not same(x.shape[axis], 0)] or [inputs[0]]
    if len(parts) == 1:
        return parts[0]
    order = max(parts, key=lambda x: hint(x.size)).order
    result = task.assembly.joined.pop(task.node, None) or task.output(order=order)
    start: Dim = 0
    for part in parts:
        if part.buffer is not result.buffer or not same(part.offset, start):
            task.copy(part, result.sliced(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return result


def _gather_shape(data: Spec, indices: Spec, *, axis: int = 0) -> Spec:
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"indices must be integers, not {indices.dtype}")
    axis = normalize_axis(axis, data.ndim)
    if same(data.shape[axis], 0) and indices.size != 0:
        raise ShapeError("an index is out of range for an empty axis")
    return Spec(data.dtype, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


@operator("Gather", shape=_gather_shape, operands=(1,))
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """The slices along `axis` at `indices`, which count from the end where negative."""
    size = data.shape[normalize_axis(axis, data.ndim)]
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise KernelError(f"an index is out of range for an axis of {size}")
    return np.asarray(np.take(data, indices.astype(np.int64), axis), data.dtype)


def _has_wide_indices(data: Spec, indices: Spec, *, axis: int = 0) -> bool:
    return indices.dtype in (np.int32, np.int64)


@gather.native("any", layouts=ANY_LAYOUT, when=_has_wide_indices)
def lower_gather(task: Lowering, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if same(indices.size, 1) and (indices.is_constant or indices.items is not None):
        (index,) = ints(indices)
        if -size <= index < size:
            picked = data.sliced(axis, index + size if index < 0 else index, 1)
            return task.reshape(picked, task.specs[0].shape)
    shape = (math.prod(data.shape[:axis]), size, math.prod(data.shape[axis + 1 :]))
    table = data.reshaped(shape)
    if table is None or not (same(shape[2], 1) or same(table.strides[2], 1)):
        table = task.reshape(task.dense(data), shape)
    result = task.output()
    task.call(
        "gather",
        [table, task.reshape(task.dense(indices), [indices.size])],
        [result],
        looks_up=True,
    )
    return result


def _tile_shape(input: Spec, repeats: Spec) -> Spec:
    counts = ints(repeats)
    if len(counts) != input.ndim:
        raise ShapeError(f"{len(counts)} repeats do not fit rank {input.ndim}")
    return Spec(input.dtype, [dim * count for dim, count in zip(input.shape, counts, strict=True)])


@operator("Tile", shape=_tile_shape, operands=(1,))
def tile(input: Array, repeats: Array) -> Array:
    """The whole input, repeated along each axis."""
    return np.tile(input, repeats)


@tile.native("any", layouts=ANY_LAYOUT)
def lower_tile(task: Lowering, input: Tensor, repeats: Tensor) -> Tensor:
    shape: list[Dim] = []
    strides: list[Dim] = []
    for count, dim, stride in zip(ints(repeats), input.shape, input.strides, strict=True):
        shape += [count, dim]
        strides += [0, stride]
    return task.reshape(input.view(shape, strides), task.specs[0].shape)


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
    data: Any, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: str = "constant"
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
    task: Lowering,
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
        constant_value = task.constant(np.zeros((), data.dtype))
    filler, result = constant_value.view((), ()), task.output(order=data.order)
    if mode == "constant" and data.size == 0:
        task.copy(filler, result)
        return result
    # Each region spans one more axis in full than the last, whose elements it pads.
    regions = [result]
    for axis, (before, _) in enumerate(margins):
        regions.append(regions[-1].sliced(axis, max(before, 0), data.shape[axis]))
    task.copy(data, regions.pop())
    for axis in reversed(range(data.ndim)):
        region, size = regions.pop(), data.shape[axis]
        before, after = (max(margin, 0) for margin in margins[axis])
        backwards = region.sliced(axis, before + size - 1, before + size, -1)
        for line in (region.sliced(axis, before, size + after), backwards):
            _continue_line(task, line, axis, size, mode, filler)
    return result


def _continue_line(
    task: Lowering, line: Tensor, axis: int, size: Dim, mode: str, filler: Tensor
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
        task.copy(source, line.sliced(axis, done, count))
        done = done + count


def _steps_between(first: Dim, last: Dim, step: Dim) -> Dim:
    if step == 0:
        raise ShapeError("delta must not be 0")
    return max(ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step), 0)


def _range_terms(start: Any, limit: Any, delta: Any) -> tuple[Any, Any, Dim]:
    """The first element, the step and the number of elements."""
    if any(x.size != 1 for x in (start, limit, delta)):
        raise ShapeError("start, limit and delta must have one element each")
    if start.dtype.kind in "iu":
        (first,), (last,), (step,) = ints(start), ints(limit), ints(delta)
        return first, step, _steps_between(first, last, step)
    begin, stride = (float(constant(x).item()) for x in (start, delta))
    length = whole_of(limit) if isinstance(limit, Spec) else None
    if length is not None and begin.is_integer() and stride.is_integer():
        return begin, stride, _steps_between(int(begin), length, int(stride))
    end = float(constant(limit).item())
    if stride == 0 or not math.isfinite((end - begin) / stride):
        raise ShapeError(f"there is no range from {begin} to {end} by {stride}")
    return begin, stride, max(math.ceil((end - begin) / stride), 0)


def _range_shape(start: Spec, limit: Spec, delta: Spec, *, stash_type: int = 1) -> Spec:
    return Spec(start.dtype, [_range_terms(start, limit, delta)[2]])


@operator("Range", shape=_range_shape)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """start, start + delta, and so on while short of `limit`."""
    first, step, count = _range_terms(start, limit, delta)
    is_narrow_float = start.dtype.kind not in "iu" and start.dtype.itemsize < 4
    working = np.dtype(np.float32) if is_narrow_float else start.dtype
    steps = np.arange(int(count)).astype(working)
    return (working.type(first) + steps * working.type(step)).astype(start.dtype)


@range_.native("int64", "int32", "int16", "float32", "float64")
def lower_range(
    task: Lowering, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    result = task.output()
    first, step, _ = _range_terms(*(value and value.spec for value in task.node.inputs))
    task.call("range", [], [result], (first, step))
    return result


_MOST_PICTURE_CHANNELS = 4


def _blocks(input: Any, blocksize: int, mode: str, to_depth: bool) -> tuple[Shape, Shape, Shape]:
    """The shape to split into, the permutation, and the shape to join into."""
    if input.ndim != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ShapeError("needs a rank of 4, a positive blocksize and a mode of DCR or CRD")
    n, c, h, w = input.shape
    b = blocksize
    if (h % b != 0 or w % b != 0) if to_depth else c % (b * b) != 0:
        raise ShapeError(f"{describe(input.shape)} does not divide into blocks of {b}")
    if to_depth:
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return (n, c, h // b, b, w // b, b), order, (n, c * b * b, h // b, w // b)
    depth = c // (b * b)
    if mode == "DCR":
        return (n, b, b, depth, h, w), (0, 3, 4, 1, 5, 2), (n, depth, h * b, w * b)
    return (n, depth, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, depth, h * b, w * b)


def _define_block_shuffle(key: str, to_depth: bool, summary: str) -> None:
    def shape(input: Spec, *, blocksize: int, mode: str = "DCR") -> Spec:
        return Spec(input.dtype, _blocks(input, blocksize, mode, to_depth)[2])

    def reference(input: Array, *, blocksize: int, mode: str = "DCR") -> Array:
        split, order, joined = _blocks(input, blocksize, mode, to_depth)
        return input.reshape(split).transpose(order).reshape(joined)

    def lower_shuffle(
        task: Lowering, input: Tensor, *, blocksize: int, mode: str = "DCR"
    ) -> Tensor:
        split, order, joined = _blocks(input, blocksize, mode, to_depth)
        source = task.reshape(input, split).transposed([int(axis) for axis in order])
        # The few channels of a finished picture are cheaper to write, and to read, as planes.
        is_picture = hint(joined[1]) <= _MOST_PICTURE_CHANNELS
        result = task.output(order=None if is_picture else input.order)
        into = result.reshaped(source.shape)
        if into is None:
            return task.reshape(source, joined)
        task.copy(source, into)
        return result

    reference.__doc__ = summary
    operator(key, shape=shape)(reference).native("any", layouts=ANY_LAYOUT)(lower_shuffle)


_define_block_shuffle("DepthToSpace", False, "Spreads channels over square blocks of pixels.")
_define_block_shuffle("SpaceToDepth", True, "Gathers square blocks of pixels into channels.")
