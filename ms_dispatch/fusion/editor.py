"""A typed graph that rewrites and builders change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from ms_dispatch.graph import Node, Spec, Value, constant_of, same_shape
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.rules import NeedsValue, as_tuple

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ms_dispatch.program.inputs import Inputs

#: What takes the place of a node's outputs, or None where they stay.
Replacement = Value | tuple[Value | None, ...] | None
RewriteFunction = Callable[["Editor", Node], Replacement]
#: Stands for the op in the key of a rewrite that looks at all nodes.
WHOLE_GRAPH = "graph"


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
        """The node's outputs as constants, where its inputs are."""


def is_fusable(node: Node) -> bool:
    return node.choice is not None and node.choice.fusable


def is_pinned(node: Node) -> bool:
    return node.choice is not None and node.choice.is_pinned


class Editor:
    """A typed graph that knows who writes and who reads each value. It holds no dead node."""

    def __init__(self, source: Source, nodes: Iterable[Node], outputs: Sequence[Value]) -> None:
        self.source = source
        self.outputs = list(outputs)
        #: Where a rewrite may keep notes during one stage.
        self.memo: dict[Any, Any] = {}
        self.padding: PaddingRequest | None = None
        self._nodes: list[Node] = []
        self._writers: dict[Value, Node] = {}
        self._readers: dict[Value, dict[Node, None]] = defaultdict(dict)
        self._wanted = set(outputs)
        self._live: set[Node] = set()
        #: The ops of all the nodes that the graph has held.
        self.ops: set[str] = set()
        self._also: list[tuple[Value, Value]] = []
        self.set_nodes(nodes)

    @property
    def nodes(self) -> list[Node]:
        """The nodes, in an order in which they can run."""
        return [node for node in self._nodes if node in self._live]

    def set_nodes(self, nodes: Iterable[Node], outputs: Sequence[Value] | None = None) -> None:
        """Replaces all nodes by these, less the ones that no output needs."""
        if outputs is not None:
            self.outputs, self._wanted = list(outputs), set(outputs)
        self._writers.clear()
        self._readers.clear()
        self._live.clear()
        self._nodes = list(nodes)
        for node in reversed(self._nodes):
            if self._is_needed(node):
                self._link(node)

    def add(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        return self.source.add(op, *inputs, **attributes)

    def constant(self, content: Any, dtype: DTypeLike | None = None) -> Value:
        return self.source.constant(content, dtype)

    def producer(self, value: Value | None, *ops: str) -> Node | None:
        """The node that writes `value`, if it is fusable and of one of `ops` (default: any)."""
        node = self._writers.get(value) if value else None
        return node if node and is_fusable(node) and (not ops or node.op in ops) else None

    def builtin_writer(self, value: Value | None, *ops: str) -> Node | None:
        """As `producer`, but it may also be a node that only its NumPy reference runs."""
        node = self._writers.get(value) if value else None
        is_ours = node and not (node.choice and node.choice.overrides)
        return node if node and is_ours and node.op in ops else None

    def sole_producer(self, value: Value | None, *ops: str) -> Node | None:
        """As `producer`, where one node alone reads `value`, and nothing its other outputs."""
        node = self.producer(value, *ops)
        if node is None:
            return None
        for output in node.writes():
            if self.uses(output) != (output is value):
                return None
        return node

    def consumers(self, value: Value) -> list[Node]:
        """The nodes that read `value`, fusable or not."""
        return list(self._readers.get(value, ()))

    def is_output(self, value: Value) -> bool:
        return value in self._wanted

    def uses(self, value: Value) -> int:
        """The number of nodes that read `value`, plus one if it leaves the graph."""
        return len(self._readers.get(value, ())) + (value in self._wanted)

    def spec(self, value: Value | None) -> Spec:
        """The spec of an input or output of a fusable node."""
        assert value is not None and value.spec is not None
        return value.spec

    def scalar(self, value: Value | None) -> Any:
        """The number in a constant of one element, of any rank, and else None."""
        constant = value and constant_of(value.spec)
        return constant.array.item() if constant and all(d == 1 for d in constant.shape) else None

    def replace(self, old: Value, new: Value) -> None:
        """Also replaces the output of a later node, if the running rewrite succeeds."""
        self._also.append((old, new))

    def run(self, rewrites: Mapping[str, Sequence[RewriteFunction]]) -> None:
        """Offers each fusable node, in order, to the rewrites of its op until one takes it."""
        self.memo.clear()
        for function in rewrites.get(WHOLE_GRAPH, ()):
            function(self, Node(WHOLE_GRAPH, [], []))
        done: list[Node] = []
        for node in self._nodes:
            if node not in self._live:
                continue
            for function in rewrites.get(node.op, ()) if is_fusable(node) else ():
                added = self._commit(node, self._try(function, node))
                if added is not None:
                    done += added
                    break
            done.append(node)
        self._nodes = done

    def fold(self) -> None:
        """Folds the nodes of constants that were kept for the rewrites to see."""
        for node in self._nodes:
            if node in self._live and (values := self.source.fold(node)):
                self._commit(node, tuple(values))

    def _try(self, function: RewriteFunction, node: Node) -> Replacement:
        try:
            return function(self, node)
        except NeedsValue:
            return None

    def _commit(self, node: Node, result: Replacement) -> list[Node] | None:
        """Puts a rewrite's result in the place of the node's outputs. Gives the nodes it added."""
        added, also, self._also = self.source.take_nodes(), self._also, []
        if result is None or not all(map(is_fusable, added)):
            return None
        pairs = [
            (old, new)
            for old, new in zip(node.outputs, as_tuple(result), strict=False)
            if old and new
        ]
        pairs += also
        for old, new in pairs:
            assert old.spec and new.spec and old.spec.dtype == new.spec.dtype, (
                f"{node} changed type"
            )
            if not same_shape(old.spec.shape, new.spec.shape) and old.spec.shape != new.spec.shape:
                raise AssertionError(f"a rewrite of {node} gave {new.spec}, not {old.spec}")
        replaced = [self._writers[old] for old, _ in pairs]
        for old, new in pairs:
            self._redirect(old, new)
        for each in added:
            self._link(each)
        names = self._prune([*added, *replaced])
        for each in added:
            each.names = names
        return added

    def _redirect(self, old: Value, new: Value) -> None:
        new.name = new.name or old.name
        for reader in self._readers.pop(old, ()):
            reader.inputs = [new if value is old else value for value in reader.inputs]
            self._readers[new][reader] = None
        if old in self._wanted:
            self.outputs = [new if value is old else value for value in self.outputs]
            self._wanted = set(self.outputs)

    def _link(self, node: Node) -> None:
        self._live.add(node)
        self.ops.add(node.op)
        for value in node.writes():
            self._writers[value] = node
        for value in filter(None, node.inputs):
            self._readers[value][node] = None

    def _is_needed(self, node: Node) -> bool:
        return any(map(self.uses, node.writes()))

    def _prune(self, suspects: list[Node]) -> tuple[str, ...]:
        """Removes the suspects that are dead, and what only they needed. Gives their names."""
        dead: list[Node] = []
        while suspects:
            node = suspects.pop()
            if node not in self._live or self._is_needed(node):
                continue
            self._live.remove(node)
            dead.append(node)
            for value in node.writes():
                del self._writers[value]
            for value in filter(None, node.inputs):
                self._readers[value].pop(node, None)
                if value in self._writers:
                    suspects.append(self._writers[value])
        return tuple(dict.fromkeys(name for node in reversed(dead) for name in node.names))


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
