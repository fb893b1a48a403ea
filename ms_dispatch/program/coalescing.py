"""Makes one buffer of two where a task only moves the first into the second, and the first dies.

That is a register allocator's coalescing. It turns a functional Store into a write in place, also
across the trips of a loop and the ends of a branch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ms_dispatch.graph import same, same_shape
from ms_dispatch.program.memory import BufferKind
from ms_dispatch.program.tasks import Deferred, Jump, Label, NativeCall, Switch, Task
from ms_dispatch.program.tensors import Buffer, ObjectSlot, Operand, Tensor

AnyOperand = TypeVar("AnyOperand", bound=Operand)

_COPIES = ("copy", "copy_memory")
#: The kernels that overwrite a part of their first input, and where each takes the journal.
_STORES = {"store_window": 2, "scatter_nd": 3}
_MOVABLE = (BufferKind.ARENA, BufferKind.OUTPUT)


class Coalescer:
    """`updates` has the inputs that stores may overwrite, each with its new content's buffer."""

    def __init__(
        self,
        tasks: Sequence[Task],
        outputs: Sequence[Operand],
        updates: Mapping[Buffer, Buffer | None],
    ) -> None:
        self._tasks, self._updates = tasks, updates
        # An object slot may hold the very memory that it was given.
        shared = {
            buffer
            for task in tasks
            if any(isinstance(operand, ObjectSlot) for operand in task.outputs)
            for buffer in _buffers(task.inputs)
        }
        self._moves = {
            task: pair
            for task in tasks
            if (pair := _move_of(task))
            and all((x.kind in _MOVABLE or x in updates) and x not in shared for x in pair)
        }
        related = dict.fromkeys(buffer for pair in self._moves.values() for buffer in pair)
        self._bits = {buffer: 1 << at for at, buffer in enumerate(related)}
        #: Each buffer's leader, and each leader's members and the buffers that are live with those.
        self._leaders = {buffer: buffer for buffer in related}
        self._members, self._conflicts = dict(self._bits), self._find_conflicts(outputs)
        # A store that stays a copy costs the most, so those come first.
        for task in sorted(self._moves, key=lambda task: _kernel_of(task) not in _STORES):
            self._try_to_join(*self._moves[task])
        for pair in self._moves.values():
            if pair[0] in updates:
                self._try_to_overwrite(pair[0], self._leaders[pair[1]])

    def renamed(self, operand: AnyOperand) -> AnyOperand:
        if isinstance(operand, Tensor) and operand.buffer in self._leaders:
            return replace(operand, buffer=self._leaders[operand.buffer])
        return operand

    def tasks(self, journal: Operand) -> list[Task]:
        """The tasks that remain. A store that overwrites an input tells the journal."""
        tasks = []
        for task in self._tasks:
            inputs, outputs = [*map(self.renamed, task.inputs)], [*map(self.renamed, task.outputs)]
            ends = {self._leaders[buffer] for buffer in self._moves.get(task, ())}
            if len(ends) == 1 and _kernel_of(task) not in _STORES:
                continue
            if len(ends) == 1 and ends <= self._updates.keys():
                at = _STORES[_kernel_of(task)]
                inputs[at : at + 1] = [journal]
            tasks.append(replace(task, inputs=tuple(inputs), outputs=tuple(outputs)))
        return tasks

    def _try_to_join(self, *pair: Buffer) -> None:
        leader, other = sorted(map(self._leaders.__getitem__, pair), key=_is_in_arena)
        if leader.kind in _MOVABLE and _is_in_arena(other) and self._can_join(leader, other):
            self._join(leader, other)

    def _try_to_overwrite(self, given: Buffer, other: Buffer) -> None:
        """Only a store in place can be undone."""
        is_own = _is_in_arena(other) or other is self._updates[given]
        if not is_own or not self._can_join(given, other):
            return
        joined = self._members[given] | self._members[other]
        writers = (task for task in self._tasks if self._mask(task.outputs) & joined)
        if all(x in self._moves and self._bits[self._moves[x][0]] & joined for x in writers):
            self._join(given, other)

    def _can_join(self, a: Buffer, b: Buffer) -> bool:
        meet = self._conflicts[a] & self._members[b] | self._conflicts[b] & self._members[a]
        return a is not b and not meet

    def _join(self, leader: Buffer, other: Buffer) -> None:
        self._members[leader] |= self._members.pop(other)
        self._conflicts[leader] |= self._conflicts.pop(other)
        self._leaders |= {x: leader for x, former in self._leaders.items() if former is other}

    def _mask(self, operands: Iterable[Operand]) -> int:
        return sum(self._bits.get(buffer, 0) for buffer in set(_buffers(operands)))

    def _find_conflicts(self, outputs: Sequence[Operand]) -> dict[Buffer, int]:
        """For each buffer, those that are needed while or after it is written."""
        conflicts = dict.fromkeys(self._bits, 0)
        for task, live in zip(self._tasks, self._live_after(outputs), strict=True):
            operands = task.inputs[1:] if task in self._moves else task.inputs
            for buffer in conflicts.keys() & _buffers(task.outputs):
                conflicts[buffer] |= live | self._mask((*operands, *task.outputs))
        return conflicts

    def _live_after(self, outputs: Sequence[Operand]) -> list[int]:
        tasks = self._tasks
        writers = Counter(buffer for task in tasks for buffer in _buffers(task.outputs))
        killed = [self._mask(_overwritten_wholly(task, writers)) for task in tasks]
        read = [self._mask(task.inputs) for task in tasks]
        labels = {x.action: at for at, x in enumerate(tasks) if isinstance(x.action, Label)}
        before, after = [0] * len(tasks) + [self._mask(outputs)], [0] * len(tasks)
        previous: list[int] = []
        while before != previous:
            previous = list(before)
            for at in reversed(range(len(tasks))):
                for following in _successors(tasks[at], at, labels):
                    after[at] |= before[following]
                before[at] = read[at] | after[at] & ~killed[at]
        return after


