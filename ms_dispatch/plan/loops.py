"""Plans Loop.

A body whose carried values keep their shapes becomes tasks between two jumps. Any other is a
Program of its own, which the same jumps call on each trip.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ms_dispatch.errors import Error, ModelError, UnsupportedError
from ms_dispatch.graph import (
    Declaration,
    Dim,
    Graph,
    Node,
    NodeOrigin,
    Spec,
    Value,
    constant_of,
    constant_spec,
)
from ms_dispatch.graph.spec import checked
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import ints
from ms_dispatch.operators.objects.control import Stacking
from ms_dispatch.plan.control_flow import ModelSpecializer, SubgraphPlanner
from ms_dispatch.plan.lower import Emitter
from ms_dispatch.plan.segment import Segment
from ms_dispatch.plan.shape_values import spec_of_dims
from ms_dispatch.plan.subgraphs import (
    Body,
    ControlKernel,
    plain,
    require_single,
    type_body,
)
from ms_dispatch.program import NativeCall, ObjectSlot, Operand, Task, Tensor
from ms_dispatch.program.inputs import NeedsRealInputs
from ms_dispatch.program.tasks import Append, Label

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)
_MAX_UNROLLED = 256


@dataclass(frozen=True, slots=True)
class _Loop:
    """The parts of a Loop node whose inputs are typed."""

    node: Node
    graph: Graph
    limit: Value | None
    condition: Value | None
    initial: Sequence[Value]
    #: How each scan output is put together. Only a Scan asks for more than the default.
    stackings: Sequence[Stacking]

    @classmethod
    def of(cls, node: Node) -> _Loop:
        (limit, condition), initial = [*node.inputs, None, None][:2], node.inputs[2:]
        graph, present = node.attributes.get("body"), [value for value in initial if value]
        if not isinstance(graph, Graph) or len(present) < len(initial):
            raise ModelError("it needs a body, and a value for each carried input")
        scanned = len(graph.outputs) - 1 - len(initial)
        if len(graph.inputs) != 2 + len(initial) or scanned < 0:
            raise ModelError(
                f"it carries {len(initial)} values, which does not fit a body of "
                f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
            )
        for value, dtype, role in ((limit, _INT64, "trip count"), (condition, _BOOL, "condition")):
            if value is not None:
                require_single(value.spec, dtype, role)
        stackings = node.attributes.get("stackings") or [Stacking()] * scanned
        return cls(node, graph, limit, condition, present, stackings)

    def shape_of_input(self, position: int) -> tuple[int, ...]:
        """The trip number and the condition are scalars, unless the body declares vectors."""
        declared = self.graph.inputs[position].declared
        return (1,) if declared and declared.shape and len(declared.shape) == 1 else ()

    def truth(self) -> Value:
        """The body's condition input, which is true on every trip that is made."""
        return Value(
            self.graph.inputs[1].name, constant_spec(np.ones(self.shape_of_input(1), bool))
        )


def specialize(specializer: ModelSpecializer, node: Node) -> tuple[Value, ...]:
    specializer.await_unforeseen(node)
    loop = _Loop.of(node)
    body = _type_first_trip(specializer, loop)
    carried = [plain(value.spec) for value in loop.initial]
    if body is not None:
        going, *results = body.specs
        following, items = results[: len(carried)], results[len(carried) :]
        if going and all(items) and following == carried:
            require_single(going, _BOOL, "body's condition")
            return _InlineLoop(specializer.planner, loop, body).specialize(specializer)
    unrolled = _unrolled(specializer, loop) if specializer.picker.is_for_export else None
    return unrolled or _CallingLoop(specializer.planner, loop).specialize(specializer, body)


