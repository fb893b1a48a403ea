"""Checks an op's kernels against its reference, on an example and on variations of it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ms_dispatch.dispatch import providers, ranking, variations
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.comparison import absolute_tolerance, difference
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry, entry_of
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.reports import spell_call
from ms_dispatch.dispatch.signatures import Arguments, Keywords
from ms_dispatch.dispatch.trials import Trial, as_arguments
from ms_dispatch.dispatch.variations import Example
from ms_dispatch.errors import CheckError, InputError

#: How often inputs are nudged, to learn whether the reference's answer hangs on their rounding.
_NUDGES = 3


def check(
    op: Op | Kernel | str,
    args: Arguments | None = None,
    attributes: Keywords | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    **keywords: Any,
) -> tuple[Kernel, ...]:
    """Raises CheckError unless a kernel, or all that fit of an op's, agree with the reference.

    Each runs, whatever the scope, on copies of the arguments in many sizes and in every layout
    that it accepts, and must leave them unchanged. A single kernel gets them in its own precision.
    The op's attributes are given as a mapping or as keywords. With no arguments, a built-in op is
    checked on generated cases. The tolerances follow from the dtype unless given. Returns the
    kernels that were run, and raises if there were none.
    """
    single = entry_of(op) if isinstance(op, Kernel) else None
    entry = entry_of(op).op if isinstance(op, Kernel) else need_op(op)
    if args is not None:
        cases = [(as_arguments(args), {**(attributes or {}), **keywords})]
    elif attributes or keywords:
        raise InputError(f"check({entry.key}) was given attributes, but no arguments")
    elif entry.builtin:
        cases = [(tuple(x), dict(named)) for x, named in providers.installed.sample_calls(entry)]
    else:
        raise InputError(f"check({op}) needs arguments: cases are generated for built-in ops")
    kernels = [single] if single else [k for k in entry.kernels if k is not entry.reference]
    examples = [Example(*entry.normalized(*case)) for case in cases]
    if single and args is not None:
        examples = [variations.in_precision_of(single, example) for example in examples]
    # The generated cases have the sizes that our own kernels call for.
    resized = [kernel for kernel in kernels if args is not None or not kernel.builtin]
    run = _Run(entry, rtol, atol)
    for example in examples:
        run.as_given(kernels, example)
        run.in_other_sizes(resized, example)
    if run.failures:
        first = next(iter(run.failures.values()))
        raise CheckError("\n".join(map(str, run.failures.values()))) from first.__cause__
    if not run.checked:
        raise CheckError(f"nothing was checked: {_why_none_ran(entry, kernels, examples)}")
    return tuple(kernel.public for kernel in run.checked)


class _Run:
    """Gathers the kernels that ran, and the first failure of each."""

    def __init__(self, op: OpEntry, rtol: float | None, atol: float | None) -> None:
        self._op, self._rtol, self._atol = op, rtol, atol
        self.checked: dict[KernelEntry, None] = {}
        self.failures: dict[KernelEntry, CheckError] = {}

    def as_given(self, kernels: Sequence[KernelEntry], example: Example) -> None:
        for arrangement, arranged in variations.arrangements(example.arguments):
            call = example._replace(arguments=arranged)
            fitting = self._fitting(kernels, call)
            if fitting or not arrangement:
                trial = Trial(self._op, *call, arrangement, self._rtol, self._atol)
                for kernel in fitting:
                    self._note(kernel, trial.failure(kernel))

    def in_other_sizes(self, kernels: Sequence[KernelEntry], example: Example) -> None:
        """Passes over the sizes that the reference or the shape rule refuses."""
        if not kernels:
            return
        with warnings.catch_warnings(action="ignore"):  # such as of the mean of nothing
            usual_atol = absolute_tolerance(Trial(self._op, *example).expected)
            for old, new, resized in variations.resizings(example):
                for arrangement, arranged in variations.arrangements(resized.arguments):
                    call = resized._replace(arguments=arranged)
                    try:
                        fitting = self._fitting(kernels, call)
                        trial = self._trial_if_valid(call, arrangement) if fitting else None
                    except Exception:
                        break
                    for kernel in fitting:
                        assert trial is not None
                        failure = trial.failure(kernel)
                        if failure and self._is_rounding(kernel, call, usual_atol, new > old):
                            continue
                        # Agreeing on empty arrays alone shows nothing.
                        if failure or new:
                            self._note(kernel, failure)

    def _trial_if_valid(self, call: Example, arrangement: str) -> Trial:
        if self._op.shape is not None and not self._op.builtin:
            specs = [
                providers.installed.spec(x.dtype, x.shape) if hasattr(x, "dtype") else x
                for x in call.arguments
            ]
            self._op.apply_rule(specs, call.attributes)
        return Trial(self._op, *call, arrangement, self._rtol, self._atol)

    def _is_rounding(
        self, kernel: KernelEntry, call: Example, usual_atol: float | None, has_repeats: bool
    ) -> bool:
        """Whether a failure is the fault of the values that resizing left.

        The few results of a small call may all be cancellations, so they get the tolerance of the
        example's. Repeated elements make ties and singular matrices, which have no one answer.
        """
        trial = Trial(self._op, *call, "", self._rtol, usual_atol)
        if not has_repeats:
            return self._atol is None and usual_atol is not None and not trial.failure(kernel)
        try:
            others = [Trial(self._op, *variations.nudged(call, n)).expected for n in range(_NUDGES)]
        except Exception:
            return False
        return any(difference(other, trial.expected) for other in others)

    def _fitting(self, kernels: Sequence[KernelEntry], call: Example) -> list[KernelEntry]:
        sound = [kernel for kernel in kernels if kernel not in self.failures]
        return [verdict.kernel for verdict in _verdicts(self._op, sound, call) if verdict.accepted]

    def _note(self, kernel: KernelEntry, failure: CheckError | None) -> None:
        self.checked[kernel] = None
        if failure:
            self.failures[kernel] = failure


def _verdicts(op: OpEntry, kernels: Sequence[KernelEntry], call: Example) -> list[ranking.Verdict]:
    return ranking.rank_kernels(op, kernels, [Place(ANY)], *call, pins=())


def _why_none_ran(op: OpEntry, kernels: Sequence[KernelEntry], examples: Sequence[Example]) -> str:
    if not kernels:
        return f"{op.key} has no kernel but its reference"
    if not examples:
        return f"no cases can be generated for {op.key}"
    nearest = _verdicts(op, kernels, examples[0])[0]
    call = spell_call(op, *examples[0])
    return f"no kernel fits {call}; the nearest is {nearest.kernel.name}, but {nearest.reason}"
