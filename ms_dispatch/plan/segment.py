"""The part of a graph that one Program computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from ms_dispatch.graph import Dim, Expr, Graph, Node, Value, constant_of
from ms_dispatch.graph.dims import simplify
from ms_dispatch.plan.backlog import Backlog
from ms_dispatch.plan.specialize import Specializer

DeclaredShape = Sequence[int | str | None] | None


@dataclass(eq=False, repr=False)
class Segment:
    """A whole graph, the part that a deferred task left, or a loop's body."""

    graph: Graph
    #: For each input, what is certain of its shape.
    shapes: Sequence[DeclaredShape]
    #: The values that earlier segments found to be constant.
    constants: Mapping[Value, Value] = field(default_factory=dict)
    #: The nodes that wait for those of the graph, and join it as they become ready.
    backlog: Backlog | None = None
    #: The typed nodes that make those of the `constants` which are not folded yet.
    late_constants: Sequence[Node] = ()

    @classmethod
    def reading(
        cls,
        specializer: Specializer,
        reads: Iterable[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        backlog: Backlog | None = None,
        awaited: Set[Value | None] = frozenset(),
    ) -> Segment:
        """`nodes`, whose inputs are those among `reads` that are not constant.

        A late constant is an input too if it is `awaited`: a rule may need its elements.
        """
        inputs, shapes, constants, late_constants = [], [], {}, specializer.late_constants
        for value in reads:
            typed = specializer.lookup(value)
            if constant_of(typed.spec) or (typed in late_constants and value not in awaited):
                constants[value] = typed
                continue
            inputs.append(value)
            shapes.append(typed.spec and [_label(simplify(dim)) for dim in typed.spec.shape])
        graph = Graph(inputs, list(outputs), list(nodes))
        return cls(graph, shapes, constants, backlog, tuple(late_constants.nodes))

    def knowing(self, value: Value, constant: Value) -> Segment:
        """The same nodes, with one input fewer."""
        kept = [at for at, given in enumerate(self.graph.inputs) if given is not value]
        graph = replace(self.graph, inputs=[self.graph.inputs[at] for at in kept])
        shapes = [self.shapes[at] for at in kept]
        return replace(
            self, graph=graph, shapes=shapes, constants={**self.constants, value: constant}
        )


def _label(dim: Dim) -> int | str:
    return str(dim) if isinstance(dim, Expr) else dim


def remainder(
    specializer: Specializer, outputs: Sequence[Value], backlog: Backlog | None = None
) -> Segment | None:
    """What `outputs` still need, with the values that it reads as inputs.

    That is pending nodes, and what is left of the `backlog` of the segment that was typed.
    """
    late = specializer.late
    unknown = {x for x in outputs if x in late or (backlog and backlog.lacks(x, specializer))}
    if not unknown:
        return None
    needed, nodes = dict.fromkeys(outputs), []
    if backlog:
        needed |= dict.fromkeys(backlog.unread) | dict.fromkeys(
            backlog.awaited(specializer.pending)
        )
    for node in reversed(specializer.pending):
        if not needed.keys().isdisjoint(node.outputs):
            nodes.append(node)
            needed |= dict.fromkeys(node.reads())
    reads = [value for value in needed if value not in late and value not in unknown]
    nodes.reverse()
    awaited = {x for node in nodes if specializer.waits_for_no_other(node) for x in node.inputs}
    if backlog is None:
        nodes, backlog = Backlog.split(nodes, specializer)
    return Segment.reading(specializer, reads, nodes, outputs, backlog, awaited)
