"""Collects every node that keeps a model from being exported, for one error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ms_dispatch.codegen.registry import coders
from ms_dispatch.codegen.target import Target
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Graph, Node
from ms_dispatch.plan import Snapshot, control_flow
from ms_dispatch.text import printable

_DATA_DEPENDENT = "its results are not arrays of a shape that is known before the run"


def refusal(target: Target, obstacles: Iterable[str]) -> ExportError:
    lines = [f"the model cannot be exported for {target.name}:", *obstacles]
    return ExportError("\n  ".join(map(printable, lines)))


class Refusals:
    def __init__(self, graph: Graph, snapshot: Snapshot, target: Target) -> None:
        self._graph, self._snapshot, self._target = graph, snapshot, target
        # A captured function's nodes are named after their lines, so that many share a name.
        counts = Counter(node.name for node in graph.walk())
        self._ops = {x.name: x.op for x in graph.walk() if x.name and counts[x.name] == 1}
        self._reasons: dict[str, str] = {}
        #: The nodes of the graph that was planned last, which in the end is the model's own.
        self.outermost: Sequence[Node] = ()

    def check_plannable(self, unfit_inputs: Mapping[str, str]) -> None:
        """Raises if an input is unfit or an op unknown, as nothing can then be planned."""
        self._reasons.update(unfit_inputs)
        nodes = [node for node in self._graph.walk() if not control_flow.handles(node)]
        if unfit_inputs or any(self._snapshot.find(node.op) is None for node in nodes):
            self.check(self._graph.nodes, ())

    def add_without_coder(self, node: Node) -> None:
        self._add_hopeless([node])
        specs = [value.spec for value in (*node.reads(), *node.writes())]
        types = ", ".join(dict.fromkeys(spec.dtype.name for spec in specs if spec))
        lacking = f"there is no coder for {node.op} on {types} with these attributes"
        self._add(node, lacking if all(specs) else _DATA_DEPENDENT)

    def check(self, waiting: Sequence[Node], causes: Sequence[Node]) -> None:
        """Raises for all so far, and for the `causes` among the nodes that could not be typed."""
        # That a node has no coder says less, where it is a part of one of these.
        lacking, self._reasons = self._reasons, {}
        self._add_hopeless(Graph([], [], list(waiting)).walk())
        unfixed = (x for x in self.outermost if not all(y.spec for y in x.writes()))
        for node in (*causes, *filter(control_flow.handles, unfixed)):
            self._add(node, _DATA_DEPENDENT)
        if reasons := lacking | self._reasons:
            raise refusal(self._target, map(": ".join, reasons.items()))

    def _add_hopeless(self, nodes: Iterable[Node]) -> None:
        """Names the nodes that could not be exported, whatever their inputs."""
        coded = {op for target, _, op in coders if target in self._target.lineage}
        for node in nodes:
            if control_flow.handles(node):
                continue
            found = self._snapshot.find(node.op)
            if found is None:
                self._add(node, "no op of that name is defined")
            elif found.op.builtin and found.op.shape is None:
                self._add(node, _DATA_DEPENDENT)
            elif not found.op.builtin and not (found.op.shape and node.op in coded):
                has = {"a shape rule": found.op.shape, "a coder": node.op in coded}
                needs = " and ".join(part for part, present in has.items() if not present)
                self._add(node, f"a custom op needs {needs} to be exported")

    def _add(self, node: Node, reason: str) -> None:
        for name in node.names or ("",):
            as_written = Node(self._ops.get(name, node.op), [], [], names=(name,))
            self._reasons.setdefault(str(as_written), reason)
