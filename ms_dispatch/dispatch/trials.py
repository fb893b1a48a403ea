"""Runs kernels on one call, against the reference's answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ms_dispatch.dispatch.comparison import Array, difference
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.dispatch.providers import Runner
from ms_dispatch.dispatch.reports import spell_call
from ms_dispatch.dispatch.signatures import Arguments, Keywords
from ms_dispatch.dispatch.steps import step_for
from ms_dispatch.errors import CheckError


class Trial:
    """One call of an op, with the reference's answer to it."""

    def __init__(
        self,
        op: OpEntry,
        arguments: Arguments,
        attributes: Keywords,
        arrangement: str = "",
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self._op, self._arguments, self._attributes = op, arguments, attributes
        self._arrangement, self._tolerances = arrangement, (rtol, atol)
        self.expected, self._left_by_reference = self._run(op.reference)

    def failure(self, kernel: KernelEntry) -> CheckError | None:
        """What is wrong with the kernel on this call, if anything."""
        cause = None
        try:
            _spoil_free_memory(self.expected)
            problem = self._problem(kernel, *self._run(kernel))
        except Exception as error:
            problem, cause = f"it raised {type(error).__name__}: {error}", error
        if problem is None:
            return None
        call = spell_call(self._op, self._arguments, self._attributes)
        if self._arrangement:
            call += f" with {self._arrangement} copies"
        failure = CheckError(
            f"kernel {kernel.name} ({kernel.place}, {kernel.source}) fails on {call}: {problem}"
        )
        failure.__cause__ = cause
        return failure

    def _run(self, kernel: KernelEntry) -> tuple[Any, dict[int | str, Any]]:
        """The result, and the arguments as the kernel left them."""
        arguments, attributes = copy_of(list(self._arguments)), copy_of(dict(self._attributes))
        with np.errstate(all="ignore"):
            result = _caller(kernel, arguments, attributes)(*arguments, **attributes)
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
        return difference(result, self.expected, *self._tolerances) or _broken_declaration(
            kernel, result
        )


def _caller(
    kernel: KernelEntry, arguments: Arguments, attributes: Keywords
) -> Callable[..., object]:
    """At an odd size a user's native code may write past its results, so they get guard bytes."""
    runner: Runner | None = getattr(kernel.function, "runner", None)
    if kernel.native and not kernel.builtin and runner is not None:
        return runner.run_guarded
    return step_for(kernel, arguments, attributes).call


def _spoil_free_memory(like: Any) -> None:
    """A kernel's result is likely to lie where the last one did, whose right values it may keep."""
    results = [x for x in (like if isinstance(like, tuple) else (like,)) if type(x) is np.ndarray]
    spoilt = [np.full(x.nbytes, 0xFF, np.uint8) for x in results]
    spoilt.clear()


def _by_slot(arguments: Arguments, attributes: Keywords) -> dict[int | str, Any]:
    return dict([*enumerate(arguments), *attributes.items()])


def as_arguments(arguments: Any) -> tuple[Any, ...]:
    """A lone array stands for a tuple of one."""
    return tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)


def copy_of(value: Any) -> Any:
    """With each array in memory of its own, at the same strides and alignment."""
    if isinstance(value, list):
        return [copy_of(item) for item in value]
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
        return tuple.__new__(type(value), map(copy_of, value))
    if type(value) is dict:
        return {key: copy_of(item) for key, item in value.items()}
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


def _broken_declaration(kernel: KernelEntry, result: Any) -> str | None:
    results = result if isinstance(result, tuple) else (result,)
    for position, place in kernel.outputs.items():
        if position >= len(results):
            return f"it declares output {position}, but gave {len(results)} results"
        dtype = getattr(results[position], "dtype", None)
        if isinstance(dtype, np.dtype) and place.precision not in (ANY, str(dtype)):
            return f"it declares output {position} as {place.precision}, but gave {dtype}"
    return None
