"""ModelMetadata."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
