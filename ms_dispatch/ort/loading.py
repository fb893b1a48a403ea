"""Loads a model as its SessionOptions ask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ms_dispatch import importer, plan
from ms_dispatch.ort import environment, errors
from ms_dispatch.ort.loaded import LoadedModel
from ms_dispatch.ort.options import SessionOptions
from ms_dispatch.plan.collector import collector_paused

Kernels = Mapping[str, Callable[..., Any]]

_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
#: Config entries that would change the answers or write a file, and what happens instead.
_ENTRIES_NOT_HONOURED = {
    "session.set_denormal_as_zero": "subnormal numbers are kept",
    "session.disable_quant_qdq": "only ORT_DISABLE_ALL keeps quantised layers in floating point",
    "session.strict_shape_type_inference": "shape annotations are not checked",
    "session.collect_node_memory_stats_to_file": "no such file is written",
    "ep.context_enable": "no context model is written",
}


def load(source: importer.Source, given: SessionOptions, kernels: Kernels | None) -> LoadedModel:
    """Another thread may cancel through `given`, which is otherwise read only at the start."""
    options = given._for_session()
    for key, instead in _ENTRIES_NOT_HONOURED.items():
        if options._entries.get(key, "0") not in ("", "0"):
            environment.warn(f"the config entry {key!r} is not honoured: {instead}")
    weights = {name: value.numpy() for name, value in options._initializers.items()}
    files = {name: file.content() for name, file in options._data_files.items()}
    folder = options._entries.get(_DATA_FOLDER_ENTRY)
    destination = None
    if options.optimized_model_filepath:
        from ms_dispatch.ort import saving

        destination = saving.Destination(options)
    with errors.translating(), collector_paused():
        _stop_if_cancelled(given)
        with importer.open_model(source, folder, files) as file:
            model = importer.read(file, keep=kernels or (), weights=weights)
            content = file.content[:] if destination else b""
        _check_initializers(model, options)
        if options._sizes_by_name or options._sizes_by_denotation:
            from ms_dispatch.ort.dimensions import fix_dimensions

            fix_dimensions(model, options._sizes_by_name, options._sizes_by_denotation)
        _stop_if_cancelled(given)
        loaded = LoadedModel(model, options, plan.Snapshot(overrides=kernels))
        _stop_if_cancelled(given)
        if destination:
            destination.write(
                saving.restate(content, file.external, weights, loaded), file.external
            )
            if kernels:
                environment.warn("the saved model does not hold this session's `kernels`")
    environment.log_info(options.logid, f"loaded {file.label}: {len(model.graph.nodes)} nodes")
    return loaded


def _stop_if_cancelled(options: SessionOptions) -> None:
    if options._is_cancelled:
        raise errors.ModelLoadCanceled("the load was cancelled by set_load_cancellation_flag")


def _check_initializers(model: importer.Model, options: SessionOptions) -> None:
    unknown = options._initializers.keys() - model.replaced
    if required := sorted(unknown & options._required_initializers):
        raise errors.InvalidGraph(f"the model has no initializers {required} to replace")
    # Models that share weights are given the same options, though each may have only some.
    if unknown:
        environment.warn(f"the model has no initializers {sorted(unknown)}: they are not used")
