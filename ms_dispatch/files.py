"""Writing a file so that a failure loses nothing."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file whose contents become those of `path`, all at once, if the block succeeds.

    A link is followed, and a file that was there keeps its mode. After a failure the old file is
    as it was and nothing else is left. A device, a pipe or an open descriptor such as /dev/stdout
    cannot be replaced, and is written directly.
    """
    path = os.fspath(path)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    is_special = mode is not None and (not stat.S_ISREG(mode) or _names_a_descriptor(path))
    # `open` also has the right error for a path that names no file, such as "results/".
    if is_special or not os.path.basename(path):
        with open(path, "wb") as file:
            yield file
        return
    if mode is not None:
        # A rename asks only the folder's leave, and would get round a read-only file.
        os.close(os.open(path, os.O_WRONLY))

    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".ms_dispatch-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.chmod(draft, stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (draft, None):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def _names_a_descriptor(path: str) -> bool:
    """Whether `path` leads through /dev/fd, where a link stands for a file that is already open."""
    descriptors = os.path.realpath("/dev/fd")
    while os.path.realpath(os.path.dirname(path)) != descriptors:
        if not os.path.islink(path):
            return False
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return True
