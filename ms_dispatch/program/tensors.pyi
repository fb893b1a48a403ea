from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np

from ms_dispatch.graph import Array, Constant, Dim, Shape
from ms_dispatch.program.memory import BufferKind, WeightKey

@final
@dataclass(eq=False)
class Buffer:
    kind: BufferKind
    size: Dim
    constant: Constant | None = None
    weight: WeightKey | None = None
    below: tuple[Buffer, ...] = ()
    overwrites: Buffer | None = None

@final
@dataclass(frozen=True, eq=False)
class Tensor:
    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: Dim = 0
    items: Array | None = None
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> Dim: ...
    @property
    def is_constant(self) -> bool: ...
    @property
    def value(self) -> Array | None: ...
    @property
    def moving_axes(self) -> list[int]: ...
    @property
    def order(self) -> tuple[int, ...]: ...
    def is_dense(self, order: Sequence[int] | None = None) -> bool: ...
    def view(self, shape: Sequence[Dim], strides: Sequence[Dim], skip: Dim = 0) -> Tensor: ...
    def transposed(self, axes: Sequence[int]) -> Tensor: ...
    def sliced(self, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Tensor: ...
    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor: ...
    def reinterpreted(self, dtype: np.dtype[Any]) -> Tensor: ...
    def reshaped(self, shape: Sequence[Dim]) -> Tensor | None: ...

@dataclass(frozen=True, eq=False)
class ObjectSlot:
    constant: int | None = None

Operand: TypeAlias = Tensor | ObjectSlot | None

def allocate(
    dtype: np.dtype[Any], shape: Sequence[Dim], order: Sequence[int] | None = None
) -> Tensor: ...
def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape: ...
def lie_alike(a: Tensor, b: Tensor) -> bool: ...
def merge_alike(
    tensors: Sequence[Tensor], order: Sequence[int], keeps_last_axis: bool
) -> tuple[Tensor, ...]: ...
def merge_axes(
    shape: Sequence[Dim], strides: Sequence[Sequence[Dim]]
) -> tuple[Shape, list[Shape]]: ...
