"""What the cache holds for one model under one key: a copy of the model, and a file for each plan.

The copy serves plans that are made later, whatever has become of the original. A weight is a blob
in the first file that needed it, and other plans name it by its digest. A large embedding table is
read where it lies in the copy.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from ms_dispatch import cache_folder
from ms_dispatch.cache_folder import Unusable
from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.runtime.cache import files, key
from ms_dispatch.runtime.cache.files import Part, Stamp, stamp_of

#: Plain values, as `flattening` makes them. All have "name", "route" and "weights".
StoredPlan: TypeAlias = dict[str, Any]
#: Which Function a plan belongs to: a session's way of calling, or a plan's continuation.
Route: TypeAlias = tuple[object, ...]

_MODEL, _PLAN = "model", ".plan"
_MAX_PLANS = 256
#: No write leaves less of the disk free than the smaller of these bytes and this share of it.
_RESERVE_BYTES, _RESERVE_SHARE = 2**30, 0.05
#: A smaller model is copied in about the time that a thread takes to start and to get its turns.
_MIN_COPIED_AHEAD = 2**20


def read_about(folder: str) -> dict[str, Any]:
    """What was told of the model whose entry lies there."""
    (about, _), _ = files.read(os.path.join(folder, _MODEL), os.path.basename(folder))
    return dict(about)


def count_plans(folder: str) -> int:
    return sum(name.endswith(_PLAN) for name in os.listdir(folder))


class Entry:
    """It starts empty. `read` fills it; or else `describe` prepares it for its first plan."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = os.path.join(cache_folder.subfolder("plans"), name)
        #: Plain values that the session keeps beside its plans.
        self.about: dict[str, Any] = {}
        #: The digest of each of the model's files, by its path. The model itself comes first.
        self.sources: dict[str, bytes] = {}
        #: Why a plan that is not here is not.
        self.why_missing = "nothing was kept for this model, options, registries, CPU and build"
        #: Why no more plans are to be written, if that is so.
        self.refusal = ""
        self.weights: dict[bytes, memoryview] = {}
        self._copies: dict[bytes, memoryview] = {}
        self._plans: dict[str, StoredPlan] = {}
        self._written_plans: set[str] = set()
        self._written_weights: set[bytes] = set()
        self._uncopied: dict[str, bytes | Stamp] = {}
        self._tables: Mapping[str, Part] = {}
        #: The digests of the blobs that this process has put in the copy.
        self._copied: set[bytes] = set()
        self._writing = ForkSafeLock()
        self._ahead: _CopyAhead | None = None

    def read_model(self) -> bool:
        """Whether there is an entry. Its `sources` have yet to be compared with the model's."""
        try:
            cache_folder.require_trusted(self.folder, os.stat(self.folder))
            (about, sources), copies = files.read(os.path.join(self.folder, _MODEL), self.name)
        except files.Damaged:
            self.why_missing = "its entry was damaged"
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.why_missing = f"its entry cannot be read: {error.strerror}"
        else:
            self.about, self.sources, self._copies = about, sources, copies
        return bool(self.sources)

    def read_plans(self) -> bool:
        """Whether any plan is whole. The others are removed, to be written again."""
        self.why_missing = "no plan that was kept serves these inputs and outputs"
        found: dict[str, tuple[StoredPlan, dict[bytes, memoryview]]] = {}
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if name.endswith(_PLAN) and (whole := self._read_plan(name)):
                    found[name] = whole
        named = {digest for plan, _ in found.values() for digest, *_ in plan["weights"]}
        tables = {each: self._copies[each] for each in named & self._copies.keys()}
        if not files.are_intact(tables):
            tables = {}
        while True:
            weights = {each: blob for _, blobs in found.values() for each, blob in blobs.items()}
            weights = tables | weights
            orphans = [name for name, (plan, _) in found.items() if _lacks_weights(plan, weights)]
            if not orphans:
                break
            for name in orphans:
                self._discard(name)
                del found[name]
        oldest_first = sorted((plan for plan, _ in found.values()), key=lambda plan: plan["serial"])
        self._plans, self.weights = {plan["name"]: plan for plan in oldest_first}, weights
        self._written_plans, self._written_weights = set(self._plans), set(weights)
        cache_folder.mark_used(self.folder)
        return bool(found)

    def plans_at(self, route: Route) -> list[StoredPlan]:
        """The oldest first."""
        return [plan for plan in self._plans.values() if plan["route"] == route]

    def copy_of(self, source: str) -> memoryview | None:
        """The content that one of `sources` had, unless the copy is damaged."""
        digest = self.sources[source]
        return self._copies[digest] if files.are_intact({digest: self._copies[digest]}) else None

    def describe(
        self,
        about: dict[str, Any],
        sources: Mapping[str, bytes | Stamp],
        tables: Mapping[str, Part] | None = None,
    ) -> None:
        """Each source comes with the digest or the stamp that it had before it was read.

        `tables` has the part of a source that plans are likely to use as it is.
        """
        self.about, self._uncopied, self._tables = about, dict(sources), tables or {}
        self.sources, self._copies = {}, {}
        self._written_plans, self._written_weights = set(), set()

    @contextmanager
    def copying_ahead(self) -> Iterator[None]:
        """Has a thread copy the model meanwhile. The copy stays only if a plan is written."""
        with suppress(OSError, Unusable, RuntimeError):
            size = sum(map(os.path.getsize, self._uncopied))
            if size >= _MIN_COPIED_AHEAD and cache_folder.has_room(size):
                self._make_room(size)
                cache_folder.create(self.folder)
                ahead = _CopyAhead(self._copy_model, os.path.join(self.folder, _MODEL))
                ahead.start()
                self._ahead = ahead
        try:
            yield
        finally:
            if self._ahead is not None:
                self._ahead.discard()
                self._ahead = None

    def write(self, plan: StoredPlan, weights: Mapping[bytes, memoryview]) -> None:
        """Adds a plan. Raises Unusable or OSError, and leaves the entry whole, if it cannot."""
        with self._writing():
            if plan["name"] in self._written_plans:
                return
            if len(self._written_plans) >= _MAX_PLANS:
                raise Unusable(f"a model keeps at most {_MAX_PLANS} plans")
            key.require_same_code()
            new = {
                each: blob for each, blob in weights.items() if each not in self._written_weights
            }
            copied = self._ahead and self._ahead.result()
            to_copy = () if copied else map(os.path.getsize, self._uncopied)
            self._make_room(sum([*map(len, new.values()), *to_copy, plan["size"]]))
            if self._uncopied:
                cache_folder.create(self.folder)
                path = os.path.join(self.folder, _MODEL)
                if not (copied and self._ahead and self._ahead.publish()):
                    copied = self._copy_model(path)
                self.sources, self._uncopied = copied, {}
                self._written_weights.update(self._copied)
            with files.writing(os.path.join(self.folder, plan["name"] + _PLAN)) as writer:
                for digest, blob in new.items():
                    if digest not in self._written_weights:
                        writer.add(digest, blob)
                writer.finish(self._identity, {**plan, "serial": len(self._written_plans)})
            self._written_plans.add(plan["name"])
            self._written_weights.update(new)

    def remove(self) -> None:
        cache_folder.remove(self.folder)

    @property
    def _identity(self) -> tuple[str, list[bytes]]:
        """An entry keeps its name when external data changes, and its old plans are then stale."""
        return self.name, list(self.sources.values())

    def _read_plan(self, name: str) -> tuple[StoredPlan, dict[bytes, memoryview]] | None:
        with suppress(OSError):
            with suppress(Unusable):
                plan, weights = files.read(os.path.join(self.folder, name), self._identity)
                # Kernels trust such tables as a forest's, and would follow damaged ones astray.
                if files.are_intact(weights):
                    return plan, weights
            self._discard(name)
        return None

    def _discard(self, name: str) -> None:
        self.why_missing = "its entry was damaged"
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, name))

    def _make_room(self, size: int) -> None:
        parent = os.path.dirname(self.folder)
        cache_folder.create(parent)
        cache_folder.make_room(size, self.folder)
        if hasattr(os, "statvfs"):
            disk = os.statvfs(parent)
            reserve = min(_RESERVE_BYTES, _RESERVE_SHARE * disk.f_blocks * disk.f_frsize)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize - size < reserve:
                raise Unusable("the disk is nearly full")

    def _copy_model(self, target: str) -> dict[str, bytes]:
        """Gives the digests of what was copied."""
        sources = {}
        with files.writing(target) as writer:
            for path, before in self._uncopied.items():
                sources[path] = writer.add_file(path, self._tables.get(path))
                if before not in (sources[path], stamp_of(os.stat(path))):
                    raise Unusable(f"{path} has changed since it was loaded")
            writer.finish(self.name, (self.about, sources))
        self._copied = writer.digests
        return sources


