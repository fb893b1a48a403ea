"""The cache's files, which are mapped so that processes share them, and replaced by rename alone.

A file holds blobs, then a record of plain values that lists their digests, then a trailer with the
digest of that record. So any damage is noticed, and nothing need be flushed to the disk.
"""

from __future__ import annotations

import itertools
import marshal
import os
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_128

from ms_dispatch import system
from ms_dispatch.cache_folder import Unusable, require_trusted

#: What `stat` says of a file's content: its size, when it was modified and changed, its inode.
Stamp: TypeAlias = tuple[int, int, int, int]
#: The offset and the size of some of a file's bytes.
Part: TypeAlias = tuple[int, int]

_MAGIC, _VERSION = b"\x89MSDPLAN", 2
#: The magic, the version, the length of the record and its digest.
_TRAILER = struct.Struct("<8sQQ16s")
#: Blobs start on a cache line, so that no vector load straddles two.
_ALIGNMENT = 64
#: A mapping holds a file descriptor, so smaller files are read.
_MIN_MAPPED = 2**18
_CHUNK, _SMALL_CHUNK = 2**18, 2**16
_MAX_RESIDENT = 2**23
#: The pieces and the bytes that every system takes in one call.
_MAX_PIECES, _MAX_WRITTEN = 1024, 2**30


class Damaged(Unusable):
    """A file is not as it was written."""


def stamp_of(status: os.stat_result) -> Stamp:
    changed = status.st_ctime_ns if system.HAS_CHANGE_TIMES else 0
    return status.st_size, status.st_mtime_ns, changed, status.st_ino


def digest_of(content: bytes | memoryview) -> bytes:
    return xxh3_128(content).digest()


def digest_of_file(path: str, copy: Callable[[memoryview], None] | None = None) -> bytes:
    """The file is read, not mapped, as its owner may cut it short meanwhile."""
    digest, chunk = xxh3_128(), _aligned(_CHUNK)
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(chunk):
            digest.update(chunk[:size])
            if copy:
                copy(chunk[:size])
    return digest.digest()


def digest_of_files(paths: Iterable[str]) -> bytes:
    """The digest of many small files and their paths, for which file objects take too long."""
    digest = xxh3_128()
    for path in paths:
        descriptor, size = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), 0
        try:
            while chunk := os.read(descriptor, _SMALL_CHUNK):
                digest.update(chunk)
                size += len(chunk)
        finally:
            os.close(descriptor)
        digest.update(ascii((path, size)).encode())
    return digest.digest()


def read(path: str, label: object) -> tuple[Any, dict[bytes, memoryview]]:
    """A file's record, and its blobs by the digests that they should have.

    Raises Damaged unless it was written with that label, which says where it belongs.
    """
    # Unbuffered, one read would stop at 2 GB.
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        require_trusted(path, status)
        if status.st_size < _MIN_MAPPED or system.LOCKS_MAPPED_FILES:
            content = _aligned(status.st_size)
            content = content[: file.readinto(content)].toreadonly()
        else:
            content = _mapped(file.fileno())
    end = len(content) - _TRAILER.size
    if end < 0:
        raise Damaged
    magic, version, size, digest = _TRAILER.unpack(content[end:])
    text = content[max(end - size, 0) : end]
    if (magic, version, size, digest) != (_MAGIC, _VERSION, len(text), digest_of(text)):
        raise Damaged
    try:
        found, record, spans, blobs_end = marshal.loads(text)
    except (ValueError, TypeError, EOFError):
        raise Damaged from None  # Another version of Python wrote it.
    if (found, blobs_end) != (label, end - size):
        raise Damaged
    return record, {digest: content[start:stop] for digest, (start, stop) in spans.items()}


def _aligned(size: int) -> memoryview:
    """Some AMD CPUs read a file four times as slowly into memory that starts just past a page."""
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % _ALIGNMENT
    return spare.data[start : start + size]


def _mapped(descriptor: int) -> memoryview:
    import mmap

    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    # Private weights lie on huge pages too: see storage/memory.py.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def are_intact(blobs: dict[bytes, memoryview]) -> bool:
    largest_first = sorted(blobs.items(), key=lambda item: -len(item[1]))
    return all(_digest_of_blob(blob) == digest for digest, blob in largest_first)


