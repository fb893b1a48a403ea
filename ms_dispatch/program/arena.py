"""Stacks buffers in one arena, so that those which are never live together share memory."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from ms_dispatch.graph import hint, same, same_shape
from ms_dispatch.program.tasks import Task
from ms_dispatch.program.tensors import Buffer, Home, Operand, Tensor

ALIGNMENT = 64

#: The indices of the first and the last task that need a buffer.
Lifetime = tuple[int, int]


def lay_out(tasks: Sequence[Task]) -> list[Buffer]:
    """Sets `below` and `overwrites` of every arena buffer, and lists them from the bottom up.

    The order is chosen at the sizes being planned for, and is safe at any other.
    """
    lifetimes = _lifetimes(tasks)
    followers = _reuse_in_place(tasks, lifetimes)
    rivals = _rivals(lifetimes)
    starts: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer in sorted(lifetimes, key=_footprint, reverse=True):
        start, size = 0, _footprint(buffer)
        for taken, end in sorted((starts[r], ends[r]) for r in rivals[buffer] if r in starts):
            if start + size <= taken:
                break
            start = max(start, end)
        starts[buffer], ends[buffer] = start, start + size
    for buffer, start in starts.items():
        buffer.below = tuple(rival for rival in rivals[buffer] if starts[rival] < start)
    return [*sorted(starts, key=starts.__getitem__), *followers]


def _footprint(buffer: Buffer) -> int:
    """Never 0, since a buffer that is empty at these sizes may not be at others."""
    return max(1, -(-hint(buffer.size) // ALIGNMENT)) * ALIGNMENT


def _arena_buffers(operands: Sequence[Operand]) -> Iterator[Buffer]:
    return (x.buffer for x in operands if isinstance(x, Tensor) and x.buffer.home is Home.ARENA)


def _lifetimes(tasks: Sequence[Task]) -> dict[Buffer, Lifetime]:
    lifetimes: dict[Buffer, Lifetime] = {}
    for index, task in enumerate(tasks):
        for buffer in _arena_buffers(task.inputs + task.outputs):
            lifetimes[buffer] = (lifetimes.get(buffer, (index,))[0], index)
    return lifetimes


def _reuse_in_place(tasks: Sequence[Task], lifetimes: dict[Buffer, Lifetime]) -> list[Buffer]:
    """Lets outputs take over dying inputs. Returns those outputs, taken out of `lifetimes`."""
    followers = []
    own_lifetimes = dict(lifetimes)
    for index, task in enumerate(tasks):
        result = task.outputs[0] if task.in_place else None
        if not isinstance(result, Tensor) or own_lifetimes.get(result.buffer, (-1,))[0] != index:
            continue
        for source in (task.inputs[position] for position in task.in_place):
            if not isinstance(source, Tensor) or source.buffer not in own_lifetimes:
                continue
            if own_lifetimes[source.buffer][1] == index and _lines_up(task, source, result):
                leader = source.buffer.overwrites or source.buffer
                lifetimes[leader] = (lifetimes[leader][0], lifetimes.pop(result.buffer)[1])
                result.buffer.overwrites = leader
                followers.append(result.buffer)
                break
    return followers


def _lines_up(task: Task, source: Tensor, result: Tensor) -> bool:
    """Whether the task reads each element of the source's buffer just where it will write."""
    readers = [
        (position, x)
        for position, x in enumerate(task.inputs)
        if isinstance(x, Tensor) and x.buffer is source.buffer
    ]
    return same(source.buffer.size, result.buffer.size) and all(
        position in task.in_place
        and x.dtype.itemsize == result.dtype.itemsize
        and same(x.offset, result.offset)
        and same_shape(x.shape, result.shape)
        and same_shape(x.strides, result.strides)
        for position, x in readers
    )


def _rivals(lifetimes: dict[Buffer, Lifetime]) -> dict[Buffer, list[Buffer]]:
    """For each buffer, the others that are live with it at some time."""
    rivals: dict[Buffer, list[Buffer]] = {}
    live: list[tuple[int, int, Buffer]] = []
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1]):
        while live and live[0][0] < first:
            heapq.heappop(live)
        rivals[buffer] = [other for _, _, other in live]
        for other in rivals[buffer]:
            rivals[other].append(buffer)
        heapq.heappush(live, (last, len(rivals), buffer))
    return rivals
