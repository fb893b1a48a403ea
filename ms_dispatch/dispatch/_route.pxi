# What a dispatcher remembers of a kind of call.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.vector cimport vector

from ms_dispatch.dispatch._cxx cimport (
    Arguments, Elementwise, MsdKernel, kMaxPackedArguments, quick_call, scalar_array,
)

from ms_dispatch.errors import KernelError


@cython.final
cdef class Route:
    """What to do with one kind of call: `call` if `when` allows it, and else `otherwise`."""

    cdef object call
    cdef bint is_plain
    cdef bint may_shortcut
    cdef object when
    cdef Route otherwise
    cdef Elementwise elementwise
    cdef tuple borrowed  # keeps alive what `elementwise` borrows

    def __cinit__(self, call, when=None, Route otherwise=None):
        if when is not None and otherwise is None:
            raise TypeError("a route with a condition needs another for when it fails")
        self.call, self.when, self.otherwise = call, when, otherwise
        self.is_plain = when is None

    def allow_shortcuts(self):
        """Has the dispatcher ask its `_shortcut` about each call, and remember the answers."""
        self.may_shortcut, self.is_plain = True, False

    def bind_elementwise(
        self, str name not None, uintptr_t address, params, input_types, result_type, bint has_out
    ):
        """Runs the MsdKernel at `address` in place of `call` where the shapes allow.

        The arrays that the route serves must be contiguous, aligned and of `input_types`,
        followed, with `has_out`, by one of `result_type`. A failure is reported under `name`.
        """
        cdef cnp.dtype dtype
        if self.elementwise.is_bound() or not 0 < len(input_types) <= kMaxPackedArguments:
            return
        for param in params:
            self.elementwise.add_param(param)
        for dtype in (*input_types, result_type):
            self.elementwise.add_operand(dtype.kind, dtype.itemsize)
        self.borrowed, self.is_plain = (result_type, name), False
        self.elementwise.bind(<const MsdKernel *>address, result_type, has_out, KernelError, name)


cdef object follow_conditions(Route route, Arguments arguments, size_t flags, PyObject *names):
    while route.when is not None:
        if quick_call(<PyObject *>route.when, arguments, flags, names):
            break
        route = route.otherwise
    cdef PyObject *model = route.elementwise.accept(arguments)
    if model != NULL:
        return route.elementwise.run(arguments, model)
    return quick_call(<PyObject *>route.call, arguments, flags, names)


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
    cdef tuple sources
    cdef Py_ssize_t out
    cdef bint depends_on_shapes

    def __cinit__(
        self, function=None, sources=(), out=-1, copy_out=None, depends_on_shapes=False, kept=None
    ):
        self.function, self.sources, self.out = function, tuple(sources), out
        self.run = None if function is None else function.run
        self.copy_out, self.depends_on_shapes, self.kept = copy_out, depends_on_shapes, kept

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

    cdef object call(self, tuple inputs, Arguments arguments):
        cdef list results
        if self.out < 0:
            results = quick_call(<PyObject *>self.function, items_of(inputs), len(inputs), NULL)
            return results[0] if len(results) == 1 else tuple(results)
        out = <object>arguments[self.out]
        results = self.run(inputs, None, out)
        if len(results) == 1 and results[0] is out:
            return out
        return self.copy_out(tuple(results), out)
