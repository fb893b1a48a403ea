"""The coders of sums, products, extremes and their positions, and of running totals."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ms_dispatch.codegen.jit.arrays import (
    Array,
    DType,
    Reader,
    View,
    derived,
    regrouped,
    scalar,
    transposed,
)
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import Index, Source, spell_dim
from ms_dispatch.graph import Dim, Node, Shape, hint, same
from ms_dispatch.graph.formulas import Term, variable
from ms_dispatch.graph.formulas_c import c_type, spell_literal, spell_value

#: The primitive that combines two elements, and OpenMP's name for it.
_STEPS = {
    "ReduceSum": ("add", "+"),
    "ReduceMean": ("add", "+"),
    "ReduceProd": ("multiply", "*"),
    "ReduceMax": ("maximum", "max"),
    "ReduceMin": ("minimum", "min"),
}
_SEARCHED_BLOCK = 64
_FLOAT64 = np.dtype(np.float64)


def _has_arithmetic(x: Array) -> bool:
    return x.dtype.kind in "biuf" and x.dtype != np.float16


def _identity(primitive: str, dtype: DType) -> str:
    if primitive in ("add", "multiply"):
        return "0" if primitive == "add" else "1"
    if dtype.kind == "f":
        return "-INFINITY" if primitive == "maximum" else "INFINITY"
    if dtype.kind == "b":
        return "0" if primitive == "maximum" else "1"
    limits = np.iinfo(dtype.name)
    return spell_literal(dtype.type(limits.min if primitive == "maximum" else limits.max))


def _combined(primitive: str, dtype: DType, total: str, element: str) -> str:
    return spell_value(Term(primitive, dtype, (variable(dtype),) * 2), [total, element])


def _runs_along(x: Array, axes: Sequence[int]) -> bool:
    """Whether neighbouring elements go into one result, as opposed to neighbouring results."""
    long = [axis for axis, dim in enumerate(x.dims) if not same(dim, 1)]
    if isinstance(x, View):
        long = [axis for axis in long if same(x.strides[axis], 1)] or long
    return not long or long[-1] in axes


def _kept_first(x: Array, axes: Sequence[int]) -> tuple[Array, Shape, Shape]:
    """The array with the reduced axes last; the kept dims; the reduced ones."""
    kept = [axis for axis in range(len(x.dims)) if axis not in axes]
    moved = transposed(x, [*kept, *axes])
    return moved, moved.dims[: len(kept)], moved.dims[len(kept) :]


def _shaped(printer: Printer, node: Node, result: Array) -> Array | None:
    dims = printer.dims(node.outputs[0])
    return regrouped(result, dims) or regrouped(printer.memory.copy(result), dims)


@coder(*_STEPS)
def reduce(
    printer: Printer,
    node: Node,
    x: Array,
    given: Array | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array | None:
    listed = printer.constant(node.inputs[1]) if given else np.arange(len(x.dims))
    is_mean = node.op == "ReduceMean"
    if listed is None or not listed.size or not _has_arithmetic(x):
        return None
    if is_mean and x.dtype.kind != "f":
        return None
    axes = sorted(int(axis) % len(x.dims) for axis in listed.flat)
    moved, kept, reduced = _kept_first(x, axes)
    source, primitive = printer.source, _STEPS[node.op][0]
    totals = printer.memory.allocate(x.dtype, kept)
    if _runs_along(x, axes):
        with source.nest(kept) as outer:
            total = _total(source, node.op, moved, outer)
            source.emit(f"{totals.element(outer)} = {total};")
    else:
        printer.memory.write(totals, scalar(x.dtype, _identity(primitive, x.dtype)))
        with source.independent_nest(x.dims) as index:
            reader, outer = Reader(source), tuple(i for at, i in enumerate(index) if at not in axes)
            names = reader.read(totals, outer), reader.read(x, index)
            source.emit(f"{totals.element(outer)} = {_combined(primitive, x.dtype, *names)};")

    def mean(reader: Reader, index: Index) -> str:
        quotient = f"{reader.read(totals, index)} / (double){spell_dim(prod(reduced))}"
        return reader.source.let(c_type(x.dtype), quotient)

    return _shaped(printer, node, derived(x.dtype, kept, [totals], mean) if is_mean else totals)


def _total(source: Source, op: str, x: Array, outer: Index) -> str:
    """Reduces the axes after `outer`. The compiler may split a sum or an extreme among lanes."""
    primitive, symbol = _STEPS[op]
    is_float, is_extreme = x.dtype.kind == "f", symbol in ("max", "min")
    # Summed as doubles, floats are at least as accurate as NumPy's sums in pairs.
    dtype = _FLOAT64 if is_float and primitive == "add" else x.dtype
    total, has_nan = source.declare(c_type(dtype), _identity(primitive, dtype)), ""
    pragma = f"#pragma omp simd reduction({symbol}: {total})" if is_float and symbol != "*" else ""
    if is_float and is_extreme:
        has_nan = source.declare(f"int{8 * dtype.itemsize}_t", "0")
        pragma += f" reduction(|: {has_nan})"
    with source.nest(x.dims[len(outer) :], pragma) as inner:
        element = Reader(source).read(x, (*outer, *inner))
        if has_nan:
            is_better = f"{element} {'>' if symbol == 'max' else '<'} {total}"
            source.emit(f"{total} = {is_better} ? {element} : {total};")
            source.emit(f"{has_nan} |= {element} != {element};")
        else:
            source.emit(f"{total} = {_combined(primitive, dtype, total, element)};")
    return f"{has_nan} ? NAN : {total}" if has_nan else total


@coder("ArgMax", "ArgMin")
def arg_extreme(
    printer: Printer,
    node: Node,
    x: Array,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Array | None:
    if select_last_index or not _has_arithmetic(x):
        return None
    source, memory, axis = printer.source, printer.memory, axis % len(x.dims)
    moved, kept, (length,) = _kept_first(x, [axis])
    source.require(f"{spell_dim(length)} > 0")
    positions = memory.allocate(printer.dtype(node.outputs[0]), kept)
    worst = _identity("maximum" if node.op == "ArgMax" else "minimum", x.dtype)

    def beats(element: str, best: str) -> str:
        """The first NaN beats all."""
        return f"!({element} {'<=' if node.op == 'ArgMax' else '>='} {best}) & ({best} == {best})"

    if _runs_along(x, [axis]) and hint(length) > _SEARCHED_BLOCK:
        lines = memory.copy(moved) if moved.cost else moved
        with source.nest(kept) as outer:
            extreme = _total(source, node.op.replace("Arg", "Reduce"), lines, outer)
            position = _first_place(source, lines, outer, source.let(c_type(x.dtype), extreme))
            source.emit(f"{positions.element(outer)} = {position};")
        return _shaped(printer, node, positions)
    if _runs_along(x, [axis]):
        with source.nest(kept) as outer:
            best, position = source.declare(c_type(x.dtype), worst), source.declare("int64_t", "0")
            with source.nest([length]) as (at,):
                element = Reader(source).read(moved, (*outer, at))
                with source.block(f"if ({beats(element, best)})"):
                    source.emit(f"{best} = {element};", f"{position} = {spell_dim(at)};")
            source.emit(f"{positions.element(outer)} = {position};")
        return _shaped(printer, node, positions)
    bests = memory.allocate(x.dtype, kept)
    memory.write(bests, scalar(x.dtype, worst))
    memory.write(positions, scalar(positions.dtype, "0"))
    with source.independent_nest(x.dims) as index:
        reader, outer = Reader(source), (*index[:axis], *index[axis + 1 :])
        element, best = reader.read(x, index), reader.read(bests, outer)
        position, wins = reader.read(positions, outer), source.let("_Bool", beats(element, best))
        source.emit(f"{bests.element(outer)} = {wins} ? {element} : {best};")
        source.emit(f"{positions.element(outer)} = {wins} ? {spell_dim(index[axis])} : {position};")
    return _shaped(printer, node, positions)


def _first_place(source: Source, x: Array, outer: Index, wanted: str) -> str:
    """Where a line first has that element or a NaN. Whole blocks are dismissed by vectors."""
    place, length = source.declare("int64_t", "0"), spell_dim(x.dims[-1])

    def is_found(offset: Dim) -> str:
        element = Reader(source).read(x, (*outer, source.as_dim(place, 0) + offset))
        return f"({element} == {wanted}) | ({element} != {element})"

    with source.block(
        f"for (; {place} + {_SEARCHED_BLOCK} < {length}; {place} += {_SEARCHED_BLOCK})"
    ):
        found = source.declare(f"int{8 * x.dtype.itemsize}_t", "0")
        with source.nest([_SEARCHED_BLOCK], f"#pragma omp simd reduction(|: {found})") as (at,):
            source.emit(f"{found} |= {is_found(at)};")
        source.emit(f"if ({found}) break;")
    with source.block(f"for (; {place} + 1 < {length}; {place}++)"):
        source.emit(f"if ({is_found(0)}) break;")
    return place


@coder("CumSum", "CumProd")
def cumulative(
    printer: Printer, node: Node, x: Array, given: Array, *, exclusive: int = 0, reverse: int = 0
) -> Array | None:
    listed = printer.constant(node.inputs[1])
    if listed is None or exclusive or reverse or not _has_arithmetic(x):
        return None
    source, axis = printer.source, int(listed.item()) % len(x.dims)
    primitive = "add" if node.op == "CumSum" else "multiply"
    result = printer.memory.allocate(x.dtype, x.dims)
    (moved, kept, length), (target, *_) = _kept_first(x, [axis]), _kept_first(result, [axis])
    assert isinstance(target, View)
    with source.nest(kept) as outer:
        # Adding to -0 changes nothing, whereas adding to 0 would change the sign of a first -0.
        total = source.declare(c_type(x.dtype), "-0.0" if primitive == "add" else "1")
        with source.nest(length) as inner:
            element = Reader(source).read(moved, (*outer, *inner))
            source.emit(f"{total} = {_combined(primitive, x.dtype, total, element)};")
            source.emit(f"{target.element((*outer, *inner))} = {total};")
    return result
