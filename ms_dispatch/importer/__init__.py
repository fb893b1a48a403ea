"""Reads ONNX models as Graphs."""

from ms_dispatch.importer.files import ModelFile, Source, open_model
from ms_dispatch.importer.model import Model, load, read

__all__ = [
    "Model",
    "ModelFile",
    "Source",
    "load",
    "open_model",
    "read",
]
