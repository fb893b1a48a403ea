"""Reads ONNX models as Graphs."""

from ms_dispatch.importer.files import MissingFileError, UnreadableModelError
from ms_dispatch.importer.model import Metadata, Model, Source, load

__all__ = [
    "Metadata",
    "MissingFileError",
    "Model",
    "Source",
    "UnreadableModelError",
    "load",
]
