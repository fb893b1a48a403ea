# cython: auto_pickle=False, boundscheck=False, wraparound=False, freethreading_compatible=True
"""Kernels whose inputs or results are Python objects: strings, and maps as dicts.

Each takes its node's settings, and then its inputs. It returns NotImplemented for all that is wrong
or rare, which `Attempt` then leaves to the op's reference.
"""

cimport numpy as cnp
from cpython.dict cimport PyDict_Copy, PyDict_GetItem
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

import numpy as np

cnp.import_array()

cdef Py_ssize_t RECENT_BINDINGS = 16


cdef class Attempt:
    """Calls `kernel(*settings, *inputs)`, and where that declines, `otherwise(*inputs)`."""

    cdef readonly object kernel, otherwise
    cdef readonly tuple settings

    def __init__(self, kernel, tuple settings, otherwise):
        self.kernel, self.settings, self.otherwise = kernel, settings, otherwise

    def __call__(self, *inputs):
        result = self.kernel(*(self.settings + inputs))
        return self.otherwise(*inputs) if result is NotImplemented else result


cdef bint is_same(given, kept) except -1:
    """Equal in type and in every bit. `kept` shares nothing that can change with the caller."""
    cdef Py_ssize_t at
    if type(given) is not type(kept):
        return False
    if type(given) is list or type(given) is tuple:
        if given is kept:
            return True
        if len(given) != len(kept):
            return False
        for at in range(len(given)):
            if given[at] is not kept[at] and not is_same(given[at], kept[at]):
                return False
        return True
    if type(given) is str or type(given) is int or type(given) is bool or given is None:
        return given == kept
    if type(given) is float:
        return given is kept or given.hex() == kept.hex()
    if cnp.PyArray_CheckExact(given):
        is_alike = given.dtype == kept.dtype and given.shape == kept.shape
        return is_alike and given.tobytes() == kept.tobytes()
    return False


cdef class RecentBindings:
    """Remembers what `bind(attributes)` gave for the last few, which are compared by value."""

    cdef object bind
    cdef list entries

    def __init__(self, bind):
        self.bind, self.entries = bind, []

    def __call__(self, dict attributes):
        cdef dict kept
        for kept, bound in self.entries:
            if kept.keys() != attributes.keys():
                continue
            for name, value in attributes.items():
                if not is_same(value, kept[name]):
                    break
            else:
                return bound
        kept = {
            name: value.copy() if isinstance(value, (list, np.ndarray)) else value
            for name, value in attributes.items()
        }
        bound = self.bind(kept)
        self.entries = [(kept, bound), *self.entries[:RECENT_BINDINGS - 1]]
        return bound


cdef inline bint has_type(x, int number):
    return cnp.PyArray_CheckExact(x) and cnp.PyArray_TYPE(x) == number


cdef inline bint is_dense(x, int number):
    return has_type(x, number) and cnp.PyArray_ISCARRAY_RO(x) and cnp.PyArray_ISNOTSWAPPED(x)


cdef list strings_in(x):
    """The elements, flattened, or None unless they are all strings."""
    if not has_type(x, cnp.NPY_OBJECT):
        return None
    cdef list items = cnp.PyArray_ToList(cnp.PyArray_Ravel(x, cnp.NPY_CORDER))
    for item in items:
        if type(item) is not str:
            return None
    return items


cdef list keys_in(x, bint are_strings):
    if are_strings:
        return strings_in(x)
    if has_type(x, cnp.NPY_INT64) or has_type(x, cnp.NPY_INT32):
        return cnp.PyArray_ToList(cnp.PyArray_Ravel(x, cnp.NPY_CORDER))
    return None


cdef inline Py_ssize_t position_of(dict index, key) except -2:
    cdef PyObject *found = PyDict_GetItem(index, key)
    return -1 if found == NULL else <Py_ssize_t><object>found


