"""A segment as a graph builder gets it: it prints its C, and links what was compiled from that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ms_dispatch import runtime
from ms_dispatch.errors import KernelError
from ms_dispatch.graph import Array, Declaration, Graph, Node, NodeOrigin, Value
from ms_dispatch.graph.traced import TracedSegment
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.plan.traced.restating import with_reversed_inputs

if TYPE_CHECKING:
    from ms_dispatch.codegen.jit.call_outs import CallSite
    from ms_dispatch.codegen.jit.function import PrintedSegment


class PrintableSegment:
    """Its code is best for arrays that lie as `arguments` do, and takes any others by a copy."""

    def __init__(
        self, segment: TracedSegment, snapshot: Snapshot, arguments: Sequence[Array]
    ) -> None:
        self.segment, self._snapshot = segment, snapshot
        self._updated = segment.updated_inputs
        self._orders = [
            "C" if at in self._updated else _order_of(x) for at, x in enumerate(arguments)
        ]
        #: Each node that the code calls out to, with the Function that runs it.
        self.call_outs: list[tuple[Node, runtime.Function]] = []

    @functools.cached_property
    def _printed(self) -> PrintedSegment:
        from ms_dispatch.codegen.jit.function import print_segment

        return print_segment(self.segment, self._orders, self.is_overridden)

    def is_overridden(self, node: Node) -> bool:
        """Whether a user has a say in the node's kernel."""
        if node.origin is NodeOrigin.SYNTHETIC or node.subgraphs():
            return False
        found = self._snapshot.find(node.op)
        return found is None or bool(found.pins) or not all(x.builtin for x in found.kernels)

    def c_source(self) -> str:
        return self._printed.source

    def linked(self, address: int) -> Callable[..., list[Any]]:
        graph, printed = self.segment.graph, self._printed
        inputs = [
            (kind, self._orders[at], at in self._updated, at in printed.copied)
            for at, kind in enumerate(self._types(graph.inputs))
        ]
        constants = [self.segment.types[value].value for value in printed.constants]
        self.call_outs = [(site.node, self._function_of(site)) for site in printed.sites]
        sites = [
            (function, self._types(site.arguments), self._types(x.writes()), self.is_overridden(x))
            for site, (x, function) in zip(printed.sites, self.call_outs, strict=True)
        ]
        outputs, slots = self._types(graph.outputs), printed.slot_count
        return runtime.MachineCode(address, inputs, constants, outputs, sites, slots, KernelError)

    def _types(self, values: Iterable[Value]) -> list[tuple[np.dtype[Any], int]]:
        return [(spec.dtype, spec.ndim) for spec in map(self.segment.types.__getitem__, values)]

    def _function_of(self, site: CallSite) -> runtime.Function:
        own = {value: self._declared(value) for value in site.arguments}
        node = site.node.reading([value and own.get(value, value) for value in site.node.inputs])
        graph = Graph(list(own.values()), list(node.writes()), [node])
        graph = with_reversed_inputs(graph, {own[value] for value in site.reversed})
        return runtime.Function(Planner(graph, self._snapshot).plan)

    def _declared(self, value: Value) -> Value:
        spec = self.segment.types[value]
        shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in spec.shape)
        return Value(value.name, declared=Declaration(dtype=spec.dtype, shape=shape))


def _order_of(array: Array) -> Literal["C", "F", "K"]:
    return "C" if array.flags.c_contiguous else "F" if array.flags.f_contiguous else "K"
