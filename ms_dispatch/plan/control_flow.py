"""Hands the ops that hold subgraphs to their own planning."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.graph import Graph, Node, Value
from ms_dispatch.operators.rules import NeedsValue
from ms_dispatch.plan.specialize import Specializer

if TYPE_CHECKING:
    from ms_dispatch.plan.planner import Planner
    from ms_dispatch.program.inputs import Inputs

#: The module whose `specialize` plans each op. Most models need none, so they load on first use.
_PLANNERS = {"If": "branches", "Loop": "loops", "Scan": "scans"}


def handles(node: Node) -> bool:
    return node.op in _PLANNERS


class ModelSpecializer(Specializer):
    """Types a graph that may have control flow. `graph` is None for a subgraph."""

    def __init__(self, planner: Planner, inputs: Inputs, graph: Graph | None = None) -> None:
        super().__init__(planner.picker, inputs)
        self.planner, self._graph = planner, graph

    @property
    def is_nested(self) -> bool:
        return self._graph is None

    @cached_property
    def node_count(self) -> int:
        return sum(1 for _ in self._graph.walk()) if self._graph else 0

    def nested(self) -> ModelSpecializer:
        """One for a subgraph, which shares this plan's symbols and guards."""
        return ModelSpecializer(self.planner, self.inputs)

    def await_unforeseen(self, node: Node) -> None:
        """Leaves a node pending if it reads a box, until a deferred task has seen what is in it."""
        if any(self.lookup(value) in self.unforeseen for value in node.reads()):
            raise NeedsValue(None)

    def visit(self, source: Node) -> None:
        # Each deferred task of a chain goes through all that follows, so this must be quick.
        if self.late.isdisjoint(source.inputs):
            super().visit(source)
        else:
            self._postpone(source)

    def _specialize(self, node: Node) -> tuple[Value, ...]:
        if node.op not in _PLANNERS:
            return super()._specialize(node)
        module = importlib.import_module(f"{__package__}.{_PLANNERS[node.op]}")
        return tuple(module.specialize(self, node))
