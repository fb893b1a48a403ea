# The way from a call of a native kernel to its compiled function.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.vector cimport vector

from ms_dispatch.dispatch._cxx cimport Arguments, PyTuple_GET_ITEM, quick_call, scalar_array

# `call_straight` of csrc/python/straight.h.
ctypedef PyObject *(*StraightEntry)(PyObject *, Arguments, Py_ssize_t, PyObject *) except? NULL

cdef enum:
    MAX_BORROWED = 8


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
    cdef vector[Py_ssize_t] positions  # of each source among the arguments, or -1 for an array
    cdef bint only_borrows  # and so needs no tuple of inputs

    def __cinit__(
        self, function=None, sources=(), out=-1, copy_out=None, depends_on_shapes=False, kept=None
    ):
        self.function, self.sources, self.out = function, tuple(sources), out
        self.copy_out, self.depends_on_shapes, self.kept = copy_out, depends_on_shapes, kept
        if function is None:
            return
        self.run, self.straight = function.run, <StraightEntry><uintptr_t>function.straight_entry
        self.only_borrows = len(self.sources) <= MAX_BORROWED
        for source in self.sources:
            self.positions.push_back(<Py_ssize_t>source if type(source) is int else -1)
            if type(source) is tuple:
                self.only_borrows = False

    cdef object call_borrowing(self, Arguments arguments):
        cdef PyObject *inputs[MAX_BORROWED]
        cdef Py_ssize_t index, position
        for index in range(<Py_ssize_t>self.positions.size()):
            position = self.positions[index]
            if position < 0:
                inputs[index] = PyTuple_GET_ITEM(<PyObject *>self.sources, index)
            else:
                inputs[index] = arguments[position]
        return self.call(inputs, arguments)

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
