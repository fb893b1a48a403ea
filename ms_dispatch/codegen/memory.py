"""Gives every buffer of an exported model its place in the one arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ms_dispatch.codegen.context import Block
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.program import Buffer, BufferKind, Provenance, Task, Tensor
from ms_dispatch.program.arena import find_lifetimes, fixed_offsets, lay_out
from ms_dispatch.program.tasks import Label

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
        Task(Label("write"), (), inputs, _CALLER),
        *(replace(each.task, outputs=(*each.task.outputs, *each.scratch)) for each in blocks),
        Task(Label("read"), outputs, (), _CALLER),
    ]
    for x in (x for task in timeline for x in (*task.inputs, *task.outputs)):
        if isinstance(x, Tensor) and x.buffer.constant is None:
            x.buffer.kind, x.buffer.overwrites = BufferKind.ARENA, None
    offsets = fixed_offsets(lay_out(timeline, search=True))
    live: list[set[Buffer]] = [set() for _ in timeline]
    for buffer, (first, last) in find_lifetimes(timeline).items():
        for buffers in live[first : last + 1]:
            buffers.add(buffer.overwrites or buffer)
    size = max([1, *(start + int(buffer.size) for buffer, start in offsets.items())])
    return Memory(offsets, size, [sum(int(x.size) for x in buffers) for buffers in live[1:-1]])
