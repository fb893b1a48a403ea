"""Hands the ops that hold subgraphs to their own planning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.graph import Node, Value
from ms_dispatch.opdef.rules import NeedsValue
from ms_dispatch.plan.late_constants import LateConstants
from ms_dispatch.plan.pick import Picker
from ms_dispatch.plan.segment import Segment
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.runtime import Plan

if TYPE_CHECKING:
    from ms_dispatch.fusion.editor import Editor


def handles(node: Node) -> bool:
    return node.op in ("If", "Loop", "Scan")


class SubgraphPlanner(Protocol):
    """What the planning of If, Loop and Scan needs of the Planner."""

    snapshot: Snapshot
    picker: Picker
    is_strict: bool
    lazy_branches: bool

    def specialize_control(self, specializer: ModelSpecializer, node: Node) -> Sequence[Value]: ...

    def plan_segment(self, segment: Segment, arguments: Sequence[object]) -> Plan: ...

    def optimized(
        self, specializer: Specializer, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> Editor: ...


class ModelSpecializer(Specializer):
    """Types a graph that may have control flow. `segment` is None for a subgraph."""

    def __init__(
        self, planner: SubgraphPlanner, inputs: Inputs, segment: Segment | None = None
    ) -> None:
        super().__init__(planner.picker, inputs)
        self.planner, self._segment = planner, segment
        if segment is not None:
            self.late_constants = LateConstants(segment.late_constants)

    @property
    def is_nested(self) -> bool:
        return self._segment is None

    @cached_property
    def node_count(self) -> int:
        if self._segment is None:
            return 0
        graph, backlog = self._segment.graph, self._segment.backlog
        return sum(1 for _ in graph.walk()) + (backlog.size if backlog else 0)

    def nested(self) -> ModelSpecializer:
        """One for a subgraph, which shares this plan's symbols and guards."""
        inner = ModelSpecializer(self.planner, self.inputs)
        inner.late_constants = LateConstants(self.late_constants.nodes)
        return inner

    def await_unforeseen(self, node: Node) -> None:
        """Leaves a node pending if it reads an object slot, until a deferred task sees it."""
        if any(self.lookup(value) in self.unforeseen for value in node.reads()):
            raise NeedsValue(None)

    def _specialize(self, node: Node) -> tuple[Value, ...]:
        if not handles(node):
            return super()._specialize(node)
        return tuple(self.planner.specialize_control(self, node))