class _CopyAhead(threading.Thread):
    """Copies a model to a draft of `path`. A failure is left for the second try to report."""

    def __init__(self, copy: Callable[[str], dict[str, bytes]], path: str) -> None:
        super().__init__(name="ms_dispatch cache")
        self._copy, self._path, self._draft = copy, path, files.draft_of(path)
        self._sources: dict[str, bytes] = {}

    def run(self) -> None:
        with suppress(OSError, Unusable, MemoryError):
            self._sources = self._copy(self._draft)

    def result(self) -> dict[str, bytes]:
        """The digests of what was copied, or none after a failure."""
        self.join()
        return self._sources

    def publish(self) -> bool:
        """False where another process has removed the draft."""
        with suppress(FileNotFoundError):
            os.replace(self._draft, self._path)
            return True
        return False

    def discard(self) -> None:
        """Removes the draft unless it was published, and the folder if it is then empty."""
        self.join()
        with suppress(OSError):
            os.unlink(self._draft)
        with suppress(OSError):
            os.rmdir(os.path.dirname(self._path))


def _lacks_weights(plan: StoredPlan, present: Mapping[bytes, memoryview]) -> bool:
    weights: Sequence[tuple[Any, ...]] = plan["weights"]
    return any(digest not in present for digest, *_ in weights)
