# The scope of this thread or task, as a call reads it.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic, memory_order_relaxed

from ms_dispatch.dispatch._cxx cimport PyContextVar_Get
from ms_dispatch.dispatch._lock cimport Lock

from contextvars import ContextVar


cdef atomic[uint64_t] scope_count


@cython.final
cdef class Scope:
    """An order of places. Routes are remembered by its number, so equal scopes should be shared."""

    cdef readonly tuple places
    cdef uint64_t number

    def __cinit__(self, tuple places not None):
        self.places, self.number = places, scope_count.fetch_add(1) + 1


cdef object scope_variable = ContextVar("ms_dispatch.scope")
cdef Lock default_lock
cdef Scope default_scope = Scope(())
# A call reads only the number, and so takes no lock that all ops share.
cdef atomic[uint64_t] default_number
default_number.store(default_scope.number)
# Looking for a variable that is not set is the slowest case, and most programs never set it.
cdef atomic[bint] has_entered_scope


def enter_scope(Scope scope not None):
    """Sets the scope of this thread or task, and returns what `leave_scope` needs."""
    has_entered_scope.store(True, memory_order_relaxed)
    return scope_variable.set(scope)


def leave_scope(token):
    scope_variable.reset(token)


def set_default_scope(Scope scope not None):
    global default_scope
    default_lock.lock()
    default_number.store(scope.number)
    default_scope, scope = scope, default_scope
    default_lock.unlock()


cpdef Scope current_scope():
    default_lock.lock()
    cdef Scope scope = default_scope
    default_lock.unlock()
    return scope_variable.get(scope) if has_entered_scope.load(memory_order_relaxed) else scope


cdef inline uint64_t current_scope_number() except 0:
    cdef PyObject *scope = NULL
    if has_entered_scope.load(memory_order_relaxed):
        PyContextVar_Get(<PyObject *>scope_variable, NULL, &scope)
    if scope == NULL:
        return default_number.load(memory_order_relaxed)
    cdef uint64_t number = (<Scope>scope).number
    Py_DECREF(<object>scope)
    return number
