"""Sorts of short lines, which are done before a call of a kernel would have begun."""

from __future__ import annotations

from dataclasses import replace

from ms_dispatch.codegen.jit.arrays import Array, Reader, View
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import spell_dim, spell_less
from ms_dispatch.graph import Node, same_shape
from ms_dispatch.graph.formulas_c import c_type

#: Up to this length, comparing every pair with no branch beats sorting.
_MAX_RANKED = 32


@coder("TopK")
def top_k(
    printer: Printer, node: Node, x: Array, count: Array, *, axis: int = -1, largest: int = 1
) -> list[View] | None:
    """For a whole line in rising order, as capture spells a sort."""
    types = [printer.types[value] for value in node.writes()]
    is_whole = same_shape(types[0].shape, printer.types[next(node.reads())].shape)
    if largest or len(types) < 2 or not is_whole or x.dtype.kind not in "iuf" or x.dtype == "f2":
        return None
    source, memory, axis = printer.source, printer.memory, axis % len(x.dims)
    length = x.dims[axis]
    if isinstance(length, int) and length > _MAX_RANKED:
        return None
    x, results = memory.stored(x), [memory.allocate(spec.dtype, x.dims) for spec in types]
    with source.block(f"if ({spell_dim(length)} <= {_MAX_RANKED})"):
        _place_by_rank(printer, x, axis, *results)
    if not isinstance(length, int):
        with source.block("else"):
            for result, found in zip(results, printer.call_out(node, [x, count]), strict=True):
                memory.write(result, replace(found, dims=x.dims))
    return results


def _place_by_rank(printer: Printer, x: View, axis: int, values: View, places: View) -> None:
    """Equals keep their order, and NaNs come last."""
    source = printer.source

    with source.nest(x.dims) as index:
        own = source.let(c_type(x.dtype), Reader(source).read(x, index))
        rank, place = source.declare("int64_t", "0"), spell_dim(index[axis])
        with source.nest([x.dims[axis]]) as (at,):
            other = Reader(source).read(x, (*index[:axis], at, *index[axis + 1 :]))
            is_earlier = f"({spell_dim(at)} < {place}) & !{spell_less(own, other)}"
            source.emit(f"{rank} += {spell_less(other, own)} | ({is_earlier});")
        target = (*index[:axis], source.as_dim(rank), *index[axis + 1 :])
        source.emit(f"{values.element(target)} = {own};", f"{places.element(target)} = {place};")
