"""Gives every buffer of an exported model its place in the one arena."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ms_dispatch.codegen.context import Block
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.codegen.rows.choice import choose_stages
from ms_dispatch.codegen.rows.cuts import RowAccess, find_cuts
from ms_dispatch.codegen.rows.stages import Stage
from ms_dispatch.codegen.rows.turns import BandTask, band_tasks
from ms_dispatch.program import Buffer, BufferKind, Operand, Provenance, Task, Tensor
from ms_dispatch.program.arena import Lead, find_lifetimes, fixed_offsets
from ms_dispatch.program.tasks import Label

_HOLDER = Provenance("holder", None, "Holder", (), "keeps buffers live")


@dataclass(frozen=True, slots=True)
class Memory:
    offsets: dict[Buffer, int]
    size: int
    #: For each task, the bytes that are live while it runs.
    live_bytes: list[int]


def plan_bands(
    tasks: Sequence[Task], accesses: Sequence[RowAccess | None], interface: Interface
) -> list[BandTask | None]:
    """For each task what it does on its turn in a stage, or None if it runs whole."""
    start, end = _callers_tasks(interface)
    timeline = [start, *tasks, end]
    for x in (x for task in timeline for x in (*task.inputs, *task.outputs)):
        if isinstance(x, Tensor) and x.buffer.constant is None:
            x.buffer.kind = BufferKind.ARENA

    def bands_of(stages: Sequence[Stage]) -> list[BandTask | None]:
        bands: list[BandTask | None] = [None] * len(timeline)
        for stage in stages:
            bands[stage.first : stage.last + 1] = band_tasks(stage)
        return bands[1:-1]

    def arena_bytes(stages: Sequence[Stage]) -> int:
        blocks = [Block(task, band) for task, band in zip(tasks, bands_of(stages), strict=True)]
        return plan_memory(blocks, interface).size

    cuts = find_cuts(timeline, [None, *accesses, None])
    return bands_of(choose_stages(timeline, cuts, arena_bytes))


def plan_memory(blocks: Sequence[Block], interface: Interface) -> Memory:
    start, end = _callers_tasks(interface)
    timeline, positions = [start], []
    leads: list[Lead] = []
    for at, block in enumerate(blocks):
        band = block.band
        if band and band.turn is band.stage.turns[0]:
            opened, turns = len(timeline), blocks[at : at + len(band.stage.turns)]
            written, held = _lasting([each.band for each in turns if each.band])
            timeline.append(_holder((), written))
        task = band.task if band else block.task
        positions.append(len(timeline))
        timeline.append(replace(task, outputs=(*task.outputs, *block.scratch)))
        if band and band.turn is band.stage.turns[-1]:
            leads += (Lead(*each, (opened, len(timeline))) for each in band.stage.leads())
            timeline.append(_holder(held, ()))
    timeline.append(end)
    offsets = fixed_offsets(timeline, leads)
    live: list[list[Buffer]] = [[] for _ in timeline]
    for buffer, (first, last) in find_lifetimes(timeline).items():
        for buffers in live[first : last + 1]:
            buffers.append(buffer)
    size = max([1, *(start + int(buffer.size) for buffer, start in offsets.items())])
    return Memory(offsets, size, [_bytes_covered(live[at], offsets) for at in positions])


def _holder(inputs: Iterable[Operand], outputs: Iterable[Operand]) -> Task:
    return Task(Label("hold"), tuple(inputs), tuple(outputs), _HOLDER)


def _callers_tasks(interface: Interface) -> tuple[Task, Task]:
    """Inputs are live from the start, outputs to the end, and state throughout."""
    state = [port.tensor for port, _ in interface.states]
    inputs = [port.tensor for port in interface.inputs]
    outputs = [port.tensor for port in interface.outputs]
    return _holder((), inputs + state), _holder(outputs + state, ())


def _lasting(bands: Sequence[BandTask]) -> tuple[list[Operand], list[Operand]]:
    """What a stage writes that outlasts a trip, and all that does."""
    written: list[Operand] = []
    for band in bands:
        if not band.turn.home.is_passing:
            written += band.task.outputs if band.turn.cut.window.folds else [band.result]
    passing = {band.result.buffer for band in bands if band.turn.home.is_passing}
    read = (x for band in bands for x in band.task.inputs if isinstance(x, Tensor))
    return written, [*written, *(x for x in read if x.buffer not in passing)]


def _bytes_covered(buffers: Sequence[Buffer], offsets: Mapping[Buffer, int]) -> int:
    total = reached = 0
    for start, size in sorted((offsets[buffer], int(buffer.size)) for buffer in buffers):
        total += max(0, start + size - max(start, reached))
        reached = max(reached, start + size)
    return total
