"""A session's `kernels=`: functions for the nodes of an op type, or of a name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ms_dispatch.dispatch import Kernel, KernelEntry, OpEntry, Place, entry_of
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.errors import RegistrationError, UnsupportedError
from ms_dispatch.graph import Node
from ms_dispatch.plan.snapshot import Snapshot


class Overrides:
    """Finds the function that a session was given for a node, and presents it as a Kernel."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._functions = snapshot, snapshot.overrides
        self._kernels: dict[tuple[str, str], KernelEntry] = {}

    def validate(self, nodes: Iterable[Node]) -> None:
        """Raises for a name that matches none of the model's nodes, or one that holds a graph."""
        if not self._functions or self._snapshot.has_met_model:
            return
        self._snapshot.has_met_model = True
        known: set[str] = set()
        for node in nodes:
            known.update(_names(node))
            if self.name_for(node) is not None and any(node.subgraphs()):
                raise UnsupportedError(
                    f"kernels= cannot replace {node}, which holds a graph; name the nodes in it"
                )
        unknown = [_with_suggestions(name, known) for name in self._functions if name not in known]
        if unknown:
            raise RegistrationError(
                f"kernels= names no op type or node of this model: {'; '.join(unknown)}"
            )

    def name_for(self, node: Node) -> str | None:
        """The key of `kernels=` that applies. A node's name beats its type."""
        if not self._functions:
            return None
        return next((name for name in _names(node) if name in self._functions), None)

    def kernel_for(self, node: Node) -> KernelEntry | None:
        name = self.name_for(node)
        if name is None:
            return None
        function = self._functions[name]
        if isinstance(function, Kernel) and entry_of(function).op.key == node.op:
            return entry_of(function)
        if (name, node.op) not in self._kernels:
            self._kernels[name, node.op] = self._as_kernel(node.op, function)
        return self._kernels[name, node.op]

    def _as_kernel(self, key: str, function: Any) -> KernelEntry:
        found = self._snapshot.find(key)
        domain, _, name = key.rpartition("::")
        # For an op that nobody defined, the function is all there is to know.
        op = found.op if found else OpEntry(function, name, domain, None)
        declared = Declarations(Place("cpu", layout="contiguous"))
        return KernelEntry(op, function, declared, self._snapshot.source)


def _names(node: Node) -> Sequence[str]:
    return (*node.names, node.op, node.op.rpartition("::")[2])


def _with_suggestions(name: str, known: set[str]) -> str:
    import difflib

    by_spelling = {each.lower(): each for each in sorted(known)}
    nearest = [by_spelling[each] for each in difflib.get_close_matches(name.lower(), by_spelling)]
    if nearest:
        return f"{name!r} (did you mean {' or '.join(map(repr, nearest))}?)"
    return f"{name!r} (among those that compute are {sorted(known, key=len)[:8]})"
