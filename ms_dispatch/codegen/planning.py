"""Plans a model anew for an export target, and finds every node that stands in the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ms_dispatch import fusion, operators
from ms_dispatch.codegen.coder import OperatorCoder, TaskCoder, coded_node
from ms_dispatch.codegen.refusals import Refusals
from ms_dispatch.codegen.registry import candidates, onnx_name, precision_of
from ms_dispatch.codegen.spelling import has_c_type
from ms_dispatch.codegen.target_kernels import embedded_choice
from ms_dispatch.codegen.targets import HOST, PORTABLE
from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.fusion.interpreted import LoopKernel
from ms_dispatch.fusion.rewriting import Editor
from ms_dispatch.graph import Choice, Dim, Form, Graph, Node, Spec, Value
from ms_dispatch.operators._interpreter import emit_interpreted
from ms_dispatch.operators._weights import channels_last
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.operators.rules import as_tuple
from ms_dispatch.plan import Planner, Snapshot, control_flow
from ms_dispatch.plan.pick import Picker
from ms_dispatch.plan.snapshot import Candidates
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.plan.stretch import remainder
from ms_dispatch.program import NativeCall, Program, Task, Tensor
from ms_dispatch.program.inputs import Inputs

#: Besides the pointwise ones, the ops whose host kernels make only tasks that every target prints.
_TARGET_NEUTRAL = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Expand", "ConstantOfShape", "Shape", "Size", "Concat", "Gather", "Tile", "Pad", "Range"),
    *("DepthToSpace", "SpaceToDepth"),
)
#: A user's coder gets these only once the quantised ones have become integer ops.
_QUANTIZABLE = (
    *("Conv", "MatMul", "Gemm", "Add", "Sub", "Mul", "Relu", "Clip", "Softmax", "AveragePool"),
    *("GlobalAveragePool", "MaxPool", "QuantizeLinear", "DequantizeLinear"),
)
#: These expand to an integer op, whose coders include theirs.
_QLINEAR = ("QLinearConv", "QLinearMatMul")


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


def _users_coder(target: str, node: Node, has_kernel: bool) -> type[OperatorCoder] | None:
    """The coder that prints the node whole, unless a built-in kernel's tasks come first."""
    for coder in candidates(target, precision_of(node), node.op):
        prints_tasks = issubclass(coder, TaskCoder)
        if (has_kernel or not prints_tasks) and coder.accepts(coded_node(node)):
            return None if prints_tasks else coder
    return None


def _macs(node: Node, inputs: Sequence[Tensor], y: Tensor) -> Dim:
    """What a product costs, whoever prints it."""
    match onnx_name(node.op):
        case "Conv":
            return y.size * prod(inputs[1].shape[1:])
        case "ConvTranspose":
            return inputs[0].size * prod(inputs[1].shape[1:])
        case "MatMul" | "Gemm":
            return y.size * inputs[0].shape[0 if node.attributes.get("transA") else -1]
    return 0


