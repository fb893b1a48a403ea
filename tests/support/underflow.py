"""Tells whether a run makes subnormal numbers, which only some processors show in its time."""

import ctypes
import ctypes.util
import platform

_UNDERFLOW = 0x10 if platform.machine() == "x86_64" else 0x08


def underflows(session, feeds):
    """For a session of one thread, as each thread has its own flag."""
    maths = ctypes.CDLL(ctypes.util.find_library("m"))
    session.run(None, feeds)
    maths.feclearexcept(_UNDERFLOW)
    session.run(None, feeds)
    return bool(maths.fetestexcept(_UNDERFLOW))
