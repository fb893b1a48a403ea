"""Runs an exported Program with NumPy's references, to know what each layer should write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ms_dispatch import native
from ms_dispatch.codegen.backend import Step
from ms_dispatch.codegen.interface import Interface
from ms_dispatch.errors import KernelError
from ms_dispatch.graph import Array, Graph
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.program import Buffer, NativeCall, Task, Tensor
from ms_dispatch.program.tasks import Jump, Label, Switch

#: A run on made-up inputs may loop for ever.
_MAX_TASKS_RUN = 200_000


@dataclass(frozen=True, slots=True)
class Answer:
    """The elements of a buffer, in the order of memory, once the task at `layer` has run."""

    layer: int
    buffer: Buffer
    values: Array


@dataclass(frozen=True, slots=True)
class KnownAnswers:
    inputs: Sequence[Array]
    layers: Sequence[Answer]
    outputs: Sequence[Array]


def known_answers(
    graph: Graph, tasks: Sequence[Task], steps: Sequence[Step], interface: Interface
) -> KnownAnswers | None:
    """For the first made-up inputs that the model takes, or None if it takes none of them."""
    for inputs in _inputs_to_try(graph, interface):
        machine = _Machine(tasks, steps)
        for port, _ in interface.states:
            machine.view(port.tensor)[...] = 0 if port.content is None else port.content
        for port, array in zip(interface.inputs, inputs, strict=True):
            machine.view(port.tensor)[...] = array
        try:
            with np.errstate(all="ignore"):
                layers = machine.run()
        except Exception:  # A user's reference may fail in any way.
            continue
        return KnownAnswers(inputs, layers, [machine.view(y.tensor) for y in interface.outputs])
    return None


def _inputs_to_try(graph: Graph, interface: Interface) -> Iterator[list[Array]]:
    """A function's example comes first, unless it is only zeros, which would test little."""
    example = [port.content for port in interface.inputs if port.content is not None]
    if any(x.any() for x in example):
        yield example
        return
    for integer, varies in itertools.product(_integers_to_try(graph), (True, False)):
        rng = np.random.default_rng(0)
        yield [_sample(rng, port.tensor, integer, varies) for port in interface.inputs]
    if example:
        yield example


def _integers_to_try(graph: Graph) -> Iterator[int]:
    """First those that an input is compared with, such as a sample rate that selects a branch."""
    for node in graph.nodes:
        if node.op == "Equal" and any(value in graph.inputs for value in node.inputs):
            arrays = (value.spec.value for value in node.reads() if value.spec)
            yield from (
                int(x.item())
                for x in arrays
                if x is not None and x.size == 1 and x.dtype.kind == "i"
            )
    yield from (1, 0)


def _sample(rng: np.random.Generator, tensor: Tensor, integer: int, varies: bool) -> Array:
    """Wide integers that vary are 0 or 1, which suits both masks and indices.

    All alike, they would give rows without variance, whose normalisation is rounding noise.
    """
    shape = tuple(map(int, tensor.shape))
    if tensor.dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, shape), tensor.dtype)
    if tensor.dtype.kind == "b" or tensor.dtype.itemsize > 1:
        is_mixed = varies and tensor.size > 1
        values = rng.integers(0, 2, shape) if is_mixed else np.full(shape, integer)
        return np.asarray(values).astype(tensor.dtype)
    return np.asarray(rng.integers(0, 256, shape)).astype(tensor.dtype)


class _Machine:
    """Gives each buffer memory of its own, and runs a node's reference in place of its kernels."""

    def __init__(self, tasks: Sequence[Task], steps: Sequence[Step]) -> None:
        self._tasks = tasks
        self._memory: dict[Buffer, Array] = {}
        self._labels = {t.action: at for at, t in enumerate(tasks) if isinstance(t.action, Label)}
        self._steps = {step.position: step for step in steps if step.tasks}

    def view(self, tensor: Tensor) -> Array:
        known = tensor.value
        if known is not None:
            return known
        width, buffer = tensor.dtype.itemsize, tensor.buffer
        memory = self._memory.setdefault(buffer, np.zeros(int(buffer.size), np.uint8))
        if tensor.size == 0:
            return np.empty([int(dim) for dim in tensor.shape], tensor.dtype)
        shape, strides = [*map(int, tensor.shape)], [int(s) * width for s in tensor.strides]
        return np.ndarray(shape, tensor.dtype, memory, int(tensor.offset) * width, strides)

    def run(self) -> list[Answer]:
        """What each layer wrote the first time that it ran."""
        answers: dict[int, list[Answer]] = {}
        at = 0
        for _ in range(_MAX_TASKS_RUN):
            if at == len(self._tasks):
                return [answer for each in answers.values() for answer in each]
            task, step = self._tasks[at], self._steps.get(at)
            if step is not None:
                at += len(step.tasks)
                answers.setdefault(at, self._run_step(step, at - 1))
            elif isinstance(task.action, Jump):
                at = self._labels[task.action.label]
            elif isinstance(task.action, Switch) and isinstance(selector := task.inputs[0], Tensor):
                at = self._labels[task.action.labels[int(self.view(selector).item())]]
            else:
                self._run_task(task)
                at += 1
        raise KernelError("the run does not end")

    def _run_step(self, step: Step, layer: int) -> list[Answer]:
        """Copies also run for themselves, as later nodes may share them."""
        for task in step.tasks:
            if isinstance(task.action, NativeCall) and task.action.name in ("copy", "store_params"):
                self._run_task(task)
        arrays = [x and np.array(self.view(x)) for x in step.inputs]
        results = as_tuple(step.reference(*arrays, **step.node.attributes))
        written = {y.buffer for task in step.tasks for y in task.outputs if isinstance(y, Tensor)}
        answers = []
        for value, y, result in zip(step.node.outputs, step.outputs, results, strict=False):
            if value is not None and y is not None and y.buffer in written:
                self.view(y)[...] = result
                if y.size * y.dtype.itemsize == y.buffer.size:
                    values = self._memory[y.buffer].view(y.dtype).copy()
                    answers.append(Answer(layer, y.buffer, values))
        return answers

    def _run_task(self, task: Task) -> None:
        """The planner's own tasks, which only move data and count, run on the host's kernels."""
        if isinstance(task.action, NativeCall):
            inputs = [self.view(x) if isinstance(x, Tensor) else None for x in task.inputs]
            outputs = [self.view(y) for y in task.outputs if isinstance(y, Tensor)]
            if not outputs or any(y.size for y in outputs):
                native.call(task.action.name, inputs, outputs, [*map(int, task.action.params)])
