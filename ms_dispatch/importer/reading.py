"""Reads bytes of a model's files, or says why it cannot."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from ms_dispatch.errors import MissingFileError, UnreadableModelError
from ms_dispatch.storage.memory import bytes_to_read_into

LFS_POINTER = b"version https://git-lfs"
LFS_DIAGNOSIS = "a Git LFS pointer, not the file itself: run `git lfs pull`"


def open_file(path: str, label: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise MissingFileError(f"{label} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UnreadableModelError(f"{label} cannot be read: {reason}") from None


def read_bytes(
    stream: io.BufferedIOBase, offset: int, size: int, available: int, label: str
) -> np.ndarray[Any, Any]:
    if offset + size <= available:
        data = bytes_to_read_into(size)
        stream.seek(offset)
        if stream.readinto(data.data) == size:
            return data
    raise UnreadableModelError(too_short(label, available, offset + size))


def too_short(label: str, available: int, needed: int) -> str:
    return f"{label} is too short: it has {available:,} bytes, and {needed:,} are needed"
