"""What Conv and ConvTranspose ask of their weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim, Spec, describe, hint
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.window import Ints
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor


def check_filters(x: Shaped, w: Shaped, group: int, kernel_shape: Ints) -> None:
    if x.ndim < 3 or w.ndim != x.ndim:
        raise ShapeError(f"{describe(x.shape, w.shape)} are not images and filters of one rank")
    if group < 1 or w.shape[0] % group != 0:
        raise ShapeError(f"filters of {describe(w.shape)} do not split into {group} groups")
    if kernel_shape and tuple(kernel_shape) != tuple(w.shape[2:]):
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the filters are {describe(w.shape)}")


def check_bias(bias: Shaped | None, channels: Dim) -> None:
    if bias is not None and tuple(bias.shape) != (channels,):
        raise ShapeError(f"a bias of {describe(bias.shape)} does not fit {hint(channels)} channels")


def fixed_filters(w: Tensor) -> Tensor:
    """`w` with plain sizes. The choice of kernel rests on them, so a plan serves no others."""
    return w.view([int(size) for size in w.shape], w.strides)


def fused_shape(rule: Callable[..., Spec]) -> Callable[..., Spec]:
    """The shape rule of an op's form with an epilogue."""

    def shape(
        x: Spec, w: Spec, *finishers: Spec | None, epilogue: Epilogue = UNCHANGED, **attributes: Any
    ) -> Spec:
        return rule(x, w, **attributes)

    return shape