def _unrolled(specializer: ModelSpecializer, loop: _Loop) -> tuple[Value, ...] | None:
    """The results of a few trips, each with sizes of its own. C has no other way to run those."""
    limit = loop.limit and constant_of(loop.limit.spec)
    is_counted = loop.condition is None or _is_true(loop.condition)
    is_plain = all(each == Stacking() for each in loop.stackings)
    if not (limit and is_counted and is_plain and (trips := limit.array.item()) <= _MAX_UNROLLED):
        return None
    marks, typed = (len(specializer.nodes), len(specializer.pending)), dict(specializer.typed)
    carried, count, rows = list(loop.initial), len(loop.initial), []
    late, is_whole = set(specializer.late), trips > 0 or not loop.stackings
    for trip in range(trips):
        number = specializer.constant(np.full(loop.shape_of_input(0), trip, _INT64))
        going, *results = specializer.inline(loop.graph, [number, loop.truth(), *carried])
        is_whole = _is_true(going) and len(specializer.pending) == marks[1]
        if not is_whole:
            break
        carried = results[:count]
        rows.append([specializer.add("Unsqueeze", item, [0]) for item in results[count:]])
    if is_whole:
        return *carried, *(specializer.add("Concat", *x, axis=0) for x in zip(*rows, strict=True))
    del specializer.nodes[marks[0] :], specializer.pending[marks[1] :]
    specializer.typed, specializer.late = typed, late
    return None


def _type_first_trip(specializer: ModelSpecializer, loop: _Loop) -> Body | None:
    """None where that takes run-time values. An error is left to a trip that is really made."""
    trip = Value(loop.graph.inputs[0].name, Spec(_INT64, loop.shape_of_input(0)))
    carried = [Value(value.name, plain(value.spec)) for value in loop.initial]
    try:
        return type_body(specializer, loop.graph, [trip, loop.truth(), *carried])
    except NeedsRealInputs:
        raise
    except Error as error:
        if isinstance(error, UnsupportedError) and specializer.planner.is_strict:
            raise
        return None


def _is_true(value: Value) -> bool:
    constant = constant_of(value.spec)
    return bool(constant and constant.array.all())


class _LoopKernel(ControlKernel):
    """The counter and the jumps around a body."""

    name = "loop"

    def __init__(self, planner: SubgraphPlanner, loop: _Loop) -> None:
        super().__init__(planner)
        self.loop = loop

    def lower(
        self, ctx: LoweringContext, limit: Operand, condition: Operand, *others: Operand
    ) -> tuple[Operand, ...]:
        emit, count = Emitter(self.planner.snapshot, ctx), len(self.loop.initial)
        initial, captured = others[:count], others[count:]
        counter, going = ctx.allocate(_INT64, ()), ctx.allocate(_BOOL, ())
        carried = self.allocate_carried(ctx, initial)
        before_first, wanted = np.array(-1, _INT64), condition or ctx.constant(np.array(True))
        starts = [ctx.constant(before_first), wanted, *map(emit.dense, initial)]
        emit("assign", "starts the loop", starts, [counter, going, *carried])
        self.before(emit)

        head, body, end = Label("loop"), Label("trip"), Label("end_loop")
        start, goes_on = len(ctx.builder.tasks), ctx.allocate(_BOOL, ())
        emit("label_set", "starts a trip", label=head)
        emit("next_trip", "counts the trip", [counter, limit, going], [counter, goes_on])
        emit("label_switch", "makes the trip or leaves", [goes_on], labels=[end, body])
        emit("label_set", "starts the body", label=body)
        trip = counter.broadcast_to(self.loop.shape_of_input(0))
        with ctx.builder.branch():
            self.make_trip(emit, ctx.dense(trip), going, carried, captured)
        emit("label_goto", "goes on to the next trip", label=head)
        emit("label_set", "ends the loop", label=end)
        ctx.builder.tasks[start:] = _with_copies_hoisted(ctx.builder.tasks[start:])
        return (*carried, *self.after(emit))

    def allocate_carried(self, ctx: LoweringContext, initial: Sequence[Operand]) -> list[Operand]:
        raise NotImplementedError

    def before(self, emit: Emitter) -> None:
        """Makes room for the scan outputs."""
        raise NotImplementedError

    def make_trip(
        self,
        emit: Emitter,
        trip: Tensor,
        going: Tensor,
        carried: Sequence[Operand],
        captured: Sequence[Operand],
    ) -> None:
        """Emits the body, which updates `going`, `carried` and the scan outputs."""
        raise NotImplementedError

    def after(self, emit: Emitter) -> list[Operand]:
        """Gives the scan outputs."""
        raise NotImplementedError


