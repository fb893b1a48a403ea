# A kernel's call.

from cpython.object cimport PyObject

from ms_dispatch.dispatch._cxx cimport Arguments, PyVectorcall_Call, quick_call, vectorcallfunc
from ms_dispatch.dispatch._lock cimport Lock


cdef class Forwarder:
    """Hands each call to what a subclass's `_callee()` gave on the first, with no frame between.

    The subclass must pass itself to `enable_vectorcall`.
    """

    cdef vectorcallfunc vectorcall
    cdef Lock lock
    cdef object callee

    def __cinit__(self):
        self.vectorcall = forward

    def __call__(self, /, *arguments, **keywords):
        # As for a Dispatcher, only the name matters.
        return PyVectorcall_Call(self, arguments, keywords)


cdef object forward(PyObject *self, Arguments arguments, size_t flags, PyObject *names):
    (<Forwarder>self).lock.lock()
    callee = (<Forwarder>self).callee
    (<Forwarder>self).lock.unlock()
    if callee is None:
        callee = (<object>self)._callee()
        (<Forwarder>self).lock.lock()
        if (<Forwarder>self).callee is None:
            (<Forwarder>self).callee = callee
        (<Forwarder>self).lock.unlock()
    return quick_call(<PyObject *>callee, arguments, flags, names)
