"""Turns a Program into the Image that the executor loads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from ms_dispatch.errors import Error
from ms_dispatch.graph import Expr
from ms_dispatch.native._native import Function
from ms_dispatch.program import (
    BufferKind,
    KernelRef,
    ObjectSlot,
    Program,
    Task,
    Tensor,
    tasks,
)
from ms_dispatch.program.tasks import Binding
from ms_dispatch.runtime.callees import attribute_rows, kernel_address, python_callee
from ms_dispatch.runtime.externals import Externals, Plan
from ms_dispatch.runtime.image import (
    NONE,
    Image,
    ParameterRow,
    ProbeRow,
    StepKind,
    StepRow,
)
from ms_dispatch.runtime.operands import OperandTables
from ms_dispatch.runtime.reporter import Reporter
from ms_dispatch.runtime.shape_code import ShapeCode

_KINDS: dict[type, StepKind] = {
    tasks.NativeCall: StepKind.KERNEL,
    tasks.Label: StepKind.LABEL,
    tasks.Jump: StepKind.JUMP,
    tasks.Switch: StepKind.SWITCH,
    tasks.Append: StepKind.APPEND,
    tasks.ActivateStreams: StepKind.ACTIVATE,
    tasks.SwitchStream: StepKind.SECTION,
    tasks.Send: StepKind.SEND,
    tasks.Receive: StepKind.RECEIVE,
    tasks.Mark: StepKind.MARK_BEGIN,
    tasks.PythonCall: StepKind.PYTHON,
    tasks.Call: StepKind.CALL,
    tasks.Assign: StepKind.ASSIGN,
    tasks.Collect: StepKind.COLLECT,
    tasks.Store: StepKind.STORE,
    tasks.Deferred: StepKind.DEFERRED,
}


def link(plan: Plan, continuations: Sequence[Function], threads: int, guard_bytes: bool) -> Image:
    """The one place where a Program's names become addresses, arrays and callables."""
    program, externals = plan
    probes, parameter_dims, code = _signature(program)
    memory = OperandTables(plan, code, guard_bytes)
    parameters = [
        ParameterRow(given.dtype, memory.buffer(given.buffer), dims)
        if isinstance(given, Tensor)
        else ParameterRow(None, memory.object_slot(given), ())
        for given, dims in zip(program.inputs, parameter_dims, strict=True)
    ]
    steps = _Steps(program.tasks, memory, externals, continuations)
    allocated = [memory.add([tensor]) for tensor in memory.allocated.values()]
    results = [memory.add([output]) for output in program.outputs]
    return Image(
        # Lowerings meet more constants than tasks read, and the others need not be kept.
        plan=Plan(program, replace(externals, weights=memory.weights)),
        continuations=continuations,
        reporter=Reporter(program.tasks),
        parameters=parameters,
        probes=probes,
        registers=code.registers,
        guard_code=code.guard_code,
        layout_code=code.layout_code,
        words=code.words,
        buffers=memory.buffers,
        operands=memory.operands,
        object_slots=[
            None if x.constant is None else externals.objects[x.constant]
            for x in memory.object_slots
        ],
        steps=steps.rows,
        allocated=allocated,
        first_state=sum(buffer.kind is BufferKind.OUTPUT for buffer in memory.allocated),
        results=results,
        threads=threads,
        stream_count=steps.stream_count,
        event_count=steps.event_count,
        scan_buffer_count=len(steps.scan_buffers),
        guard_bytes=guard_bytes,
    )


def _probe(binding: Binding) -> ProbeRow:
    if binding.padding is not None:
        return ProbeRow(binding.input, NONE, binding.padding.mark, binding.padding.flags)
    if binding.axis is None:
        return ProbeRow(binding.input, NONE, binding.element or 0)
    return ProbeRow(binding.input, binding.axis, 0)


def _signature(program: Program) -> tuple[list[ProbeRow], list[list[int]], ShapeCode]:
    """What is read from the arguments, their fixed dims, and the code that checks the rest."""
    shapes = [given.shape if isinstance(given, Tensor) else () for given in program.inputs]
    free = {
        ProbeRow(argument, axis, 0): dim
        for argument, shape in enumerate(shapes)
        for axis, dim in enumerate(shape)
        if isinstance(dim, Expr)
    }
    bound = {binding.symbol: _probe(binding) for binding in program.bindings}
    probes = {row: index for index, row in enumerate(dict.fromkeys([*free, *bound.values()]))}
    code = ShapeCode(len(probes))
    for symbol, row in bound.items():
        code.bind(symbol, probes[row])
    for guard in program.guards:
        code.require(guard)
    for row, dim in free.items():
        code.require_equal(probes[row], dim)
    code.end_guards()
    fixed = [[NONE if isinstance(dim, Expr) else dim for dim in shape] for shape in shapes]
    return list(probes), fixed, code


