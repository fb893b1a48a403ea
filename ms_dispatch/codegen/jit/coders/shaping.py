"""The coders of ops that rearrange, join and count out elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ms_dispatch.codegen.jit.arrays import (
    Array,
    Computed,
    Reader,
    View,
    derived,
    regrouped,
    scalar,
    size_of,
    transposed,
    vector_of,
)
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import Index, spell_dim
from ms_dispatch.graph import Dim, Node
from ms_dispatch.graph.formulas_c import c_type
from ms_dispatch.graph.traced import SLIDE


@coder("Identity")
def identity(printer: Printer, node: Node, x: Array) -> Array:
    return x


@coder("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(printer: Printer, node: Node, x: Array, *_: object, **__: object) -> Array | None:
    dims = printer.dims(node.outputs[0])
    printer.source.require_equal(size_of(x), prod(dims))
    return regrouped(x, dims) or regrouped(printer.memory.copy(x), dims)


@coder("Transpose")
def transpose(printer: Printer, node: Node, x: Array, *, perm: Sequence[int] = ()) -> Array:
    rank = len(x.dims)
    return transposed(x, [axis % rank for axis in perm or range(rank)[::-1]])


@coder("Expand")
def expand(printer: Printer, node: Node, x: Array, shape: Array) -> Array:
    return printer.memory.broadcast(x, printer.dims(node.outputs[0]))


@coder(SLIDE)
def slide(printer: Printer, node: Node, x: Array, width: Array, *, axis: int) -> Array:
    """No View, as a write to a copy of it could take over memory whose elements overlap."""
    stored = printer.memory.copy(x) if x.cost else x

    def compute(reader: Reader, index: Index) -> str:
        return reader.read(stored, (*index[:axis], sum(index[axis : axis + 2]), *index[axis + 2 :]))

    return Computed(x.dtype, printer.dims(node.outputs[0]), compute, stored.buffers)


@coder("Shape")
def shape(
    printer: Printer, node: Node, x: Array, *, start: int = 0, end: int | None = None
) -> Array:
    return vector_of(x.dims[start:end])


@coder("Size")
def size(printer: Printer, node: Node, x: Array) -> Array:
    name = printer.source.let("int64_t", spell_dim(size_of(x)))
    return scalar(printer.dtype(node.outputs[0]), name)


@coder("Concat")
def concat(printer: Printer, node: Node, *parts: Array, axis: int) -> Array:
    dims = list(parts[0].dims)
    dims[axis] = sum(part.dims[axis] for part in parts)
    whole = printer.memory.allocate(parts[0].dtype, dims)
    start: Dim = 0
    for part in parts:
        dims[axis] = part.dims[axis]
        place = View(whole.buffer, tuple(dims), whole.strides, start * whole.strides[axis])
        printer.memory.write(place, part)
        start = start + part.dims[axis]
    return whole


@coder("Range")
def range_(
    printer: Printer, node: Node, start: Array, limit: Array, delta: Array, **_: object
) -> Array | None:
    if start.dtype.kind != "i" or start.dims or delta.dims:
        return None

    def compute(reader: Reader, index: Index) -> str:
        text = f"{reader.read(start)} + {spell_dim(index[0])} * {reader.read(delta)}"
        return reader.source.let(c_type(start.dtype), text)

    return Computed(start.dtype, printer.dims(node.outputs[0]), compute)


@coder("Trilu")
def trilu(
    printer: Printer, node: Node, x: Array, k: Array | None = None, *, upper: int = 1
) -> Array | None:
    if x.dtype.kind == "c" or (k and k.dims):
        return None

    def compute(reader: Reader, index: Index) -> str:
        diagonal, edge = spell_dim(index[-1] - index[-2]), reader.read(k) if k else 0
        is_kept = f"{diagonal} {'>=' if upper else '<='} {edge}"
        return reader.source.let(c_type(x.dtype), f"{is_kept} ? {reader.read(x, index)} : 0")

    return derived(x.dtype, x.dims, [x], compute)


@coder("ms_dispatch::Parts")
def parts(printer: Printer, node: Node, z: Array) -> Array:
    dtype = printer.dtype(node.outputs[0])

    def compute(reader: Reader, index: Index) -> str:
        text = f"{reader.read(z, index[:-1])}.parts[{spell_dim(index[-1])}]"
        return reader.source.let(c_type(dtype), text)

    return replace(derived(dtype, (*z.dims, 2), [z], compute), cost=z.cost)


@coder("ms_dispatch::Complex")
def complex_(printer: Printer, node: Node, x: Array) -> Array:
    dtype = printer.dtype(node.outputs[0])

    def compute(reader: Reader, index: Index) -> str:
        real, imaginary = (reader.read(x, (*index, part)) for part in (0, 1))
        return reader.source.let(c_type(dtype), f"{{{{{real}, {imaginary}}}}}")

    return derived(dtype, x.dims[:-1], [x], compute)
