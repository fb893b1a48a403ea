"""Stacks buffers in one arena, so that those which are never live together share memory."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

from ms_dispatch.graph import hint, same, same_shape
from ms_dispatch.program.tasks import ActivateStreams, Jump, Label, Switch, Task
from ms_dispatch.program.tensors import Buffer, BufferKind, Operand, Tensor

ALIGNMENT = 64
#: Placing a buffer looks at all that are live with it, so their number is bounded.
_MAX_OVERLAPPING = 48
#: A search ends after so many stackings, or comparisons of two buffers.
_MAX_ATTEMPTS, _MAX_PAIRS = 48, 1_000_000

#: The indices of the first and the last task that need a buffer.
Lifetime = tuple[int, int]


def lay_out(tasks: Sequence[Task], search: bool = False) -> list[Buffer]:
    """Sets `below` and `overwrites` of every arena buffer, and lists them from the bottom up.

    The order is chosen at the sizes being planned for, and is safe at any other. With `search`
    it is the best of many, for a device that has no byte to spare.
    """
    lifetimes = find_lifetimes(tasks)
    followers = _reuse_in_place(tasks, lifetimes)
    floor = [] if search else _set_aside(lifetimes)
    overlapping = _find_overlapping(lifetimes)
    sizes = {buffer: hint(buffer.size) if search else _footprint(buffer) for buffer in lifetimes}
    order = sorted(overlapping if search else lifetimes, key=sizes.__getitem__, reverse=True)
    starts = (_lowest_stacking if search else _first_fit)(order, sizes, overlapping)
    for buffer, start in starts.items():
        below = [other for other in overlapping[buffer] if starts[other] < start]
        buffer.below = tuple(below or floor[-1:])
    return [*floor, *sorted(starts, key=starts.__getitem__), *followers]


def fixed_offsets(arena: Sequence[Buffer]) -> dict[Buffer, int]:
    """Where each buffer that `lay_out` listed starts, if no size is open."""
    offsets: dict[Buffer, int] = {}
    for buffer in arena:
        ends = (_aligned(offsets[other] + int(other.size)) for other in buffer.below)
        offsets[buffer] = offsets[buffer.overwrites] if buffer.overwrites else max(ends, default=0)
    return offsets


def _first_fit(
    order: Sequence[Buffer], sizes: Mapping[Buffer, int], overlapping: Mapping[Buffer, list[Buffer]]
) -> dict[Buffer, int]:
    """Starts each buffer in turn as low as it meets none that is live with it."""
    starts: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer in order:
        start, size = 0, sizes[buffer]
        for taken, end in sorted((starts[r], ends[r]) for r in overlapping[buffer] if r in starts):
            if start + size <= taken:
                break
            start = max(start, end)
        starts[buffer], ends[buffer] = start, _aligned(start + size)
    return starts


def _lowest_stacking(
    order: Sequence[Buffer], sizes: Mapping[Buffer, int], overlapping: Mapping[Buffer, list[Buffer]]
) -> dict[Buffer, int]:
    """Stacks again and again, each time starting with the buffer that reached highest."""
    pairs = sum(map(len, overlapping.values()))
    attempts = []
    for _ in range(min(_MAX_ATTEMPTS, 1 + _MAX_PAIRS // (1 + pairs)) if order else 0):
        starts = _first_fit(order, sizes, overlapping)
        ends = {buffer: start + sizes[buffer] for buffer, start in starts.items()}
        highest = max(order, key=ends.__getitem__)
        attempts.append((ends[highest], starts))
        order = [highest, *(buffer for buffer in order if buffer is not highest)]
    return min(attempts, key=lambda attempt: attempt[0], default=(0, {}))[1]


def _set_aside(lifetimes: dict[Buffer, Lifetime]) -> list[Buffer]:
    """Where too many buffers are live, stacks those that live longest in memory of their own.

    Returns them from the bottom up, taken out of `lifetimes`.
    """
    floor: list[Buffer] = []
    live: list[Buffer] = []
    for buffer, (first, _) in sorted(lifetimes.items(), key=lambda item: item[1]):
        live.append(buffer)
        if len(live) > _MAX_OVERLAPPING:
            live = [other for other in live if lifetimes[other][1] >= first]
        if len(live) > _MAX_OVERLAPPING:
            live.sort(key=lambda other: lifetimes[other][1])
            for crowding in live[_MAX_OVERLAPPING // 2 :]:
                crowding.below = tuple(floor[-1:])
                floor.append(crowding)
                del lifetimes[crowding]
            del live[_MAX_OVERLAPPING // 2 :]
    return floor


def _footprint(buffer: Buffer) -> int:
    """Never 0, since a buffer that is empty at these sizes may not be at others."""
    return _aligned(max(1, hint(buffer.size)))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _arena_buffers(operands: Sequence[Operand]) -> Iterator[Buffer]:
    return (
        x.buffer for x in operands if isinstance(x, Tensor) and x.buffer.kind is BufferKind.ARENA
    )


def find_lifetimes(tasks: Sequence[Task]) -> dict[Buffer, Lifetime]:
    lifetimes: dict[Buffer, Lifetime] = {}
    for index, task in enumerate(tasks):
        for buffer in _arena_buffers(task.inputs + task.outputs):
            lifetimes[buffer] = (lifetimes.get(buffer, (index,))[0], index)
    regions, loops = _parallel_regions(tasks), _enclosing_loops(tasks)
    if regions or loops:
        for buffer, (first, last) in lifetimes.items():
            first, last = regions.get(first, (first, 0))[0], regions.get(last, (0, last))[1]
            lifetimes[buffer] = _across_loops(first, last, loops)
    return lifetimes


def _parallel_regions(tasks: Sequence[Task]) -> dict[int, Lifetime]:
    """For each task among active streams, the stretch of tasks that may run at the same time."""
    regions: dict[int, Lifetime] = {}
    opened: int | None = None
    for index, task in enumerate(tasks):
        if isinstance(task.action, ActivateStreams):
            if opened is not None:
                regions.update(dict.fromkeys(range(opened, index), (opened, index)))
            opened = index if task.action.count > 1 else None
    return regions


def _enclosing_loops(tasks: Sequence[Task]) -> dict[int, list[Lifetime]]:
    """For each task in a loop, the stretches from a label to a jump back that hold it."""
    loops: dict[int, list[Lifetime]] = {}
    labels: dict[Label, int] = {}
    for index, task in enumerate(tasks):
        action = task.action
        if isinstance(action, Label):
            labels[action] = index
        elif isinstance(action, Jump | Switch):
            targets = action.labels if isinstance(action, Switch) else [action.label]
            head = min(labels.get(label, index + 1) for label in targets)
            for inside in range(head, index + 1):
                loops.setdefault(inside, []).append((head, index))
    return loops


def _across_loops(first: int, last: int, loops: dict[int, list[Lifetime]]) -> Lifetime:
    """A buffer that enters or leaves a loop is needed on all of its trips."""
    start = min((head for head, end in loops.get(first, ()) if end < last), default=first)
    return start, max((end for head, end in loops.get(last, ()) if head > first), default=last)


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


def _find_overlapping(lifetimes: dict[Buffer, Lifetime]) -> dict[Buffer, list[Buffer]]:
    """For each buffer, the others that are live with it at some time."""
    overlapping: dict[Buffer, list[Buffer]] = {}
    live: list[tuple[int, int, Buffer]] = []
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1]):
        while live and live[0][0] < first:
            heapq.heappop(live)
        overlapping[buffer] = [other for _, _, other in live]
        for other in overlapping[buffer]:
            overlapping[other].append(buffer)
        heapq.heappush(live, (last, len(overlapping), buffer))
    return overlapping
