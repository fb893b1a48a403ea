"""Picks and calls the kernel for one two-dimensional convolution."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from ms_dispatch import native
from ms_dispatch.graph import Dim, hint, same
from ms_dispatch.operators._epilogue import Epilogue
from ms_dispatch.operators._weights import channels_last, packed, with_adjacent_channels
from ms_dispatch.operators._window import Slide, window_params
from ms_dispatch.operators._winograd import best_scheme, transformed_filters
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.program import Tensor
from ms_dispatch.records import record
from ms_dispatch.storage.builtin import PANEL

_FEWEST_SWEPT_PIXELS = 24
_MOST_SWEPT_INPUTS = 64
_FEW_WEIGHTS = 8192
_LANES = {"avx2": 8, "avx512": 16}
_SHORTEST_SPLIT_RUN = 12
_SWAPPED = (0, 1, 3, 2)
#: The sizes of group that leave at least half of a vector idle, at each level that can permute.
_SMALL_GROUPS = {"avx2": (2, 4), "avx512": (2, 4, 8)}


@record
class Convolution:
    """Images (N, C, H, W) and filters (M, C / groups, H, W), and the output `y` to write.

    The channels of `y` and `residual` are adjacent, and `scale` and `bias` are dense.
    """

    x: Tensor
    filters: Tensor
    y: Tensor
    rows: Slide
    columns: Slide
    groups: int
    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    epilogue: Epilogue

    def emit(self, task: Lowering) -> None:
        outputs, group_inputs = self.filters.shape[:2]
        if same(self.x.shape[3], 1) and same(self.y.shape[3], 1) and not same(self.y.shape[2], 1):
            self._with_axes_swapped().emit(task)
        elif self._is_few_long_filters():
            for channel in range(self.groups):
                self._of_channel(channel).emit(task)
        elif self._has_small_groups(task):
            filters = packed(task, self.filters, "filter_panels")
            self._call(task, "conv_groups_f32", with_adjacent_channels(task, self.x), filters)
        elif self.groups > 1 and group_inputs == 1 and outputs < self.groups * PANEL // 2:
            self._emit_depthwise(task)
        elif self._emit_winograd(task):
            pass
        elif self._is_narrow(task):
            task.note("few filters, with lanes along their depth")
            self._call(task, "conv_narrow_f32", self.x, packed(task, self.filters, "nhwc"))
        elif not self._emit_as_product(task):
            self._call(task, "conv_f32", self.x, self._panels(task))

    @property
    def _macs(self) -> Dim:
        return self.y.size * prod(self.filters.shape[1:])

    def _call(self, task: Lowering, kernel: str, x: Tensor, filters: Tensor, *more: Tensor) -> None:
        inputs = [x, filters, self.scale, self.bias, self.residual, *more]
        params = (*window_params(self.rows, self.columns), self.groups, *self.epilogue.params)
        task.call(kernel, inputs, [self.y], params, macs=self._macs)

    def _panels(self, task: Lowering) -> Tensor:
        outputs, *rest = self.filters.shape
        by_group = task.reshape(self.filters, (self.groups, outputs // self.groups, *rest))
        return packed(task, by_group, "filter_panels")

    def _with_axes_swapped(self) -> Convolution:
        """A signal that runs down one column, laid along a row, where the kernels are fastest."""
        return replace(
            self,
            x=self.x.transposed(_SWAPPED),
            filters=self.filters.transposed(_SWAPPED),
            y=self.y.transposed(_SWAPPED),
            rows=self.columns,
            columns=self.rows,
            residual=self.residual and self.residual.transposed(_SWAPPED),
        )

    def _is_few_long_filters(self) -> bool:
        """Whether a depthwise layer's taps fill a vector better than its channels do."""
        is_depthwise = self.filters.shape[:2] == (self.groups, 1) and self.columns.dilation == 1
        return is_depthwise and 1 < self.groups <= 4 and self.columns.kernel >= 2 * PANEL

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

    def _is_narrow(self, task: Lowering) -> bool:
        """Whether filters leave lanes idle, in a layer that repays arranging them on each run."""
        filters, inputs, _, width = map(int, self.filters.shape)
        outputs, pixels = filters // self.groups, hint(self.y.size) // max(filters, 1)
        run = inputs * (width if self.groups == 1 and self.columns.dilation == 1 else 1)
        is_sparse = self.rows.kernel > 1 and self.rows.dilation * self.columns.dilation > 4
        if is_sparse or run < 2 or pixels <= outputs * (1 if outputs <= 4 else 8):
            return False
        lanes = _LANES.get(task.level.removesuffix("vnni"), 4)
        leaves_half_a_vector = lanes < outputs <= lanes * 3 // 2 and run >= _SHORTEST_SPLIT_RUN
        return outputs <= lanes * 3 // 4 or leaves_half_a_vector

    def _emit_depthwise(self, task: Lowering) -> None:
        x, multiplier = self.x, self.filters.shape[0] // self.groups
        if multiplier > 1:
            batch, channels, *sizes = x.shape
            repeats = x.view(
                (batch, channels, multiplier, *sizes), (*x.strides[:2], 0, *x.strides[2:])
            )
            x = task.allocate(x.dtype, (batch, channels * multiplier, *sizes), channels_last(4))
            task.copy(repeats, task.reshape(x, repeats.shape))
        filters = packed(task, self.filters, "filter_panels")
        self._call(task, "depthwise_f32", with_adjacent_channels(task, x), filters)

    def _suits_sweeps(self) -> bool:
        """Whether there are many pixels, and too few inputs to pay for a product's tiles."""
        outputs, inputs = map(int, self.filters.shape[:2])
        has_many_pixels = hint(self.y.size) >= _FEWEST_SWEPT_PIXELS * outputs
        return has_many_pixels and (
            inputs <= _MOST_SWEPT_INPUTS or inputs * outputs <= _FEW_WEIGHTS
        )

    def _emit_as_product(self, task: Lowering) -> bool:
        """Emits a 1x1 convolution as a matrix product, if its pixels are evenly spaced rows."""
        slides = (self.rows, self.columns)
        if self.groups > 1 or not same(self.x.strides[1], 1) or self._suits_sweeps():
            return False
        for slide, size in zip(slides, self.x.shape[2:], strict=True):
            is_identity = slide.kernel == slide.stride == 1 and same(slide.before, 0)
            if not (is_identity and same(slide.outputs, size)):
                return False
        x, y = _pixel_rows(self.x), _pixel_rows(self.y)
        residual = self.residual and _pixel_rows(self.residual)
        if x is None or y is None or (self.residual and residual is None):
            return False
        panels = self._panels(task)
        inputs = [x, task.reshape(panels, panels.shape[1:]), self.scale, self.bias, residual]
        task.call("gemm_f32", inputs, [y], self.epilogue.params, macs=self._macs)
        return True

    def _emit_winograd(self, task: Lowering) -> bool:
        # An export target has no cache to speak of, and no room for a second form of the weights.
        if self.groups > 1 or not self.filters.is_constant or task.level not in native.levels():
            return False
        outputs, inputs = map(int, self.filters.shape[:2])
        scheme = best_scheme(self.y.shape[0], inputs, outputs, self.rows, self.columns)
        if scheme is None or not same(self.x.strides[1], 1):
            return False
        transform = partial(transformed_filters, scheme=scheme)
        transformed = task.derive(self.filters, scheme, transform)
        task.note(f"Winograd with {scheme.down}x{scheme.across} points")
        self._call(task, "winograd_f32", self.x, self._panels(task), transformed)
        return True


def _pixel_rows(image: Tensor) -> Tensor | None:
    """The matrix with a row for each pixel, where that is a view."""
    batch, channels, height, width = image.shape
    rows = image.transposed(channels_last(4)).reshaped((batch * height * width, channels))
    return rows and rows.view(rows.shape, (rows.strides[0], 1))
