"""From typed nodes to tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ms_dispatch import native
from ms_dispatch.dispatch import Place
from ms_dispatch.graph import Node, Value
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.operators.lowering import Assembly, Lowering
from ms_dispatch.operators.rules import as_tuple, errors_naming
from ms_dispatch.plan import callbacks
from ms_dispatch.program import Box, Deferred, Operand, Program, Provenance, Task, Tensor


class Lowerer:
    """Lowers nodes in order, and knows where each value is kept."""

    def __init__(self, assembly: Assembly, snapshot: Any) -> None:
        self.assembly, self.snapshot = assembly, snapshot
        self.operands: dict[Value, Tensor | Box] = {}
        #: The level of the tasks that no node's kernel makes.
        self.level = native.levels()[-1]

    def operand(self, value: Value) -> Tensor | Box:
        spec, operand = value.spec, self.operands.get(value)
        if spec is not None and spec.constant is not None and not is_numeric(spec.dtype):
            return Box(spec.value)
        if spec is not None and (operand is None or spec.constant is not None):
            operand = self.operands[value] = self.assembly.known(spec) or self.operands[value]
        elif isinstance(operand, Tensor) and spec is not None and spec.items is not None:
            operand = replace(operand, items=spec.items)
        assert operand is not None, f"{value.name!r} is read before it is written"
        return operand

    def lower_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with errors_naming(node):
                self.lower(node)

    def lower(self, node: Node) -> None:
        """A kernel with a `lower` function emits its own tasks; any other is called in Python."""
        choice = node.choice
        assert choice is not None
        provenance = Provenance(
            choice.name, choice.place, node.op, node.names, choice.reason, choice.source
        )
        level = getattr(choice.implementation, "level", self.level)
        task = Lowering(self.assembly, node, level, provenance)
        inputs = [value and self.operand(value) for value in node.inputs]
        if hasattr(choice.implementation, "lower"):
            results = as_tuple(choice.implementation.lower(task, *inputs, **node.attributes))
        else:
            results = callbacks.lower_callback(task, inputs)
        for value, result in zip(node.outputs, results, strict=False):
            if value is not None and result is not None:
                self.operands[value] = result

    def helper(self, op: str, reason: str, names: tuple[str, ...] = ()) -> Lowering:
        """A Lowering for tasks that the planner adds by itself."""
        provenance = Provenance(f"{op.lower()}[{self.level}]", Place("cpu"), op, names, reason)
        return Lowering(self.assembly, Node(op, [], [], names=names), self.level, provenance)

    def hand_over(self, outputs: Sequence[Value]) -> list[Tensor | Box]:
        """The outputs, each in memory of its own."""
        results: list[Tensor | Box] = []
        for value in outputs:
            task = self.helper("Copy", f"gives the caller the output {value.name!r} as its own")
            operand = self.operand(value)
            if isinstance(operand, Box):
                results.append(callbacks.hand_over_box(task, operand))
            else:
                results.append(task.hand_over(operand))
        return results

    def defer(
        self, values: Sequence[Value], plan: Callable[[Sequence[Any]], Program], cause: Node
    ) -> None:
        """Ends the Program with a task that plans the rest from these values."""
        task = self.helper("Deferred", f"{cause} is planned from run-time values", cause.names)
        task.provenance = replace(task.provenance, kernel="deferred")
        inputs: list[Operand] = []
        for operand in map(self.operand, values):
            inputs.append(task.dense(operand) if isinstance(operand, Tensor) else operand)
        task.emit(Task(Deferred(plan), tuple(inputs), (), task.provenance))
