"""Runs an op's kernels against its reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.dispatch import providers, ranking
from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.comparison import difference
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.reports import spell_call
from ms_dispatch.dispatch.routes import step_for
from ms_dispatch.errors import CheckError, InputError

Array = np.ndarray[Any, Any]


def check(
    op: Op | str,
    args: Sequence[Any] | None = None,
    attributes: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    **keywords: Any,
) -> tuple[Kernel, ...]:
    """Raises CheckError unless every kernel that fits the arguments agrees with the reference.

    Each runs, whatever the scope, on copies of the arguments in every layout that it accepts,
    and must leave them unchanged. The op's attributes are given as a mapping or as keywords.
    With no arguments, a built-in op is checked on generated cases. The tolerances follow from
    the dtype unless given. Returns the kernels that were run.
    """
    entry = need_op(op)
    cases: Iterable[providers.SampleCall]
    if args is not None:
        cases = [(as_arguments(args), {**(attributes or {}), **keywords})]
    elif entry.builtin:
        cases = providers.installed.sample_calls(entry)
    else:
        raise InputError(f"check({op}) needs arguments: cases are generated for built-in ops")
    checked: dict[KernelEntry, None] = {}
    failures: dict[KernelEntry, CheckError] = {}
    for case in cases:
        given, named = entry.normalized(*case)
        for arrangement, arranged in _arrangements(given):
            kernels = [each for each in _fitting(entry, arranged, named) if each not in failures]
            if not kernels and arrangement:
                continue
            trial = Trial(entry, arranged, named, arrangement, rtol, atol)
            for kernel in kernels:
                checked[kernel] = None
                if failure := trial.failure(kernel):
                    failures[kernel] = failure
    if failures:
        first = next(iter(failures.values()))
        raise CheckError("\n".join(map(str, failures.values()))) from first.__cause__
    return tuple(kernel.public for kernel in checked)


class Trial:
    """One call of an op, with the reference's answer to it."""

    def __init__(
        self,
        op: OpEntry,
        arguments: Sequence[Any],
        attributes: Mapping[str, Any],
        arrangement: str = "",
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self._op, self._arguments, self._attributes = op, arguments, attributes
        self._arrangement, self._tolerances = arrangement, (rtol, atol)
        self._expected, self._left_by_reference = self._run(op.reference)

    def failure(self, kernel: KernelEntry) -> CheckError | None:
        """What is wrong with the kernel on this call, if anything."""
        cause = None
        try:
            problem = self._problem(kernel, *self._run(kernel))
        except Exception as error:
            problem, cause = f"it raised {type(error).__name__}: {error}", error
        if problem is None:
            return None
        call = spell_call(self._op, self._arguments, self._attributes)
        failure = CheckError(
            f"kernel {kernel.name} ({kernel.place}, {kernel.source}) fails "
            f"on {call}{self._arrangement and f' with {self._arrangement} copies'}: {problem}"
        )
        failure.__cause__ = cause
        return failure

    def _run(self, kernel: KernelEntry) -> tuple[Any, dict[int | str, Any]]:
        """The result, and the arguments as the kernel left them."""
        arguments = [copy_of(argument) for argument in self._arguments]
        attributes = {name: copy_of(value) for name, value in self._attributes.items()}
        with np.errstate(all="ignore"):
            result = step_for(kernel, arguments, attributes).call(*arguments, **attributes)
        return result, _by_slot(arguments, attributes)

    def _problem(
        self, kernel: KernelEntry, result: Any, left: Mapping[int | str, Any]
    ) -> str | None:
        for slot, original in _by_slot(self._arguments, self._attributes).items():
            if not isinstance(original, np.ndarray):
                continue
            # Where the reference itself writes to an argument, kernels must write the same.
            expected = self._left_by_reference[slot]
            is_written = difference(expected, original, 0, 0) is not None
            if found := difference(
                left[slot], expected, *(self._tolerances if is_written else (0, 0))
            ):
                verb = "wrote wrongly to" if is_written else "modified"
                return f"it {verb} its input, {self._op.spell_argument(slot)}: {found}"
        return difference(result, self._expected, *self._tolerances) or _broken_declaration(
            kernel, result
        )


def _by_slot(arguments: Sequence[Any], attributes: Mapping[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(arguments), *attributes.items()])


def as_arguments(arguments: Any) -> tuple[Any, ...]:
    """A lone array stands for a tuple of one."""
    return tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)


def copy_of(value: Any) -> Any:
    """An array's copy with the same strides and alignment, in memory of its own."""
    if isinstance(value, list):
        return [copy_of(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if type(value) is not np.ndarray or value.dtype.hasobject or value.size == 0:
        return value.copy("K")
    low, high = np.lib.array_utils.byte_bounds(value)
    misalignment = low % value.dtype.alignment
    memory = np.zeros(high - low + misalignment, np.uint8)
    start = value.ctypes.data - low + misalignment
    copy: Array = np.ndarray(value.shape, value.dtype, memory, start, value.strides)
    copy[...] = value
    return copy


def _fitting(
    op: OpEntry, arguments: Sequence[Any], attributes: Mapping[str, Any]
) -> list[KernelEntry]:
    kernels = [kernel for kernel in op.kernels if kernel is not op.reference]
    verdicts = ranking.rank_kernels(op, kernels, [Place(ANY)], arguments, attributes, pins=())
    return [verdict.kernel for verdict in verdicts if verdict.accepted]


def _broken_declaration(kernel: KernelEntry, result: Any) -> str | None:
    results = result if isinstance(result, tuple) else (result,)
    for position, place in kernel.outputs.items():
        if position >= len(results):
            return f"it declares output {position}, but gave {len(results)} results"
        dtype = getattr(results[position], "dtype", None)
        if isinstance(dtype, np.dtype) and place.precision not in (ANY, str(dtype)):
            return f"it declares output {position} as {place.precision}, but gave {dtype}"
    return None


def _strided(array: Array) -> Array:
    roomy = np.zeros((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
    view = roomy[..., 1::2]
    view[...] = array
    return view


def _channels_last(array: Array) -> Array:
    if array.ndim != 4:
        return array.copy()
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


_ARRANGEMENTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": np.ascontiguousarray,
    "Fortran-ordered": np.asfortranarray,
    "strided": _strided,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "channels-last": _channels_last,
}


def _arrangements(arguments: Sequence[Any]) -> Iterator[tuple[str, list[Any]]]:
    """The arguments as given, and then with each other arrangement of their elements."""

    def strides(values: Sequence[Any]) -> list[Any]:
        return [value.strides for value in values if isinstance(value, np.ndarray)]

    yield "", list(arguments)
    seen = [strides(arguments)]
    for name, arrange in _ARRANGEMENTS.items():
        arranged = [arrange(x) if type(x) is np.ndarray and x.ndim else x for x in arguments]
        if strides(arranged) not in seen:
            seen.append(strides(arranged))
            yield name, arranged
