"""Plans the ops that hold subgraphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ms_dispatch.graph import Node, Value
from ms_dispatch.operators.rules import constant

if TYPE_CHECKING:
    from ms_dispatch.plan.specialize import Specializer


def handles(node: Node) -> bool:
    return node.op == "If"


def specialize(specializer: Specializer, node: Node) -> tuple[Value, ...]:
    """The typed outputs of a node whose inputs are typed."""
    assert node.inputs[0] is not None
    taken = "then_branch" if constant(node.inputs[0].spec).item() else "else_branch"
    return specializer.inline(node.attributes[taken])
