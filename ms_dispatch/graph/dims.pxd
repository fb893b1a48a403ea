cimport cython


@cython.final
cdef class Expr:
    cdef readonly dict terms
    cdef readonly object assumptions
    # Each of these is set once, under the object's lock, so no reader finds it freed.
    cdef object _key, _hint, _bounds
    #: By the structure of the other operand. Layer after layer works out the same strides.
    cdef dict _sums, _products

    cdef make_tables(self)
    cdef object plus(self, other)
    cdef object times(self, other)


cpdef hint(dim)
cpdef structure(dim)
cpdef simplify(dim)
cpdef bint same(a, b) except -1
cpdef bint same_shape(a, b) except -1
cpdef product(dims)
