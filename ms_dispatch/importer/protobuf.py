"""ONNX's message classes, and a way to parse a model without copying its weights."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import cache
from mmap import mmap
from typing import Any

from ms_dispatch.importer.limits import MAX_NESTING

#: The `external_data` key under which a tensor's bytes in the model file itself are recorded.
EMBEDDED = "ms_dispatch.embedded"

_LEAST_BYTES_LEFT_IN_FILE = 1 << 16
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_RAW_DATA = ("tensor", 9)
#: For each message on the way to a tensor, the fields that lead on, by their numbers in onnx.proto.
_WAYS_TO_TENSORS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


@cache
def messages() -> Any:
    """The module of ONNX's generated classes.

    It is run by itself, as the rest of the onnx package takes several times as long to import.
    Protobuf makes one class per message type, so a later `import onnx` gets the same classes.
    """
    name = "onnx.onnx_ml_pb2"
    package = None if name in sys.modules else importlib.util.find_spec("onnx")
    if package is not None and package.origin is not None:
        path = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is not None and spec.loader is not None and os.path.exists(path):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module(name)


def text(value: str | bytes) -> str:
    """A string field as str. Protobuf hands over bytes where it is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def without_weights(content: bytes | mmap) -> bytes:
    """A serialized model in which each large `raw_data` is replaced by its place in `content`.

    Raises EOFError if the content ends inside a field, and ValueError if it is no protobuf.
    """
    return _strip(content, 0, len(content), "model", 0)


def _strip(content: bytes | mmap, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > 3 * (MAX_NESTING + 2):
        raise RecursionError
    pieces, copied = [], start
    for number, head, body, tail in _delimited_fields(content, start, end):
        if tail - body < _LEAST_BYTES_LEFT_IN_FILE:
            continue
        if (message, number) == _RAW_DATA:
            entry = {"key": EMBEDDED, "value": f"{body}:{tail - body}"}
            replacement = messages().TensorProto(external_data=[entry]).SerializeToString()
        elif number in _WAYS_TO_TENSORS[message]:
            inner = _strip(content, body, tail, _WAYS_TO_TENSORS[message][number], depth + 1)
            replacement = _encode(number << 3 | _DELIMITED) + _encode(len(inner)) + inner
        else:
            continue
        pieces += [content[copied:head], replacement]
        copied = tail
    return b"".join([*pieces, content[copied:end]])


def _delimited_fields(
    content: bytes | mmap, position: int, end: int
) -> Iterator[tuple[int, int, int, int]]:
    """Each length-delimited field's number, and where its tag starts and its data start and end."""
    while position < end:
        head = position
        tag, position = _decode(content, position)
        wire_type = tag & 7
        if tag < 8 or wire_type not in (_VARINT, _FIXED_64, _DELIMITED, _FIXED_32):
            raise ValueError("not a protobuf field")
        if wire_type == _VARINT:
            size, position = 0, _decode(content, position)[1]
        elif wire_type == _DELIMITED:
            size, position = _decode(content, position)
        else:
            size = 8 if wire_type == _FIXED_64 else 4
        if position + size > end:
            raise EOFError if end == len(content) else ValueError("a field overruns its message")
        if wire_type == _DELIMITED:
            yield tag >> 3, head, position, position + size
        position += size


def _decode(content: bytes | mmap, position: int) -> tuple[int, int]:
    """A varint, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(content):
            raise EOFError
        byte = content[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("an endless varint")


def _encode(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])
