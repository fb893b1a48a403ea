# cython: auto_pickle=False, binding=False, boundscheck=False, wraparound=False
# cython: freethreading_compatible=True
"""The call of a captured function: checks guards, gathers inputs, runs, and applies the effects.

All of it works on numbered registers. The first two hold the call's arguments and keywords.
With no GIL, nothing is borrowed from the user's containers, and a public attribute that can be
replaced is reached through its property, which takes the object's lock.
"""

import sys
import time
import warnings

from ms_dispatch import system
from ms_dispatch.tracing.float_errors import are_unheeded, statistics_may_raise, warnings_filters

cimport cython
cimport numpy as cnp
from cpython.complex cimport PyComplex_ImagAsDouble, PyComplex_RealAsDouble
from cpython.dict cimport PyDict_Contains, PyDict_Next, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.long cimport PyLong_AsLongLong, PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.object cimport Py_EQ, Py_SIZE, PyObject, PyObject_GenericGetAttr
from cpython.object cimport PyObject_Call, PyObject_RichCompareBool
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_GET_ITEM
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memset
from libcpp.vector cimport vector

from ms_dispatch.dispatch._lock cimport Lock, find_item, is_sole_reference, kHasGil

cdef extern from "Python.h":
    int PyContextVar_Get(PyObject *variable, PyObject *default, PyObject **value) except -1
    object PyObject_Vectorcall(object function, PyObject **values, size_t count, PyObject *names)
    bint PyFunction_Check(object candidate)
    PyObject *PyFunction_GET_CODE(object function)
    PyObject *PyFunction_GET_GLOBALS(object function)
    bint PyMethod_Check(object candidate)
    PyObject *PyMethod_GET_FUNCTION(object method)
    PyObject *PyMethod_GET_SELF(object method)

cdef extern from *:
    """
    // The type of what a class or one of its bases holds under a name, or else None. Borrowed.
    static PyObject *type_of_member(PyObject *cls, PyObject *name) {
    #ifdef Py_GIL_DISABLED
      PyObject *member = _PyType_LookupRef((PyTypeObject *)cls, name);
      PyObject *type = member ? (PyObject *)Py_TYPE(member) : Py_None;
      Py_XDECREF(member);
      return type;
    #else
      PyObject *member = _PyType_Lookup((PyTypeObject *)cls, name);
      return member ? (PyObject *)Py_TYPE(member) : Py_None;
    #endif
    }
    """
    PyObject *type_of_member(object cls, PyObject *name)

cdef extern from "numpy/arrayobject.h":
    object PyArray_GETITEM(cnp.ndarray array, const char *element)

cnp.import_array()

include "_guards.pxi"
include "_variant.pxi"
include "_error_state.pxi"
include "_turns.pxi"


cdef class Entry:
    """Tries the `_variants` in order. All that is rare is left to a subclass's methods."""

    cdef public tuple _variants
    #: Where set, it takes the calls that no variant serves.
    cdef public object _forward
    cdef public Variant _latest
    cdef object __weakref__

    def __cinit__(self):
        self._variants = ()

    def __call__(self, /, *arguments, **keywords):
        cdef Variant variant
        cdef Registers registers
        for variant in self._variants if kHasGil else <tuple>(<object>self)._variants:
            registers = variant.match(arguments, keywords)
            if registers is not None:
                break
        else:
            forward = self._forward if kHasGil else (<object>self)._forward
            if forward is not None:
                return forward(*arguments, **keywords)
            variant = self._compile(arguments, keywords)
            registers = None if variant is None else variant.match(arguments, keywords)
            if registers is None:
                return self._function(*arguments, **keywords)
        cdef bint is_review_due
        with cython.critical_section(variant):
            variant.calls += 1
            is_review_due = variant.calls == variant.next_review
        if kHasGil:
            self._latest, forward = variant, variant.forward
        else:
            (<object>self)._latest, forward = variant, (<object>variant).forward
        if is_review_due:
            self._review(variant)
        if variant.written.empty():
            return self.serve(variant, forward, registers, arguments, keywords)
        cdef int64_t turn = claim(registers.items.data(), variant.written)
        try:
            wait_for(turn)
            return self.serve(variant, forward, registers, arguments, keywords)
        finally:
            end_turn(turn)

    cdef object serve(
        self, Variant variant, object forward, Registers registers, tuple arguments, dict keywords
    ):
        if forward is not None:
            variant.put_back(registers)
            return PyObject_Call(forward, arguments, keywords)
        if not is_quiet(variant.has_statistics):
            variant.put_back(registers)
            (<object>self)._latest = self._heeding
            return self._function(*arguments, **keywords)
        if variant.runner is None:
            return variant.commit(registers, [])
        try:
            outputs = variant.run(registers)
        except Exception as error:
            failure = error
        else:
            return variant.commit(registers, outputs)
        variant.put_back(registers)
        return self._recover(variant, failure, arguments, keywords)