def _digest_of_blob(blob: memoryview) -> bytes:
    """A large one may be a table, of which runs read little, so it does not stay resident."""
    if len(blob) <= _MAX_RESIDENT or not hasattr(blob.obj, "madvise"):
        return digest_of(blob)
    import mmap

    digest = xxh3_128()
    for start in range(0, len(blob), _MAX_RESIDENT):
        digest.update(blob[start : start + _MAX_RESIDENT])
        with suppress(OSError):
            blob.obj.madvise(mmap.MADV_DONTNEED)
    return digest.digest()


class Writer:
    """Takes the blobs of a file, and then its record."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._size = file, 0
        self._spans: dict[bytes, tuple[int, int]] = {}
        #: What is yet to be written.
        self._held: deque[memoryview] = deque()

    @property
    def digests(self) -> set[bytes]:
        return set(self._spans)

    def add(self, digest: bytes, blob: memoryview) -> None:
        start = self._align()
        self._write(blob)
        self._spans[digest] = start, self._size

    def add_file(self, path: str, part: Part | None = None) -> bytes:
        """Copies a file as a blob, and gives the digest of what was copied.

        Where the system does the copying, that `part` of it becomes an aligned blob too.
        """
        offset, size = part or (0, 0)
        start = self._align(offset)
        if self._send(path):
            copy = _mapped(self._file.fileno())[start:]
            digest = _digest_of_blob(copy)
            if 0 < size <= len(copy) - offset:
                span = start + offset, start + offset + size
                self._spans[_digest_of_blob(copy[offset : offset + size])] = span
        else:
            digest = digest_of_file(path, self._copy)
        self._spans[digest] = start, self._size
        return digest

    def finish(self, label: Any, record: Any) -> None:
        text = marshal.dumps((label, record, self._spans, self._size))
        self._write(text + _TRAILER.pack(_MAGIC, _VERSION, len(text), digest_of(text)))
        self._flush()

    def _send(self, path: str) -> bool:
        """Has the system copy a file, which takes neither the GIL nor a detour. False if not."""
        if sys.platform != "linux" or not hasattr(os, "sendfile"):
            return False
        self._flush()
        start = self._size
        with open(path, "rb", buffering=0) as source:
            try:
                while size := os.sendfile(self._file.fileno(), source.fileno(), None, 2**30):
                    self._size += size
            except OSError:
                if self._size > start:
                    raise
        return self._size > start

    def _write(self, content: bytes | memoryview) -> None:
        if content:
            self._held.append(memoryview(content))
            self._size += len(content)

    def _copy(self, chunk: memoryview) -> None:
        self._write(chunk)
        self._flush()

    def _flush(self) -> None:
        """Writes many pieces with each call, so that Linux can cache them in huge pages.

        Weights are read from those about a sixth faster.
        """
        held, descriptor = self._held, self._file.fileno()
        while held:
            if hasattr(os, "writev"):
                written = os.writev(descriptor, [*_first_of(held)])
            else:
                written = os.write(descriptor, held[0][:_MAX_WRITTEN])
            while written and written >= len(held[0]):
                written -= len(held.popleft())
            if written:
                held[0] = held[0][written:]

    def _align(self, offset: int = 0) -> int:
        self._write(bytes(-(self._size + offset) % _ALIGNMENT))
        return self._size


def _first_of(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """As much as one call can write."""
    room = _MAX_WRITTEN
    for piece in itertools.islice(pieces, _MAX_PIECES):
        yield piece[:room]
        if (room := room - len(piece)) <= 0:
            return


def draft_of(path: str) -> str:
    """A name beside that path, which no other process will use or read."""
    return f"{path}.{os.urandom(8).hex()}.draft"


@contextmanager
def writing(path: str) -> Iterator[Writer]:
    """The file appears all at once, for its owner alone, if the block succeeds."""
    draft = draft_of(path)
    try:
        with FileIO(draft, "xb+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield Writer(file)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
