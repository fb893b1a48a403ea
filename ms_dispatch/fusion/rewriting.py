"""The registry of rewrites: how they are declared, loaded, and kept by a session."""

from __future__ import annotations

import enum
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Set
from typing import TypeVar

from ms_dispatch.dispatch.registry import (
    Key,
    WatchedRegistry,
    caller_source,
    snapshot_of,
    write_lock,
)
from ms_dispatch.fusion import patterns
from ms_dispatch.fusion.editor import WHOLE_GRAPH, Editor, RewriteFunction

Function = TypeVar("Function", bound=RewriteFunction)


class Stage(enum.StrEnum):
    """The passes over a graph, in their order."""

    SIMPLIFY = enum.auto()
    QUANTIZED = enum.auto()
    NAMED = enum.auto()
    STRUCTURE = enum.auto()
    ROWS = enum.auto()
    EPILOGUE = enum.auto()
    MERGE = enum.auto()


_EARLY_STAGES = (Stage.SIMPLIFY, Stage.QUANTIZED)


class Rewrite:
    """An entry of the registry. Of those under one key, the highest `priority` is tried first."""

    __slots__ = ("function", "needed_ops", "priority")

    def __init__(
        self, function: RewriteFunction, priority: int, needed_ops: tuple[str, ...]
    ) -> None:
        self.function, self.priority = function, priority
        #: It is tried only in a graph that has held one of these ops, or with none, in every graph.
        self.needed_ops = needed_ops

    @property
    def name(self) -> str:
        return self.function.__name__

    def __repr__(self) -> str:
        return f"<rewrite {self.name} of priority {self.priority}>"


#: It holds the entries of the modules that have been loaded.
registry = WatchedRegistry("rewrites", ("stage", "op"))
#: By module: each rewrite with its keys and its "file:line".
_declared: dict[str, list[tuple[Rewrite, list[Key], str]]] = defaultdict(list)
_loaded: set[str] = set()


def rewrite(*ops: str, stage: Stage, priority: int = 0) -> Callable[[Function], Function]:
    """Declares `f(editor, node)` for nodes of these ops, in a module that `patterns` lists.

    It looks backwards from the node, and returns the value (or tuple) that replaces the node's
    outputs, or None. The replacement is dropped if a node of it has no native kernel, and the
    rewrite does not apply if it asks for a value that only a run knows. Rewrites of one stage
    that share an op must differ in priority.
    """

    def declare(function: Function) -> Function:
        module = function.__module__.rpartition(".")[2]
        entry = Rewrite(function, priority, patterns.MODULES[module])
        _declared[module].append((entry, [(stage.value, op) for op in ops], caller_source()))
        return function

    return declare


def graph_rewrite(
    *, stage: Stage, priority: int = 0
) -> Callable[[Callable[[Editor], None]], RewriteFunction]:
    """Declares `f(editor)`, which rebuilds the graph as a whole. Its key is `(stage, "graph")`."""

    def declare(function: Callable[[Editor], None]) -> RewriteFunction:
        of_any_node = functools.wraps(function)(lambda editor, _: function(editor))
        return rewrite(WHOLE_GRAPH, stage=stage, priority=priority)(of_any_node)

    return declare


def load(module: str) -> None:
    """Registers the rewrites of one of the listed modules, once."""
    importlib.import_module(f"{patterns.__name__}.{module}")
    with write_lock:
        if module not in _loaded:
            _loaded.add(module)
            _add_entries(module, registry)


def _add_entries(module: str, to: WatchedRegistry) -> None:
    for entry, keys, source in _declared[module]:
        to.add_all([(key, entry) for key in keys], source)


class Rewrites:
    """The registry as it stands now. A module that is loaded later joins it whole."""

    def __init__(self) -> None:
        with write_lock:
            self._registry = snapshot_of(registry)
            self._pending = patterns.MODULES.keys() - _loaded

    def for_graph(self, stage: Stage, ops: Set[str]) -> dict[str, list[RewriteFunction]]:
        """The stage's rewrites of each of a graph's ops, in the order in which they are tried."""

        def is_met(needed_ops: tuple[str, ...]) -> bool:
            return not needed_ops or not ops.isdisjoint(needed_ops)

        for module in patterns.EARLY if stage in _EARLY_STAGES else patterns.MODULES:
            if module in self._pending and is_met(patterns.MODULES[module]):
                self._join(module)
        found = {}
        for op in (*ops, WHOLE_GRAPH):
            entries: list[Rewrite] = [*self._registry.lookup(stage.value, op)]
            entries.sort(key=lambda entry: -entry.priority)
            found[op] = [entry.function for entry in entries if is_met(entry.needed_ops)]
        return found

    def _join(self, module: str) -> None:
        load(module)
        with write_lock:
            if module in self._pending:
                _add_entries(module, self._registry)
                self._pending.remove(module)
