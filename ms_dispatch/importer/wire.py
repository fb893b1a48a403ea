"""Decodes protobuf's wire format.

The protobuf library takes longer to import than a small model takes to plan, and would hold a
second copy of every weight.
"""

from __future__ import annotations

import enum
import functools
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from mmap import mmap
from typing import Any, ClassVar, TypeVar

import numpy as np

from ms_dispatch.importer.limits import MAX_NESTING

Content = bytes | mmap
AnyMessage = TypeVar("AnyMessage", bound="Message")

_VARINT, _FIXED_64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED_32 = range(6)
_WIDTHS = {_FIXED_64: 8, _FIXED_32: 4}
#: A subgraph lies in an attribute, in a node, in a graph; and the deepest holds types and tensors.
_DEEPEST = 3 * (MAX_NESTING + 3)
#: From this many bytes on, numbers are worth decoding in bulk.
_LONG = 256


class Kind(enum.Enum):
    """What a field holds, where that is not a message."""

    INTEGER = enum.auto()
    FLOAT = enum.auto()
    #: A str, in which bytes that are not UTF-8 are spelled as escapes.
    TEXT = enum.auto()
    #: A Span, so that the bytes stay where they are.
    BYTES = enum.auto()
    # Lists of numbers are kept as a packed field's bytes, whichever way they were written.
    INTEGERS = enum.auto()
    FLOATS = enum.auto()
    DOUBLES = enum.auto()


