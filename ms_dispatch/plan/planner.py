"""Graph in, Program out."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ms_dispatch import fusion
from ms_dispatch.errors import InputError, UnsupportedError
from ms_dispatch.fusion.rewriting import Editor
from ms_dispatch.graph import Expr, Graph, Node, Value
from ms_dispatch.graph.dims import simplify
from ms_dispatch.operators.lowering import Assembly
from ms_dispatch.plan import control_flow
from ms_dispatch.plan.lower import Lowerer
from ms_dispatch.plan.pick import Picker, Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import Program
from ms_dispatch.program.inputs import Inputs, NeedsRealInputs

#: The sizes that a draft assumes for a first axis, and for any other, that the model leaves open.
_DRAFT_BATCH, _DRAFT_SIZE = 1, 128
_MOST_NAMED = 20

DeclaredShape = Sequence[int | str | None] | None


@dataclass(frozen=True, slots=True)
class Stretch:
    """What one Program computes: a whole graph, or the part that a deferred task left."""

    graph: Graph
    #: For each input, what is certain of its shape.
    shapes: Sequence[DeclaredShape]
    #: The values that earlier stretches found to be constant.
    constants: Mapping[Value, Value] = field(default_factory=dict)


class Planner:
    """Makes the Programs of one graph. They all share its constants and their packed forms."""

    def __init__(self, graph: Graph, snapshot: Snapshot, optimize: bool = True) -> None:
        self.graph, self.snapshot, self.optimize = graph, snapshot, optimize
        self.picker = Picker(snapshot)
        self._whole = Stretch(
            graph, [value.declared and value.declared.shape for value in graph.inputs]
        )
        unknown = [
            node
            for node in graph.walk()
            if not control_flow.handles(node) and snapshot.find(node.op) is None
        ]
        if unknown:
            raise UnsupportedError(
                f"the model uses ops that are not supported: {_listing(unknown)}"
            )

    def plan(self, arguments: Sequence[Any]) -> Program:
        """A Program for these inputs, and for all others that pass its guards."""
        return self.plan_stretch(self._whole, arguments)

    def draft(self) -> Program | None:
        """A Program for made-up inputs, or None where it takes real ones.

        Raises UnsupportedError for nodes that no kernel in scope can run.
        """
        arguments = []
        for value in self.graph.inputs:
            declared = value.declared
            if declared is None or declared.dtype is None or declared.shape is None:
                return None
            sizes = [
                dim if isinstance(dim, int) else _DRAFT_SIZE if axis else _DRAFT_BATCH
                for axis, dim in enumerate(declared.shape)
            ]
            try:
                arguments.append(np.broadcast_to(np.zeros((), declared.dtype), sizes))
            except ValueError:
                return None
        try:
            return self.plan_stretch(self._whole, arguments, Inputs(made_up=True))
        except (InputError, NeedsRealInputs):
            return None

    def plan_stretch(
        self, stretch: Stretch, arguments: Sequence[Any], inputs: Inputs | None = None
    ) -> Program:
        inputs = inputs or Inputs()
        specializer = Specializer(self.picker, inputs)
        specializer.typed.update(stretch.constants)
        parameters = []
        for value, shape, argument in zip(
            stretch.graph.inputs, stretch.shapes, arguments, strict=True
        ):
            parameters.append(Value(value.name, inputs.add(argument, value.name, shape)))
            specializer.typed[value] = parameters[-1]
        specializer.visit_all(stretch.graph.nodes)
        return self.finish(specializer, parameters, stretch.graph.outputs)

    def finish(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value]
    ) -> Program:
        """The Program of a typed graph whose inputs are `parameters`."""
        rest = remainder(specializer, outputs)
        wanted = [specializer.lookup(value) for value in (rest.graph.inputs if rest else outputs)]
        editor = self.optimized(specializer, specializer.take_nodes(), wanted)
        lowerer = Lowerer(Assembly(specializer.inputs, self.snapshot.formats), self.snapshot)
        lowerer.operands.update(zip(parameters, specializer.inputs.operands, strict=True))
        lowerer.lower_all(editor.nodes)
        if rest is None:
            return lowerer.assembly.finish(lowerer.hand_over(editor.outputs))
        lowerer.defer(
            editor.outputs, functools.partial(self.plan_stretch, rest), rest.graph.nodes[0]
        )
        return lowerer.assembly.finish(())

    def optimized(
        self, specializer: Specializer, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> Editor:
        """Typed nodes after fusion, each with a kernel."""
        editor = Editor(specializer, nodes, outputs)
        if self.optimize:
            fusion.fuse(editor, self.snapshot.builders)
        else:
            editor.fold()
        refused = [node for node in editor.nodes if node.choice is None]
        if refused:
            scope = ", ".join(map(str, self.snapshot.places))
            raise UnsupportedError(f"no kernel in the scope ({scope}) runs {_listing(refused)}")
        return editor


def remainder(specializer: Specializer, outputs: Sequence[Value]) -> Stretch | None:
    """The pending nodes that `outputs` need, with the values that they read as inputs."""
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(specializer.pending):
        if any(value in needed for value in node.writes()):
            nodes.append(node)
            needed.update(dict.fromkeys(node.reads()))
    if not nodes:
        return None
    written = {value for node in nodes for value in node.writes()}
    inputs, shapes, constants = [], [], {}
    for value in needed:
        if value in written:
            continue
        typed = specializer.lookup(value)
        if typed.spec is not None and typed.spec.constant is not None:
            constants[value] = typed
            continue
        inputs.append(value)
        dims = typed.spec and map(simplify, typed.spec.shape)
        shapes.append(dims and [str(dim) if isinstance(dim, Expr) else dim for dim in dims])
    return Stretch(Graph(inputs, list(outputs), nodes[::-1]), shapes, constants)


def _listing(nodes: Sequence[Node]) -> str:
    names = collections.defaultdict(list)
    for node in nodes:
        names[node.op] += map(repr, node.names)
    parts = []
    for op, found in names.items():
        more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        parts.append(f"{op} ({', '.join(found[:_MOST_NAMED])}{more})" if found else op)
    return "; ".join(parts)