class _InlineLoop(_LoopKernel):
    """Scan outputs go to tables where the number of trips is known, and else to scan buffers."""

    def __init__(self, planner: SubgraphPlanner, loop: _Loop, body: Body) -> None:
        super().__init__(planner, loop)
        self._body = body
        self._items = [spec for spec in body.specs[1 + len(loop.initial) :] if spec]
        self._trips = self._count_trips() if self._items else None
        self._tables: list[Tensor] = []
        self._scan_buffers: list[tuple[Append, Operand]] = []

    def _count_trips(self) -> Dim | None:
        loop = self.loop
        starts = loop.condition is None or _is_true(loop.condition)
        if loop.limit is None or not starts or not _is_true(self._body.outputs[0]):
            return None
        return max(ints(loop.limit.spec)[0], 0)

    def specialize(self, specializer: ModelSpecializer) -> tuple[Value, ...]:
        loop, body, count = self.loop, self._body, len(self.loop.initial)
        specs = body.specs[1 : 1 + count]
        for item, stacking in zip(self._items, loop.stackings, strict=True):
            shape = None if self._trips is None else stacking.shape(self._trips, item.shape)
            specs.append(None if shape is None else checked(Spec(item.dtype, shape)))
        unforeseen = [spec is None for spec in specs]
        inputs = [loop.limit, loop.condition, *loop.initial, *body.captured]
        return self.emit_node(specializer, loop.node, inputs, specs, unforeseen)

    def allocate_carried(self, ctx: LoweringContext, initial: Sequence[Operand]) -> list[Operand]:
        return [ctx.output(at) if ctx.specs[at] else ObjectSlot() for at in range(len(initial))]

    def before(self, emit: Emitter) -> None:
        if self._trips is not None:
            shapes = [(item.dtype, (self._trips, *item.shape)) for item in self._items]
            self._tables = [emit.ctx.allocate(dtype, shape) for dtype, shape in shapes]

    def make_trip(
        self,
        emit: Emitter,
        trip: Tensor,
        going: Tensor,
        carried: Sequence[Operand],
        captured: Sequence[Operand],
    ) -> None:
        outputs = self.inline(emit, self._body, [trip, None, *carried, *captured])
        results = [emit.dense(output) for output in outputs]
        updated = 1 + len(carried)
        for position, item in enumerate(results[updated:]):
            if self._tables:
                emit("memcpy", "stores a scan output", [item, trip], [self._tables[position]])
            else:
                self._scan_buffers.append((Append(), item))
                emit("memcpy", "appends to a scan output", [item], pile=self._scan_buffers[-1][0])
        first = 1 if _is_true(self._body.outputs[0]) else 0
        targets = [going, *carried][first:]
        emit("assign", "carries values to the next trip", results[first:updated], targets)

    def after(self, emit: Emitter) -> list[Operand]:
        if self._tables:
            return [*map(_arranged, self._tables, self.loop.stackings)]
        object_slots: list[Operand] = [ObjectSlot() for _ in self._scan_buffers]
        for (pile, item), object_slot in zip(self._scan_buffers, object_slots, strict=True):
            emit("memcpy", "gathers a scan output", [item], [object_slot], pile=pile)
        return object_slots


def _arranged(table: Tensor, stacking: Stacking) -> Tensor:
    trips = table.shape[0]
    if stacking.reverse and trips > 0:
        table = table.sliced(0, trips - 1, trips, -1)
    return table.transposed(stacking.shape(0, range(1, table.ndim)))


