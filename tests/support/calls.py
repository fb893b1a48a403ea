"""Awkward arguments for a call, and a count of the Python that it runs."""

import sys

import numpy as np


class Foreign:
    """An array of another library, known by DLPack alone."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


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
