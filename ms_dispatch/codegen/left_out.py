"""Warns of the registered kernels that a session would run, and that exported C cannot."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from ms_dispatch.dispatch import KernelEntry, all_ops
from ms_dispatch.errors import Error
from ms_dispatch.fusion.rewriting import Editor
from ms_dispatch.graph import Graph, Node, Value
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import Deferred
from ms_dispatch.program.tasks import Call

_MAX_NAMED_NODES = 5


class _WatchingPlanner(Planner):
    """Plans as a session does, both branches of each If included, and notes who runs what."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, Snapshot(), lazy_branches=False)
        self.picks: list[tuple[KernelEntry, Node]] = []

    def optimized(
        self, specializer: Specializer, nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> Editor:
        editor = super().optimized(specializer, nodes, outputs)
        for node in editor.nodes:
            if node.choice and node.choice.kernel:
                self.picks.append((node.choice.kernel, node))
        return editor


def warn_of_kernels_left_out(
    graph: Graph, arguments: Sequence[np.ndarray], exported: Sequence[Node]
) -> None:
    """One warning for each user's kernel that a session would run on inputs like `arguments`.

    Among the `exported` nodes, a user's coder stands for that user's kernels of the op.
    """
    coded_ops = {node.op for node in exported if node.choice and node.choice.overrides}
    users = [
        kernel
        for op in all_ops()
        if op.builtin and op.key not in coded_ops
        for kernel in op.kernels
        if not kernel.builtin
    ]
    picks = _picks(graph, arguments, users) if users else []
    for kernel in users:
        nodes = [node for picked, node in picks if picked is kernel]
        if nodes:
            warnings.warn(
                f"the export leaves out the kernel {kernel.name!r} ({kernel.source}), which a "
                f"session would run for {kernel.op.key}{_listing(nodes)}. The C computes the "
                "built-in op; register a coder to replace that too",
                stacklevel=3,
            )


def _picks(
    graph: Graph, arguments: Sequence[np.ndarray], users: Sequence[KernelEntry]
) -> list[tuple[KernelEntry, Node]]:
    """Where a session's plan cannot be seen to its end, every kernel of a node's op counts."""
    possible = [(each, node) for node in graph.walk() for each in users if each.op.key == node.op]
    try:
        planner = _WatchingPlanner(graph)
        program = planner.plan(arguments)
    except Error:
        return possible
    is_whole = not any(isinstance(task.action, Deferred | Call) for task in program.tasks)
    return planner.picks if is_whole else planner.picks + possible


def _listing(nodes: Sequence[Node]) -> str:
    names = list(dict.fromkeys(name for node in nodes for name in node.names))
    more = f" and {len(names) - _MAX_NAMED_NODES} more" if len(names) > _MAX_NAMED_NODES else ""
    return f" ({', '.join(map(repr, names[:_MAX_NAMED_NODES]))}{more})" if names else ""
