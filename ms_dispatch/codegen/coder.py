"""The classes that coders derive from."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from ms_dispatch.codegen.context import CodedTensor, Context
from ms_dispatch.codegen.nodes import CodedNode
from ms_dispatch.codegen.rows.cuts import RowAccess
from ms_dispatch.codegen.rows.turns import BandTask
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.graph import Node
from ms_dispatch.program import Task


class OperatorCoder:
    """Prints one node as C. Every coder is prepared before the first one emits."""

    #: "contiguous"; "nhwc" to have the tensors of rank 3 and above with their channels last; or
    #: "any" for a pointwise coder, which gets flat runs of elements in the order that they lie in.
    layout: ClassVar[str] = "contiguous"

    # The export makes a coder without arguments, and then sets these.
    node: CodedNode
    #: The node's tensors, dense and in `layout`, with None for those left out.
    inputs: tuple[CodedTensor | None, ...]
    outputs: tuple[CodedTensor | None, ...]
    #: The coders that write what this one reads, and those that read what it writes.
    producers: list[OperatorCoder]
    consumers: list[OperatorCoder]

    @classmethod
    def accepts(cls, node: CodedNode) -> bool:
        """Whether it can print this node; if not, the next coder is asked."""
        return True

    def prepare(self, context: Context) -> None:
        """Asks for workspace, and may declare constants and includes."""

    def emit(self, context: Context) -> None:
        """Prints the node's statements with `context.emit`."""
        raise NotImplementedError(f"{type(self).__name__} has no emit method")


class NodeLowering(NamedTuple):
    """`lower(task, *inputs, **attributes)` emits a node's tasks, for an ISA level or a target."""

    lower: Callable[..., object]
    level: str


class TaskCoder(OperatorCoder):
    """Lowers a node to tasks on strided tensors. An instance prints one of them.

    The tasks that the planner adds, such as copies and jumps, go to the TaskCoder under their op.
    """

    #: Whether it is only a faster form of the fallback target's coder, and so gives way to a
    #: user's coder for that target.
    refines: ClassVar[bool] = False

    #: Whether it prints the integers that its node's weights were made of.
    keeps_weights: ClassVar[bool] = False

    task: Task
    writer: CWriter
    #: Set before `prepare`, where the task is printed for a band of its rows.
    band: BandTask | None = None

    @classmethod
    def lowering(cls, node: Node, native: NodeLowering | None) -> NodeLowering | None:
        """None passes the node on. `native` is that of the kernel which a session would run."""
        raise NotImplementedError(f"{cls.__name__} has no lowering")

    def row_access(self) -> RowAccess | None:
        """How the task's rows read its inputs, if it can be printed for a band of them."""
        return None
