"""A file of weights that is mapped, not read, so that processes share their memory.

It holds a header, a JSON index, a text that the caller gives, the arrays, and a checksum of it all.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from math import prod

import numpy as np

from ms_dispatch.dispatch.places import dtype_of
from ms_dispatch.errors import ModelError
from ms_dispatch.files import replacing
from ms_dispatch.graph import Constant
from ms_dispatch.program import WeightKey
from ms_dispatch.storage.weights import WeightStore, sources

_MAGIC, _VERSION = b"\x89MSDPLAN", 1
#: The magic, the version, and the lengths of the index and the text.
_HEADER = struct.Struct("<8sQQQ")
_CHECKSUM = struct.Struct("<I")
#: Arrays start on a cache line, so that no vector load straddles two.
_ALIGNMENT = 64


def write_weights(path: str | os.PathLike[str], weights: WeightStore, text: bytes) -> None:
    """Replaces the file all at once, so that a process which has the old one mapped keeps that."""
    checksum = 0
    with replacing(path) as file:
        for piece in _pieces(weights, text):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_CHECKSUM.pack(checksum))


def _pieces(weights: WeightStore, text: bytes) -> Iterator[bytes | memoryview]:
    numbers: dict[int, int] = {}
    rows = [
        (numbers.setdefault(source, len(numbers)), layout, part, str(x.dtype), x.shape)
        for (source, layout, part), x in weights.items()
    ]
    index = json.dumps(rows).encode()
    yield from (_HEADER.pack(_MAGIC, _VERSION, len(index), len(text)), index, text)
    end = _HEADER.size + len(index) + len(text)
    for constant in weights.values():
        content = constant.array.reshape(-1).view(np.uint8)
        padding = -end % _ALIGNMENT
        yield from (bytes(padding), content.data)
        end += padding + content.size


def map_weights(path: str | os.PathLike[str]) -> tuple[WeightStore, bytes]:
    """What was written, in order. Sources get new numbers, as the old ones may be in use here."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < _HEADER.size + _CHECKSUM.size:
            raise ModelError("it is cut short")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    magic, version, index_size, text_size = _HEADER.unpack_from(memory)
    if (magic, version) != (_MAGIC, _VERSION):
        raise ModelError("it was not written by this version of ms_dispatch")
    # Weights count too: kernels trust such tables as a forest's, and would follow them astray.
    body = memoryview(memory)[: -_CHECKSUM.size]
    if _CHECKSUM.pack(zlib.crc32(body)) != memory[-_CHECKSUM.size :]:
        raise ModelError("it is damaged")
    text_start = _HEADER.size + index_size
    end = text_start + text_size
    weights, text = WeightStore(), memory[text_start:end]
    numbers = defaultdict[int, int](sources.__next__)
    for source, layout, part, name, shape in json.loads(memory[_HEADER.size : text_start]):
        dtype, start = dtype_of(name), end + -end % _ALIGNMENT
        end = start + prod(shape) * dtype.itemsize
        array = np.frombuffer(body[start:end], dtype).reshape(shape)
        weights[WeightKey(numbers[source], layout, part)] = Constant(array)
    return weights, text
