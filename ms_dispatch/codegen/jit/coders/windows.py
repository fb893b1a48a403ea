"""The coders that read and write windows of arrays, in place wherever nothing would notice."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ms_dispatch.codegen.jit.arrays import Array, Storage, View, Walk, rearranged, size_of
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import spell_dim
from ms_dispatch.graph import Dim, Node, Shape, Value, same
from ms_dispatch.graph.dims import bounds, structure


def checked_index(printer: Printer, index: Dim, size: Dim) -> Dim:
    """The index counted from the front. The run fails unless it lies within `size`."""
    source = printer.source
    if bounds(index)[1] < 0:
        index = index + size
    elif bounds(index)[0] < 0:
        index = source.as_dim(f"from_front({spell_dim(index)}, {spell_dim(size)})")
    key = ("index", structure(index), structure(size))
    is_inside = isinstance(index, int) and isinstance(size, int) and 0 <= index < size
    if not is_inside and key not in printer.checked:
        printer.checked.add(key)
        source.require(f"is_inside({spell_dim(index)}, {spell_dim(size)})")
    return index


def _walks(
    printer: Printer,
    sizes: Shape,
    dims: Shape,
    values: Sequence[Value | None],
    starts: Sequence[Array],
    steps: Sequence[int],
) -> list[Walk]:
    walks, axes = [], iter(range(len(dims)))
    for size, value, array, step in zip(sizes, values, starts, steps, strict=True):
        start = printer.integer(value, array)
        if step == 0:
            walks.append(Walk(checked_index(printer, start, size)))
            continue
        axis = next(axes)
        walks.append(Walk(start, axis, step))
        if not (step == 1 and same(start, 0) and same(dims[axis], size)):
            numbers = ", ".join(map(spell_dim, (start, dims[axis], step, size)))
            printer.source.require(f"is_slice_inside({numbers})")
    return walks


@coder("ms_dispatch::Load")
def load(
    printer: Printer, node: Node, x: Array, shape: Array, *starts: Array, steps: Sequence[int]
) -> Array:
    dims = printer.dims(node.outputs[0])
    return rearranged(x, dims, _walks(printer, x.dims, dims, node.inputs[2:], starts, steps))


@coder("ms_dispatch::Store")
def store(
    printer: Printer,
    node: Node,
    x: Array,
    content: Array,
    shape: Array,
    *starts: Array,
    steps: Sequence[int],
) -> Array:
    dims = printer.integers(node.inputs[2], shape)
    walks = _walks(printer, x.dims, dims, node.inputs[3:], starts, steps)
    whole = printer.memory.writable(x)
    window = rearranged(whole, dims, walks)
    assert isinstance(window, View)
    printer.memory.write(window, content)
    return whole


@coder("ms_dispatch::Append", finds_sizes=True)
def append(printer: Printer, node: Node, stack: Array, item: Array) -> Array:
    memory, count = printer.memory, stack.dims[0]
    for dim, size in zip(stack.dims[1:], item.dims, strict=True):
        if not same(dim, size):
            is_empty = f"{spell_dim(count)} == 0"
            printer.source.require(f"{is_empty} || {spell_dim(dim)} == {spell_dim(size)}")
    dims = (count + 1, *item.dims)
    can_grow = all(buffer.storage is Storage.HEAP for buffer in stack.buffers)
    if can_grow and isinstance(stack, View) and stack.is_whole and memory.take_over(stack):
        # Growing may move the stack.
        item = memory.copy(item) if stack.buffer in item.buffers else item
        grown = memory.reserve(stack.buffer, dims, kept=size_of(stack))
    else:
        grown = memory.reserve(memory.buffer_for(stack.dtype, None), dims)
        memory.write(View.of(grown.buffer, stack.dims), stack)
    memory.write(View(grown.buffer, item.dims, grown.strides[1:], count * prod(item.dims)), item)
    return grown
