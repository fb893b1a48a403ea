"""What runs a model: one planner and one native Function for each way of calling it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch import runtime
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.ort.errors import InvalidArgument, WrongType
from ms_dispatch.ort.source import Ports, Source

if TYPE_CHECKING:
    from ms_dispatch.ort.planning import SessionPlanner
    from ms_dispatch.runtime.cache.function import CachedFunction

Names = tuple[str, ...]
Feeds = Mapping[str, Any]
Control = runtime.RunControl | None
Call = Callable[[Feeds, Control], list[Any]]

#: How many sets of outputs, or of overridden initializers, keep their plans.
_MAX_VARIANTS = 16


class _Planning:
    """Makes its planner when that is first needed, which after a hit may be never."""

    def __init__(self, source: Source, outputs: Names, overridden: Names) -> None:
        self._arguments = source, outputs, overridden

    @cached_property
    def planner(self) -> SessionPlanner:
        from ms_dispatch.ort.planning import planner_for

        return planner_for(*self._arguments)

    def plan(self, arguments: Sequence[object]) -> runtime.Plan:
        return self.planner.plan(arguments)

    def draft(self) -> runtime.Plan | None:
        return self.planner.draft()


class Runner:
    """Gives some of a model's outputs from feeds by name, the `overridden` initializers too."""

    def __init__(self, source: Source, outputs: Names, overridden: Names = ()) -> None:
        self.outputs, self._source = outputs, source
        self._planning = planning = _Planning(source, outputs, overridden)
        threads = max(source.options.intra_op_num_threads, 0)
        self.cached: CachedFunction | None = None
        if source.entry is not None:
            from ms_dispatch.runtime.cache import function

            route = outputs, overridden
            self.cached = function.CachedFunction(
                planning.plan, threads, source.entry, route, planning.draft, bool(overridden)
            )
            self.cached.load_first()
        self.function = self.cached or runtime.Function(planning.plan, threads)
        fed = [port for port in source.ports("defaults") if port[0] in overridden]
        self.inputs = Ports(source.ports("inputs") + fed)
        self.prepare = self.inputs.prepare
        self.call = runtime.NamedCall(
            self.function,
            self.inputs.names,
            self.prepare,
            texts=self.inputs.texts,
            maps=self.inputs.maps,
        )

    @property
    def planner(self) -> SessionPlanner:
        return self._planning.planner

    @property
    def cache_note(self) -> str:
        """Whether the plan that ran last came from the plan cache, and if not, why."""
        if self.cached is None:
            return f"not used, as {self._source.why_uncached}"
        return ". A later part: ".join(self.cached.notes())

    @property
    def padding_note(self) -> str:
        """Why skip_padding has no effect, if it was asked for and has none."""
        if "planner" in vars(self._planning):
            return self.planner.padding_note
        return str(self._source.about.get("padding", ""))

    def add_draft(self) -> None:
        if (draft := self._planning.draft()) is not None:
            (self.cached.keep if self.cached else self.function.add)(draft)

    def profiler(self) -> runtime.Profiler:
        return runtime.Profiler(self.function, self._source.runtime_kernels)

    def stream(self, state: Mapping[str, str], initial: Feeds) -> runtime.Stream:
        from ms_dispatch.ort import feeds

        given = {value.name: value for value in self.inputs.values if value.name in initial}
        arrays = feeds.prepare(list(given.values()), {name: initial[name] for name in given})
        return runtime.Stream(
            self.function,
            self.inputs.values,
            self.outputs,
            self.prepare,
            state,
            {**initial, **dict(zip(given, arrays, strict=True))},
            self._source.runtime_kernels,
        )

    def sharing(self, shared: Mapping[str, str]) -> Call:
        """As `call`, but it may write an output into the input that it maps to, and give None."""
        from ms_dispatch.runtime.caches import grown_where_bound

        inputs, outputs = self.inputs.names, self.outputs
        places = {outputs.index(output): inputs.index(name) for output, name in shared.items()}
        rewrite = functools.partial(grown_where_bound, self._source.runtime_kernels, places)
        key = ("shared", *sorted(places.items()))
        function = self.function.adapted(key, list, rewrite, lambda program, _: program)
        return runtime.NamedCall(function, inputs, self.prepare)


class Runners:
    """The runners of one model. Fewer outputs, or overridden initializers, get their own."""

    def __init__(self, source: Source) -> None:
        self._source, options = source, source.options
        self._all = source.names("outputs")
        self._outputs = dict.fromkeys(self._all)
        self._defaults = dict.fromkeys(source.names("defaults"))
        self.main = Runner(source, self._all)
        self._variants: dict[tuple[Names, Names], Runner] = {}
        if not source.is_hit:
            self.main.add_draft()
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
                from ms_dispatch.ort.feeds import unknown_name

                raise InvalidArgument(unknown_name("output", name, self._outputs))
        computed = tuple(name for name in self._all if name in names)
        call = self._call_of(self._runner(computed, ()))
        if self._defaults:
            call = functools.partial(self._call_overriding, computed, call)
        if names == computed:
            return call
        rearranged = _call_reordered if len(set(names)) == len(names) else _call_repeating
        return functools.partial(rearranged, call, [computed.index(name) for name in names])

    def call_sharing(self, names: Names, shared: Mapping[str, str]) -> Call | None:
        """As `call_for`, with outputs that share an input's memory. See `Runner.sharing`.

        None where runs are being recorded, or a name is unknown.
        """
        if self.recording or not self._outputs.keys() >= set(names):
            return None
        computed = tuple(name for name in self._all if name in names)
        call = self._runner(computed, ()).sharing(shared)
        if self._defaults:
            call = functools.partial(self._call_overriding, computed, call)
        return functools.partial(_call_reordered, call, [computed.index(name) for name in names])

    def runner_for(self, feed: Feeds) -> Runner:
        """The runner that gives all the outputs where these inputs are fed."""
        return self._runner(self._all, self._overridden(feed))

    def _call_of(self, runner: Runner) -> Call:
        if self.recording:
            return self.recording.recorded(runner.call, runner.profiler)
        return runner.call

    def _overridden(self, feed: Feeds) -> Names:
        return tuple(name for name in self._defaults if feed.get(name) is not None)

    def _call_overriding(
        self, outputs: Names, usual: Call, feed: Feeds, control: Control
    ) -> list[Any]:
        if not isinstance(feed, dict | Mapping) or self._defaults.keys().isdisjoint(feed):
            return usual(feed, control)
        return self._call_of(self._runner(outputs, self._overridden(feed)))(feed, control)

    def _runner(self, outputs: Names, overridden: Names) -> Runner:
        if outputs == self._all and not overridden:
            return self.main
        runner = self._variants.get((outputs, overridden))
        if runner is None:
            runner = Runner(self._source, outputs, overridden)
            remember(self._variants, (outputs, overridden), runner)
        return runner


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Adds to a bounded cache that threads share, forgetting the oldest entries."""
    for oldest in list(cache)[: 1 - _MAX_VARIANTS]:
        cache.pop(oldest, None)
    cache[key] = value


def _call_reordered(call: Call, positions: list[int], feed: Feeds, control: Control) -> list[Any]:
    return list(map(call(feed, control).__getitem__, positions))


def _call_repeating(call: Call, positions: list[int], feed: Feeds, control: Control) -> list[Any]:
    """Each result belongs to the caller, also where an output is asked for twice."""
    from copy import deepcopy

    return list(map(deepcopy, _call_reordered(call, positions, feed, control)))
