"""A model's file, and what to say when it is something else."""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import ModelError, UnreadableModelError
from ms_dispatch.importer.limits import MAX_NESTING
from ms_dispatch.importer.messages import NO_GRAPH, ModelProto
from ms_dispatch.importer.reading import LFS_DIAGNOSIS, LFS_POINTER, open_file, read_bytes
from ms_dispatch.importer.wire import Span, decode

if TYPE_CHECKING:
    from ms_dispatch.importer.external import ExternalData

Source: TypeAlias = "str | os.PathLike[str] | bytes"
DataFiles: TypeAlias = "Mapping[str, np.ndarray[Any, Any]] | None"

#: Files that get mistaken for models: where their mark is, the mark, and what they are.
_SIGNATURES = (
    (0, LFS_POINTER, LFS_DIAGNOSIS),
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


class ModelFile:
    """An open model. Its `path` is None if it was given as bytes."""

    def __init__(
        self,
        path: str | None,
        content: bytes | mmap.mmap,
        stream: io.BufferedIOBase,
        data_folder: str | None,
        data_files: DataFiles,
    ) -> None:
        self.path, self.content, self.stream = path, content, stream
        self._data_folder, self._data_files = data_folder, data_files
        #: By its size, where a tensor that was read from the model's own file starts.
        self._offsets: dict[int, int] = {}
        #: How messages refer to it.
        self.label = "the model" if path is None else repr(path)

    @cached_property
    def external(self) -> ExternalData:
        from ms_dispatch.importer.external import ExternalData

        return ExternalData(self.path, self._data_folder, self._data_files)

    @property
    def external_paths(self) -> dict[str, str]:
        """The real path of each location of external data that has been read."""
        return self.external.paths if "external" in vars(self) else {}

    def whereabouts(self, size: int) -> tuple[str | None, int] | None:
        """The external file, if any, and the offset of a large tensor of that many bytes."""
        if size in self._offsets:
            return None, self._offsets[size]
        return self.external.whereabouts.get(size) if self.external_paths else None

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
        self._offsets[size] = span.start
        return read_bytes(self.stream, span.start, size, len(self.content), self.label)


@contextmanager
def open_model(
    source: Source, data_folder: str | None = None, data_files: DataFiles = None
) -> Iterator[ModelFile]:
    """Opens a path, or wraps a serialized model. `ExternalData` explains the other arguments."""
    if not isinstance(source, str | os.PathLike):
        content = bytes(source)
        yield ModelFile(None, content, io.BytesIO(content), data_folder, data_files)
        return
    path = os.fsdecode(source)
    with open_file(path, repr(path)) as stream:
        try:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except (ValueError, OSError):  # An empty file, or a pipe.
            content = stream.read()
            yield ModelFile(path, content, io.BytesIO(content), data_folder, data_files)
        else:
            with mapping:
                yield ModelFile(path, mapping, stream, data_folder, data_files)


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
