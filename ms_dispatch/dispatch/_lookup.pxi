# `msd.lookup`, which reads the tables of ops and of their kernels.

from cpython.object cimport PyObject, PyTypeObject

from ms_dispatch.dispatch._cxx cimport (
    Arguments, PyCFunction_NewEx, PyMethodDef, PyTuple_GET_ITEM, PyUnicode_CheckExact,
    fast_definition, quick_call,
)
from ms_dispatch.dispatch._lock cimport kHasGil


cdef Index known_ops = None
cdef type op_class = None
cdef object lookup_slowly = None


cdef tuple lookup_equal(Arguments parts):
    op = <object>parts[0]
    if type(op) is str:
        op = (find_values(known_ops, parts) or (None,))[0]
    return find_values((<Dispatcher>op).kernels, parts + 1) if type(op) is op_class else ()


cdef object kernel_lookup(PyObject *module, Arguments parts, Py_ssize_t count, PyObject *names):
    cdef PyObject *op
    cdef PyObject *found
    if count == 4 and names == NULL:
        op = parts[0]
        if kHasGil and PyUnicode_CheckExact(op):
            found = find_identical(known_ops, parts, 1)
            op = op if found == NULL else PyTuple_GET_ITEM(found, 0)
        if kHasGil and op.ob_type == <PyTypeObject *>op_class:
            found = find_identical((<Dispatcher>op).kernels, parts + 1, 3)
            if found != NULL:
                return <object>found
        kernels = lookup_equal(parts)
        if kernels:
            return kernels
    return quick_call(<PyObject *>lookup_slowly, parts, count, names)


cdef PyMethodDef kernel_lookup_definition = fast_definition(
    "lookup",
    kernel_lookup,
    "lookup(op, target='cpu', precision='any', layout='any')\n--\n\n"
    "The kernels of an op, or of its name, registered at exactly this place, newest first.",
)


def make_lookup(Index ops not None, type cls not None, fallback):
    """`msd.lookup`: finds keys spelt as they are stored, and leaves the rest to `fallback`."""
    global known_ops, op_class, lookup_slowly
    if ops.length != 1 or not issubclass(cls, Dispatcher):
        raise TypeError("ops are Dispatchers, kept by name")
    known_ops, op_class, lookup_slowly = ops, cls, fallback
    return PyCFunction_NewEx(&kernel_lookup_definition, NULL, "ms_dispatch.dispatch")
