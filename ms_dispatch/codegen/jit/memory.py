"""Where arrays are kept, who may overwrite them, and the statements that do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TypeAlias

from ms_dispatch.codegen.jit.arrays import (
    Array,
    Buffer,
    DType,
    Reader,
    Storage,
    View,
    Walk,
    rearranged,
    size_of,
)
from ms_dispatch.codegen.jit.source import Index, Source, spell_dim
from ms_dispatch.graph import Dim, Expr, Shape, Value, hint, same, same_shape
from ms_dispatch.graph.dims import bounds
from ms_dispatch.graph.formulas_c import c_type

#: The values of one graph that will yet be read.
Frame: TypeAlias = dict[Value, Array]

#: A thread's stack may be small.
_MAX_STACK_BYTES, _MAX_STACK_ARRAY_BYTES = 48 << 10, 8 << 10
_LINE_BYTES = 64
#: In elements.
_MIN_STENCIL_ROW = 16
_OWN = (Storage.STACK, Storage.HEAP, Storage.UPDATED)


class Memory:
    """A buffer is reused once no value in a frame reads it, and no node under way has pinned it."""

    def __init__(self, source: Source) -> None:
        self.source = source
        #: From the outermost graph to the one being printed.
        self.frames: list[Frame] = []
        self.declarations: list[str] = []
        self.heap: list[Buffer] = []
        #: The buffers that a whole array is moved into, whichever of its elements have changed.
        self.refilled: set[Buffer] = set()
        #: With the number of elements in each.
        self._stack: dict[Buffer, int] = {}
        self._pinned: list[set[Buffer]] = [set()]

    @contextlib.contextmanager
    def pinning(self) -> Iterator[None]:
        """What is allocated or pinned within the block is not reused until its end."""
        self._pinned.append(set())
        try:
            yield
        finally:
            self._pinned.pop()

    def pin(self, arrays: Iterable[Array]) -> None:
        self._pinned[-1].update(*(array.buffers for array in arrays))

    def is_free_to_overwrite(self, buffer: Buffer) -> bool:
        return buffer.storage in _OWN and buffer not in self._in_use()

    def buffer_for(self, dtype: DType, size: Dim | None) -> Buffer:
        """An unused buffer. One on the heap, which a `size` of None asks for, needs `reserve`."""
        taken = self._in_use().union(*self._pinned)
        buffer = self._on_stack(dtype, size, taken) if isinstance(size, int) else None
        buffer = buffer or self._on_heap(dtype, taken)
        self._pinned[-1].add(buffer)
        return buffer

    def reserve(self, buffer: Buffer, dims: Sequence[Dim], kept: Dim = 0) -> View:
        """Makes room for a dense array. Only the first `kept` elements stay as they are."""
        if buffer.storage is Storage.HEAP:
            itemsize, slot = buffer.dtype.itemsize, f"slots[{buffer.position}]"
            size = functools.reduce(
                "bytes_times({}, {})".format, map(spell_dim, dims), str(itemsize)
            )
            self.source.emit(
                f"TRY(reserve(run, &{slot}, {size}, {spell_dim(kept * itemsize)}));",
                f"{buffer.name} = {slot}.data;",
            )
        return View.of(buffer, dims)

    def allocate(self, dtype: DType, dims: Sequence[Dim]) -> View:
        return self.reserve(self.buffer_for(dtype, prod(dims)), dims)

    def copy(self, array: Array) -> View:
        view = self.allocate(array.dtype, array.dims)
        self.write(view, array)
        return view

    def stored(self, array: Array) -> View:
        return array if isinstance(array, View) else self.copy(array)

    def dense(self, array: Array) -> View:
        return array if isinstance(array, View) and array.is_dense else self.copy(array)

    def broadcast(self, array: Array, dims: Shape) -> Array:
        """The array in that shape. What would be computed over and over is stored first."""
        if same_shape(array.dims, dims):
            return array
        walks = []
        for axis, dim in enumerate(array.dims, len(dims) - len(array.dims)):
            walks.append(Walk(0, None if same(dim, 1) else axis))
            if not same(dim, 1):
                self.source.require_equal(dim, dims[axis])
        walked = {walk.axis for walk in walks}
        repeats = any(axis not in walked and not same(dim, 1) for axis, dim in enumerate(dims))
        return rearranged(self.copy(array) if repeats and array.cost else array, dims, walks)

    def writable(self, array: Array) -> View:
        """The array in memory that nothing else will read: its own if possible, or else a copy."""
        if isinstance(array, View) and not array.repeats_elements and self.take_over(array):
            return array
        return self.copy(array)

    def take_over(self, view: View) -> bool:
        """Whether its buffer may be overwritten, once any small readers have been copied out."""
        return self.evict_readers(view) and self.is_free_to_overwrite(view.buffer)

    def evict_readers(self, view: View, spared: Iterable[Value] = ()) -> bool:
        """Copies out the other values in its buffer, if that is less than to copy the view."""
        frame, kept = self.frames[-1], set(spared)
        readers = [v for v, x in frame.items() if view.buffer in x.buffers and v not in kept]
        copied = sum(hint(size_of(frame[value])) for value in readers if not frame[value].cost)
        if view.buffer.storage not in _OWN or (readers and copied >= hint(size_of(view))):
            return False
        for value in readers:
            frame[value] = self.copy(frame[value])
        return True

    def write(self, target: View, content: Array, can_fail_later: bool = True) -> None:
        """Overwrites the target with what the content, which may read it, held before."""
        content = self.broadcast(content, target.dims)
        if isinstance(content, View) and _is_same_place(content, target):
            return
        with self.source.diverted([]) as lines:
            at, reader = self._move(target, content)
        read = (address for buffer, address in reader.addresses if buffer is target.buffer)
        distances = [address - target.address(at) for address in read]
        is_direct = all(_is_harmless(distance, target) for distance in distances)
        if not is_direct and not _is_stencil(distances, target):
            self.write(target, self.copy(content), can_fail_later)
            return
        if can_fail_later:
            self.save(target)
        if is_direct:
            self.source.emit(*lines)
        else:
            self._write_a_row_behind(target, content)

    def _write_a_row_behind(self, target: View, content: Array) -> None:
        """Each row waits until the next is computed. That needs room for two, not for all."""
        source, (rows, *dims) = self.source, target.dims
        # Both start on a cache line, so that no vector of theirs lies across two.
        line, size = max(1, _LINE_BYTES // target.dtype.itemsize), prod(dims)
        if isinstance(size, Expr):
            pitch: Dim = source.let_size(f"({spell_dim(size)} + {line - 1}) / {line} * {line}")
        else:
            pitch = size + -size % line
        buffer = self.allocate(target.dtype, (2, pitch)).buffer
        waiting = View(buffer, (2, *dims), (pitch, *View.of(buffer, dims).strides))
        with source.nest([rows + 1]) as (row,):
            with source.block(f"if ({spell_dim(row)} < {spell_dim(rows)})"):
                newer = _row_of(waiting, source.let_size(f"{spell_dim(row)} & 1"))
                self._move(newer, _row_of(content, row))
            with source.block(f"if ({spell_dim(row)} > 0)"):
                older = _row_of(waiting, source.let_size(f"~{spell_dim(row)} & 1"))
                self._move(_row_of(target, row - 1), older)

    def _move(self, target: Array, content: Array) -> tuple[Index, Reader]:
        """Prints one loop nest. Gives its index, and what has read the content there."""
        assert isinstance(target, View)
        reader = Reader(self.source)
        with self.source.independent_nest(target.dims) as index:
            self.source.emit(f"{target.element(index)} = {reader.read(content, index)};")
        return index, reader

    def save(self, view: View) -> None:
        """Has the run note what a part of an argument holds, before that is overwritten."""
        if view.buffer.storage is not Storage.UPDATED:
            return
        outer = len(view.dims)
        run_length: Dim = 1
        while outer and (
            same(view.dims[outer - 1], 1) or same(view.strides[outer - 1], run_length)
        ):
            outer -= 1
            run_length *= view.dims[outer]
        position, count = view.buffer.position, spell_dim(run_length)
        head = f"if (!is_saved[{position}])"
        with self.source.block(head), self.source.nest(view.dims[:outer]) as index:
            first = spell_dim(view.address(index))
            self.source.emit(f"TRY(save(run, {position}, {first}, {count}));")

    def swap(self, a: Buffer, b: Buffer) -> None:
        """Exchanges the memory of two buffers on the heap."""
        self.source.emit(f"swap_slots(&slots[{a.position}], &slots[{b.position}]);")
        self.source.emit(*(f"{each.name} = slots[{each.position}].data;" for each in (a, b)))

    def _in_use(self) -> set[Buffer]:
        return {each for frame in self.frames for x in frame.values() for each in x.buffers}

    def _on_stack(self, dtype: DType, size: int, taken: set[Buffer]) -> Buffer | None:
        for buffer, room in self._stack.items():
            if room == size and buffer.dtype == dtype and buffer not in taken:
                return buffer
        used = sum(room * buffer.dtype.itemsize for buffer, room in self._stack.items())
        if size * dtype.itemsize > min(_MAX_STACK_ARRAY_BYTES, _MAX_STACK_BYTES - used):
            return None
        buffer = Buffer(self.source.name("a"), dtype, Storage.STACK)
        self._stack[buffer] = size
        self.declarations.append(f"{c_type(dtype)} {buffer.name}[{max(size, 1)}] JIT_ALIGNED;")
        return buffer

    def _on_heap(self, dtype: DType, taken: set[Buffer]) -> Buffer:
        for buffer in self.heap:
            if buffer.dtype == dtype and buffer not in taken:
                return buffer
        self.heap.append(Buffer(self.source.name("h"), dtype, Storage.HEAP, len(self.heap)))
        self.declarations.append(f"{c_type(dtype)} *{self.heap[-1].name} = NULL;")
        return self.heap[-1]


def _is_same_place(a: View, b: View) -> bool:
    steps = zip(a.dims, a.strides, b.strides, strict=True)
    is_aligned = all(same(dim, 1) or same(left, right) for dim, left, right in steps)
    return a.buffer is b.buffer and same(a.offset, b.offset) and is_aligned


def _is_harmless(distance: Dim, target: View) -> bool:
    """Whether reading this far from the element being written meets no other that is written."""
    reaches = [(dim - 1) * stride for dim, stride in zip(target.dims, target.strides, strict=True)]
    if same(distance, 0) or same(size_of(target), 1):
        return True
    if any(isinstance(each, Expr) for each in (distance, *reaches)):
        return False
    return abs(distance) > sum(map(abs, reaches))


def _is_stencil(distances: Sequence[Dim], target: View) -> bool:
    """Whether the target has long rows in rising order, and no read reaches two rows back."""
    if len(target.dims) < 2 or hint(prod(target.dims[1:])) < _MIN_STENCIL_ROW:
        return False
    pitch, *strides = target.strides
    reach = sum((dim - 1) * stride for dim, stride in zip(target.dims[1:], strides, strict=True))
    gaps = (distance + 2 * pitch - reach - 1 for distance in distances)
    margins = (*strides, pitch - reach - 1, *gaps)
    return all(bounds(margin)[0] >= 0 for margin in margins)


def _row_of(array: Array, row: Dim) -> Array:
    dims = array.dims[1:]
    return rearranged(array, dims, [Walk(row), *(Walk(0, axis) for axis in range(len(dims)))])
