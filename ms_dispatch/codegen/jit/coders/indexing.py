"""The coders of ops that select by arrays of indices, or by masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ms_dispatch.codegen.jit.arrays import (
    Array,
    Computed,
    Reader,
    View,
    Walk,
    derived,
    rearranged,
    size_of,
)
from ms_dispatch.codegen.jit.coders.windows import checked_index
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import Index, spell_dim, spell_less
from ms_dispatch.graph import Dim, Node, Value
from ms_dispatch.graph.dims import structure


def _checked(printer: Printer, value: Value | None, indices: Array, sizes: Sequence[Dim]) -> Array:
    """Indices that are known to be in range. Several sizes go with the entries of the last axis.

    They are checked now, since not every element of the result may ever be computed.
    """
    source = printer.source
    indices = printer.memory.copy(indices) if indices.cost else indices
    key = ("indices", value, *map(structure, sizes))
    if key not in printer.checked:
        printer.checked[key] = 0
        strays = source.declare("int64_t", "0")
        with source.nest(indices.dims if len(sizes) == 1 else indices.dims[:-1]) as index:
            for at, size in enumerate(map(spell_dim, sizes)):
                element = Reader(source).read(indices, index if len(sizes) == 1 else (*index, at))
                source.emit(f"{strays} |= !is_inside(from_front({element}, {size}), {size});")
        source.require(f"!{strays}")
    return indices


def _position(reader: Reader, indices: Array, index: Index, size: Dim) -> Dim:
    return reader.source.as_dim(f"from_front({reader.read(indices, index)}, {spell_dim(size)})")


def _coordinates(reader: Reader, indices: Array, index: Index, sizes: Sequence[Dim]) -> Index:
    return tuple(_position(reader, indices, (*index, at), size) for at, size in enumerate(sizes))


def _selectable(printer: Printer, x: Array) -> Array:
    """An element may be selected many times."""
    return printer.memory.copy(x) if x.cost else x


@coder("Gather")
def gather(printer: Printer, node: Node, x: Array, indices: Array, *, axis: int = 0) -> Array:
    dims, axis = printer.dims(node.outputs[0]), axis % len(x.dims)
    size, end = x.dims[axis], axis + len(indices.dims)
    if not indices.dims:
        walks = [Walk(0, at) for at in range(len(dims))]
        position = checked_index(printer, printer.integer(node.inputs[1], indices), size)
        return rearranged(x, dims, [*walks[:axis], Walk(position), *walks[axis:]])
    x, indices = _selectable(printer, x), _checked(printer, node.inputs[1], indices, [size])

    def compute(reader: Reader, index: Index) -> str:
        position = _position(reader, indices, index[axis:end], size)
        return reader.read(x, (*index[:axis], position, *index[end:]))

    return derived(
        x.dtype, (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), [x, indices], compute
    )


def _along(printer: Printer, node: Node, x: Array, indices: Array, axis: int) -> tuple[Array, int]:
    """The checked indices of GatherElements or ScatterElements, and the axis from the front."""
    axis %= len(x.dims)
    for at, (dim, size) in enumerate(zip(indices.dims, x.dims, strict=True)):
        if at != axis:
            printer.source.require(f"{spell_dim(dim)} <= {spell_dim(size)}")
    return _checked(printer, node.inputs[1], indices, [x.dims[axis]]), axis


@coder("GatherElements")
def gather_elements(
    printer: Printer, node: Node, x: Array, given: Array, *, axis: int = 0
) -> Array:
    x, (indices, axis) = _selectable(printer, x), _along(printer, node, x, given, axis)

    def compute(reader: Reader, index: Index) -> str:
        position = _position(reader, indices, index, x.dims[axis])
        return reader.read(x, (*index[:axis], position, *index[axis + 1 :]))

    return derived(x.dtype, indices.dims, [x, indices], compute)


@coder("GatherND")
def gather_nd(
    printer: Printer, node: Node, x: Array, indices: Array, *, batch_dims: int = 0
) -> Array | None:
    *outer, count = indices.dims
    if batch_dims or not isinstance(count, int):
        return None
    x, sizes = _selectable(printer, x), x.dims[:count]
    indices = _checked(printer, node.inputs[1], indices, sizes)

    def compute(reader: Reader, index: Index) -> str:
        picked = _coordinates(reader, indices, index[: len(outer)], sizes)
        return reader.read(x, (*picked, *index[len(outer) :]))

    return derived(x.dtype, (*outer, *x.dims[count:]), [x, indices], compute)


def _can_scatter(x: Array, reduction: str) -> bool:
    return reduction == "none" or (reduction == "add" and x.dtype.kind in "iuf" and x.dtype != "f2")


def _apart(printer: Printer, array: Array, target: View) -> Array:
    return printer.memory.copy(array) if target.buffer in array.buffers else array


def _put(printer: Printer, target: View, index: Index, element: str, reduction: str) -> None:
    printer.memory.save(replace(target, dims=(), strides=(), offset=target.address(index)))
    printer.source.emit(f"{target.element(index)} {'+=' if reduction == 'add' else '='} {element};")


@coder("ScatterElements")
def scatter_elements(
    printer: Printer,
    node: Node,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Array | None:
    if not _can_scatter(x, reduction):
        return None
    indices, axis = _along(printer, node, x, indices, axis)
    target, updates = printer.memory.writable(x), printer.memory.broadcast(updates, indices.dims)
    indices, updates = _apart(printer, indices, target), _apart(printer, updates, target)
    with printer.source.nest(indices.dims) as index:
        reader = Reader(printer.source)
        position = _position(reader, indices, index, x.dims[axis])
        place = (*index[:axis], position, *index[axis + 1 :])
        _put(printer, target, place, reader.read(updates, index), reduction)
    return target


@coder("ScatterND")
def scatter_nd(
    printer: Printer,
    node: Node,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    reduction: str = "none",
) -> Array | None:
    *outer, count = indices.dims
    if not isinstance(count, int) or not _can_scatter(x, reduction):
        return None
    indices = _checked(printer, node.inputs[1], indices, x.dims[:count])
    target = printer.memory.writable(x)
    updates = printer.memory.broadcast(updates, (*outer, *x.dims[count:]))
    indices, updates = _apart(printer, indices, target), _apart(printer, updates, target)
    with printer.source.nest(updates.dims) as index:
        reader = Reader(printer.source)
        picked = _coordinates(reader, indices, index[: len(outer)], x.dims[:count])
        place = (*picked, *index[len(outer) :])
        _put(printer, target, place, reader.read(updates, index), reduction)
    return target


@coder("NonZero", finds_sizes=True)
def non_zero(printer: Printer, node: Node, mask: Array) -> Array | None:
    if mask.dtype != bool:
        return None
    source, dtype = printer.source, printer.dtype(node.outputs[0])
    room = printer.memory.allocate(dtype, (len(mask.dims), size_of(mask)))
    # A formula is vectorised only in a loop of its own, and best with wide results.
    if isinstance(mask, Computed) and mask.cost:
        mask = printer.memory.copy(replace(mask, dtype=dtype))
    found = source.declare("int64_t", "0")
    # Every position is written, and only a true one is kept: a branch would be mispredicted.
    with source.nest(mask.dims) as index:
        for axis, position in enumerate(index):
            source.emit(f"{room.element((axis, source.as_dim(found)))} = {spell_dim(position)};")
        source.emit(f"{found} += {Reader(source).read(mask, index)};")
    return replace(room, dims=(len(mask.dims), source.let_size(found)))


@coder("ms_dispatch::SearchSorted")
def search_sorted(
    printer: Printer, node: Node, ordered: Array, keys: Array, *, right: int = 0
) -> Array | None:
    if ordered.dtype.kind not in "iuf" or ordered.dtype == "float16":
        return None
    source, ordered = printer.source, _selectable(printer, ordered)
    places = printer.memory.allocate(printer.dtype(node.outputs[0]), keys.dims)
    source.charge(16 * size_of(keys))
    with source.nest(keys.dims) as index:
        key, first = Reader(source).read(keys, index), source.declare("int64_t", "0")
        length = source.declare("int64_t", spell_dim(size_of(ordered)))
        with source.block(f"for (; {length} > 0; {length} /= 2)"):
            middle = Reader(source).read(ordered, (source.let_size(f"{first} + {length} / 2"),))
            a, b = (key, middle) if right else (middle, key)
            is_less = spell_less(a, b)
            source.emit(f"{first} += {'!' * right}{is_less} ? {length} - {length} / 2 : 0;")
        source.emit(f"{places.element(index)} = {first};")
    return places
