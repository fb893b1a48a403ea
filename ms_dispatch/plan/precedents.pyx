# cython: auto_pickle=False, freethreading_compatible=True
"""Remembers what was decided for a node, so that those which are alike need not be asked about.

Nodes are alike if they have one op and the same attributes, and their inputs have the same types
and shapes, are constant in the same places, and repeat in the same way. Short integer constants,
such as axes, must be equal. Other constants may differ, so a decision that has looked at their
elements is no precedent: `count_looks` tells.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ms_dispatch.graph.dims cimport product, structure
from ms_dispatch.graph.nodes cimport Node, Value
from ms_dispatch.graph.spec cimport Constant, Spec, new_spec

from enum import Enum

cdef enum:
    # The most items of an attribute or of a constant that are compared.
    MAX_COMPARED = 16


@cython.final
cdef class Precedent:
    """What is known so far of the nodes of one kind."""

    #: Whether they are neither folded, expanded nor repacked. They then have this `choice`.
    cdef public bint stays
    cdef public object choice
    #: The dtype and shape of each output.
    cdef list _results

    def specs(self):
        """New specs for the outputs, if those are known."""
        if self._results is None:
            return None
        return [new_spec(dtype, shape) for dtype, shape in self._results]

    def keep_specs(self, specs):
        self._results = [(spec.dtype, spec.shape) for spec in specs]


@cython.final
cdef class Precedents:
    """Those of one plan, which already has any guard that their decisions rest on."""

    cdef object _assumptions
    cdef dict _by_kind

    def __init__(self, assumptions):
        self._assumptions, self._by_kind = assumptions, {}

    def of(self, Node node not None):
        """The one for this node's kind. A node that cannot be compared gets one of its own."""
        cdef list kind = kind_of(node, self._assumptions)
        return Precedent() if kind is None else self._by_kind.setdefault(tuple(kind), Precedent())

    def follow(self, Node node not None):
        """Gives the node its kernel and new outputs, and returns those, if its kind `stays`."""
        cdef list kind = kind_of(node, self._assumptions)
        cdef Precedent precedent = None if kind is None else self._by_kind.get(tuple(kind))
        if precedent is None or not precedent.stays or precedent._results is None:
            return None
        node.choice = precedent.choice
        node.outputs = [Value("", new_spec(dtype, shape)) for dtype, shape in precedent._results]
        return tuple(node.outputs)


def count_looks(Node node not None):
    """A number that grows with each look at elements which are no part of the node's kind."""
    cdef Value value
    cdef size_t looks = 0
    for value in node.inputs:
        if value is None or value.spec is None or value.spec.constant is None:
            continue
        if not is_compared(value.spec):
            looks += looks_at(value.spec.constant)
    return looks


cdef size_t looks_at(Constant constant) noexcept:
    with cython.critical_section(constant):
        return constant.looks


cdef bint is_compared(Spec spec) except -1:
    """Whether it is a constant whose elements are part of its readers' kinds."""
    if spec.constant is None or len(spec.shape) > 1:
        return False
    return product(spec.shape) <= MAX_COMPARED and spec.dtype.kind == "i"


cdef list kind_of(Node node, assumptions):
    """Equal for nodes that are alike. None for one that cannot be compared."""
    # Shapes are stated anew once a guard has shown two dims to be equal.
    cdef list kind = [len(assumptions.equals), node.op, node.opset, id(node.origin)]
    kind += len(node.outputs), len(node.inputs)
    is_described = _describe_inputs(node.inputs, kind) and _describe_attributes(node, kind)
    return kind if is_described else None


cdef describe_dims(tuple dims, list kind):
    kind.append(len(dims))
    for dim in dims:
        kind.append(structure(dim))


cdef bint _describe_inputs(list inputs, list kind) except -1:
    cdef Value value
    cdef Spec spec
    if len(inputs) > MAX_COMPARED:
        return False
    for value in inputs:
        if value is None:
            kind.append(None)
            continue
        spec = value.spec
        if spec is None or not (spec.items is spec.reals is spec.whole is None):
            return False
        kind += inputs.index(value), spec.dtype
        describe_dims(spec.shape, kind)
        is_constant = spec.constant is not None
        kind.append(spec.constant.array.tobytes() if is_compared(spec) else is_constant)
    return True


cdef bint _describe_attributes(Node node, list kind) except -1:
    kind.append(len(node.attributes))
    for name, attribute in node.attributes.items():
        kind.append(name)
        if not _describe(attribute, kind):
            return False
    return True


cdef bint _describe(item, list kind) except -1:
    """Types are listed too, as 1, 1.0 and True are equal. A float's bits tell 0.0 from -0.0."""
    cdef double number
    cdef int64_t bits = 0
    kind.append(type(item))
    if type(item) is float:
        number = item
        memcpy(&bits, &number, sizeof(bits))
        kind.append(bits)
    elif isinstance(item, tuple) and len(item) <= MAX_COMPARED:
        kind.append(len(item))
        for each in item:
            if not _describe(each, kind):
                return False
    elif type(item) in (int, str, bool) or item is None or isinstance(item, Enum):
        kind.append(item)
    else:
        return False
    return True
