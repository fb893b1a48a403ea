cimport cython

from ms_dispatch.graph.spec cimport Spec


@cython.final
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Value:
    cdef public object name
    #: In an imported graph only constants have a spec. In a planned one, None marks a Python
    #: object: a sequence, a map, strings, or an array whose shape is known only when it exists.
    cdef public Spec spec
    cdef public object declared


@cython.final
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Node:
    #: "Relu" for ONNX's default domain, and else "domain::name".
    cdef public object op
    cdef public list inputs, outputs
    #: Ints, floats, strings, tuples of those, arrays and Graphs.
    cdef public dict attributes
    #: The model's names for the nodes that this one stands for.
    cdef public tuple names
    #: The version of the op's domain that the model imports; None for the newest.
    cdef public object opset
    #: Set by the planner.
    cdef public object choice
    cdef public object origin

    cpdef Node reading(self, list inputs)
    cpdef list subgraphs(self)
    cdef list read_values(self)
