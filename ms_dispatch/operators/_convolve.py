"""Picks and calls the kernels for one convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from ms_dispatch import native
from ms_dispatch.graph import Dim, hint, same
from ms_dispatch.operators._epilogue import UNCHANGED, Epilogue
from ms_dispatch.operators._tiny_weights import INPUT_LIMIT, without_tiny_weights
from ms_dispatch.operators._volumes import has_even_planes, planes, planes_by_tap
from ms_dispatch.operators._weights import channels_last, packed, with_adjacent_channels
from ms_dispatch.operators._window import Slide, as_image, window_params
from ms_dispatch.operators._winograd import best_scheme, input_levels, transformed_filters
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.program import Tensor
from ms_dispatch.records import record
from ms_dispatch.storage.builtin import PANEL

_SWAPPED = (0, 1, 3, 2)
#: The floats in a vector, at the levels that have more than four.
_LANES = {"avx2": 8, "avx512": 16}
#: The sizes of group that leave at least half of a vector idle, at each level that can permute.
_SMALL_GROUPS = {"avx2": (2, 4), "avx512": (2, 4, 8)}
#: The pixels in a tile of the depthwise kernel, for filters other than 3x3.
_STRIP = 8
#: Over fewer consecutive inputs, adding up lanes costs more than half an idle vector.
_SHORTEST_SPLIT_RUN = 12
#: A 1x1 convolution is swept where it has so many pixels, and so few inputs or weights.
_FEWEST_SWEPT_PIXELS = 24
_MOST_SWEPT_INPUTS = 64
_MOST_SWEPT_WEIGHTS = 8192


@record
class Convolution:
    """Signals, images or volumes (N, C, ...), filters (M, C / groups, ...), and the output `y`.

    The channels of `y` and `residual` are adjacent, and `scale` and `bias` are dense.
    """

    x: Tensor
    filters: Tensor
    y: Tensor
    slides: tuple[Slide, ...]
    groups: int
    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    epilogue: Epilogue

    def emit(self, task: Lowering) -> None:
        if len(self.slides) == 1:
            self._as_one_row().emit(task)
        elif len(self.slides) == 3:
            self._emit_by_planes(task)
        elif self._runs_down_one_column() or self._is_tall_depthwise():
            self._with_axes_swapped().emit(task)
        elif self._is_few_long_filters():
            for channel in range(self.groups):
                self._of_channel(channel).emit(task)
        elif restated := without_tiny_weights(task, self.filters, self.scale, self.bias):
            replace(self, filters=restated[0], scale=restated[1])._emit_images(task)
            self._emit_for_large_inputs(task)
        else:
            self._emit_images(task)

    def _emit_images(self, task: Lowering) -> None:
        if self._has_small_groups(task):
            filters = packed(task, self.filters, "filter_panels")
            self._call(task, "conv_groups_f32", with_adjacent_channels(task, self.x), filters)
        elif self._is_depthwise():
            self._emit_depthwise(task)
        elif not (self._emit_winograd(task) or self._emit_narrow(task) or self._emit_product(task)):
            self._call(task, "conv_f32", self.x, self._panels(task))

    @property
    def _macs(self) -> Dim:
        return self.y.size * prod(self.filters.shape[1:])

    @property
    def _likely_pixels(self) -> int:
        return hint(self.y.shape[0] * prod(self.y.shape[2:]))

    def _call(self, task: Lowering, kernel: str, x: Tensor, filters: Tensor, *more: Tensor) -> None:
        inputs = [x, filters, self.scale, self.bias, self.residual, *more]
        params = (*window_params(*self.slides), self.groups, *self.epilogue.params)
        task.call(kernel, inputs, [self.y], params, macs=self._macs)

    def _emit_for_large_inputs(self, task: Lowering) -> None:
        task.note("runs only for inputs so large that the tiny weights must stay as they are")
        inputs = [self.x, self._panels(task), self.scale, self.bias, self.residual]
        params = (*window_params(*self.slides), self.groups, *self.epilogue.params, INPUT_LIMIT)
        task.call("conv_if_large_f32", inputs, [self.y], params)

    def _panels(self, task: Lowering) -> Tensor:
        outputs, *rest = self.filters.shape
        by_group = task.reshape(self.filters, (self.groups, outputs // self.groups, *rest))
        return packed(task, by_group, "filter_panels")

    def _viewed(self, view: Callable[[Tensor], Tensor], slides: tuple[Slide, ...]) -> Convolution:
        return replace(
            self,
            x=view(self.x),
            filters=view(self.filters),
            y=view(self.y),
            slides=slides,
            residual=self.residual and view(self.residual),
        )

    def _as_one_row(self) -> Convolution:
        return self._viewed(as_image, (Slide(1), *self.slides))

    def _runs_down_one_column(self) -> bool:
        return (
            same(self.x.shape[3], 1) and same(self.y.shape[3], 1) and not same(self.y.shape[2], 1)
        )

    def _is_tall_depthwise(self) -> bool:
        height, width = self.y.shape[2:]
        has_strips = self._is_depthwise() and self.filters.shape[2:] != (3, 3)
        is_fixed = isinstance(height, int) and isinstance(width, int)
        return is_fixed and has_strips and width < _STRIP <= height // 2

    def _with_axes_swapped(self) -> Convolution:
        """The same, with its long axis along the rows, where the kernels are fastest."""
        return self._viewed(lambda image: image.transposed(_SWAPPED), self.slides[::-1])

    def _emit_by_planes(self, task: Lowering) -> None:
        """Each tap along the depth is a convolution of images, added to those before it."""
        depth, filters = self.slides[0], self.filters
        if depth.kernel == 0:  # A phase of ConvTranspose may meet no tap: it gets one of zeros.
            depth = Slide(depth.outputs, before=depth.outputs)
            shape = (*filters.shape[:2], 1, *filters.shape[3:])
            filters = task.constant(np.zeros([int(size) for size in shape], np.float32))
        total = self.residual and planes(task, self.residual)
        for tap, inputs in enumerate(planes_by_tap(task, self.x, depth)):
            is_last, y = tap == depth.kernel - 1, self.y
            if not (is_last and has_even_planes(y)):
                y = task.allocate(y.dtype, y.shape, channels_last(5))
            plane = filters.sliced(2, tap, 1)
            replace(
                self,
                x=planes(task, inputs),
                filters=task.reshape(plane, (*plane.shape[:2], *plane.shape[3:])),
                y=planes(task, y),
                slides=self.slides[1:],
                bias=self.bias if is_last else None,
                residual=total,
                epilogue=self.epilogue if is_last else UNCHANGED,
            ).emit(task)
            total = planes(task, y)
        if y is not self.y:
            task.copy(y, self.y)

    def _is_few_long_filters(self) -> bool:
        """Whether a depthwise layer's taps fill a vector better than its channels do."""
        columns = self.slides[1]
        is_depthwise = self.filters.shape[:2] == (self.groups, 1) and columns.dilation == 1
        return is_depthwise and 1 < self.groups <= 4 and columns.kernel >= 2 * PANEL

    def _of_channel(self, channel: int) -> Convolution:
        """One channel of a depthwise layer, as a convolution of its own."""
        return replace(
            self,
            x=self.x.sliced(1, channel, 1),
            filters=self.filters.sliced(0, channel, 1),
            y=self.y.sliced(1, channel, 1),
            groups=1,
            scale=self.scale and self.scale.sliced(0, channel, 1),
            bias=self.bias and self.bias.sliced(0, channel, 1),
            residual=self.residual and self.residual.sliced(1, channel, 1),
        )

    def _has_small_groups(self, task: Lowering) -> bool:
        """Whether several groups, each of as many inputs as outputs, fit one vector."""
        outputs, size = self.filters.shape[:2]
        sizes = _SMALL_GROUPS.get(task.level.removesuffix("vnni"), ())
        return self.groups > 1 and outputs == self.groups * size and size in sizes

    def _is_depthwise(self) -> bool:
        """With many filters for each channel, a layer is better off as groups."""
        outputs, group_inputs = self.filters.shape[:2]
        return self.groups > 1 and group_inputs == 1 and outputs < self.groups * PANEL // 2

    def _emit_depthwise(self, task: Lowering) -> None:
        x, multiplier = self.x, self.filters.shape[0] // self.groups
        if multiplier > 1:
            batch, channels, *sizes = x.shape
            repeats = x.view(
                (batch, channels, multiplier, *sizes), (*x.strides[:2], 0, *x.strides[2:])
            )
            x = task.allocate(x.dtype, (batch, channels * multiplier, *sizes), channels_last(4))
            with task.converting("repeats each channel of the input"):
                task.copy(repeats, task.reshape(x, repeats.shape))
        filters = packed(task, self.filters, "filter_panels")
        self._call(task, "depthwise_f32", with_adjacent_channels(task, x), filters)

    def _emit_winograd(self, task: Lowering) -> bool:
        """Emits Winograd's method, if it wins."""
        # An export target has no cache to speak of, and no room for a second form of the weights.
        if self.groups > 1 or not self.filters.is_constant or task.level not in native.levels():
            return False
        outputs, inputs = map(int, self.filters.shape[:2])
        scheme = best_scheme(self.y.shape[0], inputs, outputs, *self.slides)
        if scheme is None:
            return False
        levels = task.derive(self.filters, "Winograd's levels", input_levels)
        if levels.size == 0:
            return False
        x = with_adjacent_channels(task, self.x)
        transform = partial(transformed_filters, scheme=scheme)
        transformed = task.derive(self.filters, scheme, transform)
        task.note(f"Winograd with {scheme.down}x{scheme.across} points")
        self._call(task, "winograd_f32", x, self._panels(task), transformed, levels)
        return True

    def _emit_narrow(self, task: Lowering) -> bool:
        """Emits the kernel for few filters, if there are the pixels to repay arranging them."""
        (rows, columns), lanes = self.slides, _LANES.get(task.level.removesuffix("vnni"), 4)
        filters, inputs, _, width = map(int, self.filters.shape)
        outputs = filters // self.groups
        run = inputs * (width if self.groups == 1 and columns.dilation == 1 else 1)
        fills_better = (outputs <= lanes * 3 // 4 and run > 1) or (
            lanes < outputs <= lanes * 3 // 2 and run >= _SHORTEST_SPLIT_RUN
        )
        # That kernel stages any padding, which for a very dilated window is mostly wasted.
        is_sparse = rows.kernel > 1 and rows.dilation * columns.dilation > 4
        fewest_pixels = outputs + 1 if outputs <= 4 else 8 * outputs
        if not fills_better or is_sparse or self._likely_pixels < fewest_pixels:
            return False
        task.note("few filters, with lanes along their depth")
        self._call(task, "conv_narrow_f32", self.x, packed(task, self.filters, "nhwc"))
        return True

    def _emit_product(self, task: Lowering) -> bool:
        """Emits a deep 1x1 convolution as a matrix product, if its pixels are evenly spaced."""
        outputs, inputs = map(int, self.filters.shape[:2])
        is_shallow = inputs <= _MOST_SWEPT_INPUTS or inputs * outputs <= _MOST_SWEPT_WEIGHTS
        if is_shallow and self._likely_pixels >= _FEWEST_SWEPT_PIXELS:
            return False
        if self.groups > 1 or not is_pixelwise(self.slides, self.x.shape):
            return False
        y, residual = _pixel_rows(self.y), self.residual and _pixel_rows(self.residual)
        if y is None or (self.residual and residual is None):
            return False
        x = _pixel_rows(with_adjacent_channels(task, self.x))
        if x is None:
            return False
        panels = self._panels(task)
        operands = [x, task.reshape(panels, panels.shape[1:]), self.scale, self.bias, residual]
        task.call("gemm_f32", operands, [y], self.epilogue.params, macs=self._macs)
        return True


def is_pixelwise(slides: Sequence[Slide], shape: Sequence[Dim]) -> bool:
    """Whether each output reads its own pixel of an input of that shape, and no other."""
    return all(
        slide.kernel == slide.stride == 1 and same(slide.before, 0) and same(slide.outputs, size)
        for slide, size in zip(slides, shape[2:], strict=True)
    )


def _pixel_rows(image: Tensor) -> Tensor | None:
    """The matrix with a row for each pixel, where that is a view."""
    batch, channels, height, width = image.shape
    rows = image.transposed(channels_last(4)).reshaped((batch * height * width, channels))
    return rows and rows.view(rows.shape, (rows.strides[0], 1))
