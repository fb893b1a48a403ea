"""The part of a graph that one Program computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ms_dispatch.graph import Dim, Expr, Graph, Node, Value, constant_of
from ms_dispatch.graph.dims import simplify
from ms_dispatch.plan.specialize import Specializer

DeclaredShape = Sequence[int | str | None] | None


@dataclass(frozen=True, slots=True)
class Segment:
    """A whole graph, the part that a deferred task left, or a loop's body."""

    graph: Graph
    #: For each input, what is certain of its shape.
    shapes: Sequence[DeclaredShape]
    #: The values that earlier segments found to be constant.
    constants: Mapping[Value, Value] = field(default_factory=dict)

    @classmethod
    def reading(
        cls,
        specializer: Specializer,
        reads: Iterable[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
    ) -> Segment:
        """`nodes`, whose inputs are those among `reads` that are not constant."""
        inputs, shapes, constants = [], [], {}
        for value in reads:
            typed = specializer.lookup(value)
            if typed.spec is not None and constant_of(typed.spec) is not None:
                constants[value] = typed
                continue
            inputs.append(value)
            shapes.append(typed.spec and [_label(simplify(dim)) for dim in typed.spec.shape])
        return cls(Graph(inputs, list(outputs), list(nodes)), shapes, constants)

    def knowing(self, value: Value, constant: Value) -> Segment:
        """The same nodes, with one input fewer."""
        kept = [at for at, given in enumerate(self.graph.inputs) if given is not value]
        graph = replace(self.graph, inputs=[self.graph.inputs[at] for at in kept])
        return Segment(graph, [self.shapes[at] for at in kept], {**self.constants, value: constant})


def _label(dim: Dim) -> int | str:
    return str(dim) if isinstance(dim, Expr) else dim


def remainder(specializer: Specializer, outputs: Sequence[Value]) -> Segment | None:
    """The pending nodes that `outputs` need, with the values that they read as inputs."""
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(specializer.pending):
        if not needed.keys().isdisjoint(node.outputs):
            nodes.append(node)
            for value in node.reads():
                needed[value] = None
    if not nodes:
        return None
    reads = [value for value in needed if value not in specializer.late]
    return Segment.reading(specializer, reads, nodes[::-1], outputs)
