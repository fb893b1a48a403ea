# cython: freethreading_compatible=True
"""Stacks buffers in one arena, so that those which are never live together share memory."""

from ms_dispatch.graph.dims cimport hint, same
from ms_dispatch.program.tensors cimport Buffer, Tensor, lie_alike

import heapq
from collections import namedtuple

from ms_dispatch.program.memory import BufferKind
from ms_dispatch.program.tasks import ActivateStreams, Jump, Label, Switch

ALIGNMENT = 64
#: Placing a buffer looks at all that are live with it, so their number is bounded.
_MAX_OVERLAPPING = 48
#: A search ends after so many stackings, or comparisons of two buffers.
_MAX_ATTEMPTS, _MAX_PAIRS = 48, 1_000_000

#: The indices of the first and the last task that need a buffer.
Lifetime = tuple[int, int]
#: Lets a result be written over an input that it follows at a distance of `size` bytes. It holds
#: only if the result is born where `stretch` starts, and the input dies where it ends.
Lead = namedtuple("Lead", "result source size stretch", module=__name__)
cdef object ARENA = BufferKind.ARENA


def lay_out(tasks):
    """Sets `below` and `overwrites` of every arena buffer, and lists them from the bottom up.

    The order is chosen at the sizes being planned for, and is safe at any other.
    """
    lifetimes = find_lifetimes(tasks)
    followers = _reuse_in_place(tasks, lifetimes)
    floor = _set_aside(lifetimes)
    overlapping = _find_overlapping(lifetimes)
    sizes = {buffer: _footprint(buffer) for buffer in lifetimes}
    order = sorted(lifetimes, key=sizes.__getitem__, reverse=True)
    starts = _first_fit(order, sizes, overlapping)
    for buffer, start in starts.items():
        below = [other for other in overlapping[buffer] if starts[other] < start]
        buffer.below = tuple(below or floor[-1:])
    return [*floor, *sorted(starts, key=starts.__getitem__), *followers]


def fixed_offsets(tasks, leads=()):
    """Where each arena buffer starts, if no size is open.

    It is the lowest of many stackings, for a device that has no byte to spare.
    """
    lifetimes = find_lifetimes(tasks)
    for buffer in lifetimes:
        buffer.overwrites = None
    followers = _reuse_in_place(tasks, lifetimes)
    distances = {}
    for result, source, size, stretch in leads:
        source = source.overwrites or source
        if (lifetimes[result][0], lifetimes[source][1]) == stretch:
            distances[result, source] = min(size, int(result.size))
    overlapping = _find_overlapping(lifetimes)
    sizes = {buffer: int(buffer.size) for buffer in overlapping}
    starts = _lowest_stacking(sizes, overlapping, distances)
    return starts | {buffer: starts[buffer.overwrites or buffer] for buffer in followers}


cdef _first_fit(order, dict sizes, dict overlapping, distances=None):
    """Starts each buffer in turn as low as it meets none that is live with it.

    `distances` has, for a lower and an upper buffer, how far apart they start, if that is not the
    lower one's size.
    """
    cdef dict starts = {}
    cdef dict ends = {}
    for buffer in order:
        start, size = 0, sizes[buffer]
        if distances:
            obstacles = [
                (
                    starts[other] + size - distances.get((buffer, other), size),
                    _aligned(starts[other] + distances.get((other, buffer), sizes[other])),
                )
                for other in overlapping[buffer]
                if other in starts
            ]
        else:
            obstacles = [(starts[r], ends[r]) for r in overlapping[buffer] if r in starts]
        for taken, end in sorted(obstacles):
            if start + size <= taken:
                break
            start = max(start, end)
        starts[buffer], ends[buffer] = start, _aligned(start + size)
    return starts


