"""The package metadata of an onnxruntime that is not installed."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path

from ms_dispatch.ort.environment import API_VERSION
from ms_dispatch.ort.installation.finders import NAME

_FILES = {
    "METADATA": (
        f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {API_VERSION}\n"
        "Summary: onnxruntime's Python API, on ms_dispatch\n"
    ),
    "top_level.txt": f"{NAME}\n",
}


class StandInDistribution(Distribution):
    """Libraries take onnxruntime for absent unless it has a version."""

    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[3] / path
