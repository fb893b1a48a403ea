# cython: auto_pickle=False, freethreading_compatible=True
"""Writes objects as the JSON rows that `encoding` describes."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from cython.operator cimport dereference
from libcpp.string cimport string, to_string
from libcpp.unordered_map cimport unordered_map

from json.encoder import encode_basestring_ascii


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class _Row:
    """An object whose row is being written."""

    cdef object item
    cdef tuple parts
    cdef Py_ssize_t done
    #: Where its text starts among that of the unfinished rows.
    cdef size_t start


@cython.final
cdef class RowWriter:
    """`take_apart(item)` gives the name of its kind and its parts, for all but plain tuples and
    `records`. For each class of those, that has a function which gives the parts.

    Equal instances of `values` share a row, as their identity means nothing.
    """

    cdef object take_apart
    cdef dict records
    cdef tuple values
    cdef string finished, unfinished
    cdef long long row_count
    #: The position of a row: by its object's address, and for `values` by its text.
    cdef unordered_map[size_t, long long] by_address
    cdef unordered_map[string, long long] by_text
    #: Every object that was met, so that its address stays its own.
    cdef list held

    def __init__(self, take_apart, dict records, tuple values):
        self.take_apart, self.values, self.held = take_apart, values, []
        self.records = {kind: (kind.__name__, parts) for kind, parts in records.items()}

    def text(self):
        return b"[%b]" % <bytes>self.finished

    def add(self, root):
        """Works with a stack, as buffers and dims can lie on each other as deep as a graph is."""
        cdef _Row row
        cdef list stack = [self.begin(root)]
        while stack:
            row = stack[-1]
            if row.done < len(row.parts):
                part = row.parts[row.done]
                row.done += 1
                self.unfinished.push_back(b",")
                if not self.write_part(part):
                    stack.append(self.begin(part))
            else:
                position = self.finish(stack.pop())
                if stack:
                    self.write_position(position)

    cdef bint write_part(self, part) except -1:
        """False for an object that has no row yet."""
        cdef int overflow = 0
        cdef long long number
        if type(part) is int:
            number = PyLong_AsLongLongAndOverflow(part, &overflow)
            if overflow:
                self.write(str(part))
            else:
                self.unfinished.append(to_string(number))
        elif type(part) is str:
            self.write(encode_basestring_ascii(part))
        elif type(part) is bool:
            self.write("true" if part else "false")
        elif part is None:
            self.write("null")
        else:
            found = self.by_address.find(<size_t><void*>part)
            if found == self.by_address.end():
                return False
            self.write_position(dereference(found).second)
        return True

    cdef write(self, str text):
        cdef Py_ssize_t size = 0
        cdef const char* characters = PyUnicode_AsUTF8AndSize(text, &size)
        self.unfinished.append(characters, <size_t>size)

    cdef write_position(self, long long position):
        self.unfinished.push_back(b"[")
        self.unfinished.append(to_string(position))
        self.unfinished.push_back(b"]")

    cdef _Row begin(self, item):
        cdef _Row row = _Row.__new__(_Row)
        self.held.append(item)
        if type(item) is tuple:
            kind, parts = "tuple", item
        elif (record := self.records.get(type(item))) is not None:
            kind, parts = record[0], record[1](item)
        else:
            kind, parts = self.take_apart(item)
        row.item, row.parts, row.start = item, tuple(parts), self.unfinished.size()
        self.write('["')
        self.write(kind)
        self.write('"')
        return row

    cdef long long finish(self, _Row row) except -1:
        cdef long long position = self.row_count
        cdef string text = self.unfinished.substr(row.start)
        self.unfinished.resize(row.start)
        if type(row.item) not in self.records and isinstance(row.item, self.values):
            if self.by_text.count(text):
                position = self.by_text[text]
            else:
                self.by_text[text] = position
        if position == self.row_count:
            if position:
                self.finished.push_back(b",")
            self.finished.append(text)
            self.finished.push_back(b"]")
            self.row_count += 1
        self.by_address[<size_t><void*>row.item] = position
        return position
