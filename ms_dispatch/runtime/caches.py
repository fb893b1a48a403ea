"""Restates a Program so that a decoder's keys and values grow where they lie.

As planned, a `cache_join` task copies a past and the new positions into an output. Where that
output becomes the past again, an append takes the task's place and a commit ends the Program.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ms_dispatch.dispatch import Registry
from ms_dispatch.graph import Assumptions, Dim, Guard, hint, same, same_shape
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.dims import Expr
from ms_dispatch.program import (
    Binding,
    Buffer,
    BufferKind,
    NativeCall,
    ObjectSlot,
    Operand,
    Program,
    Provider,
    Task,
    Tensor,
    dense_strides,
)
from ms_dispatch.runtime.externals import Externals
from ms_dispatch.runtime.kernel import TaskMaker

#: The axis of positions, in [batch, heads, positions, width].
POSITIONS = 2
#: The name of a stream's one further input and state. It tells how many positions of each state's
#: array are committed, or has WHOLE where the array is the state as it is. No model has this name.
LENGTHS = ""
WHOLE = -1
_INT64 = np.dtype(np.int64)


@dataclass(frozen=True, eq=False, slots=True)
class Cache:
    """An input that a task extends into an output, and that nothing else needs to be dense."""

    input: int
    output: int
    join: Task
    past: Tensor
    present: Tensor

    @property
    def has_lengths(self) -> bool:
        """Whether the data, and not the past's size, says where new positions go."""
        return self.join.inputs[2] is not None

    @property
    def zeros_end(self) -> Dim:
        assert isinstance(self.join.action, NativeCall)
        (end,) = self.join.action.params
        assert not isinstance(end, float)
        return end


def find_caches(program: Program, fed_back: Mapping[int, int]) -> list[Cache]:
    """Those that can grow in place, among outputs that become the inputs which they map to."""
    users: dict[Buffer, list[Task]] = {}
    for task in program.tasks if program.outputs else ():
        for buffer in {x.buffer for x in (*task.inputs, *task.outputs) if isinstance(x, Tensor)}:
            users.setdefault(buffer, []).append(task)
    decide_the_plan = {each.input for each in program.bindings if each.axis is None}
    caches = []
    for output, input_ in fed_back.items() if users else ():
        past, present = program.inputs[input_], program.outputs[output]
        if not (isinstance(past, Tensor) and isinstance(present, Tensor)):
            continue
        if present.buffer in users and input_ not in decide_the_plan:
            cache = Cache(input_, output, users[present.buffer][0], past, present)
            if _can_grow(cache, users):
                caches.append(cache)
    return caches


def _can_grow(cache: Cache, users: Mapping[Buffer, Sequence[Task]]) -> bool:
    join, past, present = cache.join, cache.past, cache.present
    if not _runs(join, "cache_join") or _views(join.inputs[1], past):
        return False
    if not (_is_all_of(past, join.inputs[0]) and _is_all_of(present, join.outputs[0])):
        return False
    # Where lengths place the new positions, they may not be there before the commit.
    if cache.has_lengths and len(users[present.buffer]) > 1:
        return False
    readers = [(task, x) for x in (past, present) for task in users[x.buffer] if task is not join]
    return all(_reads_by_strides(task, x) for task, x in readers)


def _runs(task: Task, name: str) -> bool:
    action = task.action
    return isinstance(action, NativeCall) and action.kernel[:2] == (Provider.BUILT_IN, name)


def _views(x: Operand, whole: Tensor) -> bool:
    return isinstance(x, Tensor) and x.buffer is whole.buffer


def _is_all_of(whole: Tensor, x: Operand) -> bool:
    return (
        isinstance(x, Tensor)
        and _views(x, whole)
        and same_shape(x.shape, whole.shape)
        and same(x.offset, 0)
        and x.is_dense()
    )


def _reads_by_strides(task: Task, whole: Tensor) -> bool:
    """Whether it is attention on the heads of `whole`, however far apart those may lie."""
    keys_and_values = task.inputs[1:3]
    others = task.inputs[:1] + task.inputs[3:]
    if not _runs(task, "attention_f32") or any(_views(x, whole) for x in others):
        return False
    return all(
        _in_room(x, whole, whole) is not None
        for x in keys_and_values
        if isinstance(x, Tensor) and _views(x, whole)
    )


def _in_room(x: Tensor, whole: Tensor, room: Tensor) -> Tensor | None:
    """The view of `room` that has what `x` has of `whole`. None where its heads are not whole's."""
    if not same(x.offset, 0) or not same_shape(x.strides[2:], (whole.shape[3], 1)):
        return None
    has_every_head = same_shape(x.shape[:2], whole.shape[:2])
    if not (
        same(x.shape[3], whole.shape[3]) and (has_every_head or same(x.shape[2], whole.shape[2]))
    ):
        return None
    known = [(0, 0), *zip(dense_strides(whole.shape)[:2], room.strides, strict=False)]
    outer = []
    for size, stride in zip(x.shape[:2], x.strides, strict=False):
        matches = [0] if same(size, 1) else [new for old, new in known if same(old, stride)]
        if not matches:
            return None
        outer.append(matches[0])
    return room.view(x.shape, (*outer, *x.strides[2:]))


