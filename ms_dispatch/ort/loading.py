"""Loads a model as its SessionOptions ask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ms_dispatch.cache_folder import Unusable
from ms_dispatch.ort import environment, errors
from ms_dispatch.ort.caching import Lookup
from ms_dispatch.ort.loaded import LoadedModel
from ms_dispatch.ort.options import DATA_FOLDER_ENTRY, SessionOptions
from ms_dispatch.ort.source import Source
from ms_dispatch.text import printable

Kernels = Mapping[str, Callable[..., Any]]

#: Config entries that would change the answers or write a file, and what happens instead.
_ENTRIES_NOT_HONOURED = {
    "session.set_denormal_as_zero": "subnormal numbers are kept",
    "session.disable_quant_qdq": "only ORT_DISABLE_ALL keeps quantised layers in floating point",
    "session.strict_shape_type_inference": "shape annotations are not checked",
    "session.collect_node_memory_stats_to_file": "no such file is written",
    "ep.context_enable": "no context model is written",
}


def load(model: str | bytes, given: SessionOptions, kernels: Kernels | None) -> LoadedModel:
    """Another thread may cancel through `given`, which is otherwise read only at the start."""
    options = given._for_session()
    for key, instead in _ENTRIES_NOT_HONOURED.items():
        if options._entries.get(key, "0") not in ("", "0"):
            environment.warn(f"the config entry {key!r} is not honoured: {instead}")
    with errors.translating():
        _stop_if_cancelled(given)
        found = look_up(model, options, kernels)
        if isinstance(found, Source):
            loaded = LoadedModel(found)
            if note := found.about.get("padding"):
                environment.warn(printable(note))
        else:
            loaded = _read_and_plan(model, options, given, kernels, found)
    label = repr(model) if isinstance(model, str) else "the model"
    environment.log_info(
        options.logid, f"loaded {label}: {loaded.source.about['node_count']} nodes"
    )
    return loaded


def look_up(
    model: str | bytes, options: SessionOptions, kernels: Kernels | None = None
) -> Source | Lookup | str:
    """What the plan cache has; or else where plans will go, or why they go nowhere."""
    if not isinstance(model, str):
        return Source.why_uncached
    if kernels is not None and (not isinstance(kernels, Mapping) or kernels):
        return "the session has kernels of its own"
    try:
        lookup = Lookup(model, options)
        return lookup.hit() or lookup
    except (Unusable, OSError) as error:
        return str(error)


def _read_and_plan(
    path_or_bytes: str | bytes,
    options: SessionOptions,
    given: SessionOptions,
    kernels: Kernels | None,
    cache: Lookup | str,
) -> LoadedModel:
    from ms_dispatch import importer, plan
    from ms_dispatch.ort.reading import read_model

    weights = {name: value.numpy() for name, value in options._initializers.items()}
    files = {name: file.content() for name, file in options._data_files.items()}
    folder = options._entries.get(DATA_FOLDER_ENTRY)
    destination = None
    if options.optimized_model_filepath:
        from ms_dispatch.ort import saving

        destination = saving.Destination(options)
    with importer.open_model(path_or_bytes, folder, files) as file:
        model = read_model(file, options, kernels or (), weights)
        content = file.content[:] if destination else b""
    _stop_if_cancelled(given)
    source = Source(model, plan.Snapshot(overrides=kernels), options)
    try:
        if isinstance(cache, str):
            raise Unusable(cache)
        cache.prepare(source, file)
    except (Unusable, OSError) as error:
        source.why_uncached = str(error)
    with source.entry.copying_ahead() if source.entry else nullcontext():
        loaded = LoadedModel(source)
    _stop_if_cancelled(given)
    if destination:
        destination.write(saving.restate(content, file.external, weights, loaded), file.external)
        if kernels:
            environment.warn("the saved model does not hold this session's `kernels`")
    return loaded


def _stop_if_cancelled(options: SessionOptions) -> None:
    if options._is_cancelled:
        raise errors.ModelLoadCanceled("the load was cancelled by set_load_cancellation_flag")
