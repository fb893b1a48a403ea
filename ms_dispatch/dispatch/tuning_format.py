"""Reads and writes tuning files, which are JSON."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from ms_dispatch.dispatch.workloads import Operand, Workload
from ms_dispatch.errors import InputError
from ms_dispatch.files import replacing

FORMAT, VERSION = "ms_dispatch tuning", 1

_Value = TypeVar("_Value")


class Entry(NamedTuple):
    """Which kernel was the fastest on one machine, for one workload."""

    cpu: str
    op: str
    workload: Workload
    scope: str
    #: The version of each kernel that the op had for these dtypes, by its label.
    kernels: Mapping[str, str | None]
    fastest: str = ""
    seconds: Mapping[str, float] = {}

    @property
    def key(self) -> Hashable:
        """A newer entry replaces one with the same key."""
        return self.cpu, self.op, self.workload, self.scope, frozenset(self.kernels.items())


def read(path: str) -> dict[Hashable, Entry]:
    """The entries by their keys, oldest first. A file that is missing or empty has none."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except FileNotFoundError:
        return {}
    try:
        entries = _parse(json.loads(content)) if content else []
    except (ValueError, KeyError, RecursionError, OverflowError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {path!r} as a tuning file: {problem}") from None
    return {entry.key: entry for entry in entries}


def add(path: str, entries: Iterable[Entry]) -> None:
    """Merges entries into the file as it is by now, while other writers wait."""
    import filelock  # which takes long to import, and readers do not need

    folder, name = os.path.split(os.path.realpath(path))
    os.stat(folder)  # The lock would create a folder that is missing.
    with filelock.FileLock(os.path.join(folder, f".{name}.lock")):
        merged = read(path)
        for entry in entries:
            merged.pop(entry.key, None)
            merged[entry.key] = entry
        # An entry to a line keeps the differences between versions of a file readable.
        lines = ",\n".join(json.dumps(_as_json(entry)) for entry in merged.values())
        with replacing(path) as file:
            head = f'"format": "{FORMAT}", "version": {VERSION}'
            file.write(f'{{{head}, "entries": [\n{lines}\n]}}\n'.encode())


def _as_json(entry: Entry) -> dict[str, object]:
    return {
        "cpu": entry.cpu,
        "op": entry.op,
        "inputs": [operand._asdict() for operand in entry.workload.inputs],
        "attributes": entry.workload.attributes,
        "scope": entry.scope,
        "kernels": entry.kernels,
        "fastest": entry.fastest,
        "seconds": entry.seconds,
    }


def _parse(document: Any) -> list[Entry]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if _typed(document["version"], int) != VERSION:
        raise ValueError(f"it is of version {document['version']}; this release reads {VERSION}")
    return [_entry(_typed(each, dict)) for each in _typed(document["entries"], list)]


def _entry(fields: dict[str, Any]) -> Entry:
    cpu, op, attributes, scope, fastest = (
        _typed(fields[name], str) for name in ("cpu", "op", "attributes", "scope", "fastest")
    )
    inputs = tuple(_operand(_typed(each, dict)) for each in _typed(fields["inputs"], list))
    kernels, seconds = _typed(fields["kernels"], dict), _typed(fields["seconds"], dict)
    _items([version for version in kernels.values() if version is not None], str)
    if unknown := {fastest, *seconds} - kernels.keys():
        raise ValueError(f"{min(unknown)!r} is not among the kernels of its entry for {op}")
    if not all(type(time) in (int, float) and math.isfinite(time) for time in seconds.values()):
        raise ValueError(f"the seconds of an entry for {op} are not all numbers")
    return Entry(cpu, op, Workload(inputs, attributes), scope, kernels, fastest, seconds)


def _operand(fields: dict[str, Any]) -> Operand:
    position, dtype = _typed(fields["position"], int), _typed(fields["dtype"], str)
    return Operand(position, dtype, _items(fields["shape"], int), _items(fields["layouts"], str))


def _items(value: object, kind: type[_Value]) -> tuple[_Value, ...] | None:
    return None if value is None else tuple(_typed(item, kind) for item in _typed(value, list))


def _typed(value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind):
        raise ValueError(f"{json.dumps(value):.40} is not of type {kind.__name__}")
    return value
