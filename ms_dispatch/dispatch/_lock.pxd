"""csrc/python/lock.h, for the package's Cython modules."""

from cpython.object cimport PyObject


cdef extern from "python/lock.h" namespace "msd":
    const bint kHasGil
    cdef cppclass Lock:
        void lock()
        void unlock()
    bint is_sole_reference(PyObject *)
    PyObject *find_item(object, object) except? NULL