class _CallingLoop(_LoopKernel):
    """Carried values are object slots, and each scan output a list until the end."""

    def specialize(self, specializer: ModelSpecializer, first: Body | None) -> tuple[Value, ...]:
        loop, graph = self.loop, self.loop.graph
        going = Value(graph.outputs[0].name)
        scalar = Value(spec=constant_spec(np.zeros(0, _INT64)))
        reshape = Node("Reshape", [graph.outputs[0], scalar], [going], origin=NodeOrigin.SYNTHETIC)
        reshape.names = loop.node.names
        nodes, outputs = [*graph.nodes, reshape], [going, *graph.outputs[1:]]
        outer = Segment.reading(specializer, graph.captures, nodes, outputs)
        trip, condition, *carried = graph.inputs
        self._segment = replace(
            outer,
            graph=replace(outer.graph, inputs=[trip, *carried, *outer.graph.inputs]),
            shapes=[loop.shape_of_input(0), *[None] * len(carried), *outer.shapes],
            constants={**outer.constants, condition: loop.truth()},
        )
        self._lists = [ObjectSlot() for _ in loop.stackings]
        typed = first.specs if first else [None] * len(graph.outputs)
        items = list(zip(graph.outputs, typed, strict=True))[1 + len(carried) :]
        self._empties = [_without_items(value.declared, spec) for value, spec in items]
        captured = map(specializer.lookup, outer.graph.inputs)
        inputs, count = [loop.limit, loop.condition, *loop.initial, *captured], len(outputs) - 1
        return self.emit_node(specializer, loop.node, inputs, [None] * count, [True] * count)

    def allocate_carried(self, ctx: LoweringContext, initial: Sequence[Operand]) -> list[Operand]:
        return [ObjectSlot() for _ in initial]

    def before(self, emit: Emitter) -> None:
        for items in self._lists:
            emit("scan_list", "starts a scan output", [], [items], step="new_list")

    def make_trip(
        self,
        emit: Emitter,
        trip: Tensor,
        going: Tensor,
        carried: Sequence[Operand],
        captured: Sequence[Operand],
    ) -> None:
        items = [ObjectSlot() for _ in self._lists]
        reason = "the body is a Program of its own, as its shapes depend on the trip"
        plan = functools.partial(self.planner.plan_segment, self._segment)
        index = emit.ctx.builder.externals.continuation(plan)
        inputs = (trip, *carried, *map(emit.dense, captured))
        emit("call", reason, inputs, (going, *carried, *items), continuation=index)
        for collected, item in zip(self._lists, items, strict=True):
            emit("scan_list", "appends to a scan output", [collected, item], step="append_item")

    def after(self, emit: Emitter) -> list[Operand]:
        object_slots: list[Operand] = []
        for items, stacking, (dtype, shape) in zip(
            self._lists, self.loop.stackings, self._empties, strict=True
        ):
            object_slots.append(ObjectSlot())
            inputs = [items, emit.ctx.builder.known(shape)]
            how = {"step": "stack_items", "dtype": dtype, **stacking._asdict()}
            emit("scan_list", "gathers a scan output", inputs, object_slots[-1:], **how)
        return object_slots


def _without_items(declared: Declaration | None, typed: Spec | None) -> tuple[str, Spec]:
    """The dtype of a scan output's items and their shape as a value, for when there are none."""
    declared = declared or Declaration()
    dims = typed.shape if typed else [d if isinstance(d, int) else 0 for d in declared.shape or ()]
    dtype = typed.dtype if typed else declared.dtype or np.dtype(np.float32)
    return str(dtype), spec_of_dims(np.array(dims, object), _INT64)


def _with_copies_hoisted(tasks: Sequence[Task]) -> list[Task]:
    """Moves to the front the layout copies of tensors that the loop never writes."""
    written = {x.buffer for task in tasks for x in task.outputs if isinstance(x, Tensor)}
    hoisted: list[Task] = []
    kept: list[Task] = []
    for task in tasks:
        is_copy = isinstance(task.action, NativeCall) and task.provenance.op == "Copy"
        is_invariant = is_copy and all(
            isinstance(x, Tensor) and x.buffer not in written for x in task.inputs
        )
        (hoisted if is_invariant else kept).append(task)
    return hoisted + kept
