"""Finds the fastest kernel for each node of a model, by timing the nodes where they run.

A node is timed as fusion left it, with its packed weights, its epilogue and the layouts and caches
that its neighbours leave. One plan tries a rival on many nodes at once.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ms_dispatch import operators, runtime
from ms_dispatch.dispatch import KernelEntry, OpEntry, ranking
from ms_dispatch.dispatch.registry import caller_source
from ms_dispatch.dispatch.trials import Trial
from ms_dispatch.dispatch.workloads import TunedPin, Workload, workload_of
from ms_dispatch.graph import Array, Graph, Node, Spec, Value, hint
from ms_dispatch.plan.planner import Planner
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.plan.specialize import Specializer

if TYPE_CHECKING:
    from ms_dispatch.fusion.editor import Editor, PaddingRequest

#: Two plans take turns for this long, and within these numbers of turns.
_SECONDS, _MIN_TURNS, _MAX_TURNS = 0.1, 3, 30
#: A rival must take less than this share of the usual kernel's time, as less of a gain is noise.
_SHARE_TO_WIN = 0.95


class Site(NamedTuple):
    """The nodes that one pin reaches. A fused form counts as the op that it came from."""

    op: OpEntry
    workload: Workload


Choices = dict[Site, KernelEntry]


class TunedSite(NamedTuple):
    nodes: tuple[str, ...]
    usual: KernelEntry
    pin: TunedPin


class Outcome(NamedTuple):
    sites: list[TunedSite]
    #: Seconds for one run of the whole model.
    before: float
    after: float


def tune_model(
    graph: Graph,
    arguments: Sequence[object],
    threads: int,
    progress: Callable[[Sequence[Choices]], Iterable[Choices]] = iter,
) -> Outcome:
    """The pins, which are not yet in force, for all the nodes that have a choice of kernels."""
    usual = _Variant(graph, arguments, threads, {})
    sites = {site: nodes for site, nodes in usual.planner.sites.items() if nodes.rivals}
    # Each kernel's time, as a share of the usual one's in the same spell.
    shares = {site: {nodes.kernel: 1.0} for site, nodes in sites.items()}
    seconds: dict[Site, float] = {}

    def attempt(choices: Choices) -> _Variant:
        variant = _Variant(graph, arguments, threads, choices)
        old, new = _node_seconds([usual, variant])
        for site, kernel in choices.items():
            before, after = (_time_of(sites[site].names, times) for times in (old, new))
            if before and after and variant.runs(site, kernel):
                seconds[site] = min(seconds.get(site, math.inf), before)
                shares[site][kernel] = after / before
        return variant

    for choices in progress(_rounds(sites)):
        attempt(choices)
    # The best of many timings is often a lucky one, so each winner must win again.
    winners = _winners(shares)
    if winners:
        attempt(winners)
        winners = {site: k for site, k in winners.items() if shares[site][k] < _SHARE_TO_WIN}
    before, after = _run_seconds([usual, _Variant(graph, arguments, threads, winners)])
    if not winners or after >= before:  # What a node saved, its neighbours may have paid.
        winners, after = {}, before
    tuned = []
    for site in filter(seconds.__contains__, sites):
        nodes = sites[site]
        timings = {k: share * seconds[site] / nodes.count for k, share in shares[site].items()}
        pin = TunedPin(winners.get(site, nodes.kernel), site.workload, timings, "tune")
        tuned.append(TunedSite(tuple(nodes.names), nodes.kernel, pin))
    return Outcome(tuned, before, after)


class _Nodes:
    """Those of one site in one plan."""

    def __init__(self, kernel: KernelEntry, rivals: Sequence[KernelEntry]) -> None:
        self.kernel, self.rivals = kernel, rivals
        self.names: dict[str, None] = {}
        self.count = 0


class _SurveyingPlanner(Planner):
    """Notes the sites of the graphs that it plans, loop bodies and continuations included."""

    skips_padding = True

    def __init__(self, graph: Graph, finds_rivals: bool) -> None:
        super().__init__(graph, Snapshot())
        self._finds_rivals = finds_rivals
        self.sites: dict[Site, _Nodes] = {}

    def optimized(
        self,
        specializer: Specializer,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        padding: PaddingRequest | None = None,
    ) -> Editor:
        editor = super().optimized(specializer, nodes, outputs, padding)
        for node in editor.nodes:
            kernel = node.choice and node.choice.kernel
            if kernel and kernel.handle and node.names and node.reads_only_arrays:
                self._note(node, kernel)
        return editor

    def _note(self, node: Node, kernel: KernelEntry) -> None:
        specs = [x and Spec(x.dtype, map(hint, x.shape)) for x in node.input_specs]
        definition = operators.load(node.op) if kernel.op.builtin else None
        origin = definition.origin_of(node.attributes) if definition else None
        plain = self.snapshot.builtin(origin) if origin else None
        op = plain.op if plain else kernel.op
        site = Site(op, workload_of(op, specs[:2] if plain else specs, node.attributes, True))
        if site not in self.sites:
            found = [kernel, *(self._rivals(node, kernel) if self._finds_rivals else ())]
            if plain is not None:
                own = {(k.name, k.place.precision): k for k in plain.kernels if k.builtin}
                if (kernel.name, kernel.place.precision) not in own:
                    return
                found = [*filter(None, (own.get((k.name, k.place.precision)) for k in found))]
            self.sites[site] = _Nodes(found[0], found[1:])
        self.sites[site].names.update(dict.fromkeys(node.names))
        self.sites[site].count += 1

    def _rivals(self, node: Node, usual: KernelEntry) -> list[KernelEntry]:
        """The other kernels that fit. A user's must first agree with the reference."""
        op, call = usual.op, (node.input_specs, node.attributes)
        verdicts = ranking.rank_kernels(
            op, op.kernels, self.snapshot.places, *call, opset=node.opset, planning=True, pins=()
        )
        rivals = {
            kernel.function: kernel
            for kernel, is_accepted, *_ in verdicts
            if is_accepted and kernel.function is not usual.function
            if kernel is not op.reference or not usual.builtin
        }
        return [k for k in rivals.values() if k.builtin or _agrees_with_reference(k, node)]


