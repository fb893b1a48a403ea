# The kernels that join, split and count the words of strings.

from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint8_t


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
