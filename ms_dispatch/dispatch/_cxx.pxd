"""What _core.pyx and its parts use of CPython and of csrc/registry."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

cdef extern from "Python.h":
    ctypedef PyObject **Arguments "PyObject *const *"
    ctypedef object (*vectorcallfunc)(PyObject *, Arguments, size_t, PyObject *)
    ctypedef struct PyMethodDef:
        pass
    ctypedef struct PyTupleObject:
        PyObject *ob_item[1]
    bint PyUnicode_CheckExact(PyObject *)
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyVectorcall_Call(object, tuple, dict)
    Py_ssize_t PyTuple_GET_SIZE(PyObject *)
    PyObject *PyTuple_GET_ITEM(PyObject *, Py_ssize_t)
    int PyContextVar_Get(PyObject *, PyObject *, PyObject **) except -1
    object PyCFunction_NewEx(PyMethodDef *, PyObject *, object)

cdef extern from "ms_dispatch/kernel.h":
    ctypedef struct MsdKernel:
        pass

cdef extern from "registry/cpython.h" namespace "msd":
    ctypedef object (*FastFunction)(PyObject *, Arguments, Py_ssize_t, PyObject *)
    Py_hash_t quick_hash(PyObject *) except -1
    object quick_call(PyObject *, Arguments, size_t, PyObject *)
    void set_vectorcall(object, Py_ssize_t)
    PyMethodDef fast_definition(const char *, FastFunction, const char *)
    int add_method(object, PyMethodDef *) except -1

cdef extern from "registry/flat_map.h" namespace "msd":
    ctypedef struct Key:
        uint64_t first
        uint64_t second
    uint64_t mix(uint64_t, uint64_t)
    cdef cppclass FlatMap:
        void *find(Key)
        void set(Key, void *) except +
        void erase(Key)
        void clear()
        size_t size()

cdef extern from "registry/arguments.h" namespace "msd":
    const Py_ssize_t kMaxPackedArguments
    unsigned argument_code(PyObject *)
    bint pack_call(Arguments, Py_ssize_t, PyObject *, PyObject *, Key *)

cdef extern from "registry/elementwise.h" namespace "msd":
    cdef cppclass Elementwise:
        void bind(const MsdKernel *, object, bint, object, object)
        void add_param(int64_t) except +
        void add_operand(char, int) except +
        bint is_bound()
        PyObject *accept(Arguments)
        object run(Arguments, PyObject *)

cdef extern from "registry/fingerprint.h" namespace "msd":
    cdef cppclass Fingerprint:
        bint take(Arguments, Py_ssize_t, PyObject *, uint64_t)
        bint add_shapes()
        Key key()
        vector[uint64_t] words() except +
        bint equals(const vector[uint64_t] &)
    object scalar_array(PyObject *, object)
