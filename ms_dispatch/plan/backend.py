"""What the planner asks of whoever runs its Program outside this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ms_dispatch.graph import Choice, Node, Spec

if TYPE_CHECKING:
    from ms_dispatch.fusion.editor import Editor


class Backend(Protocol):
    """Supplies the kernels of a Program in place of the ops' own, as an export target does."""

    def choose(self, node: Node, results: Sequence[Spec] | None) -> Choice | None:
        """The kernel for a node whose outputs are `results`, if it has one."""

    def expansion(self, node: Node) -> Callable[..., Any] | None:
        """What takes a built-in node apart, in place of its op's own expansion."""

    def revise(self, editor: Editor) -> None:
        """May rewrite and choose anew, once quantised layers have become integer ops."""

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Sees the nodes of each graph and subgraph after fusion, with a kernel or without."""

    def check(self, waiting: Sequence[Node], causes: Sequence[Node]) -> None:
        """Raises if the model cannot be lowered for it. This comes after the last `adopt`.

        The `waiting` nodes cannot be typed before the run; all wait for the `causes` among them.
        """
