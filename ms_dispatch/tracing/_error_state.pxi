# Whether NumPy's floating-point errors would go unheeded, as they do in compiled code.

cdef object error_state = None
cdef dict of_warnings = vars(warnings)
cdef bint filters_are_global = not getattr(sys.flags, "context_aware_warnings", False)
cdef object warnings_context = getattr(warnings, "_warnings_context", None)
#: The latest error state and filters of warnings under which they would.
cdef object quiet_state = MISS
cdef tuple quiet_filters = ()
#: Whether those filters make errors of the warnings about statistics all the same.
cdef bint quiet_filters_raise = False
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


cdef object filters_in_force():
    """Those of `warnings_filters`, without a call of Python. With no GIL, a list may change."""
    if filters_are_global:
        filters = of_warnings["filters"]
    elif warnings_context is None:
        return warnings_filters()
    else:
        context = warnings_context.get(None)
        filters = of_warnings["filters"] if context is None else context._filters
    return filters if kHasGil else list(filters)


cdef bint is_quiet(bint has_statistics) except -1:
    global quiet_state, quiet_filters, quiet_filters_raise
    cdef PyObject *found = NULL
    if error_state is None:
        return are_unheeded() and not (has_statistics and statistics_may_raise())
    PyContextVar_Get(<PyObject *>error_state, NULL, &found)
    state = <object>found if found != NULL else None
    Py_XDECREF(found)
    filters = filters_in_force()
    quiet_lock.lock()
    cdef bint is_known = state is quiet_state and has_items(filters, quiet_filters)
    cdef bint may_raise = quiet_filters_raise
    quiet_lock.unlock()
    if not is_known:
        seen = tuple(filters)
        if not are_unheeded():
            return False
        may_raise = statistics_may_raise()
        quiet_lock.lock()
        quiet_filters_raise = may_raise
        quiet_state, state, quiet_filters, seen = state, quiet_state, seen, quiet_filters
        quiet_lock.unlock()
    return not (has_statistics and may_raise)
