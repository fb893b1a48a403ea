"""Gives every buffer of an exported model its place in the one arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ms_dispatch.codegen.context import Block
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.program import (
    Buffer,
    Home,
    KernelRef,
    NativeCall,
    Provenance,
    Provider,
    Task,
    Tensor,
)
from ms_dispatch.program.arena import ALIGNMENT, find_lifetimes, find_rivals, reuse_in_place

#: The search ends after so many stackings, or comparisons of two buffers.
_MOST_ATTEMPTS, _MOST_PAIRS = 48, 1_000_000
_CALLER = Provenance("caller", None, "Caller", (), "writes the inputs and reads the outputs")


@dataclass(frozen=True, slots=True)
class Memory:
    offsets: dict[Buffer, int]
    size: int
    #: For each task, the bytes that are live while it runs.
    live_bytes: list[int]


def plan_memory(blocks: Sequence[Block], interface: Interface) -> Memory:
    """Inputs are live from the start, outputs to the end, and state throughout."""
    state = tuple(port.tensor for port, _ in interface.states)
    inputs = (*(port.tensor for port in interface.inputs), *state)
    outputs = (*(port.tensor for port in interface.outputs), *state)
    timeline = [
        Task(NativeCall(KernelRef(Provider.TARGET, "write")), (), inputs, _CALLER),
        *(replace(each.task, outputs=(*each.task.outputs, *each.scratch)) for each in blocks),
        Task(NativeCall(KernelRef(Provider.TARGET, "read")), outputs, (), _CALLER),
    ]
    for x in (x for task in timeline for x in (*task.inputs, *task.outputs)):
        if isinstance(x, Tensor) and x.buffer.constant is None:
            x.buffer.home, x.buffer.overwrites = Home.ARENA, None
    lifetimes = find_lifetimes(timeline)
    followers = reuse_in_place(timeline, lifetimes)
    size, offsets = _lowest_stacking(find_rivals(lifetimes))
    offsets |= {buffer: offsets[buffer.overwrites] for buffer in followers if buffer.overwrites}
    changes = [0] * (len(timeline) + 1)
    for buffer, (first, last) in lifetimes.items():
        changes[first] += int(buffer.size)
        changes[last + 1] -= int(buffer.size)
    return Memory(offsets, max(1, size), list(accumulate(changes))[1:-2])


def _lowest_stacking(rivals: dict[Buffer, list[Buffer]]) -> tuple[int, dict[Buffer, int]]:
    """The arena's size, and offsets at which no buffer meets one that is live with it.

    A session stacks once, largest first. A device has no byte to spare, so this stacks again and
    again, each time starting with the buffer that reached highest, and keeps the lowest result.
    """
    order = sorted(rivals, key=lambda buffer: -int(buffer.size))
    pairs = sum(map(len, rivals.values()))
    attempts = []
    for _ in range(min(_MOST_ATTEMPTS, 1 + _MOST_PAIRS // (1 + pairs)) if order else 0):
        offsets = _first_fit(order, rivals)
        ends = {buffer: start + int(buffer.size) for buffer, start in offsets.items()}
        highest = max(order, key=ends.__getitem__)
        attempts.append((ends[highest], offsets))
        order = [highest, *(buffer for buffer in order if buffer is not highest)]
    return min(attempts, key=lambda attempt: attempt[0], default=(0, {}))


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
