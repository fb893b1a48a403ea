"""Shares independent tasks among parallel streams."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ms_dispatch.graph import hint
from ms_dispatch.program import NativeCall, Operand, PythonCall, Task, Tensor
from ms_dispatch.runtime.kernel import TaskMaker, size_of

#: All streams meet at least this often, so that memory is reused.
_LONGEST_REGION = 512


def parallelize(tasks: Sequence[Task], stream_count: int, make: TaskMaker) -> list[Task]:
    """The same tasks in the same order, among the runtime kernels that put them on streams."""
    result: list[Task] = []
    for is_straight, group in itertools.groupby(tasks, _may_move):
        run = list(group)
        for region in _regions(run) if is_straight else [run]:
            result += _on_streams(region, stream_count, make) if is_straight else region
    return result


def _may_move(task: Task) -> bool:
    return isinstance(task.action, NativeCall | PythonCall)


def _storages(operands: Sequence[Operand]) -> set[object]:
    return {x.buffer if isinstance(x, Tensor) else x for x in operands if x is not None}


def _dependencies(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the earlier ones that must have ended before it starts."""
    writers: dict[object, int] = {}
    readers: dict[object, list[int]] = {}
    dependencies = []
    for index, task in enumerate(tasks):
        read, written = _storages(task.inputs), _storages(task.outputs)
        earlier = {writers[storage] for storage in read | written if storage in writers}
        for storage in written:
            earlier.update(readers.pop(storage, ()))
            writers[storage] = index
        for storage in read - written:
            readers.setdefault(storage, []).append(index)
        dependencies.append(earlier)
    return dependencies


def _regions(tasks: Sequence[Task]) -> Iterator[Sequence[Task]]:
    """Splits around each task that nothing can overlap, as memory is reused only between regions.

    That is one which every earlier task leads to, and every later one follows from.
    """
    dependencies, count = _dependencies(tasks), len(tasks)
    first_user = [count] * count
    for index in reversed(range(count)):
        for earlier in dependencies[index]:
            first_user[earlier] = index
    reach = [0, *itertools.accumulate(first_user, max)]
    # A task with no input writes a few sizes for the next, which is not worth a stream.
    latest = (
        max(earlier, default=-1) if task.inputs else count
        for task, earlier in zip(reversed(tasks), reversed(dependencies), strict=True)
    )
    roots = [*itertools.accumulate(latest, min, initial=count)][::-1]
    start = 0
    for index in range(count):
        if reach[index] <= index <= roots[index + 1] or index - start >= _LONGEST_REGION:
            yield from (tasks[start:index], tasks[index : index + 1])
            start = index + 1
    yield tasks[start:]


def _cost(task: Task) -> int:
    return 1 + hint(task.macs) + sum(hint(size_of(x)) for x in (*task.inputs, *task.outputs))


def _schedule(tasks: Sequence[Task], dependencies: Sequence[set[int]], count: int) -> list[int]:
    """Each task's stream: where it can start soonest, and best of all after its own input."""
    streams: list[int] = []
    ends: list[int] = []
    free_at = [0] * count
    for task, earlier in zip(tasks, dependencies, strict=True):
        ready, favourite = max(((ends[i], streams[i]) for i in earlier), default=(0, 0))
        start, _, stream = min(
            (max(ready, free), stream != favourite, stream) for stream, free in enumerate(free_at)
        )
        free_at[stream] = start + _cost(task)
        streams.append(stream)
        ends.append(free_at[stream])
    return streams


def _on_streams(tasks: Sequence[Task], stream_count: int, make: TaskMaker) -> list[Task]:
    dependencies = _dependencies(tasks)
    streams = _schedule(tasks, dependencies, stream_count)
    if not any(streams):
        return list(tasks)
    # A stream that has waited for a task of another need not wait for that one's earlier tasks.
    waited: dict[tuple[int, int], int] = {}
    waits: list[list[int]] = [[] for _ in tasks]
    for index, earlier in enumerate(dependencies):
        for other in sorted(earlier, reverse=True):
            pair = streams[index], streams[other]
            if pair[0] != pair[1] and other > waited.get(pair, -1):
                waited[pair] = other
                waits[index].append(other)
    events = {sender: event for event, sender in enumerate(set(itertools.chain(*waits)))}

    result = make("stream_active", "starts independent branches", count=max(streams) + 1)
    for index, (task, stream) in enumerate(zip(tasks, streams, strict=True)):
        if index == 0 or stream != streams[index - 1]:
            result += make("stream_switch", f"what follows is on stream {stream}", stream=stream)
        for sender in waits[index]:
            result += make(
                "stream_recv", f"waits for stream {streams[sender]}", event=events[sender]
            )
        result.append(task)
        if index in events:
            result += make("stream_send", "another stream reads the result", event=events[index])
    return result + make("stream_active", "waits for every stream", count=1)
