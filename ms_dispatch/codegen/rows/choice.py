"""Picks the stages that make the arena small, and no more of them than that takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import inf

from ms_dispatch.codegen.rows.cuts import Cut
from ms_dispatch.codegen.rows.stages import Stage, schedule
from ms_dispatch.program import Task, Tensor
from ms_dispatch.program.arena import find_lifetimes

#: The time to plan grows with the square of this.
_MOST_TURNS = 40
#: How far above the lowest estimate the plans that go to the arena planner may be.
_ALLOWANCES = (1.3, 1.12, 1.04, 1)
#: A plan of more calls has to save this share of the arena, and this many bytes.
_LEAST_SHARE, _LEAST_BYTES = 0.03, 256


def choose_stages(
    timeline: Sequence[Task],
    cuts: Sequence[Cut | None],
    arena_bytes: Callable[[Sequence[Stage]], int],
) -> Sequence[Stage]:
    """Estimates narrow the choice to a few plans, and `arena_bytes` measures those."""
    if not any(cuts):
        return ()
    estimates = _Estimates(timeline, cuts)
    plans = {tuple(map(_identity, plan)): plan for plan in estimates.plans() if plan}
    if not plans:
        return ()
    best: Sequence[Stage] = ()
    size = arena_bytes(best)
    for plan in sorted(plans.values(), key=lambda plan: sum(stage.calls for stage in plan)):
        if (own := arena_bytes(plan)) <= size - max(_LEAST_SHARE * size, _LEAST_BYTES):
            best, size = plan, own
    return best


def _identity(stage: Stage) -> tuple[int, int, int]:
    return stage.first, stage.last, stage.calls


class _Estimates:
    """The bytes that are live in each task and in each possible stage, if none were wasted."""

    def __init__(self, timeline: Sequence[Task], cuts: Sequence[Cut | None]) -> None:
        self._cuts, self._lifetimes = cuts, find_lifetimes(timeline)
        born, died = [0] * len(timeline), [0] * len(timeline)
        for buffer, (first, last) in self._lifetimes.items():
            born[first] += int(buffer.size)
            died[last] += int(buffer.size)
        #: What is live as each task starts, and while it runs whole.
        self._before = [0, *accumulate(new - old for new, old in zip(born, died, strict=True))]
        self._whole = [
            self._before[at] + born[at] - self._saved_in_place(task, at)
            for at, task in enumerate(timeline)
        ]
        self._floor = max(size for size, cut in zip(self._whole, cuts, strict=True) if not cut)
        self._ending: list[list[tuple[Stage, int]]] = [[] for _ in timeline]
        for first in range(len(timeline)):
            for stage in self._stages_from(first):
                self._ending[stage.last].append((stage, self._bytes(stage)))

    def plans(self) -> Iterator[list[Stage]]:
        """Low bands leave less unused between results and the inputs that they overwrite."""
        lowest = [0]
        for whole, stages in zip(self._whole, self._ending, strict=True):
            peaks = (max(lowest[stage.first], size) for stage, size in stages)
            lowest.append(min([max(lowest[-1], whole), *peaks]))
        for budget in (lowest[-1] * allowance for allowance in _ALLOWANCES):
            for cost in (lambda stage: stage.calls, lambda stage: 1 + stage.calls / 1e6):
                plan = self._cheapest(budget, cost)
                yield plan
                yield [self._coarsened(stage, budget) for stage in plan]

    def _saved_in_place(self, task: Task, at: int) -> int:
        sources = (task.inputs[position] for position in task.in_place)
        buffers = (x.buffer for x in sources if isinstance(x, Tensor))
        dying = (int(x.size) for x in buffers if self._lifetimes.get(x, (0, -1))[1] == at)
        return max(dying, default=0)

    def _stages_from(self, first: int) -> Iterator[Stage]:
        cuts: list[Cut] = []
        for at, cut in enumerate(self._cuts[first : first + _MOST_TURNS], first):
            if cut is None:
                return
            cuts.append(cut)
            if max(self._whole[first : at + 1]) > self._floor:
                stage = schedule(cuts, first, self._lifetimes)
                if stage is None:
                    return
                yield stage

    def _bytes(self, stage: Stage) -> int:
        lasting = self._before[stage.first]
        passing = [turn.cut.scratch_bytes for turn in stage.turns]
        for at, turn in enumerate(stage.turns):
            result, queue_bytes = turn.cut.result, turn.capacity * turn.row_bytes
            if result is None:
                outputs = turn.cut.task.outputs
                lasting += sum(int(y.buffer.size) for y in outputs if isinstance(y, Tensor))
                passing[at] -= turn.cut.scratch_bytes
            elif turn.home.is_passing:
                for during in range(at, self._lifetimes[result][1] - stage.first + 1):
                    passing[during] += queue_bytes
            elif not turn.host:
                lasting += queue_bytes or int(result.size)
        overlaps = (
            min(int(source.size), int(result.size) - lead)
            for result, source, lead in stage.leads()
            if self._lifetimes[source][1] <= stage.last
        )
        return lasting + max(passing) - max([0, *overlaps])

    def _cheapest(self, budget: float, cost: Callable[[Stage], float]) -> list[Stage]:
        """The stages of the least total cost under which every task keeps to the budget."""
        best: list[tuple[float, list[Stage]]] = [(0, [])]
        for whole, stages in zip(self._whole, self._ending, strict=True):
            options = [best[-1] if whole <= budget else (inf, [])]
            for stage, size in stages:
                if size <= budget:
                    total, plan = best[stage.first]
                    options.append((total + cost(stage), [*plan, stage]))
            best.append(min(options, key=lambda option: option[0]))
        return best[-1][1]

    def _coarsened(self, stage: Stage, budget: float) -> Stage:
        """The stage with the highest bands that keep to the budget."""
        cuts, coarseness = [turn.cut for turn in stage.turns], 2
        while coarser := schedule(cuts, stage.first, self._lifetimes, coarseness):
            if coarser.calls == stage.calls or self._bytes(coarser) > budget:
                break
            stage, coarseness = coarser, 2 * coarseness
        return stage