def _is_in_arena(buffer: Buffer) -> bool:
    return buffer.kind is BufferKind.ARENA


def _buffers(operands: Iterable[Operand]) -> Iterator[Buffer]:
    return (operand.buffer for operand in operands if isinstance(operand, Tensor))


def _kernel_of(task: Task) -> str:
    """The name of a built-in kernel."""
    action = task.action
    return action.name if isinstance(action, NativeCall) and not action.kernel.library else ""


def _fills_buffer(x: Tensor) -> bool:
    is_as_large = same(x.size * x.dtype.itemsize, x.buffer.size)
    return is_as_large and same(x.offset, 0) and x.is_dense(x.order)


def _move_of(task: Task) -> tuple[Buffer, Buffer] | None:
    """The two buffers of a task whose output starts as a copy of its first input."""
    if _kernel_of(task) not in (*_COPIES, *_STORES):
        return None
    source, target = task.inputs[0], task.outputs[0]
    assert isinstance(source, Tensor) and isinstance(target, Tensor)
    is_alike = _kernel_of(task) != "copy" or same_shape(source.strides, target.strides)
    is_whole = _fills_buffer(source) and _fills_buffer(target)
    is_move = is_alike and is_whole and same(source.buffer.size, target.buffer.size)
    return (source.buffer, target.buffer) if is_move else None


def _overwritten_wholly(task: Task, writers: Mapping[Buffer, int]) -> Iterator[Tensor]:
    """A kernel such as a scatter keeps what other tasks, or earlier trips, put in its output."""
    kernel = _kernel_of(task)
    for x in task.outputs:
        if not isinstance(x, Tensor) or kernel == "copy_to_row":
            continue
        if _fills_buffer(x) and (kernel in _COPIES or writers[x.buffer] == 1):
            yield x


def _successors(task: Task, at: int, labels: Mapping[Label, int]) -> Sequence[int]:
    if isinstance(task.action, Jump):
        return [labels[task.action.label]]
    if isinstance(task.action, Switch):
        return [labels[label] for label in task.action.labels]
    return [] if isinstance(task.action, Deferred) else [at + 1]
