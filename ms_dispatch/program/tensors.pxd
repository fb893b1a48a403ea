cimport cython


# Nothing that these two refer to leads back to them, so the cycle collector need not see them.
@cython.final
@cython.no_gc
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Buffer:
    cdef public object kind, size
    #: A constant buffer's contents, C-contiguous, while nodes are lowered.
    cdef public object constant
    #: Where those are kept. A finished Program has only this.
    cdef public object weight
    #: An arena buffer starts at the highest end among these, rounded up to the alignment.
    cdef public tuple below
    #: An arena buffer that takes over this one's memory, and so starts where it does.
    cdef public Buffer overwrites


@cython.final
@cython.no_gc
@cython.dataclasses.dataclass(init=False, repr=False, eq=False)
cdef class Tensor:
    cdef readonly Buffer buffer
    cdef readonly object dtype
    cdef readonly tuple shape, strides
    cdef readonly object offset
    #: The elements as an object array of dims, where they follow from the inputs' shapes.
    cdef readonly object items

    cpdef bint is_dense(self, order=*) except -1
    cpdef Tensor view(self, shape, strides, skip=*)
    cdef Tensor on(self, Buffer buffer)
    cpdef Tensor transposed(self, axes)


cpdef bint lie_alike(Tensor a, Tensor b) except -1
