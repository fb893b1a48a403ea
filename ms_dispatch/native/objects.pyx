# cython: auto_pickle=False, boundscheck=False, wraparound=False, freethreading_compatible=True
"""Kernels whose inputs or results are Python objects: strings, and maps as dicts.

Each takes its node's settings, and then its inputs. It returns NotImplemented for all that is wrong
or rare, which `Attempt` then leaves to the op's reference.
"""

cimport numpy as cnp
from cpython.dict cimport PyDict_Copy, PyDict_GetItem
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint8_t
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


cdef inline PyObject **put(PyObject **place, item) noexcept:
    """Fills a place in a new array of objects, and gives the next."""
    Py_INCREF(item)
    place[0] = <PyObject *>item
    return place + 1


cdef cnp.ndarray padded_rows(cnp.ndarray like, list rows, str filler):
    """A list for each element of `like`, along one more axis that is as long as the longest."""
    cdef list row
    cdef Py_ssize_t width = 0
    for row in rows:
        width = max(width, len(row))
    cdef vector[cnp.npy_intp] shape
    shape.assign(cnp.PyArray_DIMS(like), cnp.PyArray_DIMS(like) + cnp.PyArray_NDIM(like))
    shape.push_back(width)
    cdef cnp.ndarray y = cnp.PyArray_SimpleNew(shape.size(), shape.data(), cnp.NPY_OBJECT)
    cdef PyObject **place = <PyObject **>cnp.PyArray_DATA(y)
    for row in rows:
        for item in row:
            place = put(place, item)
        for _ in range(width - len(row)):
            place = put(place, filler)
    return y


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


def join_strings(x, y):
    if strings_in(x) is None or strings_in(y) is None:
        return NotImplemented
    try:
        return np.add(x, y) if cnp.PyArray_NDIM(x) or cnp.PyArray_NDIM(y) else NotImplemented
    except ValueError:
        return NotImplemented


def split_strings(str delimiter, Py_ssize_t most_splits, x):
    cdef list texts = strings_in(x), rows
    cdef str text
    if texts is None:
        return NotImplemented
    if delimiter:
        rows = [text.split(delimiter, most_splits) if text else [] for text in texts]
    else:
        rows = [text.strip().split(None, most_splits) for text in texts]
    counts = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), cnp.NPY_INT64, 0)
    cdef int64_t *count = <int64_t *>cnp.PyArray_DATA(counts)
    for at in range(len(rows)):
        count[at] = len(<list>rows[at])
    return padded_rows(x, rows, ""), counts


def normalize(recase, fold, set stopped, x):
    cdef list items = strings_in(x)
    if items is None or cnp.PyArray_NDIM(x) not in (1, 2):
        return NotImplemented
    if cnp.PyArray_NDIM(x) == 2 and cnp.PyArray_DIM(x, 0) != 1:
        return NotImplemented
    if stopped:
        items = [item for item in items if fold(item) not in stopped]
    y = np.array([recase(item) for item in items] or [""], object)
    return y.reshape(1, -1) if cnp.PyArray_NDIM(x) == 2 else y


cdef class CharacterClass:
    """Remembers what `holds(character)` answers."""

    cdef readonly object holds
    cdef uint8_t[128] ascii
    cdef dict others

    def __init__(self, holds):
        self.holds, self.others = holds, {}
        for code in range(128):
            self.ascii[code] = holds(chr(code))

    cdef inline int has(self, Py_UCS4 character) except -1:
        if character < 128:
            return self.ascii[character]
        if character not in self.others:
            self.others[character] = self.holds(character)
        return self.others[character]


cdef list runs_in(str text, CharacterClass members, Py_ssize_t shortest):
    cdef list runs = []
    cdef Py_ssize_t start = 0, at = 0
    cdef Py_UCS4 character
    for character in text:
        if not members.has(character):
            if at - start >= shortest:
                runs.append(text[start:at])
            start = at + 1
        at += 1
    if at - start >= shortest:
        runs.append(text[start:at])
    return runs


def tokenize(CharacterClass members, Py_ssize_t shortest, tuple marks, str filler, x):
    """A token is a run of at least `shortest` members. `marks` are empty, or go round each row."""
    cdef list texts = strings_in(x)
    if not texts or cnp.PyArray_NDIM(x) not in (1, 2):
        return NotImplemented
    try:
        rows = [runs_in(text, members, shortest) for text in texts]
    except UnicodeError:
        return NotImplemented
    if marks and any(rows):
        rows = [[marks[0], *row, marks[1]] for row in rows]
    return padded_rows(x, rows, filler)


cdef class Grams:
    """A pool of n-grams. `numbers` has a lone token as itself, and longer n-grams as tuples."""

    cdef readonly tuple arguments
    cdef dict numbers
    cdef vector[int64_t] columns
    cdef vector[double] weights
    cdef Py_ssize_t width, shortest, longest, skips
    cdef bint are_strings, counts_once

    def __init__(self, numbers, columns, weights, lengths, skips, are_strings, counts_once):
        self.arguments = numbers, columns, weights, lengths, skips, are_strings, counts_once
        self.numbers, self.columns, self.weights = numbers, columns, weights
        self.width, self.shortest, self.longest = max(columns) + 1, lengths.start, lengths.stop - 1
        self.skips, self.are_strings, self.counts_once = skips, are_strings, counts_once

    cdef int find(self, list tokens, vector[int64_t] &found) except -1:
        cdef Py_ssize_t length, step, at, number, count = len(tokens)
        for length in range(self.shortest, self.longest + 1):
            for step in range(1, (1 if length == 1 else min(self.skips + 1, count)) + 1):
                for at in range(count - (length - 1) * step):
                    if length == 1:
                        gram = tokens[at]
                    elif length == 2:
                        gram = tokens[at], tokens[at + step]
                    else:
                        gram = tuple(tokens[at:at + (length - 1) * step + 1:step])
                    number = position_of(self.numbers, gram)
                    if number >= 0:
                        found.push_back(number)
        return 0


cdef extern from "<algorithm>" namespace "std":
    void sort(int64_t *first, int64_t *last)


def count_grams(Grams grams, x):
    cdef list tokens = keys_in(x, grams.are_strings)
    if not tokens or cnp.PyArray_NDIM(x) not in (1, 2):
        return NotImplemented
    cdef int last = cnp.PyArray_NDIM(x) - 1
    cdef Py_ssize_t length = cnp.PyArray_DIM(x, last), index, count = 0
    cdef size_t at
    cdef vector[int64_t] found
    y = with_last_axis(x, last, grams.width, cnp.NPY_FLOAT32)
    cdef float *row = <float *>cnp.PyArray_DATA(y)
    for index in range(len(tokens) // length):
        found.clear()
        grams.find(tokens[index * length:(index + 1) * length], found)
        sort(found.data(), found.data() + found.size())
        for at in range(found.size()):
            count += 1
            if at + 1 == found.size() or found[at + 1] != found[at]:
                weight = grams.weights[found[at]]
                row[grams.columns[found[at]]] += weight if grams.counts_once else weight * count
                count = 0
        row += grams.width
    return y


include "_maps.pxi"
