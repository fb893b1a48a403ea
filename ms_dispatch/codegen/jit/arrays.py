"""Arrays as the printer holds them: views of memory, and elements that are computed when read."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from ms_dispatch.codegen.jit.source import Index, Source, spell_dim
from ms_dispatch.graph import Dim, Shape, same, same_shape
from ms_dispatch.graph.dims import structure
from ms_dispatch.graph.formulas_c import c_type
from ms_dispatch.program import dense_strides

DType: TypeAlias = np.dtype[np.generic]


class Storage(enum.Enum):
    STACK = enum.auto()
    HEAP = enum.auto()
    #: An argument that the function writes to.
    UPDATED = enum.auto()
    #: Any other argument, a constant, or the result of a node that was called out to.
    BORROWED = enum.auto()
    OUTPUT = enum.auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that a C pointer or array names."""

    name: str
    dtype: DType
    storage: Storage
    #: The slot of one on the heap, or the position of an argument.
    position: int = 0


@dataclass(frozen=True, eq=False)
class View:
    buffer: Buffer
    dims: Shape
    #: These two count elements.
    strides: Shape
    offset: Dim = 0

    @classmethod
    def of(cls, buffer: Buffer, dims: Sequence[Dim]) -> View:
        return cls(buffer, tuple(dims), dense_strides(dims))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def buffers(self) -> frozenset[Buffer]:
        return frozenset((self.buffer,))

    @property
    def cost(self) -> int:
        return 0

    @property
    def is_dense(self) -> bool:
        axes = zip(self.dims, self.strides, dense_strides(self.dims), strict=True)
        return all(same(dim, 1) or same(stride, dense) for dim, stride, dense in axes)

    @property
    def is_whole(self) -> bool:
        """Whether it is dense from its buffer's start on."""
        return same(self.offset, 0) and self.is_dense

    @property
    def repeats_elements(self) -> bool:
        axes = zip(self.dims, self.strides, strict=True)
        return any(same(stride, 0) and not same(dim, 1) for dim, stride in axes)

    def address(self, index: Index) -> Dim:
        steps = (at * stride for at, stride in zip(index, self.strides, strict=False))
        return sum(steps, self.offset)

    def element(self, index: Index) -> str:
        return f"{self.buffer.name}[{spell_dim(self.address(index))}]"

    def pointer(self, index: Index = ()) -> str:
        return f"{self.buffer.name} + {spell_dim(self.address(index))}"


@dataclass(frozen=True, eq=False)
class Computed:
    """An array that has no memory. Whatever reads an element prints its arithmetic."""

    dtype: DType
    dims: Shape
    #: Gives the name or literal that holds an element.
    compute: Callable[[Reader, Index], str]
    buffers: frozenset[Buffer] = frozenset()
    #: The operations for one element. With none, it is as cheap to compute again as to load.
    cost: int = 0


Array: TypeAlias = View | Computed


def scalar(dtype: DType, text: str) -> Computed:
    return Computed(dtype, (), lambda reader, index: text)


def vector_of(dims: Sequence[Dim]) -> Computed:
    """The dims as the elements of an int64 vector."""
    texts = [spell_dim(dim) for dim in dims]

    def compute(reader: Reader, index: Index) -> str:
        (at,) = index
        table = f"(int64_t[]){{{', '.join(texts) or 0}}}[{spell_dim(at)}]"
        return reader.source.let("int64_t", texts[at] if isinstance(at, int) else table)

    return Computed(np.dtype(np.int64), (len(dims),), compute)


def derived(
    dtype: DType, dims: Shape, operands: Iterable[Array], compute: Callable[[Reader, Index], str]
) -> Computed:
    """An array that is one operation away from its operands."""
    distinct = set(operands)
    buffers = frozenset[Buffer]().union(*(x.buffers for x in distinct))
    return Computed(dtype, dims, compute, buffers, 1 + sum(x.cost for x in distinct))


def size_of(array: Array) -> Dim:
    return prod(array.dims)


class Reader:
    """Prints the reads of one block of statements, each once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        #: Where it has read from.
        self.addresses: list[tuple[Buffer, Dim]] = []
        self._names: dict[Hashable, str] = {}

    def read(self, array: Array, index: Index = ()) -> str:
        key = (array, *map(structure, index))
        if key not in self._names:
            if isinstance(array, View):
                self._names[key] = self._load(array, index)
            else:
                self._names[key] = array.compute(self, index)
        return self._names[key]

    def _load(self, view: View, index: Index) -> str:
        self.addresses.append((view.buffer, view.address(index)))
        # NumPy takes any byte but zero for a truth, and so does the conversion.
        kind = "_Bool" if view.dtype.kind == "b" else c_type(view.dtype)
        return self.source.let(kind, view.element(index))


class Walk(NamedTuple):
    """How one axis of an array is read: from `start`, by `step` along an axis of the result."""

    start: Dim
    axis: int | None = None
    step: int = 1


def rearranged(array: Array, dims: Sequence[Dim], walks: Sequence[Walk]) -> Array:
    """Any slicing, transposing and broadcasting. There is a Walk for each axis of the array."""
    if isinstance(array, View):
        strides: list[Dim] = [0] * len(dims)
        for walk, stride in zip(walks, array.strides, strict=True):
            if walk.axis is not None:
                strides[walk.axis] += stride * walk.step
        offset = array.address(tuple(walk.start for walk in walks))
        return View(array.buffer, tuple(dims), tuple(strides), offset)

    def compute(reader: Reader, index: Index) -> str:
        inner = (start if at is None else start + index[at] * step for start, at, step in walks)
        return reader.read(array, tuple(inner))

    return replace(array, dims=tuple(dims), compute=compute)


def transposed(array: Array, order: Sequence[int]) -> Array:
    walks = [Walk(0, order.index(axis)) for axis in range(len(order))]
    return rearranged(array, [array.dims[axis] for axis in order], walks)


def regrouped(array: Array, dims: Shape) -> Array | None:
    """The array in another shape, unless that takes a copy."""
    if isinstance(array, View) and array.is_dense:
        return View(array.buffer, dims, dense_strides(dims), array.offset)
    axes = [axis for axis, dim in enumerate(dims) if not same(dim, 1)]
    own = tuple(dim for dim in array.dims if not same(dim, 1))
    if not same_shape(own, tuple(dims[axis] for axis in axes)):
        return None
    targets = iter(axes)
    walks = [Walk(0, None if same(dim, 1) else next(targets)) for dim in array.dims]
    return rearranged(array, dims, walks)
