"""The geometry of a sliding window, for convolutions and pools. Its C is conv_window.h."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, ceil_div, describe, hint, maximum, minimum
from ms_dispatch.program import Tensor

Ints = Sequence[int] | None

#: The kernels keep coordinates in 32 bits.
_LARGEST_ATTRIBUTE = 2**30


class WindowAxis(NamedTuple):
    """One axis. Tap t of output o reads input `o * stride - before + t * dilation`."""

    outputs: Dim
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def per_axis(name: str, values: Ints, count: int, least: int) -> tuple[int, ...]:
    """An attribute of `count` integers, none below `least`, which is also their default."""
    if values is None or len(values) == 0:
        return (least,) * count
    if len(values) != count or not all(least <= v < _LARGEST_ATTRIBUTE for v in values):
        raise ShapeError(f"{name} needs {count} sizes of at least {least}, not {tuple(values)}")
    return tuple(map(int, values))


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """The padding before and after. Only SAME_UPPER puts an odd one at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def is_same_padding(auto_pad: str) -> bool:
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ShapeError(f"there is no auto_pad mode {auto_pad!r}")
    return auto_pad.startswith("SAME")


def window_axes_of(
    shape: Sequence[Dim],
    kernel_shape: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    ceil_mode: int = 0,
    may_overhang: bool = False,
) -> tuple[WindowAxis, ...]:
    """How a window moves along each spatial axis of an image of `shape`.

    With `may_overhang`, a window that is less than a stride too long still gives one output.
    """
    rank = len(shape) - 2
    if rank < 1 or len(kernel_shape) != rank:
        raise ShapeError(f"a window of {describe(kernel_shape)} does not fit {describe(shape)}")
    kernels = per_axis("the kernel", [int(size) for size in kernel_shape], rank, 1)
    steps = per_axis("strides", strides, rank, 1)
    gaps = per_axis("dilations", dilations, rank, 1)
    margins = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    result = []
    for axis, size in enumerate(shape[2:]):
        stride, span = steps[axis], (kernels[axis] - 1) * gaps[axis] + 1
        before: Dim = margins[axis]
        after: Dim = margins[rank + axis]
        if is_same_padding(auto_pad):
            outputs = ceil_div(size, stride)
            total = maximum(0, (outputs - 1) * stride + span - size)
            before, after = split_padding(total, auto_pad)
        elif (room := size + before + after - span) >= 0:
            outputs = room // stride + 1
            if ceil_mode:  # A window may end beyond the padding, but not start in it.
                outputs = minimum(ceil_div(room, stride) + 1, ceil_div(size + before, stride))
        elif may_overhang and room > -stride and size > 0:
            outputs = 1
        else:
            raise ShapeError(
                f"a window of {span} is longer than axis {axis + 2}, "
                f"which is {hint(size + before + after)} with its padding"
            )
        result.append(WindowAxis(outputs, kernels[axis], stride, gaps[axis], before, after))
    return tuple(result)


def at_spatial(array: Array, index: Iterable[int | slice]) -> Array:
    """The view that indexes the axes after the leading ones."""
    key: Any = (..., *index)
    view: Array = array[key]
    return view


def each_tap(
    x: Array, slides: Sequence[WindowAxis], filler: Any = 0
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap of the window: its index, and what it reads for every output."""
    widths = [(0, 0), (0, 0)]
    for size, slide in zip(x.shape[2:], slides, strict=True):
        reach = (slide.outputs - 1) * slide.stride + slide.span - slide.before
        widths.append((int(slide.before), max(0, int(reach) - size)))
    padded = np.pad(x, widths, constant_values=filler)
    for index in np.ndindex(*(slide.kernel for slide in slides)):
        box = [
            slice(tap * s.dilation, tap * s.dilation + int(s.outputs) * s.stride, s.stride)
            for tap, s in zip(index, slides, strict=True)
        ]
        yield index, at_spatial(padded, box)


def as_image(tensor: Tensor) -> Tensor:
    """A signal (N, C, L) as an image of one row. An image stays as it is."""
    if tensor.ndim == 4:
        return tensor
    (batch, channels, length), (outer, channel_stride, step) = tensor.shape, tensor.strides
    return tensor.view((batch, channels, 1, length), (outer, channel_stride, length * step, step))


def image_axes(slides: Sequence[WindowAxis]) -> tuple[WindowAxis, WindowAxis]:
    """The last two axes, as rows and columns. A signal has one row, as in `as_image`."""
    return slides[-2] if len(slides) > 1 else WindowAxis(1), slides[-1]


def window_params(rows: WindowAxis, columns: WindowAxis) -> tuple[Dim, ...]:
    """As `read_window` takes them."""
    return tuple(p for s in (rows, columns) for p in (s.kernel, s.stride, s.dilation, s.before))


def likely_size(size: Dim) -> int:
    """A plan is first made for small inputs, so an open size is taken to grow."""
    return size if isinstance(size, int) else 2 * hint(size)


def has_one_or_two_axes(x: Any, *others: Any, **attributes: Any) -> bool:
    """The `when` of kernels for signals and images."""
    return x.ndim in (3, 4)


def has_up_to_three_axes(x: Any, *others: Any, **attributes: Any) -> bool:
    """The `when` of those that take volumes too."""
    return x.ndim in (3, 4, 5)
