"""Gives each node its coder, while the planner plans a model for an export target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from ms_dispatch import fusion, native, operators
from ms_dispatch.codegen.coder import NodeLowering, OperatorCoder, TaskCoder
from ms_dispatch.codegen.fallbacks import computed_in_float
from ms_dispatch.codegen.nodes import coded_node, coder_names, onnx_name, precision_of
from ms_dispatch.codegen.refusals import Refusals
from ms_dispatch.codegen.registry import candidates
from ms_dispatch.codegen.rewrites.forests import simplify_forests
from ms_dispatch.codegen.rewrites.frames import view_frames
from ms_dispatch.codegen.rewrites.integers import keep_integers
from ms_dispatch.codegen.rewrites.padding import fold_pads
from ms_dispatch.codegen.rewrites.weights import EXPANSIONS, fold_weights, reads_narrow_weights
from ms_dispatch.codegen.rows.cuts import Pointwise
from ms_dispatch.codegen.spelling import has_c_type
from ms_dispatch.codegen.target import Target
from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.interpreted import LoopKernel
from ms_dispatch.graph import Choice, Dim, Graph, Node, NodeOrigin, Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.opdef.kernels import NativeKernel
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.plan import Snapshot, control_flow
from ms_dispatch.plan.pick import Picker
from ms_dispatch.program import KernelRef, NativeCall, Provider, Task, Tensor

#: A coder gets one of these whole only once the quantised ones have become integer ops.
_QUANTIZABLE = (
    *("Conv", "MatMul", "Gemm", "Add", "Sub", "Mul", "Relu", "Clip", "Softmax", "AveragePool"),
    *("GlobalAveragePool", "MaxPool", "QuantizeLinear", "DequantizeLinear"),
    *("QLinearConv", "QLinearMatMul"),
)
_WITH_WEIGHTS = ("Conv", "MatMul", "Gemm", "Gather")


@dataclass(frozen=True, slots=True)
class Step:
    """A node as it was lowered: its coder, its tasks, its tensors, and how NumPy computes it."""

    node: Node
    #: None for a cluster whose builder gave it a loop.
    coder: type[OperatorCoder] | None
    #: How many tasks come before it, and its own; a view has none.
    position: int
    tasks: Sequence[Task]
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]
    reference: Callable[..., object]


class _CodedKernel:
    """What the planner lowers a node by. It notes the Step."""

    def __init__(
        self, backend: CoderBackend, coder: type[OperatorCoder] | None, lowering: NodeLowering
    ) -> None:
        self._backend, self._coder, (self._lower, self.level) = backend, coder, lowering

    def lower(self, ctx: LoweringContext, *inputs: Tensor | None, **attributes: object) -> object:
        position, reference = len(ctx.builder.tasks), self._backend.reference(ctx.node)
        outputs = as_tuple(self._lower(ctx, *inputs, **attributes))
        tasks = ctx.builder.tasks[position:]
        step = Step(ctx.node, self._coder, position, tasks, inputs, outputs, reference)
        self._backend.steps.append(step)
        return outputs


class CoderBackend:
    """The planner's Backend for an export. Users' kernels and scopes play no part in it."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.steps: list[Step] = []
        #: The names of the quantised nodes that no integer layer has taken.
        self.in_float: set[str] = set()
        self.snapshot = Snapshot(builtin_only=True)
        self.snapshot.builders = _builders_for(target)
        self.refusals = Refusals(graph, self.snapshot, target)
        self.check = self.refusals.check
        self._target, self._kernels = target, Picker(self.snapshot, uses_tiles=False)

    def choose(self, node: Node, results: Sequence[Spec] | None) -> Choice | None:
        is_early = node.op in _QUANTIZABLE or node.origin is NodeOrigin.SYNTHETIC
        return None if results is None else self._first(node, results, whole=not is_early)

    def expansion(self, node: Node) -> Callable[..., object] | None:
        return EXPANSIONS.get(node.op) if self._target.saves_flash else None

    def revise(self, editor: Editor) -> None:
        """Offers each node to the coders that would print it whole, before a rewrite absorbs it."""
        if self._target.saves_flash:
            fold_weights(editor)
            keep_integers(editor)
            simplify_forests(editor)
            view_frames(editor)
        editor.fold()
        fold_pads(editor)
        self.in_float.update(computed_in_float(editor.nodes))
        for node in editor.nodes:
            results = [value.spec for value in node.writes() if value.spec]
            is_taken = control_flow.handles(node) or (node.choice and node.choice.overrides)
            if not is_taken and len(results) == len([*node.writes()]):
                node.choice = self._first(node, results, whole=True)
            # A rewrite would make new weights of them, with no levels.
            if node.choice and node.op in _WITH_WEIGHTS and reads_narrow_weights(node):
                node.choice = node.choice._replace(fusable=False)

    def adopt(self, nodes: Sequence[Node]) -> None:
        """A builder gives a cluster a loop or a coder. A function would need Python."""
        self.refusals.outermost = nodes
        for node in nodes:
            if node.choice is None:
                self.refusals.add_without_coder(node)
            elif isinstance(built := node.choice.implementation, LoopKernel):
                kernel = _CodedKernel(self, None, NodeLowering(built.lower, built.level))
                node.choice = node.choice._replace(implementation=kernel)
            elif isinstance(built, type) and issubclass(built, OperatorCoder):
                kernel = _CodedKernel(self, built, _whole(built))
                node.choice = node.choice._replace(implementation=kernel)

    def reference(self, node: Node) -> Callable[..., object]:
        if node.choice and node.choice.reference:
            return node.choice.reference
        definition, found = operators.load(node.op), self.snapshot.find(node.op)
        assert found is not None
        is_ours = self._is_ours(node)
        return definition.reference if definition and is_ours else found.op.reference.callable

    def _is_ours(self, node: Node) -> bool:
        """A user's op may have the name of one of ours."""
        found = self.snapshot.find(node.op)
        return node.origin is NodeOrigin.SYNTHETIC or bool(found and found.op.builtin)

    def _first(self, node: Node, results: Sequence[Spec], whole: bool) -> Choice | None:
        """The first coder that takes the node, skipping those for `whole` nodes unless asked."""
        specs = (*(value.spec for value in node.reads()), *results)
        if not all(spec and has_c_type(spec.dtype) for spec in specs):
            return None
        names = coder_names(node.op, node.attributes.get("origin", ""))
        whole &= node.op in names  # A Conv's coder knows of no epilogue.
        for coder in candidates(self._target, precision_of(node), *names):
            if issubclass(coder, TaskCoder):
                lowering = self._is_ours(node) and coder.lowering(node, self._native(node, results))
            else:
                lowering = whole and _whole(coder)
            if lowering and coder.accepts(coded_node(node, results)):
                kernel, fusable = _CodedKernel(self, coder, lowering), issubclass(coder, TaskCoder)
                place, reason = Place(self._target.name), "the first coder that takes it"
                name = coder.__name__
                return Choice(kernel, name, place, reason, fusable=fusable, overrides=not fusable)
        return None

    def _native(self, node: Node, results: Sequence[Spec]) -> NodeLowering | None:
        choice = self._kernels.choose(node, results)
        kernel = choice.implementation if choice and choice.fusable else None
        return (
            NodeLowering(kernel.lower, kernel.level) if isinstance(kernel, NativeKernel) else None
        )


