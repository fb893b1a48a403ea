"""What planning If and Loop have in common: typing a subgraph, and lowering it in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.dispatch import Place
from ms_dispatch.errors import InputError, KernelError, ShapeError
from ms_dispatch.graph import Choice, Graph, Node, Spec, Value
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.plan.control_flow import ModelSpecializer, SubgraphPlanner
from ms_dispatch.plan.lower import Emitter, Lowerer
from ms_dispatch.program import ObjectSlot, Operand, Tensor


class Body(NamedTuple):
    """A subgraph that has been typed and optimised."""

    #: Its own inputs, and then stand-ins for `captured`.
    parameters: Sequence[Value]
    #: The typed values of the enclosing graph that it reads.
    captured: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    #: For each output, whether it is an object slot that may turn out to hold a plain array.
    unforeseen: Sequence[bool]

    @property
    def specs(self) -> list[Spec | None]:
        return [plain(output.spec) for output in self.outputs]


def plain(spec: Spec | None) -> Spec | None:
    """The dtype and shape, without what is known of the elements; None for a Python object."""
    return Spec(spec.dtype, spec.shape) if spec and is_numeric(spec.dtype) else None


def type_body(outer: ModelSpecializer, graph: Graph, inputs: Sequence[Value] = ()) -> Body | None:
    """The subgraph for these inputs, or None where a part of it waits for run-time values."""
    inner = outer.nested()
    parameters, captured = list(inputs), []
    inner.typed.update(zip(graph.inputs, inputs, strict=True))
    for source in graph.captures:
        typed = outer.lookup(source)
        if typed in outer.late_constants:
            inner.typed[source] = typed
            continue
        # A stand-in keeps the rewrites of either graph from seeing the other's nodes.
        captured.append(typed)
        parameters.append(Value(source.name, typed.spec))
        inner.typed[source] = parameters[-1]
    inner.visit_all(graph.nodes)
    if not inner.late.isdisjoint(graph.outputs):
        return None
    outputs = [inner.lookup(output) for output in graph.outputs]
    unforeseen = [output in inner.unforeseen for output in outputs]
    editor = outer.planner.optimized(inner, inner.take_nodes(), outputs)
    return Body(parameters, captured, editor.nodes, editor.outputs, unforeseen)


def require_single(spec: Spec | None, dtype: np.dtype[Any], role: str) -> None:
    """Checks a condition or a trip count."""
    if spec is None or spec.dtype != dtype or any(dim != 1 for dim in spec.shape):
        raise ShapeError(f"its {role} must be a single {dtype}, not {spec or 'a Python object'}")


class ControlKernel:
    """What a typed If or Loop node is lowered by. `lower` takes the node's operands."""

    name: str
    lower: Callable[..., object]

    def __init__(self, planner: SubgraphPlanner) -> None:
        self.planner = planner

    def emit_node(
        self,
        specializer: ModelSpecializer,
        source: Node,
        inputs: Sequence[Value | None],
        specs: Sequence[Spec | None],
        unforeseen: Sequence[bool],
    ) -> tuple[Value, ...]:
        """Adds the typed node, which lists every value that its subgraphs read as an input."""
        choice = Choice(self, self.name, Place("cpu"), "control flow runs as jumps")
        node = Node(source.op, list(inputs), [], names=source.names, choice=choice)
        results = specializer.emit(node, specs)
        for result, is_unforeseen in zip(results, unforeseen, strict=True):
            if not is_unforeseen:
                specializer.unforeseen.discard(result)
        return results

    def inline(
        self, emit: Emitter, body: Body, arguments: Sequence[Operand]
    ) -> list[Tensor | ObjectSlot]:
        """Emits a body's tasks, and gives its outputs. An ill-formed one fails when it runs."""
        lowerer = Lowerer(emit.ctx.builder, self.planner.snapshot)
        given = zip(body.parameters, arguments, strict=True)
        lowerer.operands.update((value, operand) for value, operand in given if operand)
        try:
            lowerer.lower_all(body.nodes)
        except (InputError, KernelError) as error:
            outputs = [
                emit.ctx.allocate(s.dtype, s.shape) if s else ObjectSlot() for s in body.specs
            ]
            emit("fail", "stands for a subgraph that cannot run", [], outputs, error=error)
            return outputs
        return [lowerer.operand(output) for output in body.outputs]
