"""Gives each task its coder, and has the coders print."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ms_dispatch.codegen.backend import Step
from ms_dispatch.codegen.coder import OperatorCoder, TaskCoder
from ms_dispatch.codegen.context import Block, CodedTensor, Context
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.codegen.memory import Memory, plan_bands, plan_memory
from ms_dispatch.codegen.nodes import coded_node, onnx_name, precision_of
from ms_dispatch.codegen.refusals import refusal
from ms_dispatch.codegen.registry import candidates
from ms_dispatch.codegen.rows.cuts import RowAccess
from ms_dispatch.codegen.target import Target
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Node
from ms_dispatch.operators.quantized.stepped import STEPPED
from ms_dispatch.program import NativeCall, Operand, Task, Tensor


@dataclass(frozen=True, slots=True)
class Layer:
    """A task, the node that it comes from, and the coder that prints it."""

    node: Node
    coder: OperatorCoder
    context: Context
    block: Block

    @property
    def task(self) -> Task:
        return self.block.task

    @property
    def op(self) -> str:
        op = self.task.provenance.op
        return onnx_name(self.node.attributes["origin"] if op == STEPPED else op)

    @property
    def title(self) -> str:
        names = self.task.provenance.nodes
        return f"{self.op} ({', '.join(names)})" if names else self.op


def layers_of(tasks: Sequence[Task], steps: Sequence[Step], writer: CWriter) -> list[Layer]:
    step_of = {task: step for step in steps for task in step.tasks}
    layers = []
    for task in tasks:
        step, op = step_of.get(task), task.provenance.op
        node = step.node if step else Node(op, [], [], names=task.provenance.nodes)
        chosen = step.coder if step and op == node.op else None
        coder, block = (chosen or _task_coder(op, node, writer.target))(), Block(task)
        coder.node = coded_node(node)
        _give(coder, task)
        if isinstance(coder, TaskCoder):
            coder.writer = writer
        layers.append(Layer(node, coder, Context(writer, block), block))
    _link_neighbours(layers)
    return layers


def _task_coder(op: str, node: Node, target: Target) -> type[OperatorCoder]:
    """For a task that the planner added, or that a builder made of a cluster."""
    for coder in candidates(target, precision_of(node), op):
        if issubclass(coder, TaskCoder):
            return coder
    raise refusal(target, [f"{node}: there is no coder for its {op} task"])


def _give(coder: OperatorCoder, task: Task) -> None:
    coder.inputs, coder.outputs = _coded_tensors(task.inputs), _coded_tensors(task.outputs)
    if isinstance(coder, TaskCoder):
        coder.task = task


def _coded_tensors(operands: Sequence[Operand]) -> tuple[CodedTensor | None, ...]:
    return tuple(CodedTensor(x) if isinstance(x, Tensor) else None for x in operands)


def _link_neighbours(layers: Sequence[Layer]) -> None:
    writers: dict[object, list[OperatorCoder]] = defaultdict(list)
    for layer in layers:
        coder, read = layer.coder, (x.buffer for x in layer.task.inputs if isinstance(x, Tensor))
        coder.producers = list(dict.fromkeys(each for buffer in read for each in writers[buffer]))
        coder.consumers = []
        for producer in coder.producers:
            producer.consumers.append(coder)
        for y in layer.task.outputs:
            if isinstance(y, Tensor):
                writers[y.buffer].append(coder)


def print_layers(layers: Sequence[Layer], interface: Interface, writer: CWriter) -> Memory:
    """Interleaves layers, prepares their coders, lays out the arena, and lets them emit."""
    _interleave(layers, interface)
    _for_each(layers, "prepare", writer.target)
    memory = plan_memory([layer.block for layer in layers], interface)
    if memory.size >= 2 ** (writer.target.index_bits - 1):
        raise refusal(writer.target, [f"it needs an arena of {memory.size:,} bytes"])
    writer.offsets, writer.is_laid_out = memory.offsets, True
    _for_each(layers, "emit", writer.target)
    return memory


def _interleave(layers: Sequence[Layer], interface: Interface) -> None:
    tasks, accesses = [layer.task for layer in layers], [*map(_row_access, layers)]
    for layer, band in zip(layers, plan_bands(tasks, accesses, interface), strict=True):
        if band is None:
            continue
        layer.block.band = band
        _give(layer.coder, band.task)
        if isinstance(layer.coder, TaskCoder):
            layer.coder.band = band
        if band.slides:
            layer.context.include_source("embedded/slide_rows.h")


def _row_access(layer: Layer) -> RowAccess | None:
    if isinstance(layer.coder, TaskCoder):
        return layer.coder.row_access()
    action = layer.task.action
    return action.attributes.get("rows") if isinstance(action, NativeCall) else None


def _for_each(layers: Sequence[Layer], method: str, target: Target) -> None:
    """Calls a method of each coder, and raises for all that refuse."""
    obstacles: dict[str, None] = {}
    for layer in layers:
        outputs = layer.task.outputs
        if outputs and all(isinstance(y, Tensor) and y.size == 0 for y in outputs):
            continue
        try:
            getattr(layer.coder, method)(layer.context)
        except ExportError as error:
            obstacles[f"{layer.node}: {error}"] = None
        except Exception as error:
            error.add_note(f"in {type(layer.coder).__name__}.{method}, for {layer.node}")
            raise
    if obstacles:
        raise refusal(target, obstacles)
