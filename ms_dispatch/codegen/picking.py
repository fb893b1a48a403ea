"""Chooses how a target gets C for a node: from a user's coder, or from a kernel of ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from ms_dispatch import operators
from ms_dispatch.codegen.coder import OperatorCoder, TaskCoder
from ms_dispatch.codegen.nodes import coded_node, onnx_name
from ms_dispatch.codegen.registry import candidates, precision_of
from ms_dispatch.codegen.spelling import has_c_type
from ms_dispatch.codegen.target_kernels import embedded_choice
from ms_dispatch.codegen.targets import HOST
from ms_dispatch.dispatch import Place
from ms_dispatch.graph import Choice, Dim, Form, Node, Spec, Value
from ms_dispatch.operators._weights import channels_last
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.plan import Snapshot
from ms_dispatch.plan.pick import Picker
from ms_dispatch.program import KernelRef, NativeCall, Provider, Task, Tensor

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

    def lower(self, task: Lowering, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        def order(x: Any) -> tuple[int, ...] | None:
            return channels_last(x.ndim) if self.coder.layout == "nhwc" and x.ndim > 2 else None

        dense = tuple(x and task.dense(x, order(x)) for x in inputs)
        outputs = tuple(spec and task.output(at, order(spec)) for at, spec in enumerate(task.specs))
        action = NativeCall(
            KernelRef(Provider.TARGET, task.node.op), attributes={"coder": self.coder}
        )
        task.emit(
            Task(action, dense, outputs, task.provenance, macs=_macs(task.node, dense, outputs[0]))
        )
        return outputs


class TargetPicker(Picker):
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
        return self.users_choice(node, choice is not None, results) or choice

    def users_choice(
        self, node: Node, has_kernel: bool, results: Sequence[Spec] | None = None
    ) -> Choice | None:
        """The coder that prints the node whole, unless a built-in kernel's tasks come first."""
        for coder in candidates(self._target, precision_of(node), node.op):
            if not issubclass(coder, TaskCoder):
                if coder.accepts(coded_node(node, results)):
                    place, reason = Place(self._target), "a user's coder"
                    return Choice(_WholeNode(coder), coder.__name__, place, reason, overrides=True)
            elif has_kernel:
                break
        return None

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
