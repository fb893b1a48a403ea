"""Graphs of nodes over values."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, final

import numpy as np

from ms_dispatch.graph.spec import Spec
from ms_dispatch.text import printable

if TYPE_CHECKING:
    from ms_dispatch.dispatch import KernelEntry, Place


@final
@dataclass(frozen=True, slots=True)
class Declaration:
    """What a model says about an input or an output. Any part may be missing, or false."""

    #: As onnxruntime prints it: "tensor(float)", "seq(tensor(int64))".
    type_name: str = ""
    #: None for anything but a tensor; `object` for strings.
    dtype: np.dtype[Any] | None = None
    #: A dim is a size, a name that it shares with equal dims, or None.
    shape: tuple[int | str | None, ...] | None = None

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        differs = any(isinstance(dim, int) and dim != size for dim, size in sizes)
        return len(self.shape) == len(shape) and not differs


def may_be_cache(shape: Sequence[int | str | None] | None) -> bool:
    """Whether a declared shape fits a decoder's [batch, heads, open positions, width]."""
    return shape is not None and len(shape) == 4 and not isinstance(shape[2], int)


@final
@dataclass(eq=False, slots=True)
class Value:
    """An edge of a graph. Values are told apart by identity; names are for messages."""

    name: str = ""
    #: In an imported graph only constants have a spec. In a planned one, None marks a Python
    #: object: a sequence, a map, strings, or an array whose shape is known only when it exists.
    spec: Spec | None = None
    declared: Declaration | None = None


class Lowerable(Protocol):
    """A kernel that emits tasks for its node. Any other is a function, which a task calls."""

    @property
    def lower(self) -> Callable[..., object]:
        """A function of the lowering's context, the node's operands and its attributes."""


@final
class Choice(NamedTuple):
    """The kernel that will run a node, and why."""

    implementation: Callable[..., object] | Lowerable
    name: str
    place: Place
    reason: str
    source: str = ""
    #: Whether the kernel is one of our native ones, which a rewrite may replace.
    fusable: bool = False
    #: The registered Kernel, unless a session or a graph builder supplied the implementation.
    kernel: KernelEntry | None = None
    #: Whether a user supplied it. Such a node is never folded, expanded or fused.
    overrides: bool = False
    #: Whether a pin chose it. A rewrite then leaves the node in a form that runs the same kernel.
    is_pinned: bool = False
    #: How NumPy computes a node that stands for a cluster, and so has no op to tell.
    reference: Callable[..., Any] | None = None


class NodeOrigin(enum.Enum):
    """Where a node comes from."""

    #: As the model wrote it, with the meaning of its opset.
    MODEL = enum.auto()
    #: One of the model's nodes, restated in its op's newest version.
    UPGRADED = enum.auto()
    #: Made by the planner, in its op's newest version.
    SYNTHETIC = enum.auto()
    #: An eager call, which comes with its kernel.
    CALLED = enum.auto()


@final
@dataclass(eq=False, slots=True)
class Node:
    """One use of an op. None stands for an optional input or output that was left out."""

    #: "Relu" for ONNX's default domain, and else "domain::name".
    op: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    #: Ints, floats, strings, tuples of those, arrays and Graphs.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The model's names for the nodes that this one stands for.
    names: tuple[str, ...] = ()
    #: The version of the op's domain that the model imports; None for the newest.
    opset: int | None = None
    #: Set by the planner.
    choice: Choice | None = None
    origin: NodeOrigin = NodeOrigin.MODEL

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    def __str__(self) -> str:
        op = printable(self.op)
        if self.origin is NodeOrigin.CALLED:
            return op
        return f"node {self.name!r} ({op})" if self.name else f"a {op} node"

    @property
    def input_specs(self) -> list[Spec | None]:
        return [value and value.spec for value in self.inputs]

    @property
    def reads_only_arrays(self) -> bool:
        """Whether every input that is present has a spec."""
        return all(value.spec for value in self.inputs if value)

    def reading(self, inputs: list[Value | None]) -> Node:
        """A copy with other inputs."""
        return Node(
            self.op,
            inputs,
            self.outputs,
            self.attributes,
            self.names,
            self.opset,
            None,
            self.origin,
        )

    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def reads(self) -> Iterator[Value]:
        """The inputs that are present, then the outer values that its subgraphs use."""
        yield from filter(None, self.inputs)
        for graph in self.subgraphs() if self.attributes else ():
            yield from graph.captures

    def writes(self) -> Iterator[Value]:
        return filter(None, self.outputs)


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in an order in which they can run. A constant is a value that no node writes."""

    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]
    #: The non-constant values of enclosing graphs that this one, or one nested in it, reads.
    captures: list[Value] = field(default_factory=list)
    name: str = ""

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs():
                yield from graph.walk()

    def substituted(self, values: Mapping[Value, Value]) -> Graph:
        """A copy whose nodes read `values[v]` wherever they read v. It has the same inputs."""
        nodes = []
        for node in self.nodes:
            inputs = [value and values.get(value, value) for value in node.inputs]
            attributes = {
                name: attribute.substituted(values) if isinstance(attribute, Graph) else attribute
                for name, attribute in node.attributes.items()
            }
            nodes.append(replace(node, inputs=inputs, attributes=attributes))
        outputs = [values.get(value, value) for value in self.outputs]
        captured = (values.get(value, value) for value in self.captures)
        captures = [value for value in captured if value.spec is None]
        return Graph(list(self.inputs), outputs, nodes, captures, self.name)
