"""The coders of loops, branches and checks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ms_dispatch.codegen.jit.arrays import Array, Buffer, Reader, View, scalar
from ms_dispatch.codegen.jit.formulas import expression_of
from ms_dispatch.codegen.jit.hoisting import CountedLoop
from ms_dispatch.codegen.jit.merging import (
    ArrayVariable,
    ScalarVariable,
    Variable,
    assign,
    new_variable,
)
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.trips import Trips
from ms_dispatch.graph import Graph, Node, Value

#: The ops that overwrite their first input where they can.
_OVERWRITING = ("ms_dispatch::Store", "ms_dispatch::Append", "ScatterElements", "ScatterND")
_SCALAR_READS = ("ms_dispatch::Load", "Identity", "Reshape")


@coder("ms_dispatch::Require")
def require(printer: Printer, node: Node, condition: Array) -> Array:
    printer.source.require(Reader(printer.source).read(condition))
    return condition


@coder("Loop", finds_sizes=True)
def loop(
    printer: Printer,
    node: Node,
    limit: Array | None = None,
    condition: Array | None = None,
    *initial: Array,
    body: Graph,
) -> Sequence[Array]:
    source, memory = printer.source, printer.memory
    trip_value, going_value, *carried = body.inputs
    # What has yet to start is held in the frame, so that no variable takes over its memory.
    frame, waiting = memory.frames[-1], [Value() for _ in initial]
    frame.update(zip(waiting, initial, strict=True))
    variables = []
    for value, key in zip(carried, waiting, strict=True):
        variables.append(_start(printer, value, frame.pop(key)))
    going = ScalarVariable(printer.dtype(going_value), source.declare("_Bool", "1"))
    assign(memory, [going], [condition or scalar(going.dtype, "1")])
    trip = source.name("trip")
    count = None if limit is None else printer.integer(node.inputs[0], limit)
    counted = CountedLoop(source, count, trip) if count is not None and not condition else None
    with source.diverted([]) as lines, printer.within(counted):
        numbers = [scalar(printer.dtype(trip_value), trip), scalar(going.dtype, "1")]
        inputs = printer.define(body.inputs, [*numbers, *(x.current(source) for x in variables)])
        goes_on, *results = printer.print_graph(body, inputs)
        if condition:
            assign(memory, [going], [goes_on])
        assign(memory, variables, results)
    lines = counted.with_recurrences_in_variables(lines) if counted else lines
    trips = Trips(trip, count, going.name if condition else None, lines, 4 * len(body.nodes) + 1)
    # Capture carries a flag for a variable whose type changes in the first trip, as a sum's may.
    is_first_special = any(x.spec is not None and x.spec.dtype == bool for x in body.outputs[1:])
    before = counted.lines if counted else []
    trips.print(source, before, is_first_special, _sums_pragma(printer, body, variables))
    return [variable.current(source) for variable in variables]


def _sums_pragma(printer: Printer, body: Graph, variables: Sequence[Variable]) -> str:
    """Lets a loop that does nothing but add up floats split its sums among lanes."""
    reads = Counter((*body.outputs, *(value for node in body.nodes for value in node.reads())))
    sums = {node.outputs[0]: node.inputs for node in body.nodes if node.op == "Add"}
    names = []
    for variable, before, after in zip(variables, body.inputs[2:], body.outputs[1:], strict=True):
        if after.spec is not None and not reads[before] and isinstance(variable, ScalarVariable):
            continue
        is_sum = before in sums.get(after, ()) and reads[before] == reads[after] == 1
        if not (is_sum and isinstance(variable, ScalarVariable) and variable.dtype.char in "fd"):
            return ""
        names.append(variable.name)
    # An array that is computed on the way has one place for all the trips.
    is_scalar = all(
        not printer.types[next(node.writes())].ndim
        and (node.op in _SCALAR_READS or expression_of(printer.types, node))
        for node in body.nodes
    )
    return "" if not (is_scalar and names) else f"#pragma omp simd reduction(+: {', '.join(names)})"


def _start(printer: Printer, value: Value, initial: Array) -> Variable:
    """A carried variable that holds its first value, where that lay already if possible."""
    memory, buffer = printer.memory, None
    if isinstance(initial, View) and initial.is_whole and memory.take_over(initial):
        buffer = initial.buffer
    variable = new_variable(memory, initial.dtype, printer.known_dims(value), buffer)
    assign(memory, [variable], [initial])
    return variable


@coder("If", finds_sizes=True)
def if_(
    printer: Printer, node: Node, condition: Array, *, then_branch: Graph, else_branch: Graph
) -> Sequence[Array]:
    source, memory, frame = printer.source, printer.memory, printer.memory.frames[-1]
    dying = printer.dying
    # A branch can move no value that outlives it, so those go now from what it will overwrite.
    for value in _overwritten(node):
        if value in dying and isinstance(view := frame[value], View):
            memory.evict_readers(view, spared=dying)
    owned = {value: frame.pop(value) for value in dying}
    memory.pin(owned.values())
    dims = [printer.known_dims(value) for value in node.writes()]
    branches: list[tuple[list[str], list[Array]]] = []
    for graph in (then_branch, else_branch):
        with source.diverted([]) as lines, printer.within(None):
            branches.append((lines, printer.print_graph(graph, owned)))
    memory.pin(array for _, results in branches for array in results)
    variables: list[Variable] = []
    for at, value in enumerate(node.writes()):
        taken = {each.buffer for each in variables if isinstance(each, ArrayVariable)}
        buffer = _buffer_to_keep(printer, [results[at] for _, results in branches], taken)
        variables.append(new_variable(memory, printer.dtype(value), dims[at], buffer))
    heads = (f"if ({Reader(source).read(condition)})", "else")
    for head, (lines, results) in zip(heads, branches, strict=True):
        with source.block(head):
            source.emit(*lines)
            assign(memory, variables, results)
    return [variable.current(source) for variable in variables]


def _buffer_to_keep(
    printer: Printer, results: Sequence[Array], taken: set[Buffer]
) -> Buffer | None:
    """That of one branch's result, which then need not be moved."""
    buffers = (x.buffer for x in results if isinstance(x, View) and x.is_whole)
    free = (x for x in buffers if x not in taken and printer.memory.is_free_to_overwrite(x))
    return next(free, None)


def _overwritten(branching: Node) -> Iterator[Value | None]:
    for graph in branching.subgraphs():
        for node in graph.walk():
            if node.op in _OVERWRITING:
                yield node.inputs[0]
            elif node.op == "Loop":
                yield from node.inputs[2:]
