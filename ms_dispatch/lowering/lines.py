"""Tensors as the (outer, length, inner) that kernels along one axis take."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ms_dispatch.graph import Dim, Shape, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor

#: The precisions of kernels that read any real element.
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
REALS = ("float32", "float64", *INTEGERS, "uint64")

#: A lowering that takes any strides as they are serves all of these eagerly.
ANY_LAYOUT = ("contiguous", "any")


def split_around(shape: Sequence[Dim], first: int, last: int) -> Shape:
    """The sizes before, within and after the axes from `first` to `last` inclusive."""
    return prod(shape[:first]), prod(shape[first : last + 1]), prod(shape[last + 1 :])


def as_lines(ctx: LoweringContext, x: Tensor, first: int, last: int) -> Tensor:
    """`x` split around those axes, with unit stride along the last part that has an extent."""
    shape = split_around(x.shape, first, last)
    lines = x.reshaped(shape)
    fastest = 1 if same(shape[2], 1) else 2
    if lines is None or not same(lines.strides[fastest], 1):
        return ctx.reshape(ctx.dense(x), shape)
    return lines


def dense_lines(ctx: LoweringContext, x: Tensor, order: Sequence[int], axis: int) -> Tensor:
    """`x` without gaps in that axis order, split around one axis."""
    stored, position = ctx.dense(x, order).transposed(order), order.index(axis)
    return ctx.reshape(stored, split_around(stored.shape, position, position))