def _agrees_with_reference(kernel: KernelEntry, node: Node) -> bool:
    random = np.random.default_rng(0)

    def example(spec: Spec) -> Array:
        shape = [*map(hint, spec.shape)]
        is_whole = spec.dtype.kind in "biu"
        values = random.integers(0, 2, shape) if is_whole else random.standard_normal(shape)
        return np.asarray(values, spec.dtype) if spec.value is None else spec.value

    with contextlib.suppress(Exception):  # The reference refuses made-up values.
        arguments = [spec and example(spec) for spec in node.input_specs]
        return Trial(kernel.op, arguments, node.attributes).failure(kernel) is None
    return False


class _Variant:
    """The model, planned with some choices made for it, and run once."""

    def __init__(
        self, graph: Graph, arguments: Sequence[object], threads: int, choices: Choices
    ) -> None:
        with contextlib.ExitStack() as pins:
            for site, kernel in choices.items():
                pins.enter_context(TunedPin(kernel, site.workload, {}, "tune").add(caller_source()))
            self.planner = _SurveyingPlanner(graph, finds_rivals=not choices)
        self.function, self.arguments = runtime.Function(self.planner.plan, threads), arguments
        self.profiler = runtime.Profiler(self.function, self.planner.snapshot.runtime_kernels)
        self.function.run(arguments)

    def runs(self, site: Site, kernel: KernelEntry) -> bool:
        """A pin is passed over where the storage formats rule its kernel out, say."""
        nodes = self.planner.sites.get(site)
        return nodes is not None and nodes.kernel.function is kernel.function


def _rounds(sites: Mapping[Site, _Nodes]) -> list[Choices]:
    """Each rival once. Time is known by node, so the parts of a composite take turns."""
    rounds: list[tuple[Choices, set[str]]] = []
    for site, nodes in sites.items():
        for kernel in nodes.rivals:
            free = (each for each in rounds if each[1].isdisjoint(nodes.names))
            if (found := next(free, None)) is None:
                rounds.append(found := ({}, set()))
            found[0][site] = kernel
            found[1].update(nodes.names)
    return [choices for choices, _ in rounds]


def _winners(shares: Mapping[Site, Mapping[KernelEntry, float]]) -> Choices:
    best = {site: min(own, key=own.__getitem__) for site, own in shares.items()}
    return {site: k for site, k in best.items() if shares[site][k] < _SHARE_TO_WIN}


def _turns() -> Iterable[int]:
    deadline = time.perf_counter() + _SECONDS
    for turn in range(_MAX_TURNS):
        if turn >= _MIN_TURNS and time.perf_counter() > deadline:
            return
        yield turn


def _node_seconds(variants: Sequence[_Variant]) -> list[dict[tuple[str, ...], float]]:
    """For each variant, the least time that a run spent on the tasks of each group of nodes."""
    least: list[dict[tuple[str, ...], float]] = [{} for _ in variants]
    for _ in _turns():
        for variant, known in zip(variants, least, strict=True):
            spent = collections.Counter[tuple[str, ...]]()
            for span in variant.profiler.measure(variant.arguments):
                spent[span.task.provenance.nodes] += span.end - span.begin
            for names, nanoseconds in spent.items():
                known[names] = min(known.get(names, math.inf), nanoseconds / 1e9)
    return least


def _time_of(names: Mapping[str, None], times: Mapping[tuple[str, ...], float]) -> float:
    return sum(seconds for group, seconds in times.items() if not names.keys().isdisjoint(group))


def _run_seconds(variants: Sequence[_Variant]) -> list[float]:
    least = [math.inf] * len(variants)
    for _ in itertools.chain(_turns(), _turns()):
        for index, variant in enumerate(variants):
            start = time.perf_counter()
            variant.function.run(variant.arguments)
            least[index] = min(least[index], time.perf_counter() - start)
    return least
