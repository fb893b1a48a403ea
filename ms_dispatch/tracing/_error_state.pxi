# Whether NumPy's floating-point errors would go unheeded, as they do in compiled code.

cdef object error_state = None
cdef dict of_warnings = vars(warnings)
cdef bint filters_are_global = kHasGil and not getattr(sys.flags, "context_aware_warnings", False)
#: The latest error state and filters of warnings under which they would.
cdef object quiet_state = MISS
cdef tuple quiet_filters = ()
cdef Lock quiet_lock


def watch_error_state(variable):
    """Names the context variable that np.errstate sets."""
    global error_state
    error_state = variable


cdef inline bint has_items(object candidate, tuple items) noexcept:
    cdef Py_ssize_t at
    if type(candidate) is not list or Py_SIZE(candidate) != Py_SIZE(items):
        return False
    for at in range(Py_SIZE(items)):
        if PySequence_Fast_GET_ITEM(candidate, at) != PySequence_Fast_GET_ITEM(items, at):
            return False
    return True


cdef bint is_quiet() except -1:
    global quiet_state, quiet_filters
    cdef PyObject *found = NULL
    if error_state is None:
        return are_unheeded()
    PyContextVar_Get(<PyObject *>error_state, NULL, &found)
    state = <object>found if found != NULL else None
    Py_XDECREF(found)
    filters = of_warnings["filters"] if filters_are_global else warnings_filters()
    quiet_lock.lock()
    cdef bint is_known = state is quiet_state and has_items(filters, quiet_filters)
    quiet_lock.unlock()
    if not is_known:
        seen = tuple(filters)
        if not are_unheeded():
            return False
        quiet_lock.lock()
        quiet_state, state, quiet_filters, seen = state, quiet_state, seen, quiet_filters
        quiet_lock.unlock()
    return True
