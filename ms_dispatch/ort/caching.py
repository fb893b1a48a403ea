"""Finds a model's entry in the plan cache, or prepares one. docs/cache.md has the rules."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import cache_folder
from ms_dispatch.cache_folder import Unusable
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import ModelError
from ms_dispatch.ort.options import DATA_FOLDER_ENTRY, SessionOptions
from ms_dispatch.ort.source import Source
from ms_dispatch.runtime.cache import files, key
from ms_dispatch.runtime.cache.entry import Entry
from ms_dispatch.runtime.cache.files import Stamp, stamp_of

if TYPE_CHECKING:
    from ms_dispatch.dispatch import Registry
    from ms_dispatch.graph import Spec
    from ms_dispatch.importer import Model, ModelFile
    from ms_dispatch.plan import Snapshot

#: The options that no plan depends on. Any other is part of the key, as is every config entry.
_IRRELEVANT = (
    *("intra_op_num_threads", "inter_op_num_threads", "enable_profiling", "profile_file_prefix"),
    *("log_severity_level", "log_verbosity_level", "logid", "_has_providers", "_is_cancelled"),
)
#: Where a program puts a model that it does not want on a disk.
_MEMORY_FOLDERS = ("/dev/shm/", "/run/shm/", "/run/user/", "/run/secrets/")
_MIN_TABLE = 2**20


class Lookup:
    """Looks for one model under one session's options. Raises Unusable or OSError if it may not."""

    def __init__(self, path: str, options: SessionOptions) -> None:
        cache_folder.subfolder("plans")
        cache_folder.size_limit()
        if options._initializers or options._data_files:
            raise Unusable("weights were given from memory")
        if options.optimized_model_filepath:
            raise Unusable("the model is to be saved")
        self._options, self._path = options, _on_disk(path)
        self._departures = key.departures()
        self._digest = files.digest_of_file(self._path)
        self._folder = os.path.realpath(
            options._entries.get(DATA_FOLDER_ENTRY) or os.path.dirname(path)
        )
        settings = [
            (name, sorted(value.items()) if isinstance(value, dict) else value)
            for name in SessionOptions.__slots__
            if name not in _IRRELEVANT
            for value in [getattr(options, name)]
        ]
        parts = self._digest, settings, options._streams(), key.surroundings(), self._departures
        self._whole = Entry(key.key_of(*parts))
        # Models that differ only in their external data are common, so those go by their place too.
        self._split = Entry(key.key_of(self._whole.name, self._path, self._folder))

    @property
    def why_missing(self) -> str:
        return (self._split if os.path.isdir(self._split.folder) else self._whole).why_missing

    def hit(self) -> Source | None:
        for entry in (self._whole, self._split):
            if entry.read_model():
                if not self._has_same_data(entry):
                    entry.why_missing = "the model's external data has changed"
                elif entry.read_plans():
                    return _CachedSource(entry, self._options, self._path, not self._departures)
        return None

    def prepare(self, source: Source, file: ModelFile) -> None:
        """Gives a model that has just been read the entry that its plans will go to."""
        _require_repeatable(source.model)
        if key.departures() != self._departures:
            raise Unusable("the registries changed during the load")
        external = file.external_paths
        sources: dict[str, bytes | Stamp] = {self._path: self._digest}
        for path in external.values():
            sources.setdefault(_on_disk(path), stamp_of(file.external.statuses[path]))
        entry = self._split if external else self._whole
        tables = {}
        for size in _sizes_of_tables(source.model):
            if found := file.whereabouts(size):
                data_file, offset = found
                tables[data_file or self._path] = offset, size
        entry.describe({**source.about, "path": self._path, "external": external}, sources, tables)
        source.entry = entry

    def _has_same_data(self, entry: Entry) -> bool:
        for location, path in entry.about["external"].items():
            now = os.path.realpath(os.path.join(self._folder, location.replace("\\", "/")))
            if now != path or not os.path.isfile(path):
                return False
        _, *data = entry.sources.items()
        return all(files.digest_of_file(path) == digest for path, digest in data)


def _on_disk(path: str) -> str:
    """The real path of a file that is neither a pipe, nor deleted, nor in memory."""
    if not os.path.isfile(path):
        raise Unusable(f"{path} is not a regular file")
    real_path = os.path.realpath(path)
    if not os.stat(path).st_nlink or real_path.startswith(_MEMORY_FOLDERS):
        raise Unusable(f"{path} is not a file on a disk")
    return real_path


def _require_repeatable(model: Model) -> None:
    """Reading the model again, later or elsewhere, must give the same graph."""
    from ms_dispatch.dispatch import find_op
    from ms_dispatch.graph.seeds import RANDOM_OPS

    for name in {node.op for node in model.graph.walk()}:
        if name in RANDOM_OPS and name != "Dropout":
            raise Unusable(f"the model draws random numbers, with {name}")
        if (op := find_op(name)) and not op.builtin:
            raise Unusable(f"the model has a node of {name}, which is a Python function")


def _sizes_of_tables(model: Model) -> list[int]:
    """The bytes of the large weights that are only looked up, and so never packed; ascending."""
    nodes = model.graph.nodes
    tables = {node.inputs[0] for node in nodes if node.op == "Gather" and node.inputs}
    tables = {x for x in tables if x and x.spec and _bytes_of(x.spec) >= _MIN_TABLE}
    if tables:
        tables.difference_update(*(node.inputs for node in nodes if node.op != "Gather"))
    return sorted(_bytes_of(x.spec) for x in tables if x and x.spec)


def _bytes_of(spec: Spec) -> int:
    return int(spec.size) * spec.dtype.itemsize


class _CachedSource(Source):
    """Its model is the entry's copy, so that what becomes of the original changes nothing."""

    entry: Entry
    is_hit = True

    def __init__(self, entry: Entry, options: SessionOptions, path: str, as_shipped: bool) -> None:
        self.entry, self.about, self.options = entry, entry.about, options
        self._path, self._is_as_shipped = path, as_shipped
        if not as_shipped:
            from ms_dispatch.plan import Snapshot

            vars(self)["snapshot"] = Snapshot()

    @cached_property
    def snapshot(self) -> Snapshot:
        from ms_dispatch.plan import Snapshot

        return Snapshot.as_shipped()

    @property
    def runtime_kernels(self) -> Registry:
        if not self._is_as_shipped:
            return self.snapshot.runtime_kernels
        from ms_dispatch import runtime
        from ms_dispatch.dispatch.registry import as_shipped, snapshot_of

        with as_shipped():
            return snapshot_of(runtime.kernels)

    @cached_property
    def model(self) -> Model:
        from ms_dispatch import importer
        from ms_dispatch.dispatch.registry import as_shipped
        from ms_dispatch.ort.reading import read_model

        first, *others = self.entry.sources
        content = self._content(first, self._path)
        copies = {path: np.frombuffer(self._content(path, path), np.uint8) for path in others}
        copies[first] = np.frombuffer(content, np.uint8)
        data = {location: copies[path] for location, path in self.about["external"].items()}
        with importer.open_model(content, None, data) as file, as_shipped():
            return read_model(file, self.options)

    def _content(self, source: str, original: str) -> Any:
        """The copy is checked only now, as most sessions never read it."""
        if (copy := self.entry.copy_of(source)) is not None:
            return copy
        self.entry.remove()
        with suppress(OSError), open(original, "rb") as file:
            if files.digest_of(content := file.read()) == self.entry.sources[source]:
                return content
        raise ModelError(f"{original!r} has changed, and its cached copy is damaged: load it anew")
