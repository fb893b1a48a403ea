"""The coders of small linear systems, whose loops the compiler then knows the lengths of."""

from __future__ import annotations

from ms_dispatch.codegen.jit.arrays import Array, View
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import spell_dim
from ms_dispatch.graph import Node

_MAX_ROWS = 32
_INCLUDE = '#include "kernels/linalg/factorizations.h"'


def _rows_if_few(a: Array) -> int | None:
    rows = a.dims[-1]
    return (
        rows if a.dtype == "float64" and isinstance(rows, int) and 0 < rows <= _MAX_ROWS else None
    )


def _square_copy(printer: Printer, a: Array) -> View:
    printer.source.define(_INCLUDE)
    printer.source.require_equal(*a.dims[-2:])
    return printer.memory.copy(a)


@coder("ms_dispatch::Solve")
def solve(printer: Printer, node: Node, a: Array, b: Array) -> Array | None:
    if (rows := _rows_if_few(a)) is None:
        return None
    source, factors, x = printer.source, _square_copy(printer, a), printer.memory.copy(b)
    for own, other in zip(a.dims[:-1], b.dims[:-1], strict=True):
        source.require_equal(own, other)
    with source.nest(a.dims[:-2]) as index, source.block():
        lu, columns = factors.pointer(index), spell_dim(b.dims[-1])
        source.emit(f"int64_t pivots[{rows}];", f"double scales[{rows}];")
        source.require(f"lu_factor({lu}, {rows}, pivots, scales)")
        source.emit(f"lu_solve({lu}, {rows}, pivots, {x.pointer(index)}, {columns});")
    return x


@coder("ms_dispatch::Cholesky")
def cholesky(printer: Printer, node: Node, a: Array) -> Array | None:
    if (rows := _rows_if_few(a)) is None:
        return None
    source, factors = printer.source, _square_copy(printer, a)
    with source.nest(a.dims[:-2]) as index, source.block():
        source.emit(f"double column[{rows}];")
        source.require(f"cholesky_factor({factors.pointer(index)}, {rows}, column)")
    return factors
