from ms_dispatch.graph.nodes cimport Node
from ms_dispatch.graph.spec cimport Constant, Spec


cdef list kind_of(Node node, assumptions)
cdef describe_dims(tuple dims, list kind)
cdef size_t looks_at(Constant constant) noexcept
cdef bint is_compared(Spec spec) except -1
