"""Turns a Program into the Image that the executor loads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from ms_dispatch import native
from ms_dispatch.errors import Error, UnsupportedError
from ms_dispatch.graph import Dim, Expr, same, same_shape
from ms_dispatch.native._native import Function
from ms_dispatch.program import (
    Buffer,
    BufferKind,
    ObjectSlot,
    Operand,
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
    BufferKindCode,
    BufferRow,
    Image,
    OperandRow,
    ParameterRow,
    ProbeRow,
    StepKind,
    StepRow,
)
from ms_dispatch.runtime.reporter import Reporter
from ms_dispatch.runtime.shape_code import ShapeCode
from ms_dispatch.storage.weights import WeightStore

#: MSD_MAX_RANK.
_MAX_RANK = 32
_ABSENT = OperandRow()
_LEAVING = (BufferKind.OUTPUT, BufferKind.STATE)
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
    memory = _Memory(plan, code, guard_bytes)
    parameters = [
        ParameterRow(given.dtype, memory.buffer(given.buffer), dims)
        if isinstance(given, Tensor)
        else ParameterRow(None, memory.object_slot(given), ())
        for given, dims in zip(program.inputs, parameter_dims, strict=True)
    ]
    steps = _Steps(program.tasks, code, memory, externals, continuations)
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


class _Memory:
    """Numbers a Program's buffers and object slots, and describes its operands."""

    def __init__(self, plan: Plan, code: ShapeCode, guard_bytes: bool) -> None:
        program, self._store, self.weights = plan.program, plan.externals.weights, WeightStore()
        self.buffers: list[BufferRow] = []
        self.operands: list[OperandRow] = []
        self.object_slots: dict[ObjectSlot, int] = {}
        self._code = code
        self._numbers: dict[Buffer, int] = {}
        self._rows: dict[Tensor, OperandRow] = {}
        self._first_steps: dict[Buffer, int] = {}
        leaving = list[Operand](program.outputs)
        for step, task in enumerate(program.tasks):
            for output in task.outputs:
                if isinstance(output, Tensor):
                    self._first_steps.setdefault(output.buffer, step)
            if isinstance(task.action, tasks.Store):
                leaving += task.inputs
        #: The tensors that are computed straight into an array that outlives the run. Guard bytes
        #: need room around a buffer, so with them those are computed in the arena and copied.
        self.allocated = {
            tensor.buffer: tensor
            for tensor in leaving
            if isinstance(tensor, Tensor) and tensor.buffer.kind in _LEAVING and not guard_bytes
        }
        given = {tensor.buffer: tensor for tensor in program.inputs if isinstance(tensor, Tensor)}
        self._owners = given | self.allocated
        self._planned = set(program.arena)
        self._top: list[int] = []
        self._top = [self.buffer(buffer) for buffer in program.arena]

    def object_slot(self, object_slot: ObjectSlot) -> int:
        return self.object_slots.setdefault(object_slot, len(self.object_slots))

    def buffer(self, buffer: Buffer) -> int:
        number = self._numbers.get(buffer)
        if number is None:
            self.buffers.append(self._buffer_row(buffer))
            number = self._numbers[buffer] = len(self.buffers) - 1
        return number

    def _buffer_row(self, buffer: Buffer) -> BufferRow:
        size, step = self._code.words_of([buffer.size]), self._first_steps.get(buffer, 0)
        if buffer in self._planned:
            below = [self._numbers[lower] for lower in buffer.below]
            overwrites = NONE if buffer.overwrites is None else self._numbers[buffer.overwrites]
            return BufferRow(BufferKindCode.ARENA, size, step, overwrites, below, None)
        if buffer in self._owners:
            kind = BufferKindCode.OUTPUT if buffer in self.allocated else BufferKindCode.INPUT
            return BufferRow(kind, size, step, NONE, (), None)
        if buffer.weight is not None:
            constant = self.weights[buffer.weight] = self._store[buffer.weight]
            return BufferRow(BufferKindCode.CONSTANT, size, step, NONE, (), constant.array)
        if buffer.kind is BufferKind.INPUT:
            raise Error("a Program reads an input buffer that is not among its inputs")
        below, self._top = self._top, [len(self.buffers)]
        return BufferRow(BufferKindCode.ARENA, size, step, NONE, below, None)

    def add(self, operands: Sequence[Operand]) -> int:
        """Appends the operands, and gives the position of the first."""
        first = len(self.operands)
        self.operands += map(self._operand_row, operands)
        return first

    def _operand_row(self, operand: Operand) -> OperandRow:
        if not isinstance(operand, Tensor):
            return _ABSENT if operand is None else OperandRow(object_slot=self.object_slot(operand))
        row = self._rows.get(operand)
        if row is None:
            if operand.ndim > _MAX_RANK:
                raise UnsupportedError(f"a rank of {operand.ndim} is above the limit, {_MAX_RANK}")
            if operand.dtype.hasobject:
                raise Error(
                    "a Program keeps Python objects in a tensor, where they need an ObjectSlot"
                )
            words = self._code.words_of
            row = self._rows[operand] = OperandRow(
                NONE,
                self.buffer(operand.buffer),
                operand.dtype,
                native.type_code(operand.dtype),
                operand.ndim,
                words(operand.shape),
                words(operand.strides),
                words([operand.offset]),
                self._is_whole(operand),
            )
        return row

    def _is_whole(self, tensor: Tensor) -> bool:
        owner = self._owners.get(tensor.buffer)
        return owner is tensor or (
            owner is not None
            and owner.dtype == tensor.dtype
            and same_shape(owner.shape, tensor.shape)
            and same(tensor.offset, 0)
            and tensor.is_dense()
        )


class _Details(TypedDict, total=False):
    """The fields of a StepRow that depend on the action."""

    argument: int
    targets: Sequence[int]
    kernel_address: int
    subject: object


class _Steps:
    """Describes each task, with its labels, events and scan_buffers turned into numbers."""

    def __init__(
        self,
        listed: list[Task],
        code: ShapeCode,
        memory: _Memory,
        externals: Externals,
        continuations: Sequence[Function],
    ) -> None:
        self.stream_count, self.event_count = 1, 0
        self.scan_buffers: dict[tasks.Append, int] = {}
        self._code, self._memory = code, memory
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
        params = action.params if isinstance(action, tasks.NativeCall) else ()
        ends_span = isinstance(action, tasks.Mark) and action.subject is not None
        return StepRow(
            StepKind.MARK_END if ends_span else self._kinds[step],
            self._memory.add((*task.inputs, *task.outputs)),
            len(task.inputs),
            len(task.outputs),
            self._code.words_of(map(_param, params)),
            len(params),
            self._code.words_of([task.macs]),
            self._stream,
            **self._details(step, task),
        )

    def _details(self, step: int, task: Task) -> _Details:
        action = task.action
        match action:
            case tasks.NativeCall():
                if any(
                    isinstance(operand, ObjectSlot) for operand in (*task.inputs, *task.outputs)
                ):
                    raise Error(f"{tasks.describe(task)}: a native kernel is given a Python object")
                attributes = functools.partial(attribute_rows, action)
                return {
                    "kernel_address": kernel_address(action.kernel, self._externals),
                    "subject": attributes,
                    "argument": task.looks_up,
                }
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


def _param(param: Dim | float) -> Dim:
    if type(param) is Expr:
        return param
    bits = param if type(param) is int else native.param_bits(param)
    return bits - 2**64 if 2**63 <= bits < 2**64 else bits
