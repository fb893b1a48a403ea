"""Runtime kernels: the tasks that move data and steer a run, made by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.errors import KernelError, RegistrationError
from ms_dispatch.graph import Dim, same
from ms_dispatch.program import Buffer, BufferKind, Operand, Provenance, Task, Tensor
from ms_dispatch.program.tasks import Action
from ms_dispatch.runtime.externals import Externals

kernels = Registry("runtime kernels", ("name",))


class RuntimeNode(NamedTuple):
    """One use of a runtime kernel."""

    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    attributes: Mapping[str, Any] = MappingProxyType({})
    provenance: Provenance = Provenance("", None, "", (), "")


class RuntimeKernel:
    """Turns a RuntimeNode into tasks. Sizes are in bytes and may be symbolic; an object's is 0.

    The planner calls `init`, and refuses a kernel that would read more than an input holds or
    write other than its outputs' sizes. It fills `workspaces` with a tensor of bytes for each of
    `workspace_sizes`, and then asks for `tasks`.
    """

    node: RuntimeNode
    input_sizes: Sequence[Dim] = ()
    output_sizes: Sequence[Dim] = ()
    workspace_sizes: Sequence[Dim] = ()
    workspaces: Sequence[Tensor] = ()
    _externals: Externals | None = None

    def init(self, node: RuntimeNode) -> None:
        self.node = node
        self.input_sizes = [size_of(operand) for operand in node.inputs]
        self.output_sizes = [size_of(operand) for operand in node.outputs]
        self.workspace_sizes = []

    def tasks(self) -> list[Task]:
        raise NotImplementedError(f"{type(self).__name__} defines no tasks")

    def task(
        self,
        action: Action | Callable[..., object],
        inputs: Sequence[Operand] = (),
        outputs: Sequence[Operand] = (),
    ) -> Task:
        """A task of this kernel's node, which calls a function on the arrays of `inputs`.

        What that returns is copied to `outputs`. The built-in kernels give native actions.
        """
        if callable(action):
            action = (self._externals or Externals()).python(action)
        return Task(action, tuple(inputs), tuple(outputs), self.node.provenance)


KernelClass = TypeVar("KernelClass", bound=type[RuntimeKernel])


def size_of(operand: Operand) -> Dim:
    return operand.size * operand.dtype.itemsize if isinstance(operand, Tensor) else 0


def register(name: str) -> Callable[[KernelClass], KernelClass]:
    """Makes the decorated RuntimeKernel subclass the one that `name` creates."""
    if not isinstance(name, str):
        raise RegistrationError('a runtime kernel needs a name, as in @register("memcpy")')

    def add(kernel_class: KernelClass) -> KernelClass:
        if not (isinstance(kernel_class, type) and issubclass(kernel_class, RuntimeKernel)):
            raise RegistrationError(f"{kernel_class!r} is not a subclass of RuntimeKernel")
        kernels.add(name, kernel_class)
        return kernel_class

    return add


def create(name: str) -> RuntimeKernel:
    """An instance of the newest kernel of that name, ready for `init`."""
    kernel: RuntimeKernel = kernels.create(name)
    return kernel


class TaskMaker(NamedTuple):
    """Makes tasks from the kernels of a registry, on behalf of one op in one Program."""

    registry: Registry
    externals: Externals
    op: str
    nodes: tuple[str, ...] = ()

    def __call__(
        self,
        name: str,
        reason: str,
        inputs: Sequence[Operand] = (),
        outputs: Sequence[Operand] = (),
        /,
        **attributes: object,
    ) -> list[Task]:
        kernel = self.registry.create(name)
        source = self.registry.handles(name)[0].source
        provenance = Provenance(name, Place("cpu"), self.op, self.nodes, reason, source)
        kernel.node = RuntimeNode(tuple(inputs), tuple(outputs), attributes, provenance)
        kernel._externals = self.externals
        kernel.init(kernel.node)
        misfit = _misfit("input", kernel.input_sizes, inputs)
        if misfit := misfit or _misfit("output", kernel.output_sizes, outputs):
            raise KernelError(f"the runtime kernel {name} ({source}) declares {misfit}")
        kernel.workspaces = [
            Tensor(Buffer(BufferKind.ARENA, size), np.dtype(np.uint8), (size,), (1,))
            for size in kernel.workspace_sizes
        ]
        tasks = kernel.tasks()
        if not isinstance(tasks, list | tuple) or not all(map(_is_task, tasks)):
            raise KernelError(
                f"the runtime kernel {name} ({source}) must give a list of what self.task() makes "
                f"of functions, not {tasks!r}"
            )
        return list(tasks)


def _misfit(side: str, sizes: Sequence[Dim], operands: Sequence[Operand]) -> str | None:
    """What is wrong with declared sizes. A kernel that declares none takes operands as they are."""
    if len(sizes) not in (0, len(operands)):
        return f"{len(sizes)} {side} sizes for {len(operands)} {side}s"
    for position, (size, held) in enumerate(zip(sizes, map(size_of, operands), strict=False)):
        if not (same(size, held) or (0 <= size <= held if side == "input" else size == held)):
            return f"{size} bytes for {side} {position}, which has {held}"
    return None


def _is_task(task: object) -> bool:
    return isinstance(task, Task) and isinstance(task.action, Action)
