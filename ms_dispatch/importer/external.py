"""The files in which a model keeps its weights, and which of them it may read."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from ms_dispatch.errors import (
    MissingDataError,
    ModelError,
    UnreadableDataError,
    UnreadableModelError,
)
from ms_dispatch.importer.reading import (
    LFS_DIAGNOSIS,
    LFS_POINTER,
    open_file,
    read_bytes,
    too_short,
)

Array = np.ndarray[Any, Any]


class ExternalData:
    """The external data of the model at `model_path`, which is None for one given as bytes.

    A location names one of `files`, which are arrays of bytes, or else a file in `folder`, by
    default the model's own. Its real path must lie under that folder or, where the model is
    itself a link, under its target's folder.
    """

    def __init__(
        self,
        model_path: str | None,
        folder: str | None = None,
        files: Mapping[str, Array] | None = None,
    ) -> None:
        self.model_path = model_path
        self._folder = folder or (model_path and (os.path.dirname(model_path) or os.curdir))
        self._files = {_plain(name): content for name, content in (files or {}).items()}
        #: The real path of each location that was read from disk.
        self.paths: dict[str, str] = {}
        #: By real path, what each of those files was like before any of it was read.
        self.statuses: dict[str, os.stat_result] = {}
        #: By its size, the real path and the offset of a tensor that was read from disk.
        self.whereabouts: dict[int, tuple[str, int]] = {}

    def read(self, entries: Mapping[str, str], size: int) -> Array:
        """A copy of the `size` bytes that a tensor's `external_data` points to."""
        offset, length = entries.get("offset", "0"), entries.get("length", "0")
        if not all(number.isdecimal() and len(number) < 20 for number in (offset, length)):
            raise ModelError(f"its data has the offset {offset!r} and the length {length!r}")
        # Some writers give 0 for a length that they leave to the shape.
        if int(length) not in (0, size):
            raise ModelError(f"it holds {int(length):,} bytes, and its shape needs {size:,}")
        if not entries.get("location"):
            raise ModelError("its data is external, and has no location")
        try:
            return self._read(entries["location"], int(offset), size)
        except UnreadableModelError as error:
            raise UnreadableDataError(*error.args) from None

    def allows(self, real_path: str) -> bool:
        """Whether a path, with no link left in it, lies where the model's data may."""
        roots = [os.path.realpath(self._folder)] if self._folder else []
        if self.model_path and os.path.islink(self.model_path):
            roots.append(os.path.dirname(os.path.realpath(self.model_path)))
        return any(os.path.join(real_path, "").startswith(os.path.join(r, "")) for r in roots)

    def _read(self, location: str, offset: int, size: int) -> Array:
        label = f"the external data file {location!r}"
        content = self._files.get(_plain(location))
        if content is not None:
            if offset + size > content.size:
                raise UnreadableModelError(too_short(label, content.size, offset + size))
            return content[offset : offset + size].copy()
        if self._files:
            raise MissingDataError(f"{label} is not among those given: {list(self._files)}")
        if location not in self.paths:
            self.paths[location] = self._find(location, label)
        self.whereabouts[size] = self.paths[location], offset
        with open_file(self.paths[location], label) as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UnreadableModelError(f"{label} is {LFS_DIAGNOSIS}")
            return read_bytes(stream, offset, size, os.fstat(stream.fileno()).st_size, label)

    def _find(self, location: str, label: str) -> str:
        if not self._folder:
            raise ModelError(f"{label} cannot be found from bytes: load the model from its path")
        outside = ModelError(f"{label} is outside the model's folder, or is a link that leads out")
        relative = location.replace("\\", "/")
        if os.path.isabs(relative) or "\0" in relative:
            raise outside
        path = os.path.join(self._folder, relative)
        try:
            # Unless it is strict, realpath gives up at a loop and leaves the later links in.
            real_path = os.path.realpath(path, strict=True)
        except OSError as error:
            if not self.allows(os.path.realpath(path)):
                raise outside from None
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise UnreadableModelError(f"{label} cannot be read: {error.strerror}") from None
            folder = os.path.realpath(self._folder)
            raise MissingDataError(f"{label} is missing from {folder!r}") from None
        if not self.allows(real_path):
            raise outside
        # Opening a pipe would wait for ever, and a device is no part of the model.
        if not os.path.isfile(real_path):
            raise UnreadableModelError(f"{label} is not a regular file")
        self.statuses.setdefault(real_path, os.stat(real_path))
        return real_path


def _plain(location: str) -> str:
    return posixpath.normpath(location.replace("\\", "/"))
