"""How the registries and the scope differ from those that ms_dispatch comes with.

The answer is plain values that are the same in every process, so it can be part of a cache's key.
"""

from __future__ import annotations

import dataclasses
import enum
import os
import weakref
from collections.abc import Mapping

from ms_dispatch.dispatch.catalog import all_ops
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.registry import Handle, Registry, Removable, package_registries
from ms_dispatch.dispatch.scope import STANDARD_PLACES, current_places

_PACKAGE = __name__.partition(".")[0]


class Unversioned(Exception):
    """Names a registration of code which nothing tells from another of that name."""


def registries() -> list[Registry]:
    """Those of the package and of its ops. A model that has a user's op is never cached."""
    of_ops = (each for op in all_ops() if op.builtin for each in vars(op).values())
    return [*package_registries, *(each for each in of_ops if isinstance(each, Registry))]


def described() -> list[object]:
    """Nothing, unless something was registered, removed, pinned or put in scope."""
    found: list[object] = []
    for registry in registries():
        added, removed = registry._departures()
        if added or removed:
            missing = sorted(repr((each.key, each.source, _name(each.value))) for each in removed)
            found.append((registry.name, [*map(_registration, added)], missing))
    # These include the pins of tuning files, which no registry lists.
    found += [_plain(op.pins) for op in all_ops() if op.builtin and op.pins]
    found.sort(key=repr)
    places = current_places()
    return found if places == STANDARD_PLACES else [*found, [*map(tuple, places)]]


def _registration(handle: Handle) -> object:
    try:
        return _plain(handle.key), _plain(handle.value)
    except Unversioned:
        raise Unversioned(f"{_name(handle.value)}, registered at {handle.source},") from None


def _name(value: object) -> str:
    value = getattr(value, "function", value)
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def _plain(value: object) -> object:
    if value is None or isinstance(value, int | float | str | bytes | enum.Enum):
        return repr(value)
    if isinstance(value, Mapping):
        return [*map(_plain, value.items())]
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, Kernel):
        return _kernel(value)
    if isinstance(value, Op | weakref.ref):
        # Rewrites may make nodes that a user's op of the default domain would serve.
        if isinstance(value, Op) and not value._entry.domain:
            raise Unversioned
        return "an op"
    if isinstance(value, Removable):
        return "a handle on other registrations"
    return _code(value)


def _kernel(kernel: Kernel) -> object:
    entry = kernel._entry
    version = entry.version
    if version is None and entry.native and not entry.when and os.path.isfile(entry.source):
        library = os.stat(entry.source)
        version = entry.source, library.st_size, library.st_mtime_ns, library.st_ctime_ns
    if version is None:
        raise Unversioned
    declared = [callable(each) or each for each in entry.declared]
    return entry.name, _plain(declared), _plain(version)


def _code(value: object) -> object:
    """A class, a function or an instance: ours go by the build, and others by their `version`."""
    kind = value if hasattr(value, "__qualname__") else type(value)
    module, name = str(getattr(kind, "__module__", "")), str(getattr(kind, "__qualname__", ""))
    if module.partition(".")[0] != _PACKAGE:
        # A subclass may have changed what its base's version stands for.
        version = getattr(value, "__dict__", {}).get("version")
        if version is not None:
            return module, name, _plain(version)
    elif kind is value:
        if "<" not in name and not hasattr(value, "__self__"):
            return module, name
    elif description := getattr(value, "description", None):
        return name, _plain(description)
    elif dataclasses.is_dataclass(value):
        return name, [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    raise Unversioned
