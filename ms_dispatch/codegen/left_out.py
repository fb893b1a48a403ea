"""Warns of the registered kernels that a session would run, and that exported C cannot."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from ms_dispatch.dispatch import KernelEntry, all_ops
from ms_dispatch.errors import Error
from ms_dispatch.graph import Graph, Node
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.program import Deferred
from ms_dispatch.program.tasks import Call

_MAX_NAMED_NODES = 5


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
        nodes = [names for picked, names in picks if picked is kernel]
        if nodes:
            warnings.warn(
                f"the export leaves out the kernel {kernel.name!r} ({kernel.source}), which a "
                f"session would run for {kernel.op.key}{_listing(nodes)}. The C computes the "
                "built-in op; register a coder to replace that too",
                stacklevel=3,
            )


def _picks(
    graph: Graph, arguments: Sequence[np.ndarray], users: Sequence[KernelEntry]
) -> list[tuple[KernelEntry, tuple[str, ...]]]:
    """Who runs which nodes in a session's plan, both branches of each If included.

    Where that plan cannot be seen to its end, every kernel of a node's op counts.
    """
    possible = [
        (each, node.names) for node in graph.walk() for each in users if each.op.key == node.op
    ]
    try:
        program, _ = Planner(graph, Snapshot(), lazy_branches=False).plan(arguments)
    except Error:
        return possible
    by_origin = {(each.op.key, each.name, each.source): each for each in users}
    picks = [
        (kernel, made.nodes)
        for made in (task.provenance for task in program.tasks)
        if (kernel := by_origin.get((made.op, made.kernel, made.source)))
    ]
    is_whole = not any(isinstance(task.action, Deferred | Call) for task in program.tasks)
    return picks if is_whole else picks + possible


def _listing(nodes: Sequence[Sequence[str]]) -> str:
    names = list(dict.fromkeys(name for node in nodes for name in node))
    more = f" and {len(names) - _MAX_NAMED_NODES} more" if len(names) > _MAX_NAMED_NODES else ""
    return f" ({', '.join(map(repr, names[:_MAX_NAMED_NODES]))}{more})" if names else ""
