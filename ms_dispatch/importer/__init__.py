"""Reads ONNX models as Graphs."""

from ms_dispatch.importer.files import ModelFile, Source, open_model
from ms_dispatch.importer.model import Metadata, Model, load, read
from ms_dispatch.importer.reading import (
    MissingDataError,
    MissingFileError,
    UnreadableDataError,
    UnreadableModelError,
)

__all__ = [
    "Metadata",
    "MissingDataError",
    "MissingFileError",
    "Model",
    "ModelFile",
    "Source",
    "UnreadableDataError",
    "UnreadableModelError",
    "load",
    "open_model",
    "read",
]