def _lowest_stacking(dict sizes, dict overlapping, distances):
    """Stacks again and again, each time starting with the buffer that reached highest."""
    orders = [sorted(sizes, key=sizes.__getitem__, reverse=True)]
    if distances:
        # A result can slip under its input only if it is placed first. The latest are listed last.
        linked = {buffer for pair in distances for buffer in pair}
        latest_first = [buffer for buffer in reversed(list(sizes)) if buffer in linked]
        orders.append([*latest_first, *(buffer for buffer in orders[0] if buffer not in linked)])
    pairs = sum(map(len, overlapping.values()))
    attempts = []
    for order in filter(None, orders):
        for _ in range(min(_MAX_ATTEMPTS, 1 + _MAX_PAIRS // (1 + pairs))):
            starts = _first_fit(order, sizes, overlapping, distances)
            ends = {buffer: start + sizes[buffer] for buffer, start in starts.items()}
            highest = max(order, key=ends.__getitem__)
            attempts.append((ends[highest], starts))
            order = [highest, *(buffer for buffer in order if buffer is not highest)]
    return min(attempts, key=lambda attempt: attempt[0], default=(0, {}))[1]


def _set_aside(dict lifetimes):
    """Where too many buffers are live, stacks those that live longest in memory of their own.

    Returns them from the bottom up, taken out of `lifetimes`.
    """
    cdef list floor = []
    cdef list live = []
    for buffer in sorted(lifetimes, key=lifetimes.__getitem__):
        first = lifetimes[buffer][0]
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


cdef _footprint(Buffer buffer):
    """Never 0, since a buffer that is empty at these sizes may not be at others."""
    return _aligned(max(1, hint(buffer.size)))


cdef _aligned(size):
    return -(-size // ALIGNMENT) * ALIGNMENT


def find_lifetimes(tasks):
    cdef dict lifetimes = {}
    for index, task in enumerate(tasks):
        for operand in task.inputs + task.outputs:
            if isinstance(operand, Tensor) and (<Tensor>operand).buffer.kind is ARENA:
                buffer = (<Tensor>operand).buffer
                lifetimes[buffer] = (lifetimes.get(buffer, (index,))[0], index)
    regions, loops = _parallel_regions(tasks), _enclosing_loops(tasks)
    if regions or loops:
        for each, (first, last) in lifetimes.items():
            first, last = regions.get(first, (first, 0))[0], regions.get(last, (0, last))[1]
            lifetimes[each] = _across_loops(first, last, loops)
    return lifetimes


cdef _parallel_regions(tasks):
    """For each task among active streams, the stretch of tasks that may run at the same time."""
    cdef dict regions = {}
    opened = None
    for index, task in enumerate(tasks):
        if isinstance(task.action, ActivateStreams):
            if opened is not None:
                regions.update(dict.fromkeys(range(opened, index), (opened, index)))
            opened = index if task.action.count > 1 else None
    return regions


def _enclosing_loops(tasks):
    """For each task in a loop, the stretches from a label to a jump back that hold it."""
    cdef dict loops = {}
    cdef dict labels = {}
    for index, task in enumerate(tasks):
        action = task.action
        if isinstance(action, Label):
            labels[action] = index
        elif isinstance(action, (Jump, Switch)):
            targets = action.labels if isinstance(action, Switch) else [action.label]
            head = min(labels.get(label, index + 1) for label in targets)
            for inside in range(head, index + 1):
                loops.setdefault(inside, []).append((head, index))
    return loops


def _across_loops(first, last, dict loops):
    """A buffer that enters or leaves a loop is needed on all of its trips."""
    start = min((head for head, end in loops.get(first, ()) if end < last), default=first)
    return start, max((end for head, end in loops.get(last, ()) if head > first), default=last)


cdef _reuse_in_place(tasks, dict lifetimes):
    """Lets outputs take over dying inputs. Returns those outputs, taken out of `lifetimes`."""
    followers = []
    own_lifetimes = dict(lifetimes)
    for index, task in enumerate(tasks):
        result = task.outputs[0] if task.in_place else None
        if not isinstance(result, Tensor) or own_lifetimes.get(result.buffer, (-1,))[0] != index:
            continue
        for source in [task.inputs[position] for position in task.in_place]:
            if not isinstance(source, Tensor) or source.buffer not in own_lifetimes:
                continue
            if own_lifetimes[source.buffer][1] == index and _lines_up(task, source, result):
                leader = source.buffer.overwrites or source.buffer
                lifetimes[leader] = (lifetimes[leader][0], lifetimes.pop(result.buffer)[1])
                result.buffer.overwrites = leader
                followers.append(result.buffer)
                break
    return followers


cdef _lines_up(task, Tensor source, Tensor result):
    """Whether the task reads each element of the source's buffer just where it will write."""
    if not same(source.buffer.size, result.buffer.size):
        return False
    for position, x in enumerate(task.inputs):
        if isinstance(x, Tensor) and x.buffer is source.buffer:
            if position not in task.in_place or not lie_alike(x, result):
                return False
    return True


cdef _find_overlapping(dict lifetimes):
    """For each buffer, the others that are live with it at some time."""
    cdef dict overlapping = {}
    cdef list live = []
    for buffer in sorted(lifetimes, key=lifetimes.__getitem__):
        first, last = lifetimes[buffer]
        while live and live[0][0] < first:
            heapq.heappop(live)
        overlapping[buffer] = [other for _, _, other in live]
        for other in overlapping[buffer]:
            overlapping[other].append(buffer)
        heapq.heappush(live, (last, len(overlapping), buffer))
    return overlapping
