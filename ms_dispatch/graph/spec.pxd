cimport cython


@cython.final
cdef class Constant:
    cdef readonly object dtype
    cdef readonly tuple shape
    #: How often anything was asked that depends on the elements.
    cdef size_t looks
    cdef object _elements
    cdef dict _derived
    cdef object __weakref__

    cdef void _note_look(self) noexcept


@cython.final
cdef class Spec:
    cdef public object dtype
    cdef public tuple shape
    cdef Constant constant
    cdef object items, reals, whole


cdef Spec new_spec(dtype, tuple shape)