class _WholeNode:
    """Lowers a node to one task on dense tensors, for a user's coder."""

    def __init__(self, coder: type[OperatorCoder]) -> None:
        self.coder = coder

    def __call__(self) -> None:
        raise NotImplementedError("a coder's node is printed, and never run")

    @classmethod
    def choice(cls, target: str, coder: type[OperatorCoder]) -> Choice:
        return Choice(cls(coder), coder.__name__, Place(target), "a user's coder", overrides=True)

    def lower(self, task: Lowering, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        def order(x: Any) -> tuple[int, ...] | None:
            return channels_last(x.ndim) if self.coder.layout == "nhwc" and x.ndim > 2 else None

        dense = tuple(x and task.dense(x, order(x)) for x in inputs)
        outputs = tuple(spec and task.output(at, order(spec)) for at, spec in enumerate(task.specs))
        action = NativeCall(task.node.op, 0, attributes={"coder": self.coder})
        task.emit(
            Task(action, dense, outputs, task.provenance, macs=_macs(task.node, dense, outputs[0]))
        )
        return outputs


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


class _TargetPicker(Picker):
    """Leaves a node without a choice where the target has no C for it."""

    def __init__(self, snapshot: Snapshot, target: str) -> None:
        super().__init__(snapshot)
        self._target = target

    def choose(self, node: Node, results: Sequence[Spec] | None) -> Choice | None:
        if results is None or not _have_c_types(*_specs(node.reads()), *results):
            return None
        choice = self._built_in(node, results)
        if node.op in (*_QUANTIZABLE, *_QLINEAR) or node.form is Form.SYNTHETIC:
            return choice
        coder = _users_coder(self._target, node, has_kernel=choice is not None)
        return _WholeNode.choice(self._target, coder) if coder else choice

    def last_resort(self, node: Node) -> Choice | None:
        """The portable kernel, for a node that the host has no kernel for even after fusion."""
        is_typed = _have_c_types(*_specs((*node.reads(), *node.writes())))
        return embedded_choice(self._target, node) if is_typed and self._is_ours(node) else None

    def choose_for_model_form(self, node: Node, restated: bool = True) -> Choice | None:
        return None

    def _is_ours(self, node: Node) -> bool:
        """Random numbers need a state that outlives a run, and exported code has none."""
        found, definition = self._candidates(node), operators.load(node.op)
        return bool(found and found.op.builtin and definition and definition.pure)

    def _built_in(self, node: Node, results: Sequence[Spec]) -> Choice | None:
        definition = operators.load(node.op)
        if definition is None or not self._is_ours(node):
            return None
        if self._target != HOST and node.op not in _TARGET_NEUTRAL and not definition.formula:
            return embedded_choice(self._target, node)
        choice = super().choose(node, results)
        return choice if choice and choice.fusable else None


def _specs(values: Iterable[Value]) -> list[Spec | None]:
    return [value.spec for value in values]


def _have_c_types(*specs: Spec | None) -> bool:
    return all(spec and has_c_type(spec.dtype) for spec in specs)


class _TargetEditor(Editor):
    target: str

    def fold(self) -> None:
        """Comes right after the quantised rewrites, and before others could absorb a node."""
        super().fold()
        for node in self.nodes:
            has_kernel = node.choice is not None
            is_open = not (node.choice and (node.choice.overrides or control_flow.handles(node)))
            is_typed = all(value.spec for value in (*node.reads(), *node.writes()))
            if is_open and is_typed and (coder := _users_coder(self.target, node, has_kernel)):
                node.choice = _WholeNode.choice(self.target, coder)


class _HiddenInputs(Inputs):
    """The exported code serves all values of its inputs, so no plan may depend on them."""

    def holds(self, spec: object) -> bool:
        return False


class TargetPlanner(Planner):
    """Makes the one Program of an export."""

    def __init__(self, graph: Graph, target: str, unfit_inputs: Mapping[str, str]) -> None:
        self.target = target
        self.steps: list[Step] = []
        snapshot = _TargetSnapshot(target)
        self._refusals = Refusals(graph, snapshot, target)
        self._refusals.check_plannable(unfit_inputs)
        super().__init__(graph, snapshot, lazy_branches=False)
        self.picker: _TargetPicker = _TargetPicker(snapshot, target)

    def plan(self, arguments: Sequence[Any]) -> Program:
        shapes = [argument.shape for argument in arguments]
        return self.plan_stretch(replace(self._whole, shapes=shapes), arguments, _HiddenInputs())

    def finish(
        self, specializer: Specializer, parameters: Sequence[Value], outputs: Sequence[Value]
    ) -> Program:
        rest = remainder(specializer, outputs)
        if rest is not None:
            self._refusals.add_waiting(specializer, rest.graph.nodes)
        return super().finish(specializer, parameters, outputs)

    def optimized(
        self, specializer: Specializer, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> Editor:
        editor = _TargetEditor(specializer, nodes, outputs)
        editor.target = self.target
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