def _builders_for(target: Target) -> Registry:
    """The graph builders of the target and then of its fallbacks, all under its name."""
    builders = Registry(fusion.builders.name, fusion.builders.key_names)
    for device in reversed(target.lineage):
        for builder in reversed(fusion.builders.lookup(device, False)):
            builders.add((target.name, False), builder)
    return builders


def _whole(coder: type[OperatorCoder]) -> NodeLowering:
    return NodeLowering(functools.partial(_lower_whole, coder.layout), native.levels()[-1])


def _lower_whole(
    layout: str, ctx: LoweringContext, /, *inputs: Tensor | None, **_: object
) -> object:
    """One task on dense tensors."""

    def order(x: Tensor | Spec) -> tuple[int, ...] | None:
        return channels_last(x.ndim) if layout == "nhwc" and x.ndim > 2 else None

    if layout == ANY and _is_elementwise(inputs, ctx.specs):
        return _lower_flat(ctx, inputs)
    dense = tuple(x and ctx.dense(x, order(x)) for x in inputs)
    outputs = tuple(spec and ctx.output(at, order(spec)) for at, spec in enumerate(ctx.specs))
    action = NativeCall(KernelRef(Provider.TARGET, ctx.node.op))
    macs = _macs(ctx.node, [*filter(None, dense)], outputs[0])
    ctx.emit(Task(action, dense, outputs, ctx.provenance, macs=macs))
    return outputs


def _is_elementwise(inputs: Sequence[Tensor | None], results: Sequence[Spec | None]) -> bool:
    """Whether all have one shape, but for inputs of a single element."""
    shapes = {tuple(x.shape) for x in inputs if x and x.size != 1}
    return len(shapes) == 1 and all(tuple(y.shape) in shapes for y in results if y)


def _lower_flat(ctx: LoweringContext, inputs: Sequence[Tensor | None]) -> object:
    """One task on flat runs of elements, in the order of the first input that is no constant."""

    def flat(x: Tensor | None) -> Tensor | None:
        return x and x.view((x.size,), (1,))

    order = min((x for x in inputs if x and x.size != 1), key=lambda x: x.is_constant).order
    dense = [x and (x if x.size == 1 else ctx.dense(x, order)) for x in inputs]
    outputs = tuple(spec and ctx.output(at, order) for at, spec in enumerate(ctx.specs))
    # A coder may look at the value of a constant, which must therefore be given whole.
    has_table = any(x and x.size != 1 and x.is_constant for x in dense)
    attributes = {} if has_table else {"rows": Pointwise()}
    action = NativeCall(KernelRef(Provider.TARGET, ctx.node.op), attributes=attributes)
    ctx.emit(Task(action, tuple(map(flat, dense)), tuple(map(flat, outputs)), ctx.provenance))
    return outputs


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
