"""States an eager call as a graph, for the planner."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ms_dispatch.dispatch import Place
from ms_dispatch.graph import Choice, Constant, Graph, Node, NodeOrigin, Value, constant_spec
from ms_dispatch.opdef.kernels import EagerKernel, NativeKernel
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.runtime import Plan

#: What stands at one position of a call: True for an array, a packed constant, or False for none.
Slot = bool | Constant


class CallPlanner:
    """Makes the Programs of the calls of a kernel that have these slots and attributes.

    Of the registries, only the storage formats bring in anything of a user's.
    """

    def __init__(
        self, kernel: EagerKernel, slots: Sequence[Slot], attributes: dict[str, object]
    ) -> None:
        self.snapshot, self._kernel = Snapshot(builtin_only=True), kernel
        inputs = [_value(position, slot) for position, slot in enumerate(slots)]
        node = Node(kernel.signature.key, inputs, [], copy.deepcopy(attributes))
        if isinstance(kernel, NativeKernel):
            node.origin = NodeOrigin.CALLED
            node.choice = Choice(kernel, kernel.name, Place("cpu"), "called eagerly")
        else:
            node.origin, node.outputs = NodeOrigin.SYNTHETIC, [Value("result")]
        given = [value for value in inputs if value and value.spec is None]
        self._planner = Planner(Graph(given, [*node.writes()], [node]), self.snapshot)

    def plan(self, arguments: Sequence[object]) -> Plan:
        """The Program of a call whose `arguments` fill the slots that are True."""
        if isinstance(self._kernel, NativeKernel):
            assert self._kernel.shape is not None
            return self._planner.plan_call(arguments, self._kernel.shape)
        return self._planner.plan(arguments)


def _value(position: int, slot: Slot) -> Value | None:
    if slot is False:
        return None
    return Value(f"x{position}", None if slot is True else constant_spec(slot))
