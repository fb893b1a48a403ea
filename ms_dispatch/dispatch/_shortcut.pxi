# The way from a call of a native kernel to its compiled function.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.vector cimport vector

from ms_dispatch.dispatch._cxx cimport Arguments, quick_call, scalar_array

# `call_straight` of csrc/python/straight.h.
ctypedef PyObject *(*StraightEntry)(PyObject *, Arguments, Py_ssize_t, PyObject *) except? NULL


@cython.final
cdef class Shortcut:
    """Serves the calls of one fingerprint by a compiled function that gives a list of results.

    Each of `sources` makes one of its arguments: a position among the call's, such a position
    with the dtype for a number, or an array. `out` is the position of that argument, or -1.
    With no function, the calls take their route. `kept` must hold, or else watch, the objects
    that the fingerprint knows by address.
    """

    cdef vector[uint64_t] words
    cdef object function, run, copy_out, kept
    cdef StraightEntry straight
    cdef tuple sources
    cdef Py_ssize_t out
    cdef bint depends_on_shapes
    cdef bint takes_first_arguments  # and so needs none gathered

    def __cinit__(
        self, function=None, sources=(), out=-1, copy_out=None, depends_on_shapes=False, kept=None
    ):
        self.function, self.sources, self.out = function, tuple(sources), out
        self.copy_out, self.depends_on_shapes, self.kept = copy_out, depends_on_shapes, kept
        if function is None:
            return
        self.run, self.straight = function.run, <StraightEntry><uintptr_t>function.straight_entry
        self.takes_first_arguments = True
        for position, source in enumerate(self.sources):
            if type(source) is not int or source != position:
                self.takes_first_arguments = False

    cdef tuple gather(self, Arguments arguments):
        cdef Py_ssize_t index
        cdef tuple inputs = PyTuple_New(len(self.sources))
        for index, source in enumerate(self.sources):
            if type(source) is int:
                source = <object>arguments[<Py_ssize_t>source]
            elif type(source) is tuple:
                position, dtype = <tuple>source
                source = scalar_array(arguments[<Py_ssize_t>position], dtype)
            Py_INCREF(source)
            PyTuple_SET_ITEM(inputs, index, source)
        return inputs

    cdef object call(self, Arguments inputs, Arguments arguments):
        cdef Py_ssize_t count = len(self.sources)
        cdef PyObject *out = <PyObject *>NULL if self.out < 0 else arguments[self.out]
        cdef PyObject *served = self.straight(<PyObject *>self.function, inputs, count, out)
        if served != NULL:
            result = <object>served
            Py_DECREF(result)
            return result
        cdef list results
        if out == NULL:
            results = quick_call(<PyObject *>self.function, inputs, count, NULL)
            return results[0] if len(results) == 1 else tuple(results)
        results = self.run(as_tuple(inputs, count), None, <object>out)
        if len(results) == 1 and results[0] is <object>out:
            return <object>out
        return self.copy_out(tuple(results), <object>out)
