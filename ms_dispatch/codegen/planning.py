"""Plans a model anew for an export target, and finds every node that stands in the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ms_dispatch import fusion, operators
from ms_dispatch.codegen.picking import TargetPicker
from ms_dispatch.codegen.refusals import Refusals
from ms_dispatch.codegen.targets import PORTABLE
from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.fusion.interpreted import LoopKernel
from ms_dispatch.fusion.rewriting import Editor
from ms_dispatch.graph import Form, Graph, Node, Value
from ms_dispatch.operators._interpreter import emit_interpreted
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.operators.rules import as_tuple
from ms_dispatch.plan import Planner, Snapshot, control_flow
from ms_dispatch.plan.snapshot import Candidates
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.plan.stretch import remainder
from ms_dispatch.program import Task
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.runtime import Plan


@dataclass(frozen=True, slots=True)
class Step:
    """A node as it was lowered: its tasks, its tensors, and how NumPy computes it."""

    node: Node
    #: How many tasks come before it, and its own; a view has none.
    position: int
    tasks: Sequence[Task]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    reference: Callable[..., Any]


class _Recording:
    """Lowers as the kernel does, and notes the Step."""

    def __init__(self, kernel: Any, reference: Callable[..., Any], steps: list[Step]) -> None:
        self._kernel, self._reference, self._steps = kernel, reference, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self) -> None:
        raise NotImplementedError("an exported node is printed, and never run")

    def lower(self, task: Lowering, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        position = len(task.assembly.tasks)
        outputs = as_tuple(self._kernel.lower(task, *inputs, **attributes))
        tasks = task.assembly.tasks[position:]
        self._steps.append(Step(task.node, position, tasks, inputs, outputs, self._reference))
        return outputs


class _LoopBuilder(fusion.GraphKernelBuilder):
    """Users' builders make Python functions, so export has this one alone."""

    def build(self, subgraph: fusion.Subgraph) -> LoopKernel:
        kernel = LoopKernel(subgraph, emit_interpreted)
        kernel.reference = subgraph.reference  # type: ignore[attr-defined]
        return kernel


class _TargetSnapshot(Snapshot):
    """Our own kernels alone, as users' cannot be printed."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self.places = (Place("cpu"), Place("reference"))
        self.builders = Registry("export builders", ("device", "dynamic"))
        for device in {target, PORTABLE, "cpu"}:
            self.builders.add((device, False), _LoopBuilder)

    def builtin(self, key: str) -> Candidates | None:
        found = super().builtin(key)
        return found and Candidates(found.op, [each for each in found.kernels if each.builtin])


class _TargetEditor(Editor):
    """Offers each node to users' coders after the quantised rewrites, before others absorb it."""

    target_picker: TargetPicker

    def fold(self) -> None:
        super().fold()
        for node in self.nodes:
            is_open = not (node.choice and (node.choice.overrides or control_flow.handles(node)))
            if is_open and all(value.spec for value in (*node.reads(), *node.writes())):
                users = self.target_picker.users_choice(node, has_kernel=node.choice is not None)
                node.choice = users or node.choice


class _HiddenInputs(Inputs):
    """The exported code serves all values of its inputs, so no plan may depend on them."""

    def holds(self, spec: object) -> bool:
        return False


class TargetPlanner(Planner):
    """Makes the one Program of an export."""

    def __init__(self, graph: Graph, target: str, unfit_inputs: Mapping[str, str]) -> None:
        self.steps: list[Step] = []
        snapshot = _TargetSnapshot(target)
        self._refusals = Refusals(graph, snapshot, target)
        self._refusals.check_plannable(unfit_inputs)
        super().__init__(graph, snapshot, lazy_branches=False)
        self.picker: TargetPicker = TargetPicker(snapshot, target)

    def plan(self, arguments: Sequence[Any]) -> Plan:
        shapes = [argument.shape for argument in arguments]
        return self.plan_stretch(replace(self._whole, shapes=shapes), arguments, _HiddenInputs())

    def finish(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value]
    ) -> Plan:
        rest = remainder(specializer, outputs)
        if rest is not None:
            self._refusals.add_waiting(specializer, rest.graph.nodes)
        return super().finish(specializer, parameters, outputs)

    def optimized(
        self, specializer: Specializer, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> Editor:
        editor = _TargetEditor(specializer, nodes, outputs)
        editor.target_picker = self.picker
        fusion.fuse(editor, self.snapshot.builders)
        for node in editor.nodes:
            node.choice = node.choice or self.picker.last_resort(node)
            if node.choice is None:
                self._refusals.add_without_kernel(node)
            elif not control_flow.handles(node):
                kernel = node.choice.implementation
                reference = getattr(kernel, "reference", None) or self._reference(node)
                recording = _Recording(kernel, reference, self.steps)
                node.choice = replace(node.choice, implementation=recording, kernel=None)
        if not getattr(specializer, "is_nested", False):
            self._refusals.raise_any()
        return editor

    def _reference(self, node: Node) -> Callable[..., Any]:
        found = None if node.form is Form.SYNTHETIC else self.snapshot.find(node.op)
        if found is not None and not found.op.builtin:
            function: Callable[..., Any] = found.op.reference.callable
            return function
        definition = operators.load(node.op)
        assert definition is not None
        return definition.reference