def grown_in_stream(
    program: Program, caches: Sequence[Cache], state_inputs: Sequence[int], make: TaskMaker
) -> tuple[Program, list[Task]]:
    """A Program whose last input is LENGTHS, and whose caches are arrays with room to spare.

    It comes with the tasks that must end it. Its outputs for the caches are never written.
    """
    symbols, by_input = Assumptions(), {cache.input: cache for cache in caches}
    at_lengths, inputs, guards = len(program.inputs), list(program.inputs), list(program.guards)
    bindings = [
        Binding(each.symbol, at_lengths, element=state_inputs.index(each.input))
        if each.input in by_input and each.axis == POSITIONS
        else each
        for each in program.bindings
    ]
    rooms: dict[Cache, Tensor] = {}
    lengths: list[Dim] = []
    for element, index in enumerate(state_inputs):
        cache = by_input.get(index)
        before, after = (
            (x.shape[POSITIONS] for x in (cache.past, cache.present)) if cache else (WHOLE, WHOLE)
        )
        length = symbols.integer(f"length{element}", hint(before))
        bindings.append(Binding(length.symbol, at_lengths, element=element))
        guards.append(_guard(length - before, Relation.ZERO))
        lengths.append(after)
        if cache:
            capacity = symbols.integer(f"capacity{element}", hint(after))
            bindings.append(Binding(capacity.symbol, index, axis=POSITIONS))
            guards.append(_guard(capacity - after, Relation.NOT_NEGATIVE))
            shape = (*cache.past.shape[:POSITIONS], capacity, cache.past.shape[3])
            inputs[index] = rooms[cache] = _dense(BufferKind.INPUT, cache.past.dtype, shape)
    inputs.append(_dense(BufferKind.INPUT, _INT64, [len(lengths)]))
    program = replace(program, inputs=(*inputs,), bindings=(*bindings,), guards=(*guards,))
    if not caches:
        return program, []
    appends = _Appends(make)
    for cache, room in rooms.items():
        appends.add(cache, room, cache.present.shape[POSITIONS], cache.zeros_end)
    kept = _dense(BufferKind.STATE, _INT64, [len(lengths)])
    commit = appends.commit([kept], lengths=lengths, name=LENGTHS)
    return replace(program, tasks=appends.restated(program.tasks)), commit


def grown_where_bound(
    registry: Registry, shared: Mapping[int, int], program: Program, externals: Externals
) -> Program:
    """Where it can, it writes an output into the input that `shared` maps it to, and gives None."""
    appends, outputs = _Appends(TaskMaker(registry, externals, "State")), list(program.outputs)
    for cache in find_caches(program, shared):
        if cache.has_lengths:
            appends.add(cache, cache.past, cache.past.shape[POSITIONS], 0)
            outputs[cache.output] = ObjectSlot()
    tasks = [*appends.restated(program.tasks), *appends.commit([])]
    return replace(program, tasks=tasks, outputs=tuple(outputs))


def _guard(expr: Dim, relation: Relation) -> Guard:
    assert isinstance(expr, Expr)
    return Guard(expr, relation)


def _dense(kind: BufferKind, dtype: np.dtype[np.generic], shape: Sequence[Dim]) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    return Tensor(Buffer(kind, size), dtype, tuple(shape), dense_strides(shape))


class _Appends:
    """The tasks that take the place of some caches' joins, and the one commit for all of them."""

    def __init__(self, make: TaskMaker) -> None:
        self._make = make
        self._tasks: dict[Task, list[Task]] = {}
        #: For the buffer of each past and present, all of it and where it now lies.
        self._moved: dict[Buffer, tuple[Tensor, Tensor]] = {}
        self._staged: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._zeros_ends: list[Dim] = []

    def add(self, cache: Cache, room: Tensor, length: Dim, zeros_end: Dim) -> None:
        _, new, lengths = cache.join.inputs
        assert isinstance(new, Tensor)
        target, staged = room.sliced(POSITIONS, 0, length), []
        if cache.has_lengths:
            staged.append(_dense(BufferKind.ARENA, new.dtype, new.shape))
            staged.append(_dense(BufferKind.ARENA, _INT64, new.shape[:1]))
            self._staged += staged
            self._targets.append(target)
            self._zeros_ends.append(zeros_end)
        make = self._make._replace(op=cache.join.provenance.op, nodes=cache.join.provenance.nodes)
        self._tasks[cache.join] = make(
            "cache_append",
            "adds positions to a cache in place",
            [new, lengths],
            [target, *staged],
            committed=cache.past.shape[POSITIONS],
            zeros_end=zeros_end,
        )
        self._moved.update({x.buffer: (x, room) for x in (cache.past, cache.present)})

    def restated(self, tasks: Sequence[Task]) -> list[Task]:
        result = []
        for task in tasks:
            if task in self._tasks:
                result += self._tasks[task]
            elif _runs(task, "attention_f32"):
                result.append(replace(task, inputs=tuple(map(self._relocated, task.inputs))))
            else:
                result.append(task)
        return result

    def commit(self, outputs: Sequence[Tensor], **attributes: object) -> list[Task]:
        return self._make(
            "cache_commit",
            "makes the new positions part of the caches",
            self._staged,
            [*outputs, *self._targets],
            zeros_ends=self._zeros_ends,
            **attributes,
        )

    def _relocated(self, x: Operand) -> Operand:
        if isinstance(x, Tensor) and x.buffer in self._moved:
            return _in_room(x, *self._moved[x.buffer])
        return x
