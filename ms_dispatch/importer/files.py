"""A model's file and its external data, and what to say when they are something else."""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ms_dispatch.errors import ModelError
from ms_dispatch.importer.limits import MAX_NESTING
from ms_dispatch.importer.messages import NO_GRAPH, ModelProto
from ms_dispatch.importer.wire import Span, decode
from ms_dispatch.records import record

_LFS_POINTER = b"version https://git-lfs"
_LFS_DIAGNOSIS = "a Git LFS pointer, not the file itself: run `git lfs pull`"
#: Files that get mistaken for models: where their mark is, the mark, and what they are.
_SIGNATURES = (
    (0, _LFS_POINTER, _LFS_DIAGNOSIS),
    (0, b"PK\x03\x04", "a zip archive (a PyTorch or Keras checkpoint is one), not an ONNX model"),
    (0, b"\x1f\x8b", "a gzip archive, not an ONNX model"),
    (0, b"GGUF", "a GGUF file, not an ONNX model"),
    (0, b"\x89HDF", "an HDF5 file, not an ONNX model"),
    (4, b"ORTM", "in onnxruntime's own .ort format; load the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model, not an ONNX model"),
    (8, b'{"', "a safetensors file, not an ONNX model"),
)
_HTML_MARKS = (b"<!doctype", b"<html", b"<head", b"<body", b"<!--", b"<?xml")
_HEAD_BYTES = 512
_LEAST_BYTES_READ = 1 << 16


class MissingFileError(ModelError):
    """A model, or its external data, is not where it should be."""


class UnreadableModelError(ModelError):
    """A file is not an ONNX model, or not a whole one."""


@record
class ModelFile:
    """An open model."""

    #: How messages refer to it.
    label: str
    #: Where external data is looked for; None for a model given as bytes.
    folder: str | None
    content: bytes | mmap.mmap
    stream: io.BufferedIOBase

    def parse(self) -> ModelProto:
        """The model, whose raw data stays in the file until `read_embedded`."""
        mistake = _recognise(self.content[:_HEAD_BYTES])
        if mistake:
            raise UnreadableModelError(f"{self.label} is {mistake}")
        try:
            model = decode(ModelProto, self.content)
        except RecursionError:
            raise ModelError(
                f"{self.label} nests subgraphs beyond the limit of {MAX_NESTING}"
            ) from None
        except (EOFError, ValueError) as error:
            # Every writer starts a model with its IR version, field 1.
            if self.content[:1] != b"\x08":
                raise UnreadableModelError(f"{self.label} is not an ONNX model") from None
            state = "truncated" if isinstance(error, EOFError) else "corrupt"
            raise UnreadableModelError(
                f"{self.label} is {state}: its {len(self.content):,} bytes are not a whole model"
            ) from None
        if model.graph is NO_GRAPH:
            raise UnreadableModelError(
                f"{self.label} holds no graph: it is truncated, or not an ONNX model"
            )
        if not model.opset_import and model.ir_version >= 3:
            raise UnreadableModelError(f"{self.label} imports no opset: it may be truncated")
        return model

    def read_embedded(self, span: Span) -> np.ndarray[Any, Any]:
        """A copy of these bytes. Many are read past the mapping, which would keep their pages."""
        size = span.end - span.start
        if size < _LEAST_BYTES_READ or span.content is not self.content:
            return np.frombuffer(span.copy(), np.uint8)
        return _read(self.stream, span.start, size, len(self.content), self.label)

    def read_external(self, location: str, offset: int, size: int) -> np.ndarray[Any, Any]:
        """Bytes of a file that lies in the model's folder or below it."""
        label = f"the external data file {location!r}"
        if self.folder is None:
            raise ModelError(f"{label} cannot be found from bytes: load the model from its path")
        # The check is on the name, so that links which the user's own cache made are followed.
        relative = os.path.normpath(location.replace("\\", "/"))
        if os.path.isabs(relative) or relative.split(os.sep)[0] == os.pardir or "\0" in relative:
            raise ModelError(f"{label} is outside the model's folder")
        path = os.path.join(self.folder, relative)
        if not os.path.isfile(path):
            raise MissingFileError(f"{label} is missing from {self.folder!r}")
        with _open(path, label) as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UnreadableModelError(f"{label} is {_LFS_DIAGNOSIS}")
            return _read(stream, offset, size, os.fstat(stream.fileno()).st_size, label)


@contextmanager
def open_model(source: str | bytes, data_folder: str | None) -> Iterator[ModelFile]:
    """Opens a path, or wraps a serialized model."""
    if isinstance(source, bytes):
        yield ModelFile("the model", data_folder, source, io.BytesIO(source))
        return
    label, folder = repr(source), data_folder or os.path.dirname(os.path.abspath(source))
    with _open(source, label) as stream:
        try:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except (ValueError, OSError):  # An empty file, or a pipe.
            content = stream.read()
            yield ModelFile(label, folder, content, io.BytesIO(content))
        else:
            with mapping:
                yield ModelFile(label, folder, mapping, stream)


def _open(path: str, label: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise MissingFileError(f"{label} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UnreadableModelError(f"{label} cannot be read: {reason}") from None


def _read(
    stream: io.BufferedIOBase, offset: int, size: int, available: int, label: str
) -> np.ndarray[Any, Any]:
    if offset + size <= available:
        data = np.empty(size, np.uint8)
        stream.seek(offset)
        if stream.readinto(data.data) == size:
            return data
    raise UnreadableModelError(
        f"{label} is too short: it has {available:,} bytes, and {offset + size:,} are needed"
    )


def _recognise(head: bytes) -> str | None:
    """What a file that starts so is, if it is clearly no model."""
    if not head:
        return "empty"
    if head.startswith(b"\x08"):
        return None
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_HTML_MARKS):
        return "an HTML page, not an ONNX model: a download probably saved the page about the file"
    for position, mark, diagnosis in _SIGNATURES:
        if head.startswith(mark, position):
            return diagnosis
    return None
