"""Times an op's kernels on given arguments, and pins the fastest."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.dispatch import ranking
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.checking import Trial, as_arguments, copy_of
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import precision_of
from ms_dispatch.dispatch.ranking import Slot
from ms_dispatch.dispatch.registry import Removable, caller_source, write_lock
from ms_dispatch.dispatch.reports import miss, spell_call
from ms_dispatch.dispatch.routes import Frozen
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.traits import ArrayKind, Traits
from ms_dispatch.errors import CheckError, Error

_ROUNDS = 5
_SECONDS_A_ROUND = 0.002


class Pin(Removable):
    """What `tune` gives: the `kernel` that it made the winner, until this is removed."""

    def __init__(self, entry: PinEntry, /) -> None:
        self._entry = entry
        self.kernel: Kernel = entry.kernel.public
        #: Seconds a call, for each kernel that gave the right answer.
        self.timings = {kernel.public: seconds for kernel, seconds in entry.timings.items()}

    def remove(self) -> None:
        self._entry.remove()

    def __repr__(self) -> str:
        return repr(self._entry)


class PinEntry:
    """Makes a kernel win for some dtypes, layouts, shapes and attributes, if it is in scope."""

    def __init__(
        self,
        kernel: KernelEntry,
        arrays: Mapping[Slot, Traits],
        arguments: Sequence[Any],
        attributes: Mapping[str, Any],
        timings: Mapping[KernelEntry, float],
    ) -> None:
        self.kernel = kernel
        self.timings = timings
        self.source = caller_source()
        self._arrays = {slot: traits for slot, traits in arrays.items() if isinstance(slot, int)}
        self._shapes = [
            (slot, tuple(arguments[slot].shape))
            for slot, traits in self._arrays.items()
            if traits.kind not in (ArrayKind.CONTAINER, ArrayKind.ARRAY_LIKE)
        ]
        self._settings = _settings_of(kernel.op, arguments, attributes)
        #: Calls that spell their attributes as the timed one did are known at a glance.
        has_arrays = any(hasattr(value, "shape") for value in attributes.values())
        self._spelling = None if has_arrays else repr(dict(attributes))

    @property
    def reason(self) -> str:
        version = "" if self.kernel.version is None else f", version {self.kernel.version}"
        took = f"{self.timings[self.kernel] * 1e6:.3g} us{version}"
        return f"pinned by tune at {self.source} as the fastest for these shapes ({took})"

    def is_for(self, arrays: Mapping[Slot, Traits]) -> bool:
        """Whether the precisions and layouts are those that were timed."""
        given = {slot: traits for slot, traits in arrays.items() if isinstance(slot, int)}
        return given.keys() == self._arrays.keys() and all(
            traits.precision == self._arrays[slot].precision
            and (traits.kind is ArrayKind.SPEC or traits.layouts == self._arrays[slot].layouts)
            for slot, traits in given.items()
        )

    def fits(self, /, *arguments: Any, **attributes: Any) -> bool:
        """Whether a call that it `is_for` has the shapes and attributes that were timed."""
        for position, shape in self._shapes:
            if arguments[position].shape != shape:
                return False
        if self._spelling and self._spelling == (repr(attributes) if attributes else "{}"):
            return True
        return self._has_settings(arguments, attributes)

    def fits_fused(self, specs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
        """The same for a fused form of its op, whose first two inputs are the op's."""
        return all(
            precision_of(specs[slot].dtype) == self._arrays[slot].precision
            and specs[slot].shape == shape
            for slot, shape in self._shapes[:2]
        ) and self._has_settings(specs[:2], attributes)

    def names(self, kernel: KernelEntry) -> bool:
        """Whether this is the pinned kernel, or its counterpart in a fused form of the op."""
        own = self.kernel
        if kernel.op is own.op:
            return kernel is own
        return kernel.builtin and own.builtin and own.native and kernel.name == own.name

    def _has_settings(self, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
        try:
            return _settings_of(self.kernel.op, arguments, attributes) == self._settings
        except (Error, TypeError):
            return False  # An ill-formed call is refused by the kernel that it reaches.

    def remove(self) -> None:
        op = self.kernel.op
        with write_lock:
            op.pins = tuple(pin for pin in op.pins if pin is not self)
            op.changed()

    def __repr__(self) -> str:
        return f"<Pin of {self.kernel.name} for {[shape for _, shape in self._shapes]}>"


def _settings_of(op: OpEntry, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> Hashable:
    """What is equal for calls whose attributes mean the same. A default need not be spelt out."""
    parameters = op.parameters
    if op.builtin:
        attributes = {name: value for name, value in attributes.items() if name != "out"}
    if op.settings is not None:
        return op.settings(*arguments, **attributes)
    if op.builtin and not parameters.takes_any_keyword:
        attributes = {
            name: attributes[name] for name in parameters.keyword_only if name in attributes
        }
    settings = {name: _setting(value) for name, value in attributes.items()}
    defaults = parameters.defaults
    return frozenset(
        (name, value)
        for name, value in settings.items()
        if name not in defaults or value != _setting(defaults[name])
    )


def _setting(value: Any) -> Hashable:
    """A model keeps floats in 32 bits. Of arrays and other objects only the kind counts."""
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return float(np.float32(value)) if value == value else "nan"
    if isinstance(value, list | tuple):
        return tuple(map(_setting, value))
    if value is None or isinstance(value, int | str | bytes | np.integer | np.bool_):
        return value
    return "array" if hasattr(value, "shape") else type(value).__qualname__


def tune(
    op: Op | str,
    args: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Pin:
    """Times the kernels in scope that agree with the reference here, and pins the fastest.

    The op's attributes are given as a mapping or as keywords.
    """
    entry = need_op(op)
    call = entry.normalized(as_arguments(args), {**(attributes or {}), **keywords})
    pin = _fastest(entry, *call)
    with write_lock:
        entry.pins = (pin, *entry.pins)
        entry.changed()
    return Pin(pin)


def _fastest(op: OpEntry, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> PinEntry:
    places = current_places()
    verdicts = ranking.rank_kernels(op, op.kernels, places, arguments, attributes)
    kernels = [verdict.kernel for verdict in verdicts if verdict.accepted]
    if not kernels:
        raise miss(spell_call(op, arguments, attributes), places, verdicts)
    trial = Trial(op, arguments, attributes)
    failures = {kernel: trial.failure(kernel) for kernel in kernels}
    copies = [copy_of(argument) for argument in arguments]
    calls = {
        # Through a dispatcher, as that is how it will be called.
        kernel: functools.partial(Frozen(op, [kernel], places, ()), *copies, **attributes)
        for kernel, failure in failures.items()
        if failure is None
    }
    if not calls:
        raise CheckError("\n".join(map(str, failures.values())))
    timings = _time(calls)
    fastest = min(timings, key=timings.__getitem__)
    arrays = ranking.arrays_of(op, arguments, attributes)
    return PinEntry(fastest, arrays, arguments, attributes, timings)


def _time(calls: Mapping[KernelEntry, Callable[[], Any]]) -> dict[KernelEntry, float]:
    """The least time of each. Rounds are interleaved, so that a busy spell slows all alike."""
    for call in calls.values():
        call()
    best = {kernel: _seconds(call, 1) for kernel, call in calls.items()}
    for _ in range(_ROUNDS):
        for kernel, call in calls.items():
            is_hopeless = best[kernel] > max(_SECONDS_A_ROUND, 10 * min(best.values()))
            if not is_hopeless:
                repeats = max(1, int(_SECONDS_A_ROUND / max(best[kernel], 1e-7)))
                best[kernel] = min(best[kernel], _seconds(call, repeats))
    return best


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
