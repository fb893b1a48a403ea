# cython: auto_pickle=False, freethreading_compatible=True
"""Decodes protobuf's wire format.

The protobuf library takes longer to import than a small model takes to plan, and would hold a
second copy of every weight.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

import enum

import numpy as np

from ms_dispatch.importer.limits import MAX_NESTING

cdef enum:
    VARINT, FIXED_64, DELIMITED, GROUP_START, GROUP_END, FIXED_32

cdef enum:
    MESSAGE, INTEGER, FLOAT, TEXT, BYTES, INTEGERS, FLOATS, DOUBLES

cdef enum:
    # A Message declares only fields of lower numbers than this.
    MAX_FIELDS = 32
    LONGEST_VARINT = 10

#: A subgraph lies in an attribute, in a node, in a graph; and the deepest holds types and tensors.
cdef int DEEPEST = 3 * (MAX_NESTING + 3)
#: The subclasses of Message, by name.
cdef dict classes = {}

#: What a field holds, where that is not a message. TEXT is a str, in which bytes that are not UTF-8
#: are spelled as escapes. BYTES is a Span, so that they stay where they are. Lists of numbers are
#: kept as a packed field's bytes, whichever way they were written.
Kind = enum.Enum("Kind", "INTEGER FLOAT TEXT BYTES INTEGERS FLOATS DOUBLES", module=__name__)


@cython.final
@cython.no_gc
cdef class Span:
    """A stretch of serialized content."""

    cdef readonly object content
    cdef readonly Py_ssize_t start, end

    def copy(self):
        return self.content[self.start:self.end]


@cython.final
cdef class Field:
    """`kind` is a Kind, or the name of a Message class."""

    cdef public str name
    cdef readonly object kind, default
    cdef readonly int number
    cdef readonly bint is_repeated
    cdef int holds, wire_type

    def __init__(self, number, kind, default, is_repeated):
        self.number, self.kind, self.default, self.is_repeated = number, kind, default, is_repeated
        self.holds = MESSAGE if isinstance(kind, str) else kind.value
        if self.holds in (INTEGER, INTEGERS):
            self.wire_type = VARINT
        elif self.holds in (FLOAT, FLOATS):
            self.wire_type = FIXED_32
        else:
            self.wire_type = FIXED_64 if self.holds == DOUBLES else DELIMITED

    cdef bint takes(self, int wire_type) noexcept:
        return wire_type == self.wire_type or (wire_type == DELIMITED and self.holds >= INTEGERS)


def one(number, kind, default=None):
    """Declares a field of a Message, which reads as `default` where it is absent."""
    return Field(number, kind, default, False)


def many(number, kind):
    """Declares a repeated field of a Message."""
    is_packed = kind in (Kind.INTEGERS, Kind.FLOATS, Kind.DOUBLES)
    return Field(number, kind, b"" if is_packed else (), True)


class Message:
    """A subclass declares its fields with `one` and `many`. All others are skipped.

    The class's `fields` has them by number. An instance's `span` is what it was decoded from.
    """

    @classmethod
    def __init_subclass__(cls):
        classes[cls.__name__], cls.fields = cls, [None] * <int>MAX_FIELDS
        for name, field in list(vars(cls).items()):
            if isinstance(field, Field):
                field.name, cls.fields[field.number] = name, field
                setattr(cls, name, field.default)


def decode(kind, content):
    """Raises EOFError for content that ends early, and ValueError for any that is no protobuf.

    Messages that are nested too deeply raise RecursionError.
    """
    cdef Py_buffer view
    cdef Reader reader = Reader()
    PyObject_GetBuffer(content, &view, PyBUF_SIMPLE)
    try:
        reader.content, reader.data, reader.size = content, <uint8_t*>view.buf, view.len
        return reader.fill(kind(), view.len, 0)
    finally:
        PyBuffer_Release(&view)


@cython.final
cdef class Reader:
    cdef object content
    cdef const uint8_t* data
    cdef Py_ssize_t size, position
    #: Of the field that was passed last: where its value starts, and that value if it is a varint.
    cdef Py_ssize_t start
    cdef uint64_t number

    cdef object fill(self, message, Py_ssize_t end, int depth):
        if depth > DEEPEST:
            raise RecursionError
        message.span = self.span(self.position, end)
        cdef list fields = type(message).fields
        cdef Field field
        cdef uint64_t tag
        while self.position < end:
            tag = self.varint()
            self.pass_value(tag, end, depth)
            field = fields[tag >> 3] if tag >> 3 < MAX_FIELDS else None
            if field is None or not field.takes(tag & 7):
                continue
            present = getattr(message, field.name)
            if not field.is_repeated:
                setattr(message, field.name, self.value(field, present, depth))
                continue
            if present is field.default:
                present = bytearray() if field.holds >= INTEGERS else []
                setattr(message, field.name, present)
            self.extend(present, field, depth)
            if field.holds >= INTEGERS and tag & 7 != DELIMITED and tag < 0x80:
                self.take_run(present, tag, end)
        return message

    cdef int pass_value(self, uint64_t tag, Py_ssize_t end, int depth) except -1:
        """Moves past the value that follows this tag, in a message with that end."""
        cdef int wire_type = tag & 7
        cdef uint64_t length = 0
        if tag < 8:
            raise ValueError("a field has no number")
        self.start = self.position
        if wire_type == VARINT:
            self.number = self.varint()
        elif wire_type == DELIMITED:
            length = self.varint()
            self.start = self.position
        elif wire_type in (FIXED_32, FIXED_64):
            length = 4 if wire_type == FIXED_32 else 8
        elif wire_type == GROUP_START:
            self.pass_group(tag, end, depth + 1)
        else:
            raise ValueError("a field is of no known type")
        if self.position > end or length > <uint64_t>(end - self.position):
            raise EOFError if end == self.size else ValueError("a field overruns its message")
        self.position += length
        return 0

    cdef int pass_group(self, uint64_t opening, Py_ssize_t end, int depth) except -1:
        """ONNX has no groups, but a writer may add its own."""
        if depth > DEEPEST:
            raise ValueError("a group is malformed")
        cdef uint64_t tag = self.varint()
        while tag != opening - GROUP_START + GROUP_END:
            self.pass_value(tag, end, depth)
            tag = self.varint()
        return 0

    cdef uint64_t varint(self) except? 0xFFFF:
        cdef uint64_t value = 0, byte
        cdef int shift
        for shift in range(0, 70, 7):
            if self.position >= self.size:
                raise EOFError
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a varint has no end")

    cdef object value(self, Field field, present, int depth):
        """The value that was passed last. `present` is what its field has held until now."""
        cdef Py_ssize_t end = self.position
        cdef const char* first = <const char*>self.data + self.start
        cdef float real
        if field.holds == TEXT:
            return PyUnicode_DecodeUTF8(first, end - self.start, "backslashreplace")
        if field.holds == INTEGER:
            return <int64_t>self.number
        if field.holds == FLOAT:
            memcpy(&real, first, sizeof(real))
            return real
        if field.holds == BYTES:
            return self.span(self.start, end)
        self.position = self.start
        # A message that is not repeated, but comes twice, is the two merged.
        inner = classes[field.kind]() if present is field.default else present
        return self.fill(inner, end, depth + 1)

    cdef int extend(self, items, Field field, int depth) except -1:
        """Adds what was passed last to a repeated field."""
        cdef Py_ssize_t length = self.position - self.start, before
        cdef bint is_whole
        if field.holds < INTEGERS:
            (<list>items).append(self.value(field, field.default, depth))
            return 0
        if field.holds == INTEGERS:
            is_whole = not length or self.data[self.position - 1] < 0x80
        else:
            is_whole = length % (4 if field.holds == FLOATS else 8) == 0
        if not is_whole:
            raise ValueError("a list ends inside a number")
        before = len(<bytearray>items)
        PyByteArray_Resize(items, before + length)
        memcpy(PyByteArray_AS_STRING(items) + before, self.data + self.start, length)
        return 0

    cdef int take_run(self, items, uint8_t tag, Py_ssize_t end) except -1:
        """Adds the whole numbers that follow, each behind this tag: a forest has millions."""
        cdef const uint8_t* data = self.data
        cdef Py_ssize_t at = self.position, filled = len(<bytearray>items), room = filled, length
        cdef Py_ssize_t width = 0 if tag & 7 == VARINT else 4 if tag & 7 == FIXED_32 else 8
        cdef char* packed = NULL
        while end - at > LONGEST_VARINT and data[at] == tag:
            length = width or 1
            while not width and length < LONGEST_VARINT and data[at + length] >= 0x80:
                length += 1
            if not width and data[at + length] >= 0x80:
                break
            if filled + LONGEST_VARINT > room:
                room = 2 * filled + LONGEST_VARINT
                PyByteArray_Resize(items, room)
                packed = PyByteArray_AS_STRING(items)
            memcpy(packed + filled, data + at + 1, LONGEST_VARINT)
            filled, at = filled + length, at + 1 + length
        self.position = at
        return PyByteArray_Resize(items, filled)

    cdef Span span(self, Py_ssize_t start, Py_ssize_t end):
        cdef Span span = Span.__new__(Span)
        span.content, span.start, span.end = self.content, start, end
        return span


def integers(packed):
    """The numbers of an INTEGERS field."""
    return tuple(packed if packed.isascii() else integer_array(packed).tolist())


def integer_array(packed):
    """The numbers of an INTEGERS field, as int64."""
    cdef const uint8_t* data = packed
    cdef Py_ssize_t at, size = len(packed), count = 0, shift = 0
    cdef Py_buffer view
    for at in range(size):
        count += data[at] < 0x80
    array = np.empty(count, np.int64)
    PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
    cdef uint64_t* numbers = <uint64_t*>view.buf
    cdef uint64_t value = 0
    for at in range(size):
        if shift < 64:
            value |= <uint64_t>(data[at] & 0x7F) << shift
        shift += 7
        if data[at] < 0x80:
            numbers[0] = value
            numbers += 1
            value, shift = 0, 0
    PyBuffer_Release(&view)
    return array
