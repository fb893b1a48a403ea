"""Reads ONNX models as Graphs."""

from typing import TYPE_CHECKING

from ms_dispatch.lazy import lazy_exports

if TYPE_CHECKING:
    from ms_dispatch.importer.files import ModelFile, Source, open_model
    from ms_dispatch.importer.model import Model, load, read

__all__ = ["Model", "ModelFile", "Source", "load", "open_model", "read"]

__getattr__ = lazy_exports(
    __name__,
    ModelFile="files",
    Source="files",
    open_model="files",
    Model="model",
    load="model",
    read="model",
)
