"""Gives every buffer of an exported model its place in the one arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ms_dispatch.codegen.interface import Interface
from ms_dispatch.program import Buffer, Home, NativeCall, Provenance, Task, Tensor
from ms_dispatch.program.arena import ALIGNMENT, lay_out

_ATTEMPTS = 48
_CALLER = Provenance("caller", None, "Caller", (), "writes the inputs and reads the outputs")


@dataclass(frozen=True, slots=True)
class Memory:
    offsets: dict[Buffer, int]
    size: int
    #: For each task, the bytes that are live while it runs.
    live_bytes: list[int]


def plan_memory(
    tasks: Sequence[Task], scratch: Sequence[Sequence[Tensor]], interface: Interface
) -> Memory:
    """Inputs are live from the start, outputs to the end, and state throughout."""
    state = tuple(port.tensor for port, _ in interface.states)
    inputs = (*(port.tensor for port in interface.inputs), *state)
    outputs = (*(port.tensor for port in interface.outputs), *state)
    timeline = [
        Task(NativeCall("write", 0), (), inputs, _CALLER),
        *(replace(t, outputs=(*t.outputs, *own)) for t, own in zip(tasks, scratch, strict=True)),
        Task(NativeCall("read", 0), outputs, (), _CALLER),
    ]
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, task in enumerate(timeline):
        for x in (*task.inputs, *task.outputs):
            if isinstance(x, Tensor) and x.buffer.constant is None:
                x.buffer.home, x.buffer.below, x.buffer.overwrites = Home.ARENA, (), None
                spans[x.buffer] = (spans.get(x.buffer, (index,))[0], index)
    offsets = _compacted(lay_out(timeline))
    size = max((start + int(buffer.size) for buffer, start in offsets.items()), default=0)
    live: list[dict[int, int]] = [{} for _ in timeline]
    for buffer, (first, last) in spans.items():
        for sizes in live[first : last + 1]:
            sizes[offsets[buffer]] = int(buffer.size)
    return Memory(offsets, max(1, size), [sum(sizes.values()) for sizes in live[1:-1]])


def _compacted(stacked: Sequence[Buffer]) -> dict[Buffer, int]:
    """Offsets for a session's arena, which is stacked in one quick pass.

    A device has no byte to spare, so this stacks again and again, each time starting with the
    buffer that reached highest, and keeps the lowest result.
    """
    order = [buffer for buffer in stacked if buffer.overwrites is None]
    rivals = {buffer: list(buffer.below) for buffer in order}
    for buffer in order:
        for other in buffer.below:
            rivals[other].append(buffer)
    attempts = []
    for _ in range(_ATTEMPTS if order else 0):
        offsets = _first_fit(order, rivals)
        ends = {buffer: start + int(buffer.size) for buffer, start in offsets.items()}
        highest = max(order, key=ends.__getitem__)
        attempts.append((ends[highest], offsets))
        order = [highest, *(buffer for buffer in order if buffer is not highest)]
    _, best = min(attempts, key=lambda attempt: attempt[0], default=(0, {}))
    return {buffer: best[buffer.overwrites or buffer] for buffer in stacked}


def _first_fit(order: Sequence[Buffer], rivals: dict[Buffer, list[Buffer]]) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        start = 0
        for taken, size in sorted(
            (offsets[x], int(x.size)) for x in rivals[buffer] if x in offsets
        ):
            if start + int(buffer.size) <= taken:
                break
            start = max(start, -(-(taken + size) // ALIGNMENT) * ALIGNMENT)
        offsets[buffer] = start
    return offsets
