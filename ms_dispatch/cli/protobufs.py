"""ONNX's own files: values as .pb, and the external data that a model names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from ms_dispatch.errors import InputError

_MESSAGES = {"seq": onnx.SequenceProto, "optional": onnx.OptionalProto, "map": onnx.MapProto}


def _message_for(type_name: str) -> type[Message]:
    return _MESSAGES.get(type_name.partition("(")[0], onnx.TensorProto)


def own_name(data: bytes, type_names: Mapping[str, str]) -> str:
    """The name in a .pb file, if it is that of one of these inputs; else ""."""
    for message in dict.fromkeys(map(_message_for, type_names.values())):
        with suppress(DecodeError):
            name = message.FromString(data).name
            if name in type_names and _message_for(type_names[name]) is message:
                return name
    return ""


def decode(data: bytes, type_name: str) -> object:
    """The value in a .pb file, for an input of this type."""
    message = _message_for(type_name)
    try:
        proto = message.FromString(data)
        if any(_locations(proto)):
            raise ValueError("its data lies in another file")
        if isinstance(proto, onnx.TensorProto):
            return numpy_helper.to_array(proto)
        if isinstance(proto, onnx.SequenceProto):
            return numpy_helper.to_list(proto)
        if isinstance(proto, onnx.MapProto):
            return numpy_helper.to_dict(proto)
        return numpy_helper.to_optional(proto)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"it cannot be read as ONNX's {message.__name__}: {error}") from None


def encode(name: str, array: np.ndarray) -> bytes:
    return numpy_helper.from_array(array, name).SerializeToString()


def external_data_files(model: Path) -> set[Path]:
    """Where a model's external data may lie: beside it or, if it is a link, beside its target."""
    try:
        locations = set(_locations(onnx.ModelProto.FromString(model.read_bytes())))
    except DecodeError:
        return set()
    folders = (model.parent, model.resolve().parent)
    return {folder / each.replace("\\", "/") for folder in folders for each in locations}


def _locations(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, content in message.ListFields():
        if field.message_type:
            for part in [content] if isinstance(content, Message) else content:
                yield from _locations(part)
