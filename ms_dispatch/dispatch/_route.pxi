# What a dispatcher remembers of a kind of call.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from ms_dispatch.dispatch._cxx cimport (
    Arguments, Elementwise, MsdKernel, kMaxPackedArguments, quick_call,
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
