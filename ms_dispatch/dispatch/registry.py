"""A map from tuple keys to everything that was registered under them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self

from ms_dispatch.dispatch._core import Index
from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.errors import DispatchError, InputError, RegistrationError

Key = tuple[Hashable, ...]

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_serials = itertools.count()
_recordings: dict[int, list[Handle]] = {}
#: Those that ms_dispatch's modules define. An op's own are not among them.
package_registries: list[Registry] = []
_is_as_shipped = ContextVar("ms_dispatch.as_shipped", default=False)
#: For each registry and key that changed: the registrations that undoing it all must leave there.
_Journal = dict[tuple["Registry", Key], list["Handle"]]
_journals: list[_Journal] = []
#: Shared by all writers. Readers take no lock.
write_lock = lock_held_across_forks()


def caller_source() -> str:
    """The "file:line" of the user's code, or of the module body of ours, that is registering."""
    frame: FrameType = sys._getframe(1)
    while (
        frame.f_back
        and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER)
        and frame.f_code.co_name != "<module>"
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_ours(handle: Handle) -> bool:
    """Whether ms_dispatch itself made the registration."""
    return handle.source.startswith(_PACKAGE_FOLDER)


@contextlib.contextmanager
def recording() -> Iterator[list[Handle]]:
    """Lists what this thread registers within the block, but for our own lazy registrations."""
    handles = _recordings[threading.get_ident()] = []
    try:
        yield handles
    finally:
        del _recordings[threading.get_ident()]


@contextlib.contextmanager
def as_shipped() -> Iterator[None]:
    """In the block, snapshots and `find_op` see none of what users have added or removed."""
    token = _is_as_shipped.set(True)
    try:
        yield
    finally:
        _is_as_shipped.reset(token)


def sees_as_shipped() -> bool:
    return _is_as_shipped.get()


def _is_made_by_a_module_of_ours() -> bool:
    """For the constructor of a Registry to ask."""
    frame: FrameType = sys._getframe(1)
    constructed = frame.f_locals["self"]
    while frame.f_back and frame.f_code.co_name == "__init__":
        if frame.f_locals.get("self") is not constructed:
            return False
        frame = frame.f_back
    code = frame.f_code
    return code.co_name == "<module>" and code.co_filename.startswith(_PACKAGE_FOLDER)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Undoes what any thread adds to, removes from or clears in any registry within the block.

    What ms_dispatch itself registers meanwhile, as its parts load, stays.
    """
    journal: _Journal = {}
    with write_lock:
        _journals.append(journal)
    try:
        yield
    finally:
        with write_lock:
            _journals[:] = [other for other in _journals if other is not journal]
            for (registry, key), kept in journal.items():
                for handle in registry._handles.get(key, ()):
                    handle._registry = None
                for handle in kept:
                    handle._registry = registry
                registry._change({key: sorted(kept, key=lambda handle: -handle._serial)})


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """What is registered in the block is a part of its registry's owner, and never undone."""
    with write_lock:
        journals, _journals[:] = _journals[:], []
        try:
            yield
        finally:
            _journals[:] = journals