_WIRE_TYPES: dict[Kind | str, tuple[int, ...]] = {
    Kind.INTEGER: (_VARINT,),
    Kind.FLOAT: (_FIXED_32,),
    Kind.INTEGERS: (_VARINT, _DELIMITED),
    Kind.FLOATS: (_FIXED_32, _DELIMITED),
    Kind.DOUBLES: (_FIXED_64, _DELIMITED),
}


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of serialized content."""

    content: Content
    start: int
    end: int

    def copy(self) -> bytes:
        return self.content[self.start : self.end]


@dataclass(frozen=True, slots=True)
class _Field:
    number: int
    #: A Kind, or the name of a Message class.
    kind: Kind | str
    default: Any
    is_repeated: bool


def one(number: int, kind: Kind | str, default: Any = None) -> Any:
    """Declares a field of a Message, which reads as `default` where it is absent."""
    return _Field(number, kind, default, False)


def many(number: int, kind: Kind | str) -> Any:
    """Declares a repeated field of a Message."""
    return _Field(number, kind, b"" if kind in _WIRE_TYPES else (), True)


class Message:
    """A subclass declares its fields with `one` and `many`. All others are skipped."""

    _classes: ClassVar[dict[str, type[Message]]] = {}
    #: By tag: the field's name, its kind, and whether it is repeated.
    _fields: ClassVar[dict[int, tuple[str, Kind | str, bool]]]
    #: What it was decoded from.
    span: Span

    def __init_subclass__(cls) -> None:
        cls._classes[cls.__name__], cls._fields = cls, {}
        for name, field in list(vars(cls).items()):
            if isinstance(field, _Field):
                setattr(cls, name, field.default)
                for wire_type in _WIRE_TYPES.get(field.kind, [_DELIMITED]):
                    cls._fields[field.number << 3 | wire_type] = name, field.kind, field.is_repeated


def decode(kind: type[AnyMessage], content: Content) -> AnyMessage:
    """Raises EOFError for content that ends early, and ValueError for any that is no protobuf.

    Messages that are nested too deeply raise RecursionError.
    """
    try:
        return _fill(kind(), content, 0, len(content), 0)
    except IndexError:
        raise EOFError from None


def _fill(message: AnyMessage, content: Content, position: int, end: int, depth: int) -> AnyMessage:
    if depth > _DEEPEST:
        raise RecursionError
    message.span = Span(content, position, end)
    fields, values = message._fields, vars(message)
    while position < end:
        # Most varints are of one byte, and a call for each would double the time.
        tag, start = content[position], position + 1
        if tag >= 0x80:
            tag, start = _varint(content, position)
        wire_type = tag & 7
        if tag < 8:
            raise ValueError("a field has no number")
        if wire_type in (_DELIMITED, _VARINT):
            number, position = content[start], start + 1
            if number >= 0x80:
                number, position = _varint(content, start)
            if wire_type == _DELIMITED:
                start, position = position, position + number
        elif wire_type in _WIDTHS:
            position = start + _WIDTHS[wire_type]
        elif wire_type == _GROUP_START:
            position = _after_group(content, start, tag >> 3)
        else:
            raise ValueError("a field is of no known type")
        if position > end:
            raise EOFError if end == len(content) else ValueError("a field overruns its message")
        if tag not in fields:
            continue
        name, kind, is_repeated = fields[tag]
        value: Any
        if kind is Kind.TEXT:
            value = content[start:position].decode(errors="backslashreplace")
        elif isinstance(kind, str):
            # A message that is not repeated, but comes twice, is the two merged.
            inner = (not is_repeated and values.get(name)) or message._classes[kind]()
            value = _fill(inner, content, start, position, depth + 1)
        elif kind is Kind.INTEGER:
            value = _signed(number)
        elif kind is Kind.FLOAT:
            (value,) = struct.unpack_from("<f", content, start)
        elif kind is Kind.BYTES:
            value = Span(content, start, position)
        else:
            packed = values.setdefault(name, bytearray())
            packed += _whole_numbers(kind, content[start:position])
            if len(packed) >= _LONG and wire_type != _DELIMITED and tag < 0x80:
                position = _take_run(tag, Span(content, position, end), packed)
            continue
        if is_repeated:
            values.setdefault(name, []).append(value)
        else:
            values[name] = value
    return message


def _after_group(content: Content, position: int, number: int) -> int:
    """Where the group of this field number ends. ONNX has none, but a writer may add its own."""
    open_groups = [number]
    while open_groups:
        tag, position = _varint(content, position)
        number, wire_type = divmod(tag, 8)
        if not number or len(open_groups) > _DEEPEST:
            raise ValueError("a group is malformed")
        if wire_type in (_DELIMITED, _VARINT):
            length, position = _varint(content, position)
            position += length if wire_type == _DELIMITED else 0
        elif wire_type in _WIDTHS:
            position += _WIDTHS[wire_type]
        elif wire_type == _GROUP_START:
            open_groups.append(number)
        elif wire_type != _GROUP_END or number != open_groups.pop():
            raise ValueError("a group is malformed")
    return position


def _whole_numbers(kind: Kind, packed: bytes) -> bytes:
    if kind is Kind.INTEGERS:
        is_whole = packed[-1:].isascii()
    else:
        is_whole = len(packed) % (4 if kind is Kind.FLOATS else 8) == 0
    if not is_whole:
        raise ValueError("a list ends inside a number")
    return packed


def _take_run(tag: int, rest: Span, packed: bytearray) -> int:
    """Appends the numbers that follow, each behind this tag: a forest has millions of them.

    Returns the position after the last.
    """
    run, each = _run_patterns(tag)
    end: int = run(rest.content, rest.start, rest.end).end()
    packed += b"".join(each(rest.content, rest.start, end))
    return end


@functools.cache
def _run_patterns(tag: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    width = _WIDTHS.get(tag & 7)
    number = rb"[\0-\xff]{%d}" % width if width else rb"[\x80-\xff]{0,9}[\0-\x7f]"
    head = re.escape(bytes([tag]))
    run, each = b"(?:%b%b)*+" % (head, number), b"%b(%b)" % (head, number)
    return re.compile(run).match, re.compile(each).findall


def _varint(content: Content, position: int) -> tuple[int, int]:
    """A varint, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = content[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a varint has no end")


def _signed(value: int) -> int:
    return value if value < 2**63 else (value + 2**63) % 2**64 - 2**63


def integers(packed: bytes) -> tuple[int, ...]:
    """The numbers of an INTEGERS field."""
    if packed.isascii():
        return tuple(packed)
    if len(packed) >= _LONG:
        return tuple(integer_array(packed).tolist())
    numbers, value, shift = [], 0, 0
    for byte in packed:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(_signed(value))
            value = shift = 0
    return tuple(numbers)


def integer_array(packed: bytes) -> np.ndarray[Any, Any]:
    """The numbers of an INTEGERS field, as int64."""
    if len(packed) < _LONG:
        return np.array(integers(packed), np.int64)
    stream = np.frombuffer(packed, np.uint8)
    positions = np.flatnonzero(np.append(True, stream[:-1] < 0x80))
    values, unfinished = np.zeros(positions.size, np.uint64), np.arange(positions.size)
    for shift in range(0, 64, 7):
        group = stream[positions]
        values[unfinished] |= (group & 0x7F).astype(np.uint64) << np.uint64(shift)
        goes_on = group >= 0x80
        unfinished, positions = unfinished[goes_on], positions[goes_on] + 1
    return values.view(np.int64)
