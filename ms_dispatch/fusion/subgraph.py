"""A cluster of nodes, as a graph-kernel builder sees it."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import operators
from ms_dispatch.graph import Expr, Node, Shape, Spec, Value, constant_of, formulas
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.formulas import Expression, Term
from ms_dispatch.opdef.definition import Operator

#: The ops that give the elements of their first input, in their order, in another shape.
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: The reductions that may join a cluster, and what `formulas.reduce_rows` calls them.
ROW_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}


class Role(enum.Enum):
    POINTWISE = enum.auto()
    #: Reduces the last axis of the space.
    REDUCTION = enum.auto()
    #: Adds or removes axes of size 1.
    VIEW = enum.auto()


class Member:
    """A node, and how it lies in its cluster's space: the shape that the kernel loops over."""

    __slots__ = ("axes", "input_axes", "node", "per_row", "role", "space")

    def __init__(
        self,
        node: Node,
        role: Role,
        space: Shape,
        per_row: bool,
        axes: tuple[int, ...],
        input_axes: tuple[int, ...] = (),
    ) -> None:
        self.node, self.role = node, role
        #: No dim of it is known to be 1.
        self.space = space
        #: Whether its result lacks the space's last axis.
        self.per_row = per_row
        #: The axes of its result, and of its first input, that are not of size 1.
        self.axes = axes
        self.input_axes = input_axes

    @property
    def data(self) -> Sequence[Value | None]:
        """The inputs whose elements it computes with."""
        return self.node.inputs if self.role is Role.POINTWISE else self.node.inputs[:1]

    @property
    def result(self) -> Value:
        return next(self.node.writes())


class Read(NamedTuple):
    """A value from outside as one input of the Expression: broadcast to `shape`, these `axes`."""

    value: Value
    shape: Shape
    axes: tuple[int, ...]
    per_row: bool


class Subgraph:
    """Nodes that one kernel may compute. The kernel takes `inputs` and gives `outputs`.

    Each value has a `.name` and a `.spec`. Constants are not among the inputs: their arrays are
    in the specs of the nodes' own inputs.
    """

    def __init__(self, members: Sequence[Member], outputs: Sequence[Value]) -> None:
        self._members = tuple(members)
        #: In an order in which they can run.
        self.nodes = tuple(member.node for member in members)
        #: The results that something outside needs, in the order of their nodes.
        self.outputs = tuple(outputs)
        inside = {member.result for member in members}
        read = (value for member in members for value in member.data if value)
        #: In the order of their first use.
        self.inputs = tuple(
            value
            for value in dict.fromkeys(read)
            if value not in inside and constant_of(spec_of(value)) is None
        )

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(node.op for node in self.nodes)

    @property
    def dynamic(self) -> bool:
        """Whether any size may differ from run to run."""
        dims = (dim for value in (*self.inputs, *self.outputs) for dim in spec_of(value).shape)
        return any(isinstance(simplify(dim), Expr) for dim in dims)

    def reference(self, *arrays: np.ndarray[Any, Any]) -> Any:
        """Runs the nodes with NumPy, as a kernel would: one array, or a tuple of several."""
        values = dict(zip(self.inputs, arrays, strict=True))

        def array_of(value: Value | None) -> Any:
            return value and values.get(value, spec_of(value).value)

        for member in self._members:
            x = array_of(member.data[0])
            if member.role is Role.POINTWISE:
                inputs = map(array_of, member.data)
                values[member.result] = _definition(member)(*inputs, **member.node.attributes)
                continue
            x = x.reshape([x.shape[axis] for axis in member.input_axes])
            if member.role is Role.REDUCTION:
                x = np.asarray(_definition(member)(x, np.array([-1]), keepdims=0))
            sizes = dict(zip(member.axes, x.shape, strict=True))
            rank = spec_of(member.result).ndim
            values[member.result] = x.reshape([sizes.get(axis, 1) for axis in range(rank)])
        results = tuple(values[value] for value in self.outputs)
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<Subgraph of {', '.join(self.ops)}>"


class Traced(NamedTuple):
    """A subgraph as one Expression over `space`."""

    expression: Expression
    #: What each input of the expression reads.
    reads: tuple[Read, ...]
    space: Shape
    #: For each output, its axes that are not of size 1.
    output_axes: tuple[tuple[int, ...], ...]


def trace(subgraph: Subgraph) -> Traced:
    tracer, members = _Tracer(), subgraph._members
    for member in members:
        tracer.visit(member)
    reads, inputs = zip(*tracer.reads.values(), strict=True)
    expression = Expression(inputs, tuple(tracer.terms[value] for value in subgraph.outputs))
    axes = {member.result: member.axes for member in members}
    return Traced(expression, reads, members[0].space, tuple(axes[x] for x in subgraph.outputs))


class _Tracer:
    def __init__(self) -> None:
        self.terms: dict[Value, Term] = {}
        self.reads: dict[Hashable, tuple[Read, Term]] = {}

    def visit(self, member: Member) -> None:
        inputs = [value and self._argument(member, value) for value in member.data]
        term: Any = inputs[0]
        if member.role is Role.POINTWISE:
            term = _definition(member).formula(*inputs, **member.node.attributes)
        elif member.role is Role.REDUCTION:
            term = formulas.reduce_rows(ROW_REDUCTIONS[member.node.op], term)
        self.terms[member.result] = term

    def _argument(self, member: Member, value: Value) -> Term:
        if value in self.terms:
            term = self.terms[value]
            return formulas.spread(term) if term.per_row and not member.per_row else term
        spec = spec_of(value)
        if member.role is Role.REDUCTION:
            read = Read(value, spec.shape, member.input_axes, False)
        else:
            read = Read(value, spec_of(member.result).shape, member.axes, member.per_row)
        if (constant := constant_of(spec)) and spec.size == 1:
            return formulas.literal(constant.array.flat[0], spec.dtype, read.per_row)
        key = (value, read.per_row, *(axis - len(read.shape) for axis in read.axes))
        if key not in self.reads:
            self.reads[key] = read, formulas.variable(spec.dtype, read.per_row)
        return self.reads[key][1]


def spec_of(value: Value | None) -> Spec:
    """Every value of a fusable node has one."""
    assert value is not None and value.spec is not None
    return value.spec


def _definition(member: Member) -> Operator:
    definition = operators.load(member.node.op)
    assert definition is not None
    return definition
