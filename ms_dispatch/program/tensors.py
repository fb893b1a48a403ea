"""Where a Program keeps its values: buffers, strided views of them, and object slots."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, final

import numpy as np

from ms_dispatch.graph import Constant, Dim, Shape, hint, same
from ms_dispatch.graph.elements import Array


class BufferKind(enum.Enum):
    """Who provides a buffer's memory."""

    ARENA = "arena"
    INPUT = "input"
    OUTPUT = "output"
    #: The next value of a stream's state. The stream has two copies: a step reads one as an input
    #: and writes the other, and its Store swaps them if it succeeds.
    STATE = "state"
    CONSTANT = "constant"
    #: An array of this process that kernels update in every run, such as a random stream's count.
    SHARED = "shared"


class WeightKey(NamedTuple):
    """Names an array in a weight store."""

    #: The number of the constant that it was made from.
    source: int
    #: The steps that made it, with slashes between; none for the constant as it came.
    layout: str = ""
    #: Which of the last step's arrays it is, where that gives several: codes and scales, say.
    part: str = ""

    @property
    def stored_as(self) -> str:
        """The layout that the last step gave the array. A step in brackets is none."""
        steps = self.layout.rstrip("'")
        return "" if steps.endswith(")") else steps.rpartition("/")[2]


@dataclass(eq=False, slots=True)
class Buffer:
    """A run of `size` bytes."""

    kind: BufferKind
    size: Dim
    #: A constant buffer's contents, C-contiguous, while nodes are lowered.
    constant: Constant | None = None
    #: Where those are kept. A finished Program has only this.
    weight: WeightKey | None = None
    #: An arena buffer starts at the highest end among these, rounded up to the alignment.
    below: tuple[Buffer, ...] = ()
    #: An arena buffer that takes over this one's memory, and so starts where it does.
    overwrites: Buffer | None = None


@final
@dataclass(eq=False, slots=True)
class Tensor:
    """A strided view of a buffer, never changed. `strides` and `offset` count elements."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: Dim = 0
    #: The elements as an object array of dims, where they follow from the inputs' shapes.
    items: Array | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether `value` is known. Unlike `value`, this never restores released weights."""
        geometry = (self.offset, *self.shape, *self.strides)
        return self.buffer.constant is not None and all(type(dim) is int for dim in geometry)

    @property
    def value(self) -> Array | None:
        """The elements, where they are constant."""
        if self.buffer.constant is None or not self.is_constant:
            return None
        width = self.dtype.itemsize
        flat = self.buffer.constant.array.reshape(-1).view(self.dtype)
        return np.lib.stride_tricks.as_strided(
            flat[int(self.offset) :],
            [int(dim) for dim in self.shape],
            [int(stride) * width for stride in self.strides],
            writeable=False,
        )

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest in memory; those of no extent keep their place."""
        moving = [
            axis
            for axis in range(self.ndim)
            if not same(self.shape[axis], 1) and not same(self.strides[axis], 0)
        ]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(hint(self.strides[axis]))))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(self.ndim))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements lie without gaps in that axis order, at every size. Default: C."""
        step: Dim = 1
        for axis in reversed(range(len(self.shape)) if order is None else order):
            if not (same(self.strides[axis], step) or same(self.shape[axis], 1)):
                return False
            step = step * self.shape[axis]
        return True

    def view(self, shape: Sequence[Dim], strides: Sequence[Dim], skip: Dim = 0) -> Tensor:
        """Another view of the same buffer, starting `skip` elements further on."""
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def sliced(self, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.view(shape, strides, start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        """The view with stride 0 along every added or stretched axis."""
        added = len(shape) - self.ndim
        kept = [
            0 if same(dim, 1) or dim != wanted else stride
            for dim, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True)
        ]
        return self.view(shape, [0] * added + kept)

    def reinterpreted(self, dtype: np.dtype[Any]) -> Tensor:
        """The same bytes as another type of the same width."""
        return replace(self, dtype=dtype, items=None)

    def reshaped(self, shape: Sequence[Dim]) -> Tensor | None:
        """The same elements in another shape, or None where that takes a copy."""
        if self.is_dense():
            return self.view(shape, dense_strides(shape))
        runs, (run_strides,) = merge_axes(self.shape, [self.strides])
        strides: list[Dim] = [0] * len(shape)
        covered: Dim = 1
        for axis in reversed(range(len(shape))):
            if same(shape[axis], 1):
                continue
            if not runs:
                return None
            strides[axis] = run_strides[-1] * covered
            covered = covered * shape[axis]
            if same(covered, runs[-1]):
                runs, run_strides, covered = runs[:-1], run_strides[:-1], 1
        return None if runs else self.view(shape, strides)


@dataclass(frozen=True, eq=False, slots=True)
class ObjectSlot:
    """A slot for a Python object: a sequence, a map, strings, or an array of unforeseen shape."""

    #: For a constant, the number of the object that the slot holds from the start.
    constant: int | None = None


#: What a task reads or writes. None stands for an optional argument that was left out.
Operand = Tensor | ObjectSlot | None


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes lie in `order`, slowest first. Default: C."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def merge_axes(shape: Sequence[Dim], strides: Sequence[Sequence[Dim]]) -> tuple[Shape, list[Shape]]:
    """Drops axes of size 1, and joins neighbours that every one of `strides` walks as one."""
    merged: list[Dim] = []
    columns: list[list[Dim]] = []
    for axis, dim in enumerate(shape):
        if same(dim, 1):
            continue
        column = [each[axis] for each in strides]
        if merged and all(
            same(outer, inner * dim) for outer, inner in zip(columns[-1], column, strict=True)
        ):
            merged[-1], columns[-1] = merged[-1] * dim, column
        else:
            merged.append(dim)
            columns.append(column)
    return tuple(merged), [tuple(column[i] for column in columns) for i in range(len(strides))]