class _Details(TypedDict, total=False):
    """The fields of a StepRow that depend on the action."""

    argument: int
    targets: Sequence[int]
    subject: object


class _Steps:
    """Describes each task, with its labels, events and scan_buffers turned into numbers."""

    def __init__(
        self,
        listed: list[Task],
        memory: OperandTables,
        externals: Externals,
        continuations: Sequence[Function],
    ) -> None:
        self.stream_count, self.event_count = 1, 0
        self.scan_buffers: dict[tasks.Append, int] = {}
        self._memory = memory
        self._addresses: dict[KernelRef, int] = {}
        self._externals, self._continuations = externals, continuations
        self._stream = 0
        self._kinds = [_KINDS[type(task.action)] for task in listed]
        self._positions: dict[object, int] = {}
        for step, task in enumerate(listed):
            self._positions[task.action if isinstance(task.action, tasks.Label) else task] = step
        self._host_steps = [0, *itertools.accumulate(k >= StepKind.PYTHON for k in self._kinds)]
        self.rows = [self._row(step, task) for step, task in enumerate(listed)]

    def _row(self, step: int, task: Task) -> StepRow:
        action = task.action
        if isinstance(action, tasks.NativeCall):
            return self._kernel_row(task, action)
        ends_span = isinstance(action, tasks.Mark) and action.subject is not None
        kind = StepKind.MARK_END if ends_span else self._kinds[step]
        fields = self._memory.add_task(task, ())
        return StepRow(kind, *fields, self._stream, **self._details(step, task))

    def _kernel_row(self, task: Task, call: tasks.NativeCall) -> StepRow:
        fields = self._memory.add_task(task, call.params)
        if self._memory.object_slots and ObjectSlot in map(type, (*task.inputs, *task.outputs)):
            raise Error(f"{tasks.describe(task)}: a native kernel is given a Python object")
        address = self._addresses.get(call.kernel)
        if address is None:
            address = self._addresses[call.kernel] = kernel_address(call.kernel, self._externals)
        rows = functools.partial(attribute_rows, call) if call.attributes else list
        return StepRow(StepKind.KERNEL, *fields, self._stream, task.looks_up, (), address, rows)

    def _details(self, step: int, task: Task) -> _Details:
        action = task.action
        match action:
            case tasks.PythonCall():
                return {"subject": python_callee(action, self._externals)}
            case tasks.Deferred(index) | tasks.Call(index):
                return {"subject": self._continuations[index]}
            case tasks.Store(name):
                return {"subject": name}
            case tasks.Jump(label):
                target = self._positions[label]
                spins = target < step and self._host_steps[target] == self._host_steps[step]
                return {"argument": spins, "targets": [target + 1]}
            case tasks.Switch(labels):
                return {"targets": [self._positions[label] + 1 for label in labels]}
            case tasks.Append():
                return {"argument": self.scan_buffers.setdefault(action, len(self.scan_buffers))}
            case tasks.Collect(scan_buffer):
                return {
                    "argument": self.scan_buffers.setdefault(scan_buffer, len(self.scan_buffers))
                }
            case tasks.ActivateStreams(count):
                self.stream_count, self._stream = max(self.stream_count, count), 0
                return {"argument": count, "targets": [self._next(step, StepKind.ACTIVATE)]}
            case tasks.SwitchStream(stream):
                self.stream_count, self._stream = max(self.stream_count, stream + 1), stream
                end = self._next(step, StepKind.ACTIVATE, StepKind.SECTION)
                return {"argument": stream, "targets": [end]}
            case tasks.Send(event) | tasks.Receive(event):
                self.event_count = max(self.event_count, event + 1)
                return {"argument": event}
            case tasks.Mark(subject) if subject is not None:
                return {"targets": [self._positions[subject]]}
        return {}

    def _next(self, step: int, *kinds: StepKind) -> int:
        end = len(self._kinds)
        return next((later for later in range(step + 1, end) if self._kinds[later] in kinds), end)
