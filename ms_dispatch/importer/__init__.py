"""Reads ONNX models as Graphs."""

from ms_dispatch.importer.files import ModelFile, Source, open_model
from ms_dispatch.importer.model import Metadata, Model, load, read

__all__ = [
    "Metadata",
    "Model",
    "ModelFile",
    "Source",
    "load",
    "open_model",
    "read",
]
