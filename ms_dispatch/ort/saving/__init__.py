"""Writes the file that `optimized_model_filepath` asks for. This imports the onnx package."""

from ms_dispatch.ort.saving.destination import Destination
from ms_dispatch.ort.saving.restating import restate

__all__ = ["Destination", "restate"]
