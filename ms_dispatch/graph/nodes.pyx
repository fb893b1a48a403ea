# cython: freethreading_compatible=True
"""Graphs of nodes over values."""

cimport cython

from ms_dispatch.graph.spec cimport Spec

from ms_dispatch.graph.metadata import NodeOrigin
from ms_dispatch.text import printable


@cython.final
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Value:
    """An edge of a graph. Values are told apart by identity; names are for messages."""

    def __init__(self, name="", Spec spec=None, declared=None):
        self.name, self.spec, self.declared = name, spec, declared

    def __repr__(self):
        return f"Value({self.name!r}, {self.spec})"


@cython.final
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Node:
    """One use of an op. None stands for an optional input or output that was left out."""

    def __init__(
        self,
        op,
        list inputs not None,
        list outputs not None,
        dict attributes=None,
        tuple names not None=(),
        opset=None,
        choice=None,
        origin=NodeOrigin.MODEL,
    ):
        self.op, self.inputs, self.outputs = op, inputs, outputs
        self.attributes = {} if attributes is None else attributes
        self.names, self.opset, self.choice, self.origin = names, opset, choice, origin

    @property
    def name(self):
        return self.names[0] if self.names else ""

    def __str__(self):
        op = printable(self.op)
        if self.origin is NodeOrigin.CALLED:
            return op
        return f"node {self.name!r} ({op})" if self.name else f"a {op} node"

    def __repr__(self):
        return f"Node({self.op!r}, {self.inputs}, {self.outputs}, {self.attributes}, {self.names})"

    @property
    def input_specs(self):
        cdef Value value
        return [None if value is None else value.spec for value in self.inputs]

    @property
    def reads_only_arrays(self):
        """Whether every input that is present has a spec."""
        cdef Value value
        for value in self.inputs:
            if value is not None and value.spec is None:
                return False
        return True

    cpdef Node reading(self, list inputs):
        """A copy with other inputs, and no kernel."""
        cdef Node copy = Node.__new__(Node)
        copy.op, copy.inputs, copy.outputs = self.op, inputs, self.outputs
        copy.attributes, copy.names = self.attributes, self.names
        copy.opset, copy.origin = self.opset, self.origin
        return copy

    cpdef list subgraphs(self):
        return [each for each in self.attributes.values() if isinstance(each, Graph)]

    def reads(self):
        """The inputs that are present, then the outer values that its subgraphs use."""
        return iter(self.read_values())

    cdef list read_values(self):
        cdef list values = [value for value in self.inputs if value is not None]
        if self.attributes:
            for graph in self.subgraphs():
                values += graph.captures
        return values

    def writes(self):
        return iter([value for value in self.outputs if value is not None])


@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Graph:
    """Nodes in an order in which they can run. A constant is a value that no node writes."""

    cdef public list inputs, outputs, nodes
    #: The non-constant values of enclosing graphs that this one, or one nested in it, reads.
    cdef public list captures
    cdef public object name

    def __init__(self, inputs, outputs, nodes, captures=None, name=""):
        self.inputs, self.outputs, self.nodes = inputs, outputs, nodes
        self.captures, self.name = [] if captures is None else captures, name

    def walk(self):
        """Every node, those of subgraphs included."""
        cdef Node node
        for node in self.nodes:
            yield node
            for graph in node.subgraphs():
                yield from graph.walk()

    def substituted(self, values):
        """A copy whose nodes read `values[v]` wherever they read v. It has the same inputs."""
        cdef Node node, copy
        nodes = []
        for node in self.nodes:
            copy = node.reading([value and values.get(value, value) for value in node.inputs])
            copy.choice = node.choice
            copy.attributes = {
                name: attribute.substituted(values) if isinstance(attribute, Graph) else attribute
                for name, attribute in node.attributes.items()
            }
            nodes.append(copy)
        outputs = [values.get(value, value) for value in self.outputs]
        captured = [values.get(value, value) for value in self.captures]
        captures = [value for value in captured if value.spec is None]
        return Graph(list(self.inputs), outputs, nodes, captures, self.name)
