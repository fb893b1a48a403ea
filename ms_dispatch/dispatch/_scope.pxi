# The scope of this thread or task, as a call reads it.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.stdint cimport uint64_t

from ms_dispatch.dispatch._cxx cimport PyContextVar_Get

from contextvars import ContextVar


cdef uint64_t scope_count = 0


@cython.final
cdef class Scope:
    """An order of places. Routes are remembered by its number, so equal scopes should be shared."""

    cdef readonly tuple places
    cdef uint64_t number

    def __cinit__(self, tuple places not None):
        global scope_count
        scope_count += 1
        self.places, self.number = places, scope_count


cdef object scope_variable = ContextVar("ms_dispatch.scope")
cdef Scope default_scope = Scope(())
# Looking for a variable that is not set is the slowest case, and most programs never set it.
cdef bint has_entered_scope = False


def enter_scope(Scope scope not None):
    """Sets the scope of this thread or task, and returns what `leave_scope` needs."""
    global has_entered_scope
    has_entered_scope = True
    return scope_variable.set(scope)


def leave_scope(token):
    scope_variable.reset(token)


def set_default_scope(Scope scope not None):
    global default_scope
    default_scope = scope


cpdef Scope current_scope():
    return scope_variable.get(default_scope) if has_entered_scope else default_scope


cdef inline uint64_t current_scope_number() except 0:
    cdef PyObject *scope = NULL
    if has_entered_scope:
        PyContextVar_Get(<PyObject *>scope_variable, NULL, &scope)
    if scope == NULL:
        return default_scope.number
    cdef uint64_t number = (<Scope>scope).number
    Py_DECREF(<object>scope)
    return number
