"""Keeps what `tune` finds in a file, and turns that file's entries into pins."""

from __future__ import annotations

import collections
import os
from collections.abc import Hashable, Mapping, Sequence

from ms_dispatch.dispatch import matching, providers, tuning_format
from ms_dispatch.dispatch.catalog import find_op
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.pins import PinEntry, tuning_files
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.registry import Removable
from ms_dispatch.dispatch.reports import spell_scope
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.tuning_format import Entry
from ms_dispatch.dispatch.workloads import TunedPin, Workload
from ms_dispatch.errors import InputError


def tuning(path: str | os.PathLike[str]) -> Tuning:
    """Pins what the file holds for this machine, until the result is removed or its block ends.

    Meanwhile `tune` looks there first, and adds what it finds. The file need not exist yet.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"tuning() takes the path of a file, not {path!r}")
    return Tuning(TuningFile(os.path.abspath(path)))


class Tuning(Removable):
    """What `tuning` gives."""

    def __init__(self, file: TuningFile, /) -> None:
        self._file = file
        # A session has the pins of those built-in ops only that were loaded before it.
        for key in file.ops:
            find_op(key)
        self._handle = tuning_files.add(file.path, file)

    def remove(self) -> None:
        """Takes the file's pins away. Those that `tune` returned stay."""
        self._handle.remove()
        self._file.forget_pins()

    def __repr__(self) -> str:
        return f"<Tuning from {self._file.path!r}>"


class TuningFile:
    """This machine's entries in a file, as they were when it was opened or were added since."""

    #: For the plan cache's key, which has the description of each pin beside it.
    description = "a tuning file"

    def __init__(self, path: str) -> None:
        self.path = path
        cpu, entries = providers.installed.cpu_name(), tuning_format.read(path)
        self._entries = {key: entry for key, entry in entries.items() if entry.cpu == cpu}
        #: The entries that give no pin, as it was removed or `tune` has made one in its place.
        self._withdrawn: set[Hashable] = set()
        self._pins: dict[tuple[Hashable, KernelEntry], PinEntry] = {}

    @property
    def ops(self) -> set[str]:
        return {entry.op for entry in self._entries.values()}

    @property
    def is_of_use(self) -> bool:
        """Whether an entry is of this release, or of an op that a program has yet to define."""
        ops = (find_op(key, builtin=True) for key in self.ops)
        return any(op is None or self.pins_for(op) for op in ops)

    def pins_for(self, op: OpEntry) -> Sequence[PinEntry]:
        pins = []
        for key, entry in reversed(self._entries.copy().items()):
            if entry.op != op.key or key in self._withdrawn:
                continue
            kernels = _labelled(op, entry.workload)
            if _versions(kernels) == entry.kernels:
                pin = _SavedPin(self, entry, kernels)
                pins.append(self._pins.setdefault((key, pin.kernel), pin))
        return pins

    def take(self, op: OpEntry, workload: Workload) -> TunedPin | None:
        """A pin from the entry for this workload, which outlasts the file's own."""
        kernels = _labelled(op, workload)
        entry = self._entries.get(_blank_entry(op, workload, kernels).key)
        if entry is None:
            return None
        self._withdrawn.add(entry.key)
        return TunedPin(kernels[entry.fastest], workload, _timings(entry, kernels), self.path)

    def save(self, pins: Sequence[TunedPin]) -> None:
        entries = {entry.key: entry for entry in map(_entry_of, pins)}
        tuning_format.add(self.path, entries.values())
        self._withdrawn.update(entries)
        self._entries.update(entries)

    def withdraw(self, entry: Entry) -> None:
        self._withdrawn.add(entry.key)

    def forget_pins(self) -> None:
        """Reaches the ops that have lost their names too."""
        for op in {kernel.op for _, kernel in self._pins.copy()}:
            op.changed()


class _SavedPin(TunedPin):
    def __init__(self, file: TuningFile, entry: Entry, kernels: Mapping[str, KernelEntry]) -> None:
        timings = _timings(entry, kernels)
        super().__init__(kernels[entry.fastest], entry.workload, timings, file.path)
        self._file, self._saved = file, entry

    def remove(self) -> None:
        self._file.withdraw(self._saved)
        self.kernel.op.changed()


def _labelled(op: OpEntry, workload: Workload) -> dict[str, KernelEntry]:
    """The op's kernels for these dtypes, under labels that are the same in every process."""
    distinct: dict[Hashable, KernelEntry] = {}
    for kernel in reversed(op.kernels):
        wanted = ((matching.wanted_place(kernel, x.position), x.dtype) for x in workload.inputs)
        if all(place.precision in (ANY, dtype) for place, dtype in wanted):
            distinct[_identity(kernel)] = kernel
    namesakes = collections.Counter(kernel.name for kernel in distinct.values())
    labelled: dict[str, KernelEntry] = {}
    for kernel in distinct.values():
        label = kernel.name if namesakes[kernel.name] == 1 else f"{kernel.name} at {kernel.place}"
        while label in labelled:
            label += "'"
        labelled[label] = kernel
    return labelled


def _identity(kernel: KernelEntry) -> Hashable:
    """A built-in kernel is registered once for each layout that it takes."""
    return (kernel.name, kernel.place.precision) if kernel.builtin else kernel


def _versions(kernels: Mapping[str, KernelEntry]) -> dict[str, str | None]:
    release = providers.installed.release()
    versions = {label: release if k.builtin else k.version for label, k in kernels.items()}
    return {label: None if each is None else str(each) for label, each in versions.items()}


def _timings(entry: Entry, kernels: Mapping[str, KernelEntry]) -> dict[KernelEntry, float]:
    return {kernels[label]: seconds for label, seconds in entry.seconds.items()}


def _blank_entry(op: OpEntry, workload: Workload, kernels: Mapping[str, KernelEntry]) -> Entry:
    cpu, scope = providers.installed.cpu_name(), spell_scope(current_places())
    return Entry(cpu, op.key, workload, scope, _versions(kernels))


def _entry_of(pin: TunedPin) -> Entry:
    kernels = _labelled(pin.kernel.op, pin.workload)
    labels = {_identity(kernel): label for label, kernel in kernels.items()}
    seconds = {labels[_identity(kernel)]: float(f"{t:.4g}") for kernel, t in pin.timings.items()}
    blank = _blank_entry(pin.kernel.op, pin.workload, kernels)
    return blank._replace(fastest=labels[_identity(pin.kernel)], seconds=seconds)
