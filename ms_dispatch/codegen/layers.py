"""Gives each task its coder, and has the coders print."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ms_dispatch.codegen.coder import OperatorCoder, TaskCoder
from ms_dispatch.codegen.context import Block, CodedTensor, Context, Printout, TaskContext
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.codegen.memory import Memory, plan_memory
from ms_dispatch.codegen.nodes import coded_node, onnx_name
from ms_dispatch.codegen.planning import Step
from ms_dispatch.codegen.refusals import refusal
from ms_dispatch.codegen.registry import candidates, precision_of
from ms_dispatch.codegen.targets import HOST
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Node
from ms_dispatch.program import Task, Tensor

#: The embedded kernels index with 32 bits.
_MOST_BYTES = 2**31 - 1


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
        return onnx_name(self.task.provenance.op)

    @property
    def title(self) -> str:
        names = self.task.provenance.nodes
        return f"{self.op} ({', '.join(names)})" if names else self.op


def layers_of(tasks: Sequence[Task], steps: Sequence[Step], printout: Printout) -> list[Layer]:
    nodes = {task: step.node for step in steps for task in step.tasks}
    layers = []
    for task in tasks:
        node = nodes.get(task) or Node(task.provenance.op, [], [], names=task.provenance.nodes)
        coder, block = _coder_class(task, node, printout.target)(), Block(task)
        coder.node = coded_node(node)
        coder.inputs, coder.outputs = _coded_tensors(task.inputs), _coded_tensors(task.outputs)
        context = (TaskContext if isinstance(coder, TaskCoder) else Context)(printout, block)
        layers.append(Layer(node, coder, context, block))
    _link_neighbours(layers)
    return layers


def _coder_class(task: Task, node: Node, target: str) -> type[OperatorCoder]:
    users: type[OperatorCoder] | None = getattr(task.action, "attributes", {}).get("coder")
    if users is not None:
        return users
    for coder in candidates(target, precision_of(node), task.provenance.op):
        if issubclass(coder, TaskCoder):
            return coder
    raise refusal(target, [f"{node}: no coder is registered for its tasks"])


def _coded_tensors(operands: Sequence[Any]) -> tuple[CodedTensor | None, ...]:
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


def print_layers(layers: Sequence[Layer], interface: Interface, printout: Printout) -> Memory:
    """Prepares the coders, lays out the arena, and lets them emit."""
    _for_each(layers, "prepare", printout.target)
    memory = plan_memory([layer.block for layer in layers], interface)
    if memory.size > _MOST_BYTES and printout.target != HOST:
        raise refusal(printout.target, [f"it needs an arena of {memory.size:,} bytes"])
    printout.offsets = memory.offsets
    _for_each(layers, "emit", printout.target)
    return memory


def _for_each(layers: Sequence[Layer], method: str, target: str) -> None:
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
