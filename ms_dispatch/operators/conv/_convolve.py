"""Restates a convolution of signals, images or volumes as those of images that kernels take."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Dim
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.volumes import has_even_planes, planes, planes_by_tap
from ms_dispatch.lowering.weights import channels_last, packed
from ms_dispatch.lowering.window import WindowAxis, as_image, window_params
from ms_dispatch.operators.conv._layer import Layer, layer_of, runs_down_one_column
from ms_dispatch.operators.conv.tiny_weights import INPUT_LIMIT, without_tiny_weights
from ms_dispatch.program import Tensor

_SWAPPED = (0, 1, 3, 2)

#: Emits the tasks of one algorithm, for a convolution of images.
Emit = Callable[[LoweringContext, "Convolution"], None]


class Convolution(NamedTuple):
    """Signals, images or volumes (N, C, ...), filters (M, C / groups, ...), and the output `y`.

    The channels of `y` and `residual` are adjacent, and `scale` and `bias` are dense.
    """

    x: Tensor
    filters: Tensor
    y: Tensor
    slides: tuple[WindowAxis, ...]
    groups: int
    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    epilogue: Epilogue
    #: Whether `emit_for_large_inputs` will follow the algorithm's tasks.
    is_redone: bool = False

    def emit(self, ctx: LoweringContext, algorithm: Emit) -> None:
        if len(self.slides) == 1:
            self._viewed(as_image, (WindowAxis(1), *self.slides)).emit(ctx, algorithm)
        elif len(self.slides) == 3:
            self._emit_by_planes(ctx, algorithm)
        elif runs_down_one_column(self.x.shape, self.slides):
            self.with_axes_swapped().emit(ctx, algorithm)
        elif restated := without_tiny_weights(ctx, self.filters, self.scale, self.bias):
            algorithm(ctx, self._replace(filters=restated[0], scale=restated[1], is_redone=True))
            self.emit_for_large_inputs(ctx)
        else:
            algorithm(ctx, self)

    @property
    def layer(self) -> Layer:
        return layer_of(self.x.shape, self.slides, self.groups, int(self.filters.shape[0]))

    @property
    def macs(self) -> Dim:
        return self.y.size * prod(self.filters.shape[1:])

    def call(
        self,
        ctx: LoweringContext,
        kernel: str,
        x: Tensor,
        filters: Tensor,
        *more: Tensor,
        extension: str = "",
        params: tuple[Dim, ...] = (),
    ) -> None:
        """Calls a C kernel that takes the arguments of kernels/conv/conv.c, and then these."""
        inputs = [x, filters, self.scale, self.bias, self.residual, *more]
        ctx.call(
            kernel, inputs, [self.y], (*self._params, *params), macs=self.macs, extension=extension
        )

    def panels(self, ctx: LoweringContext) -> Tensor:
        """Each group's filters as "filter_panels"."""
        outputs, *rest = self.filters.shape
        by_group = ctx.reshape(self.filters, (self.groups, outputs // self.groups, *rest))
        return packed(ctx, by_group, "filter_panels")

    def emit_for_large_inputs(self, ctx: LoweringContext) -> None:
        ctx.note("runs only for inputs so large that tiny weights and zeros must stay as they are")
        inputs = [self.x, self.panels(ctx), self.scale, self.bias, self.residual]
        ctx.call("conv_if_large_f32", inputs, [self.y], (*self._params, INPUT_LIMIT))

    def with_axes_swapped(self) -> Convolution:
        return self._viewed(lambda image: image.transposed(_SWAPPED), self.slides[::-1])

    @property
    def _params(self) -> tuple[Dim | float, ...]:
        return *window_params(*self.slides), self.groups, *self.epilogue.params

    def _viewed(
        self, view: Callable[[Tensor], Tensor], slides: tuple[WindowAxis, ...]
    ) -> Convolution:
        return self._replace(
            x=view(self.x),
            filters=view(self.filters),
            y=view(self.y),
            slides=slides,
            residual=self.residual and view(self.residual),
        )

    def _emit_by_planes(self, ctx: LoweringContext, algorithm: Emit) -> None:
        """Each tap along the depth is a convolution of images, added to those before it."""
        depth, filters = self.slides[0], self.filters
        if depth.kernel == 0:  # A phase of ConvTranspose may meet no tap: it gets one of zeros.
            depth = WindowAxis(depth.outputs, before=depth.outputs)
            shape = (*filters.shape[:2], 1, *filters.shape[3:])
            filters = ctx.constant(np.zeros([int(size) for size in shape], np.float32))
        total = self.residual and planes(ctx, self.residual)
        for tap, inputs in enumerate(planes_by_tap(ctx, self.x, depth)):
            is_last, y = tap == depth.kernel - 1, self.y
            if not (is_last and has_even_planes(y)):
                y = ctx.allocate(y.dtype, y.shape, channels_last(5))
            plane = filters.sliced(2, tap, 1)
            self._replace(
                x=planes(ctx, inputs),
                filters=ctx.reshape(plane, (*plane.shape[:2], *plane.shape[3:])),
                y=planes(ctx, y),
                slides=self.slides[1:],
                bias=self.bias if is_last else None,
                residual=total,
                epilogue=self.epilogue if is_last else UNCHANGED,
            ).emit(ctx, algorithm)
            total = planes(ctx, y)
        if y is not self.y:
            ctx.copy(y, self.y)
