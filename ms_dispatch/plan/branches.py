"""Plans If."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ms_dispatch.errors import Error, InputError, ModelError, UnsupportedError
from ms_dispatch.graph import Graph, Node, Value, constant_of, constant_spec, items_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import NeedsValue, constant
from ms_dispatch.plan.control_flow import ModelSpecializer, SubgraphPlanner
from ms_dispatch.plan.lower import Emitter, Lowerer
from ms_dispatch.plan.segment import Segment
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.plan.subgraphs import Body, ControlKernel, require_single, type_body
from ms_dispatch.program import ObjectSlot, Operand, Tensor
from ms_dispatch.program.inputs import NeedsRealInputs
from ms_dispatch.program.tasks import Label

#: In the order in which a condition selects them.
_BRANCHES = ("else_branch", "then_branch")
#: Fewer nodes than this are planned faster than a deferred task is.
_FEW_NODES = 40


def specialize(specializer: ModelSpecializer, node: Node) -> tuple[Value, ...]:
    """Inlines a known branch, or types both. Else `defer_branches` plans the one that is taken."""
    graphs = _graphs_of(node)
    condition = node.inputs[0] if len(node.inputs) == 1 else None
    if condition is None:
        raise ModelError("it needs one input, the condition")
    if condition in specializer.unforeseen:
        raise NeedsValue(None)
    spec = condition.spec
    require_single(spec, np.dtype(bool), "condition")
    assert spec is not None
    if constant_of(spec) is not None or items_of(spec) is not None:
        return specializer.inline(graphs[bool(constant(spec).item())])
    inputs = specializer.inputs
    if inputs.caches and inputs.holds(spec) and specializer.planner.lazy_branches:
        # A merged decoder gets a plan for each value, as no cache grows in place across a branch.
        raise NeedsValue(spec)
    specializer.await_unforeseen(node)
    bodies = None if _is_worth_deferring(specializer, graphs) else _type_both(specializer, graphs)
    if bodies is None:
        raise NeedsValue(None)
    usable = [body for body in bodies if body is not None]
    captured = [value for body in usable for value in body.captured]
    unforeseen = [any(flags) for flags in zip(*(body.unforeseen for body in usable), strict=True)]
    kernel = _InlineIf(specializer.planner, bodies)
    return kernel.emit_node(specializer, node, [condition, *captured], usable[0].specs, unforeseen)


def _graphs_of(node: Node) -> list[Graph]:
    graphs = [node.attributes.get(name) for name in _BRANCHES]
    for name, graph in zip(_BRANCHES, graphs, strict=True):
        if not isinstance(graph, Graph) or graph.inputs or len(graph.outputs) < len(node.outputs):
            raise ModelError(f"{name} must be a graph of no inputs and {len(node.outputs)} outputs")
    return [node.attributes[name] for name in _BRANCHES]


def _is_worth_deferring(specializer: ModelSpecializer, graphs: Sequence[Graph]) -> bool:
    """Whether the branches are most of the model, as where one file holds two networks."""
    if specializer.is_nested or not specializer.planner.lazy_branches:
        return False
    size = sum(1 for graph in graphs for _ in graph.walk())
    return size > _FEW_NODES and 2 * size > specializer.node_count


def _type_both(specializer: ModelSpecializer, graphs: Sequence[Graph]) -> list[Body | None] | None:
    """The branches, if they agree. Where nothing may be deferred, an ill-formed one is None."""
    bodies: list[Body | None] = []
    for graph in graphs:
        try:
            body = type_body(specializer, graph)
        except NeedsRealInputs:
            raise
        except Error as error:
            if isinstance(error, UnsupportedError) and specializer.planner.is_strict:
                raise
            if specializer.planner.lazy_branches or not isinstance(error, InputError):
                return None
            if bodies == [None]:
                raise
            bodies.append(None)
            continue
        if body is None:
            return None
        bodies.append(body)
    specs = [body.specs for body in bodies if body is not None]
    return bodies if specs[0] == specs[-1] else None


class _InlineIf(ControlKernel):
    """Both branches, as tasks that copy their results to the same place."""

    name = "if"

    def __init__(self, planner: SubgraphPlanner, bodies: Sequence[Body | None]) -> None:
        super().__init__(planner)
        self._bodies = bodies

    def lower(
        self, ctx: LoweringContext, condition: Tensor, *captured: Operand
    ) -> tuple[Operand, ...]:
        emit, arguments = Emitter(self.planner.snapshot, ctx), iter(captured)
        labels, end = [Label(name) for name in _BRANCHES], Label("end_if")
        outputs: list[Operand] = []
        emit("label_switch", "picks a branch", [condition], labels=labels)
        for label, body in zip(labels, self._bodies, strict=True):
            emit("label_set", f"starts the {label.name}", label=label)
            if body is None:
                emit("fail", f"the {label.name} is ill-formed at these shapes")
                continue
            with ctx.builder.branch():
                results = self.inline(emit, body, [next(arguments) for _ in body.captured])
                outputs = outputs or [
                    ctx.output(at, result.order) if isinstance(result, Tensor) else ObjectSlot()
                    for at, result in enumerate(results)
                ]
                for result, output in zip(results, outputs, strict=True):
                    source = emit.dense(
                        result, output.order if isinstance(output, Tensor) else None
                    )
                    emit("memcpy", f"hands on a result of the {label.name}", [source], [output])
            if label is labels[0]:
                emit("label_goto", "skips the other branch", label=end)
        emit("label_set", "ends the branches", label=end)
        return tuple(outputs)


def deciding_condition(specializer: Specializer, rest: Segment) -> Value | None:
    """The condition of the If that `rest` starts with, where a task can switch on it."""
    first = rest.graph.nodes[0]
    condition = first.inputs[0] if first.op == "If" else None
    is_typed = condition in rest.graph.inputs and condition and specializer.lookup(condition).spec
    return condition if is_typed else None


def defer_branches(
    planner: SubgraphPlanner,
    lowerer: Lowerer,
    rest: Segment,
    condition: Value,
    values: Sequence[Value],
) -> None:
    """Ends a Program with a deferred task for each branch, which plans it with all that follows.

    `values` are the typed inputs of `rest`.
    """
    node, position = rest.graph.nodes[0], rest.graph.inputs.index(condition)
    selector, others = (
        lowerer.operand(values[position]),
        [*values[:position], *values[position + 1 :]],
    )
    assert isinstance(selector, Tensor)
    emit = Emitter(planner.snapshot, lowerer.helper("If", "", node.names))
    labels = [Label(name) for name in _BRANCHES]
    emit("label_switch", "picks a branch, planned when first taken", [selector], labels=labels)
    for truth, label in enumerate(labels):
        known = Value(condition.name, constant_spec(np.full([1] * selector.ndim, truth, bool)))
        emit("label_set", f"starts the {label.name}", label=label)
        with lowerer.builder.branch():
            plan = functools.partial(planner.plan_segment, rest.knowing(condition, known))
            lowerer.defer(others, plan, node)
