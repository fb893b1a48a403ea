"""A whole segment as the source of a plugin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ms_dispatch.codegen.jit import coders  # noqa: F401
from ms_dispatch.codegen.jit.arrays import Array, Buffer, Storage, View
from ms_dispatch.codegen.jit.call_outs import CallSite, spell_vector
from ms_dispatch.codegen.jit.merging import ArrayVariable, assign
from ms_dispatch.codegen.jit.printer import Printer
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Dim, Node, Value
from ms_dispatch.graph.formulas_c import c_type
from ms_dispatch.graph.traced import Coverage, TracedSegment
from ms_dispatch.program import dense_strides

#: How an argument lies: in C's order, in Fortran's, or with any strides.
Order: TypeAlias = Literal["C", "F", "K"]

_FUNCTION = """\
#include "jit/prelude.h"
{preamble}

JIT_FUNCTION int run_segment({parameters}) {{
  JitSlot *const slots = run->slots;
  const uint8_t *const is_saved = run->is_saved;
  int64_t fuel = FULL_FUEL;
{body}
  return MSD_OK;
}}

static int captured(void *state, MsdCall *call) {{
  JitRun *const run = state;
  return run_segment({arguments});
}}

JIT_PLUGIN(captured)
"""


@dataclass(frozen=True)
class PrintedSegment:
    """The source holds nothing of the function but its arithmetic. See csrc/jit/run.h."""

    source: str
    constants: tuple[Value, ...]
    sites: tuple[CallSite, ...]
    slot_count: int
    #: The arguments in which it overwrites elements that the function leaves alone.
    copied: frozenset[int]


def print_segment(
    segment: TracedSegment, orders: Sequence[Order], is_overridden: Callable[[Node], bool]
) -> PrintedSegment:
    """Prints for arguments in those orders. One that is written to is in C's, and overlaps none."""
    for spec in segment.types.values():
        if spec.dtype.type.__module__ != "numpy" or spec.dtype.char in "gG":
            raise UnsupportedError(f"C has no type for {spec.dtype}")
    printer, graph = Printer(segment, is_overridden), segment.graph
    memory, updated = printer.memory, segment.updated_inputs
    views = [
        _argument(printer, value, position, order, position in updated)
        for position, (value, order) in enumerate(zip(graph.inputs, orders, strict=True))
    ]
    frame = printer.define(graph.inputs, views)
    targets = [
        ArrayVariable(views[position].buffer, printer.dims(graph.inputs[position]))
        for position in updated
    ]
    results = printer.print_graph(graph, frame)
    memory.frames.append({})
    memory.pin(results)
    for position, result in enumerate(results):
        if position not in segment.updates:
            _hand_over(printer, position, result)
    assign(memory, targets, [results[position] for position in segment.updates], is_last=True)
    lines = (f"  {line}" for line in (*memory.declarations, *printer.source.lines))
    # Only on parameters does a compiler heed `restrict`.
    parameters = (f"{c_type(view.dtype)} *restrict {view.buffer.name}" for view in views)
    source = _FUNCTION.format(
        preamble="\n".join(printer.source.preamble),
        parameters=", ".join(["JitRun *run", *parameters]),
        arguments=", ".join(["run", *(f"run->inputs[{at}].data" for at in range(len(views)))]),
        body="\n".join(lines),
    )
    sites = tuple(printer.call_outs.sites)
    copied = frozenset(
        at
        for at, coverage in segment.updates.values()
        if coverage is Coverage.MASKED
        or (coverage is Coverage.STORED and views[at].buffer in memory.refilled)
    )
    return PrintedSegment(source, tuple(printer.constants), sites, len(memory.heap), copied)


def _argument(
    printer: Printer, value: Value, position: int, order: Order, is_updated: bool
) -> View:
    source, spec, array = printer.source, printer.types[value], f"run->inputs[{position}]"
    storage = Storage.UPDATED if is_updated else Storage.BORROWED
    buffer = Buffer(source.name("x"), spec.dtype, storage, position)
    dims: list[Dim] = []
    for axis, dim in enumerate(printer.known_dims(value)):
        if isinstance(dim, int):
            source.require(f"{array}.shape[{axis}] == {dim}")
        dims.append(dim if isinstance(dim, int) else source.let_size(f"{array}.shape[{axis}]"))
    if order != "K":
        axes = range(spec.ndim)
        return View(buffer, tuple(dims), dense_strides(dims, axes if order == "C" else axes[::-1]))
    steps = (f"{array}.strides[{axis}] / {spec.dtype.itemsize}" for axis in range(spec.ndim))
    return View(buffer, tuple(dims), tuple(map(printer.as_dim, steps)))


def _hand_over(printer: Printer, position: int, result: Array) -> None:
    source = printer.source
    data = source.declare("void *", "NULL")
    source.emit(f"TRY(run->output(run, {position}, {spell_vector(result.dims)}, &{data}));")
    buffer = Buffer(source.name("y"), result.dtype, Storage.OUTPUT)
    source.emit(f"{c_type(result.dtype)} *const {buffer.name} = {data};")
    printer.memory.write(View.of(buffer, result.dims), result)
