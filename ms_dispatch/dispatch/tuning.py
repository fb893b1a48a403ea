"""Times an op's kernels on given arguments, and pins the fastest."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from ms_dispatch.dispatch import ranking
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.pins import Pin, tuning_files
from ms_dispatch.dispatch.registry import caller_source
from ms_dispatch.dispatch.reports import miss, spell_call
from ms_dispatch.dispatch.routes import Frozen
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.signatures import Arguments, Keywords
from ms_dispatch.dispatch.trials import Trial, as_arguments, copy_of
from ms_dispatch.dispatch.workloads import TunedPin, workload_of
from ms_dispatch.errors import CheckError

_ROUNDS = 5
_SECONDS_A_ROUND = 0.002


def tune(
    op: Op | str,
    args: Arguments,
    attributes: Keywords | None = None,
    **keywords: Any,
) -> Pin:
    """Times the kernels in scope that agree with the reference here, and pins the fastest.

    The op's attributes are given as a mapping or as keywords. Within `tuning`, the file's answer
    is taken where it has one, and else it gets this one.
    """
    entry, source = need_op(op), caller_source()
    call = entry.normalized(as_arguments(args), {**(attributes or {}), **keywords})
    workload = workload_of(entry, *call)
    file = next((handle.value for handle in tuning_files.handles()), None)
    pin: TunedPin | None = file and file.take(entry, workload)
    if pin is None:
        timings = _timings(entry, *call)
        fastest = min(timings, key=timings.__getitem__)
        pin = TunedPin(fastest, workload, timings, f"tune at {source}")
        if file:
            file.save([pin])
    return pin.add(source)


def _timings(op: OpEntry, arguments: Arguments, attributes: Keywords) -> dict[KernelEntry, float]:
    places = current_places()
    verdicts = ranking.rank_kernels(op, op.kernels, places, arguments, attributes)
    kernels = [verdict.kernel for verdict in verdicts if verdict.accepted]
    if not kernels:
        raise miss(spell_call(op, arguments, attributes), places, verdicts)
    trial = Trial(op, arguments, attributes)
    failures = {kernel: trial.failure(kernel) for kernel in kernels}
    copies, named = copy_of(list(arguments)), copy_of(dict(attributes))
    calls = {
        # Through a dispatcher, as that is how it will be called.
        kernel: functools.partial(Frozen(op, [kernel], places, ()), *copies, **named)
        for kernel, failure in failures.items()
        if failure is None
    }
    if not calls:
        raise CheckError("\n".join(map(str, failures.values())))
    return _time(calls)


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
