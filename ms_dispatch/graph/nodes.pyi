from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, final

from ms_dispatch.graph.metadata import Choice, Declaration, NodeOrigin
from ms_dispatch.graph.spec import Spec

@final
@dataclass(eq=False)
class Value:
    name: str = ""
    spec: Spec | None = None
    declared: Declaration | None = None

@final
@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any] = ...
    names: tuple[str, ...] = ()
    opset: int | None = None
    choice: Choice | None = None
    origin: NodeOrigin = ...
    @property
    def name(self) -> str: ...
    @property
    def input_specs(self) -> list[Spec | None]: ...
    @property
    def reads_only_arrays(self) -> bool: ...
    def reading(self, inputs: list[Value | None]) -> Node: ...
    def subgraphs(self) -> list[Graph]: ...
    def reads(self) -> Iterator[Value]: ...
    def writes(self) -> Iterator[Value]: ...

@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    captures: list[Value] = ...
    name: str = ""
    def walk(self) -> Iterator[Node]: ...
    def substituted(self, values: Mapping[Value, Value]) -> Graph: ...
