"""Where a model and its external data are saved."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from ms_dispatch.files import replacing
from ms_dispatch.importer.external import ExternalData
from ms_dispatch.ort import errors
from ms_dispatch.ort.options import SessionOptions
from ms_dispatch.ort.saving import parts

_FORMAT_ENTRY = "session.save_model_format"
_DATA_NAME_ENTRY = "session.optimized_model_external_initializers_file_name"
_MIN_BYTES_ENTRY = "session.optimized_model_external_initializers_min_size_in_bytes"
#: Protobuf's limit is 2 GiB for the whole model, nodes and all.
MAX_EMBEDDED_BYTES = 2**31 - 2**27
#: Large tensors start at a multiple of any system's page size, so that a reader can map them.
_PAGE_BYTES, _MIN_PAGED_BYTES, _ALIGNMENT = 1 << 16, 1 << 20, 64


class Destination:
    """What a session's options ask to be saved. Making one refuses what cannot be."""

    def __init__(self, options: SessionOptions) -> None:
        self._path = os.fsdecode(options.optimized_model_filepath)
        implied = "ORT" if self._path.lower().endswith(".ort") else "ONNX"
        if (options._entries.get(_FORMAT_ENTRY) or implied) != "ONNX":
            raise errors.NotImplemented(
                f"cannot save {self._path!r}: the only format that is written is ONNX, not .ort"
            )
        self._data_name = options._entries.get(_DATA_NAME_ENTRY, "")
        min_bytes = options._entries.get(_MIN_BYTES_ENTRY, "1024")
        if not min_bytes.isdecimal():
            raise errors.InvalidArgument(f"{_MIN_BYTES_ENTRY} is a number, not {min_bytes!r}")
        self._min_bytes = int(min_bytes)

    def write(self, model: onnx.ModelProto, original: ExternalData) -> None:
        """Saves a model whose data is embedded, using it up. Only `original` itself may be lost."""
        data_name = self._data_name
        tensors = [tensor for graph in parts.all_graphs(model) for tensor in graph.initializer]
        if sum(len(tensor.raw_data) for tensor in parts.all_tensors(model)) > MAX_EMBEDDED_BYTES:
            data_name = data_name or f"{os.path.basename(self._path)}.data"
            tensors = list(parts.all_tensors(model))
        try:
            data_path = self._data_path(data_name) if data_name else None
            self._spare(original, data_path)
            with replacing(self._path) as file:
                if data_path is None:
                    file.write(model.SerializeToString())
                    return
                # Neither file takes its place until both are whole.
                with replacing(data_path) as data_file:
                    self._move_data(tensors, data_file, data_name)
                    file.write(model.SerializeToString())
                    file.flush()
        except (OSError, ValueError, EncodeError) as error:
            raise errors.BadDestination(f"cannot save {self._path!r}: {error}") from None

    def _data_path(self, name: str) -> str:
        path = os.path.realpath(os.path.join(os.path.dirname(self._path), name))
        if os.path.isabs(name) or not ExternalData(self._path).allows(path):
            raise ValueError(f"its data file {name!r} would lie outside its folder")
        if path == os.path.realpath(self._path):
            raise ValueError("its data file cannot be the same file")
        return path

    def _spare(self, original: ExternalData, data_path: str | None) -> None:
        own_path = original.model_path and os.path.realpath(original.model_path)
        path = os.path.realpath(self._path)
        if path == own_path:
            return
        for each in filter(None, (path, data_path)):
            if each in (own_path, *original.paths.values()):
                raise ValueError(f"it would overwrite {each!r}, a part of the original model")

    def _move_data(self, tensors: Iterable[onnx.TensorProto], file: BinaryIO, name: str) -> None:
        for tensor in tensors:
            data = _raw_data(tensor)
            if not data or len(data) < self._min_bytes:
                continue
            alignment = _PAGE_BYTES if len(data) >= _MIN_PAGED_BYTES else _ALIGNMENT
            file.write(bytes(-file.tell() % alignment))
            entries = {"location": name, "offset": file.tell(), "length": len(data)}
            file.write(data)
            moved = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            tensor.CopyFrom(moved)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))


def _raw_data(tensor: onnx.TensorProto) -> bytes:
    """The elements as an external file holds them; none for strings."""
    if tensor.HasField("raw_data") or tensor.data_type == onnx.TensorProto.STRING:
        return tensor.raw_data
    return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
