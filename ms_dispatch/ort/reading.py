"""Reads a model's file as its SessionOptions ask."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ms_dispatch import importer
from ms_dispatch.graph import Array
from ms_dispatch.ort import environment, errors
from ms_dispatch.ort.options import SessionOptions


def read_model(
    file: importer.ModelFile,
    options: SessionOptions,
    keep: Collection[str] = (),
    weights: Mapping[str, Array] | None = None,
) -> importer.Model:
    model = importer.read(file, keep=keep, weights=weights)
    _check_initializers(model, options)
    if options._sizes_by_name or options._sizes_by_denotation:
        from ms_dispatch.ort.dimensions import fix_dimensions

        fix_dimensions(model, options._sizes_by_name, options._sizes_by_denotation)
    return model


def _check_initializers(model: importer.Model, options: SessionOptions) -> None:
    unknown = options._initializers.keys() - model.replaced
    if required := sorted(unknown & options._required_initializers):
        raise errors.InvalidGraph(f"the model has no initializers {required} to replace")
    # Models that share weights are given the same options, though each may have only some.
    if unknown:
        environment.warn(f"the model has no initializers {sorted(unknown)}: they are not used")
