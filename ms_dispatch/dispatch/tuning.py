"""Times an op's kernels on given arguments, and pins the fastest."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ms_dispatch.dispatch import ranking
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.checking import Trial, as_arguments, copy_of
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.ranking import Slot
from ms_dispatch.dispatch.registry import Removable, caller_source, write_lock
from ms_dispatch.dispatch.reports import miss, spell_call
from ms_dispatch.dispatch.routes import Frozen
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.traits import Form, Traits
from ms_dispatch.errors import CheckError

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
    """Makes a kernel win for some dtypes, layouts and shapes, wherever it fits the scope."""

    def __init__(
        self,
        kernel: KernelEntry,
        arrays: Mapping[Slot, Traits],
        arguments: Sequence[Any],
        timings: Mapping[KernelEntry, float],
    ) -> None:
        self.kernel = kernel
        self.timings = timings
        self.source = caller_source()
        self._arrays = {slot: traits for slot, traits in arrays.items() if isinstance(slot, int)}
        self._shapes = [
            (slot, tuple(arguments[slot].shape))
            for slot, traits in self._arrays.items()
            if traits.form not in (Form.CONTAINER, Form.ARRAY_LIKE)
        ]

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
            and (traits.form is Form.SPEC or traits.layouts == self._arrays[slot].layouts)
            for slot, traits in given.items()
        )

    def has_shapes(self, /, *arguments: Any, **attributes: Any) -> bool:
        for position, shape in self._shapes:  # noqa: SIM110 (a generator would triple the cost)
            if arguments[position].shape != shape:
                return False
        return True

    def remove(self) -> None:
        op = self.kernel.op
        with write_lock:
            op.pins = tuple(pin for pin in op.pins if pin is not self)
            op.changed()

    def __repr__(self) -> str:
        return f"<Pin of {self.kernel.name} for {[shape for _, shape in self._shapes]}>"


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
    return PinEntry(fastest, ranking.arrays_of(op, arguments, attributes), arguments, timings)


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
