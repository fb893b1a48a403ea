"""A typed graph that rewrites and builders change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from ms_dispatch.fusion._editor import WHOLE_GRAPH as WHOLE_GRAPH
from ms_dispatch.fusion._editor import Editor as Editor
from ms_dispatch.fusion._editor import is_fusable as is_fusable
from ms_dispatch.graph import Node, Value
from ms_dispatch.opdef.definition import Builder

if TYPE_CHECKING:
    from ms_dispatch.program.inputs import Inputs

#: What takes the place of a node's outputs, or None where they stay.
Replacement = Value | tuple[Value | None, ...] | None
RewriteFunction = Callable[[Editor, Node], Replacement]


class PaddingRequest:
    """Lets a session's graph skip padding, and tells what came of that."""

    __slots__ = ("inputs", "is_asked", "parameters", "why_not")

    def __init__(self, inputs: Inputs, parameters: Sequence[Value], is_asked: bool) -> None:
        self.inputs = inputs
        #: The typed inputs of the Program, any of which may be the mask.
        self.parameters = parameters
        #: Whether the user has allowed zeros at the padded positions of the outputs.
        self.is_asked = is_asked
        #: Empty once the padding is skipped.
        self.why_not = "the model has no matrix product, or the rewrite is not in use"


class Source(Builder, Protocol):
    """The planner's builder, which types, folds and picks for the nodes that a rewrite adds."""

    def take_nodes(self) -> list[Node]:
        """The nodes added since the last call."""

    def fold(self, node: Node) -> Sequence[Value] | None:
        """The outputs of a node whose inputs are constants, as constants, if it can be folded."""


def is_pinned(node: Node) -> bool:
    return node.choice is not None and node.choice.is_pinned


class Rebuilder:
    """Lists a graph's nodes anew, in order. The graph stays as it is until `commit`."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._nodes, self._is_native = editor, list[Node](), True
        self._replacements: dict[Value, Value] = {}

    def current(self, value: Value) -> Value:
        return self._replacements.get(value, value)

    def replace(self, old: Value, new: Value) -> None:
        """For the nodes that are listed from now on, and for the outputs."""
        new.name = new.name or old.name
        self._replacements[old] = new

    def keep(self, node: Node) -> None:
        inputs = [value and self.current(value) for value in node.inputs]
        self._nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))

    def take(self, source: Node | None = None) -> None:
        """Lists the nodes that have been added, under the names of the one that they serve."""
        for node in self._editor.source.take_nodes():
            node.names = source.names if source else ()
            self._is_native &= is_fusable(node)
            self._nodes.append(node)

    def commit(self) -> bool:
        """Takes effect only if each new node has a native kernel, and tells whether it did."""
        if self._is_native:
            self._editor.set_nodes(self._nodes, [*map(self.current, self._editor.outputs)])
        return self._is_native
