"""Serves eager calls of a composite op with the Program that a session would make of it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from ms_dispatch import dispatch
from ms_dispatch.dispatch.registry import is_ours
from ms_dispatch.graph import Form, Graph, Node, Value, constant_spec
from ms_dispatch.operators.eager import EagerKernel, Slot
from ms_dispatch.runtime import Plan


class ExpandedKernel(EagerKernel):
    """What is registered for `Operator.expand_eagerly`."""

    def plan(
        self, slots: Sequence[Slot], attributes: dict[str, Any], arguments: Sequence[Any]
    ) -> Plan:
        inputs = [_value(position, slot) for position, slot in enumerate(slots)]
        given = [value for value in inputs if value and value.spec is None]
        result = Value("result")
        node = Node(self.operator.key, inputs, [result], dict(attributes), form=Form.SYNTHETIC)
        plan: Plan = _planner(Graph(given, [result], [node])).plan(arguments)
        return plan


def _value(position: int, slot: Slot) -> Value | None:
    if slot is False:
        return None
    return Value(f"x{position}", None if slot is True else constant_spec(slot))


def _planner(graph: Graph) -> Any:
    """One that uses nothing of a user's, as its Programs outlive any registration or scope."""
    plan = importlib.import_module("ms_dispatch.plan")
    with dispatch.use("cpu", "reference"):
        snapshot = plan.Snapshot()
    snapshot.builders = dispatch.snapshot_of(snapshot.builders, only=is_ours)
    return plan.Planner(graph, snapshot)
