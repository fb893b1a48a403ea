"""The planner for one way of calling a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ms_dispatch import plan, runtime
from ms_dispatch.errors import ModelError, UnsupportedError
from ms_dispatch.fusion.editor import PaddingRequest
from ms_dispatch.fusion.pipeline import has_warned
from ms_dispatch.graph import Graph, Value
from ms_dispatch.ort.entries import settings_of
from ms_dispatch.ort.environment import warn
from ms_dispatch.ort.errors import UnknownOp
from ms_dispatch.ort.options import GraphOptimizationLevel
from ms_dispatch.ort.source import Source
from ms_dispatch.plan.backlog import Backlog
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import Tensor
from ms_dispatch.runtime.cache.entry import Entry
from ms_dispatch.text import printable


class SessionPlanner(plan.Planner):
    """Refuses a plan that gives an output of another element type than the model declares."""

    skips_padding = True
    #: The element type of each output that is a numeric tensor, once a plan has reached the end.
    output_dtypes: Mapping[Value, np.dtype[Any]] = {}
    entry: Entry | None = None
    #: The request of the latest plan in which the user has asked for padding to be skipped.
    _asked: PaddingRequest | None = None

    @property
    def padding_note(self) -> str:
        """Why the padding is computed though it was not to be; else empty."""
        why_not = self._asked and self._asked.why_not
        return f"skip_padding has no effect: {why_not}" if why_not else ""

    def padding_request(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value] | None
    ) -> PaddingRequest | None:
        request = super().padding_request(specializer, parameters, outputs)
        if request and request.is_asked:
            self._asked = request
        return request

    def _tell_of_padding(self, earlier_note: str) -> None:
        """A session that finds its plans in the cache takes the note from their entry."""
        note = self.padding_note
        if note and note != earlier_note:
            warn(printable(note))
        if self.entry is None:
            return
        if not self.entry.sources:
            self.entry.about.setdefault("padding", note)
        if self.entry.about.get("padding", "") != note:
            self.entry.refusal = "skip_padding has an effect on only some of the model's plans"

    def finish(
        self,
        specializer: Specializer,
        parameters: Sequence[Value],
        outputs: Sequence[Value],
        backlog: Backlog | None = None,
    ) -> runtime.Plan:
        earlier, note = self._asked, self.padding_note
        planned = super().finish(specializer, parameters, outputs, backlog)
        if self._asked is not earlier:
            self._tell_of_padding(note)
        if self.entry and has_warned(self.snapshot.builders):
            # Next time it may work, with a compiler say; if not, it must warn again.
            self.entry.refusal = "a graph builder has failed"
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


def planner_for(
    source: Source, outputs: Collection[str], overridden: Collection[str]
) -> SessionPlanner:
    """For those outputs, with these initializers as further inputs."""
    graph, options = source.model.overriding(overridden), source.options
    if overridden or len(outputs) < len(graph.outputs):
        wanted = [value for value in graph.outputs if value.name in outputs]
        graph = _without_dead_nodes(replace(graph, outputs=wanted))
    optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    streams, settings = options._streams(), settings_of(options._entries)
    try:
        planner = SessionPlanner(
            graph, source.snapshot, optimize, streams=streams, settings=settings
        )
    except UnsupportedError as error:
        raise UnknownOp(*error.args) from None
    planner.entry = source.entry
    return planner


def _without_dead_nodes(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.writes()):
            nodes.append(node)
            needed.update(node.reads())
    return replace(graph, nodes=nodes[::-1])
