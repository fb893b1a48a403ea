# Runs that write to the same memory take turns, in the order in which they came.
#
# A run may read an element long before it writes it, with the GIL released between. Two runs of
# `counts[at] += 1` at once would then lose a count, which the plain function hardly ever does.

cdef struct Claim:
    int64_t turn
    unsigned long thread
    char *low
    char *high


cdef vector[Claim] claims
cdef int64_t latest_turn = 0
cdef Lock claims_lock
cdef double POLL_SECONDS = 5e-5


cdef int64_t claim(PyObject **registers, const vector[Py_ssize_t] &written) noexcept:
    """Gives the turn of a run that writes to the arrays in those registers."""
    global latest_turn
    cdef Claim made
    cdef size_t at
    made.thread = PyThread_get_thread_ident()
    claims_lock.lock()
    latest_turn += 1
    made.turn = latest_turn
    for at in range(written.size()):
        made.low, made.high = extent(<cnp.ndarray>registers[written[at]])
        claims.push_back(made)
    claims_lock.unlock()
    return made.turn


cdef bint must_wait(int64_t turn) noexcept:
    """A thread that is within an earlier turn does not, as others may be waiting for that one."""
    cdef bint found = False, is_nested = False
    cdef const Claim *own
    cdef const Claim *other
    cdef size_t at, earlier
    claims_lock.lock()
    for at in range(claims.size()):
        own = &claims[at]
        for earlier in range(at if own.turn == turn else 0):
            other = &claims[earlier]
            if other.turn == turn:
                break
            is_nested |= other.thread == own.thread
            found |= other.low < own.high and own.low < other.high
    claims_lock.unlock()
    return found and not is_nested


cdef inline int wait_for(int64_t turn) except -1:
    while must_wait(turn):
        time.sleep(POLL_SECONDS)
    return 0


cdef void end_turn(int64_t turn) noexcept:
    cdef size_t at, kept = 0
    claims_lock.lock()
    for at in range(claims.size()):
        if claims[at].turn != turn:
            claims[kept] = claims[at]
            kept += 1
    claims.resize(kept)
    claims_lock.unlock()


def _forget_claims():
    claims.clear()


system.register_at_fork(after_in_child=_forget_claims)
