"""What runs a model: one planner and one native Function for each way of calling it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ms_dispatch import plan, runtime
from ms_dispatch.errors import ModelError, UnsupportedError
from ms_dispatch.graph import Graph, Value
from ms_dispatch.importer import Model
from ms_dispatch.ort import feeds
from ms_dispatch.ort.errors import InvalidArgument, UnknownOp, WrongType
from ms_dispatch.ort.options import ExecutionMode, GraphOptimizationLevel, SessionOptions
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import Tensor
from ms_dispatch.runtime.threads import default_threads

Names = tuple[str, ...]
Feeds = Mapping[str, Any]
Control = runtime.RunControl | None
Call = Callable[[Feeds, Control], list[Any]]

#: How many sets of outputs, or of overridden initializers, keep their plans.
_MAX_VARIANTS = 16


class SessionPlanner(plan.Planner):
    """Refuses a plan that gives an output of another element type than the model declares."""

    #: The element type of each output that is a numeric tensor, once a plan has reached the end.
    output_dtypes: Mapping[Value, np.dtype[Any]] = {}

    def finish(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value]
    ) -> runtime.Plan:
        planned = super().finish(specializer, parameters, outputs)
        program = planned.program
        if program.outputs and list(outputs) == self.graph.outputs:
            results = zip(outputs, program.outputs, strict=True)
            dtypes = {value: made.dtype for value, made in results if isinstance(made, Tensor)}
            for value, dtype in dtypes.items():
                declared = value.declared
                if declared and declared.dtype is not None and declared.dtype != dtype:
                    raise ModelError(
                        f"output {value.name!r} is declared as {declared.dtype}, "
                        f"but its node gives {dtype}"
                    )
            self.output_dtypes = dtypes
        return planned


class Runner:
    """Runs one graph on feeds by name."""

    def __init__(self, graph: Graph, snapshot: plan.Snapshot, options: SessionOptions) -> None:
        optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        streams = 1
        if options.execution_mode == ExecutionMode.ORT_PARALLEL:
            streams = max(options.inter_op_num_threads, 0) or max(2, default_threads())
        try:
            self.planner = SessionPlanner(graph, snapshot, optimize=optimize, streams=streams)
        except UnsupportedError as error:
            raise UnknownOp(*error.args) from None
        self.function = runtime.Function(self.planner.plan, max(options.intra_op_num_threads, 0))
        self.prepare = functools.partial(feeds.prepare, graph.inputs)
        names = [value.name for value in graph.inputs]
        self.call = runtime.NamedCall(self.function, names, self.prepare)

    def profiler(self) -> runtime.Profiler:
        return runtime.Profiler(self.function, self.planner.runtime_kernels)

    def stream(self, state: Mapping[str, str], initial: Feeds) -> runtime.Stream:
        inputs, outputs = self.planner.graph.inputs, self.planner.graph.outputs
        given = {value.name: value for value in inputs if value.name in initial}
        arrays = feeds.prepare(list(given.values()), {name: initial[name] for name in given})
        return runtime.Stream(
            self.function,
            inputs,
            [value.name for value in outputs],
            self.prepare,
            state,
            {**initial, **dict(zip(given, arrays, strict=True))},
            self.planner.runtime_kernels,
        )


class Runners:
    """The runners of one model. Fewer outputs, or overridden initializers, get their own."""

    def __init__(self, model: Model, snapshot: plan.Snapshot, options: SessionOptions) -> None:
        self._model, self._snapshot, self._options = model, snapshot, options
        self._outputs = {value.name: value for value in model.graph.outputs}
        self._all: Names = tuple(value.name for value in model.graph.outputs)
        self.main = Runner(model.graph, snapshot, options)
        self._variants: dict[tuple[Names, Names], Runner] = {}
        draft = self.main.planner.draft()
        if draft is not None:
            self.main.function.add(draft)
        self.recording = None
        if options.enable_profiling:
            from ms_dispatch.ort.profiling import Recording

            self.recording = Recording(self, options.profile_file_prefix)

    def call_for(self, output_names: Sequence[str]) -> Call:
        """A function from feeds to those outputs; to all of them if none is named."""
        names = tuple(output_names) or self._all
        for name in names:
            if not isinstance(name, str):
                raise WrongType(f"an output's name is a str, not {name!r}")
            if name not in self._outputs:
                raise InvalidArgument(feeds.unknown_name("output", name, self._outputs))
        computed = tuple(name for name in self._all if name in names)
        call = self._call_of(self._runner(computed, ()))
        if self._model.defaults:
            call = functools.partial(self._call_overriding, computed, call)
        if names == computed:
            return call
        rearranged = _call_reordered if len(set(names)) == len(names) else _call_repeating
        return functools.partial(rearranged, call, [computed.index(name) for name in names])

    def runner_for(self, feed: Feeds) -> Runner:
        """The runner that gives all the outputs where these inputs are fed."""
        return self._runner(self._all, self._overridden(feed))

    def _call_of(self, runner: Runner) -> Call:
        return (
            self.recording.recorded(runner.call, runner.profiler) if self.recording else runner.call
        )

    def _overridden(self, feed: Feeds) -> Names:
        return tuple(name for name in self._model.defaults if feed.get(name) is not None)

    def _call_overriding(
        self, outputs: Names, usual: Call, feed: Feeds, control: Control
    ) -> list[Any]:
        if not isinstance(feed, dict | Mapping) or self._model.defaults.keys().isdisjoint(feed):
            return usual(feed, control)
        return self._call_of(self._runner(outputs, self._overridden(feed)))(feed, control)

    def _runner(self, outputs: Names, overridden: Names) -> Runner:
        if outputs == self._all and not overridden:
            return self.main
        runner = self._variants.get((outputs, overridden))
        if runner is None:
            graph = self._model.overriding(overridden)
            graph = replace(graph, outputs=[v for v in graph.outputs if v.name in outputs])
            runner = Runner(_without_dead_nodes(graph), self._snapshot, self._options)
            remember(self._variants, (outputs, overridden), runner)
        return runner


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Adds to a bounded cache that threads share, forgetting the oldest entries."""
    for oldest in list(cache)[: 1 - _MAX_VARIANTS]:
        cache.pop(oldest, None)
    cache[key] = value


def _without_dead_nodes(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.writes()):
            nodes.append(node)
            needed.update(node.reads())
    return replace(graph, nodes=nodes[::-1])


def _call_reordered(call: Call, positions: list[int], feed: Feeds, control: Control) -> list[Any]:
    return list(map(call(feed, control).__getitem__, positions))


def _call_repeating(call: Call, positions: list[int], feed: Feeds, control: Control) -> list[Any]:
    """Each result belongs to the caller, also where an output is asked for twice."""
    return list(map(deepcopy, _call_reordered(call, positions, feed, control)))
