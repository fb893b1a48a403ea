# cython: auto_pickle=False, boundscheck=False, wraparound=False, freethreading_compatible=True
"""Kernels whose inputs or results are Python objects: strings, and the dicts of ZipMap.

Each takes its node's settings, and then its inputs. It returns NotImplemented for all that is wrong
or rare, which `Attempt` then leaves to the op's reference.
"""

cimport numpy as cnp
from cpython.dict cimport PyDict_Copy, PyDict_GetItem
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t
from libcpp.vector cimport vector

import numpy as np

cnp.import_array()


cdef class Attempt:
    """Calls `kernel(*settings, *inputs)`, and where that declines, `otherwise(*inputs)`."""

    cdef readonly object kernel, otherwise
    cdef readonly tuple settings

    def __init__(self, kernel, tuple settings, otherwise):
        self.kernel, self.settings, self.otherwise = kernel, settings, otherwise

    def __call__(self, *inputs):
        result = self.kernel(*(self.settings + inputs))
        return self.otherwise(*inputs) if result is NotImplemented else result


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


def zip_map(tuple labels, dict blank, x):
    """`blank` has the labels as its keys: a copy of it need neither grow nor hash them again."""
    if not has_type(x, cnp.NPY_FLOAT32) or cnp.PyArray_NDIM(x) != 2:
        return NotImplemented
    if cnp.PyArray_DIM(x, 1) != len(labels):
        return NotImplemented
    if not is_dense(x, cnp.NPY_FLOAT32):
        x = np.array(x, np.float32, order="C")
    cdef const float *score = <float *>cnp.PyArray_DATA(x)
    cdef list maps = []
    cdef dict scores
    for _ in range(cnp.PyArray_DIM(x, 0)):
        scores = PyDict_Copy(blank)
        for label in labels:
            scores[label] = score[0]
            score += 1
        maps.append(scores)
    return maps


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
    cdef Py_ssize_t width = max(map(len, rows))
    cdef list tokens = []
    for row in rows:
        tokens += row
        tokens += [filler] * (width - len(row))
    return np.fromiter(tokens, object, len(tokens)).reshape(*x.shape, width)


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
