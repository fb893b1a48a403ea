"""Awkward arguments for a call, and a count of the Python that it runs."""

import sys

import numpy as np


def misaligned(array):
    """A copy that starts one byte past an aligned address."""
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def python_calls(function, *arguments):
    """How many Python functions run, `function` included if it is one."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return events.count("call")