cdef cnp.ndarray with_last_axis(cnp.ndarray like, int axes, Py_ssize_t width, int number):
    """Zeros, in the shape of the first `axes` axes of `like`, and `width`."""
    cdef vector[cnp.npy_intp] shape
    shape.assign(cnp.PyArray_DIMS(like), cnp.PyArray_DIMS(like) + axes)
    shape.push_back(width)
    return cnp.PyArray_ZEROS(axes + 1, shape.data(), number, 0)


def take(int axis, data, indices):
    if not (has_type(data, cnp.NPY_OBJECT) and has_type(indices, cnp.NPY_INT64)):
        return NotImplemented
    if not cnp.PyArray_NDIM(indices) and cnp.PyArray_NDIM(data) < 2:
        return NotImplemented
    if not -cnp.PyArray_NDIM(data) <= axis < cnp.PyArray_NDIM(data) or not cnp.PyArray_SIZE(data):
        return NotImplemented
    try:
        return data.take(indices, axis)
    except IndexError:
        return NotImplemented


def take_features(x, indices):
    if not (has_type(x, cnp.NPY_OBJECT) and is_dense(indices, cnp.NPY_INT64)):
        return NotImplemented
    cdef const int64_t *first = <int64_t *>cnp.PyArray_DATA(indices)
    for at in range(cnp.PyArray_SIZE(indices)):
        if first[at] < 0:
            return NotImplemented
    rows = x.reshape(1, -1) if cnp.PyArray_NDIM(x) == 1 and cnp.PyArray_SIZE(x) else x
    return take(-1, rows, cnp.PyArray_Ravel(indices, cnp.NPY_CORDER))


def concatenate(int axis, *inputs):
    for x in inputs:
        if not has_type(x, cnp.NPY_OBJECT):
            return NotImplemented
    try:
        return np.concatenate(inputs, axis)
    except ValueError:
        return NotImplemented


def reshape(data, shape):
    if not (has_type(data, cnp.NPY_OBJECT) and has_type(shape, cnp.NPY_INT64)):
        return NotImplemented
    if cnp.PyArray_NDIM(shape) != 1:
        return NotImplemented
    cdef list sizes = cnp.PyArray_ToList(shape)
    for size in sizes:
        if size == 0 or size < -1:
            return NotImplemented
    try:
        return data.reshape(sizes)
    except ValueError:
        return NotImplemented


def flatten(int axis, x):
    if not has_type(x, cnp.NPY_OBJECT) or not 0 <= axis <= cnp.PyArray_NDIM(x):
        return NotImplemented
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(x)
    rows = cnp.PyArray_MultiplyList(shape, axis)
    return x.reshape(rows, cnp.PyArray_MultiplyList(shape + axis, cnp.PyArray_NDIM(x) - axis))


def one_hot(dict index, bint are_strings, Py_ssize_t width, bint allows_unknown, x):
    if not are_strings and (has_type(x, cnp.NPY_FLOAT32) or has_type(x, cnp.NPY_FLOAT64)):
        if not np.abs(x).max(initial=0) < 2**62:
            return NotImplemented
        x = x.astype(np.int64)
    cdef list keys = keys_in(x, are_strings)
    if keys is None:
        return NotImplemented
    y = with_last_axis(x, cnp.PyArray_NDIM(x), width, cnp.NPY_FLOAT32)
    cdef float *row = <float *>cnp.PyArray_DATA(y)
    for key in keys:
        column = position_of(index, key)
        if column >= 0:
            row[column] = 1
        elif not allows_unknown:
            return NotImplemented
        row += width
    return y


def translate(dict index, bint are_strings, table, x):
    """The last element of `table` is for unknown keys."""
    cdef list keys = keys_in(x, are_strings)
    if keys is None or not cnp.PyArray_NDIM(x):
        return NotImplemented
    cdef cnp.ndarray positions = cnp.PyArray_EMPTY(
        cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), cnp.NPY_INT64, 0
    )
    cdef int64_t *position = <int64_t *>cnp.PyArray_DATA(positions)
    for at in range(len(keys)):
        position[at] = position_of(index, keys[at])
    return table.take(positions)


include "_maps.pxi"
include "_text.pxi"
