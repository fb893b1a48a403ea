"""What capture makes of a function, for the planner or a compiler to run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ms_dispatch.graph.atoms import Symbol
from ms_dispatch.graph.nodes import Graph, Node, Value
from ms_dispatch.graph.spec import Spec

LOAD, STORE, SLIDE = "ms_dispatch::Load", "ms_dispatch::Store", "ms_dispatch::Slide"
REQUIRE, APPEND = "ms_dispatch::Require", "ms_dispatch::Append"


class Coverage(enum.IntEnum):
    """Which elements of an array are written. Another thread may be writing to the others."""

    ALL = 0
    #: Those that Stores and scatters name, or all of them on some runs only.
    STORED = 1
    #: Fewer than the graph shows, as a Where carries the others over.
    MASKED = 2


class Update(NamedTuple):
    """The position of an input that gets a new content, and how much of that is written."""

    input: int
    coverage: Coverage


@dataclass(frozen=True, eq=False)
class TracedSegment:
    """A pure graph over arrays, untyped as a model's is, and what is known of its values.

    Running it is a transaction: it finishes, or it fails and has changed nothing.
    """

    graph: Graph
    #: For every value, those of subgraphs too. Each dim is true of every run.
    types: Mapping[Value, Spec]
    #: A symbol is the size of a value's axis or, with no axis, an int64 scalar's element.
    symbols: Mapping[Symbol, tuple[Value, int | None]]
    #: By the position of the output that is the new content.
    updates: Mapping[int, Update]
    #: The nodes that must run though nothing reads them, as they may fail.
    checks: Set[Node]

    @property
    def updated_inputs(self) -> list[int]:
        return [update.input for update in self.updates.values()]

    @property
    def has_loop(self) -> bool:
        return any(node.op == "Loop" for node in self.graph.walk())


class FrozenFunction(NamedTuple):
    """A function as a graph of fixed shapes, whose inputs are its arguments and then its state."""

    graph: Graph
    #: The outputs that become inputs of the next run, by name.
    state: Mapping[str, str]
    #: What each input held when the function was frozen.
    contents: Mapping[str, np.ndarray[Any, Any]]


@runtime_checkable
class Freezable(Protocol):
    """A captured function, as an export sees it."""

    def _freeze(self, callee: Callable[..., Any], example: tuple[object, ...]) -> FrozenFunction:
        """`callee` is the function itself, or a method that binds it."""
