"""Reads ONNX models as Graphs."""

from ms_dispatch.importer.files import MissingFileError, UnreadableModelError
from ms_dispatch.importer.model import Metadata, Model, Source, load
from ms_dispatch.importer.tensors import element_dtype

__all__ = [
    "Metadata",
    "MissingFileError",
    "Model",
    "Source",
    "UnreadableModelError",
    "element_dtype",
    "load",
]