class Removable:
    """A registration. As a context manager it removes itself."""

    __slots__ = ()

    def remove(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Handle(Removable):
    """One registration: its `key`, its `value`, and the "file:line" of its `source`."""

    __slots__ = ("_registry", "_serial", "key", "source", "value")

    def __init__(self, registry: Registry | None, key: Key, value: Any, source: str) -> None:
        self._registry, self.key, self.value, self.source = registry, key, value, source
        #: Higher for later registrations.
        self._serial = next(_serials)

    def remove(self) -> None:
        """Takes the entry out for good. Doing so twice is harmless."""
        with write_lock:
            registry, self._registry = self._registry, None
            if registry is not None:
                kept = [other for other in registry._handles.get(self.key, ()) if other is not self]
                registry._change({self.key: kept})

    def __repr__(self) -> str:
        return f"<registration of {self.value!r} under {self.key} at {self.source}>"


class Cleared:
    """What `Registry.clear` took out. As a context manager it restores that on exit."""

    def __init__(self, registry: Registry, handles: dict[Key, tuple[Handle, ...]]) -> None:
        self._registry, self._handles = registry, handles

    def restore(self) -> None:
        """Puts the entries back, behind any that were added since."""
        with write_lock:
            cleared, self._handles = self._handles, {}
            restored = {}
            for key, handles in cleared.items():
                merged = [*self._registry._handles.get(key, ())]
                merged += [handle for handle in handles if handle._registry is not None]
                restored[key] = sorted(merged, key=lambda handle: -handle._serial)
            self._registry._change(restored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()


class Registry(Index):
    """Keeps every registration under its key; among those of one key, the newest wins.

    `key_names` names the parts of a key. Parts are compared as a dict compares its keys.
    """

    def __init__(self, name: str, key_names: Iterable[str]) -> None:
        is_several = isinstance(key_names, Iterable) and not isinstance(key_names, str)
        names: tuple[Any, ...] = tuple(key_names) if is_several else (key_names,)
        if not all(isinstance(each, str) for each in (name, *names)):
            raise RegistrationError(f"a registry's names are strings, not {name!r} and {names!r}")
        super().__init__(name, names)
        self._handles: dict[Key, tuple[Handle, ...]] = {}
        #: All that ms_dispatch itself has registered, even if it was removed since.
        self._shipped: list[Handle] = []
        self._had_others = False
        if _is_made_by_a_module_of_ours():
            package_registries.append(self)

    def add(self, key: Hashable, value: Any) -> Handle:
        """Registers `value` under a tuple, or under a bare part where keys have only one."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != len(self.key_names):
            raise RegistrationError(f"{self._spell_key()}, so {key!r} does not fit")
        try:
            hash(parts)
        except TypeError as error:
            raise RegistrationError(f"{key!r} cannot be a key: {error}") from None
        return self._add_all([(parts, value)], caller_source())[0]

    def need(self, *key: Hashable) -> Any:
        """The newest value under `key`; a miss raises DispatchError and names the nearest keys."""
        found = self.lookup(*key)
        if found:
            return found[0]
        wanted = ", ".join(f"{n}={part!r}" for n, part in zip(self.key_names, key, strict=True))
        nearest = ", ".join(map(repr, self._nearest(key)))
        hint = f"The nearest keys are {nearest}." if nearest else "It is empty."
        raise DispatchError(f"registry {self.name!r} has nothing for {wanted}. {hint}")

    def create(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the newest value under the key that leads `arguments`, with whatever follows."""
        length = len(self.key_names)
        if len(arguments) < length:
            raise InputError(f"{self._spell_key()}, so {arguments!r} does not fit")
        return self.need(*arguments[:length])(*arguments[length:], **keywords)

    def handles(self, *key: Hashable) -> tuple[Handle, ...]:
        """The registrations under `key`, or with no key all of them, newest first."""
        if key:
            return self._handles.get(key, ())
        every = itertools.chain.from_iterable(self._handles.copy().values())
        return tuple(sorted(every, key=lambda handle: -handle._serial))

    def clear(self) -> Cleared:
        """Empties the registry, until `restore` is called on the result."""
        with write_lock:
            handles = self._handles.copy()
            self._change(dict.fromkeys(handles, ()))
        return Cleared(self, handles)

    def __len__(self) -> int:
        return len(self._handles)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Key]:
        return iter(self._handles.copy())

    def __contains__(self, key: object) -> bool:
        return (key if isinstance(key, tuple) else (key,)) in self._handles

    def __repr__(self) -> str:
        return f"<Registry {self.name!r} of {len(self)} keys ({', '.join(self.key_names)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        entries = [(h.key, h.value, h.source) for h in reversed(self.handles())]
        return _rebuild, (self.name, self.key_names, entries)

    def _add_all(self, items: Iterable[tuple[Key, Any]], source: str) -> list[Handle]:
        with write_lock:
            handles = [Handle(self, key, value, source) for key, value in items]
            if source.startswith(_PACKAGE_FOLDER):
                self._shipped += handles
            else:
                self._had_others = True
            changes: dict[Key, Sequence[Handle]] = {}
            for handle in handles:
                older = changes.get(handle.key) or self._handles.get(handle.key, ())
                changes[handle.key] = (handle, *older)
            self._change(changes)
            for journal in _journals:
                for handle in filter(is_ours, handles):
                    journal[self, handle.key].append(handle)
        if _recordings:
            recorded = _recordings.get(threading.get_ident(), [])
            recorded += [handle for handle in handles if not is_ours(handle)]
        return handles

    def _change(self, changes: Mapping[Key, Sequence[Handle]]) -> None:
        """As `_update`, in a way that `restoring` can undo."""
        for journal in _journals:
            for key in changes:
                journal.setdefault((self, key), [*self._handles.get(key, ())])
        self._update(changes)

    def _update(self, changes: Mapping[Key, Sequence[Handle]]) -> None:
        """Gives each key those registrations. The caller holds the writers' lock."""
        for key, handles in changes.items():
            self._store(key, tuple([handle.value for handle in handles]))
            if handles:
                self._handles[key] = tuple(handles)
            else:
                self._handles.pop(key, None)

    def _departures(self) -> tuple[list[Handle], list[Handle]]:
        """The registrations that others have added, newest first, and ours that are missing."""
        with write_lock:
            if not self._had_others and sum(map(len, self._handles.values())) == len(self._shipped):
                return [], []
            present, shipped = self.handles(), set(self._shipped)
        return [each for each in present if each not in shipped], [*shipped.difference(present)]

    def _spell_key(self) -> str:
        return f"a key of registry {self.name!r} is ({', '.join(self.key_names)})"

    def _nearest(self, key: Key, count: int = 4) -> list[Key]:
        """Those that share most parts with `key`, and among these the closest in spelling."""
        import difflib
        import heapq

        def shared_parts(other: Key) -> int:
            return sum(bool(a == b) for a, b in zip(key, other, strict=True))

        def likeness(other: Key) -> tuple[int, float]:
            return shared_parts(other), difflib.SequenceMatcher(None, str(key), str(other)).ratio()

        # Comparing spellings is slow, so a large registry is narrowed first.
        shortlist = heapq.nlargest(1000, self, key=shared_parts)
        return heapq.nlargest(count, shortlist, key=likeness)


class WatchedRegistry(Registry):
    """One that something is derived from."""

    def __init__(
        self, name: str, key_names: Iterable[str], on_change: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name, key_names)
        #: Called after each change, with the writers' lock held.
        self.on_change = on_change

    def add_all(self, items: Iterable[tuple[Key, Any]], source: str) -> list[Handle]:
        """Registers values under well-formed keys, as one change made at `source`."""
        return self._add_all(items, source)

    def renew(self, handle: Handle) -> None:
        """Makes one of its registrations the newest."""
        with write_lock:
            others = [other for other in self._handles[handle.key] if other is not handle]
            handle._serial = next(_serials)
            self._change({handle.key: [handle, *others]})

    def _update(self, changes: Mapping[Key, Sequence[Handle]]) -> None:
        super()._update(changes)
        if self.on_change is not None:
            self.on_change()


def snapshot_of(
    registry: Registry, only: Callable[[Handle], bool] | None = None
) -> WatchedRegistry:
    """A copy that later changes to the registry, removals included, do not reach."""
    copy = WatchedRegistry(registry.name, registry.key_names)
    with write_lock:
        handles: Mapping[Key, Sequence[Handle]] = registry._handles
        if sees_as_shipped():
            handles = shipped = collections.defaultdict[Key, list[Handle]](list)
            for handle in reversed(registry._shipped):
                shipped[handle.key].append(handle)
        copy._update({key: [*filter(only, kept)] for key, kept in handles.items()})
    return copy


def _rebuild(
    name: str, key_names: tuple[str, ...], entries: list[tuple[Key, Any, str]]
) -> Registry:
    registry = Registry(name, key_names)
    for key, value, source in entries:
        registry._add_all([(key, value)], source)
    return registry
