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
    source, key = printer.source, ("index", structure(index), structure(size))
    if key in printer.checked:
        return printer.checked[key]
    if bounds(index)[1] < 0:
        index = index + size
    elif bounds(index)[0] < 0:
        name = source.declare("int64_t", spell_dim(index))
        source.emit(f"WRAP_OR_RETURN({name}, {spell_dim(size)});")
        printer.checked[key] = source.let_size(name)
        return printer.checked[key]
    is_inside = isinstance(index, int) and isinstance(size, int) and 0 <= index < size
    if not (is_inside or (printer.counted and printer.counted.check_index(index, size))):
        source.require(f"is_inside({spell_dim(index)}, {spell_dim(size)})")
    printer.checked[key] = index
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
    if printer.counted and not dims:
        printer.counted.written.append(window)
    is_saved = not dims and _save_before_loop(printer, window, walks, x.dims)
    printer.memory.write(window, content, can_fail_later=not is_saved)
    return whole


def _save_before_loop(printer: Printer, element: View, walks: Sequence[Walk], sizes: Shape) -> bool:
    """Has the run note at once the row of an argument that the trips write element by element."""
    loop = printer.counted
    if loop is None or element.buffer.storage is not Storage.UPDATED:
        return False
    places = loop.progression(element.offset)
    if places is None or abs(places.step) > 1:
        return False
    if not all(loop.check_index(x.start, size) for x, size in zip(walks, sizes, strict=True)):
        return False
    low, high = (places.first, places.last)[:: places.step or 1]
    with printer.source.diverted(loop.lines):
        printer.memory.save(View(element.buffer, (high - low + 1,), (1,), low))
    return True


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
