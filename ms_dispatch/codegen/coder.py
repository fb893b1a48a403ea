"""The class that coders derive from."""

from __future__ import annotations

from typing import Any, ClassVar

from ms_dispatch.codegen.context import Context
from ms_dispatch.codegen.nodes import CodedNode


class OperatorCoder:
    """Prints one node as C. Every coder is prepared before the first one emits."""

    #: "contiguous", or "nhwc" to have the tensors of rank 3 and above with their channels last.
    layout: ClassVar[str] = "contiguous"

    # The export makes a coder without arguments, and then sets these.
    node: CodedNode
    #: The node's tensors, dense and in `layout`, with None for those left out.
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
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


class TaskCoder(OperatorCoder):
    """Prints one of the tasks that a built-in kernel makes of a node. It gets a TaskContext."""
