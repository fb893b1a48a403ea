"""Runs a model step by step, feeding some of its outputs back in."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.dispatch import Registry
from ms_dispatch.errors import Error, InputError
from ms_dispatch.graph import Value
from ms_dispatch.graph.elements import Array
from ms_dispatch.native._native import NamedCall, RunControl
from ms_dispatch.program import Buffer, BufferKind, Operand, Program, Tensor
from ms_dispatch.runtime.builtin import kernels
from ms_dispatch.runtime.externals import Externals
from ms_dispatch.runtime.function import Function
from ms_dispatch.runtime.kernel import TaskMaker

Feeds = Mapping[str, object]
_Operand = TypeVar("_Operand", bound=Operand)


class Stream:
    """`step(feeds)` runs the model once, and returns the outputs that are not state.

    `state` maps outputs to the inputs that they become. An input that `initial` leaves out starts
    as zeros. A step that fails leaves the state as it was. Streams are independent of each other.
    While a step is under way, another step or a reset raises, and `state` and copies are of the
    state before it.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Value],
        output_names: Sequence[str],
        prepare: Callable[[Feeds], Sequence[object]],
        state: Mapping[str, str],
        initial: Feeds | None = None,
        runtime_kernels: Registry = kernels,
    ) -> None:
        if not isinstance(state, Mapping):
            raise InputError(f"state maps outputs to the inputs that they become; it is {state!r}")
        by_name, initial = {value.name: value for value in inputs}, initial or {}
        _require_among(list(state), output_names, "state", "an output")
        _require_among(list(state.values()), list(by_name), "state", "an input")
        _require_among(list(initial), list(state.values()), "initial", "a state input")
        if len(set(state.values())) < len(state):
            raise InputError(f"state feeds one input from two outputs: {dict(state)}")
        self._initial = {
            name: copy.deepcopy(initial[name]) if name in initial else _zeros(by_name[name])
            for name in state.values()
        }
        fed_back = tuple((list(output_names).index(output), name) for output, name in state.items())
        rewrite = functools.partial(_keep_state, runtime_kernels, dict(fed_back))
        self._function = function.variant(("state", fed_back), rewrite, calls_too=False)
        self._input_names, self._prepare = list(by_name), prepare
        self._start_from(self._initial)

    def __call__(self, feeds: Feeds, run_options: RunControl | None = None) -> list[Any]:
        return self._call(feeds, run_options)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what the next step will be given, by input name."""
        # Another thread's step may end during a deep copy, but not during a shallow one.
        return copy.deepcopy(self._state.copy())

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._call.set_state(self._initial)

    def __copy__(self) -> Stream:
        """An independent stream that goes on from the same state."""
        twin = object.__new__(Stream)
        vars(twin).update(vars(self))
        twin._start_from(self._state)
        return twin

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def _start_from(self, state: Feeds) -> None:
        # A step writes to no array that anything else holds, so these can be shared.
        self._state = dict(state)
        with_state = functools.partial(_prepare_with_state, self._prepare, self._state)
        self._call = NamedCall(self._function, self._input_names, with_state, self._state, _busy)


def _busy() -> Error:
    return Error(
        "the stream is in the middle of a step, so it cannot be stepped or reset: "
        "give each thread a stream of its own, or hold a lock around its use"
    )


def _require_among(names: Sequence[str], known: Sequence[str], argument: str, kind: str) -> None:
    for name in names:
        if name not in known:
            listed = ", ".join(map(repr, known)) or "none"
            raise InputError(f"{argument} names {name!r}, which is not {kind}; those are {listed}")


def _zeros(value: Value) -> Array:
    dtype, shape = (value.declared.dtype, value.declared.shape) if value.declared else (None, None)
    sizes = [dim for dim in shape or () if isinstance(dim, int)]
    if dtype is None or dtype.hasobject or shape is None or len(sizes) < len(shape):
        raise InputError(f"the state {value.name!r} has no fixed shape, so initial must give it")
    return np.zeros(sizes, dtype)


def _prepare_with_state(
    prepare: Callable[[Feeds], Sequence[object]], state: Feeds, feeds: Feeds
) -> Sequence[object]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"a step takes a dict of feeds, not {type(feeds).__name__}")
    for name in state:
        if name in feeds:
            raise InputError(f"the input {name!r} is the stream's state, and cannot be fed")
    return prepare({**feeds, **state})


def _keep_state(
    registry: Registry, fed_back: Mapping[int, str], program: Program, externals: Externals
) -> Program:
    if not program.outputs:
        return program
    program = _with_state_buffers(program, fed_back)
    make = TaskMaker(registry, externals, "State")
    kept = [program.outputs[position] for position in fed_back]
    stores = make("assign", "keeps the state for the next step", kept, names=[*fed_back.values()])
    others = [output for at, output in enumerate(program.outputs) if at not in fed_back]
    return replace(program, tasks=[*program.tasks, *stores], outputs=tuple(others))


def _with_state_buffers(program: Program, positions: Iterable[int]) -> Program:
    """A copy of the Program, which computes those of its outputs in buffers of state."""
    outputs = (program.outputs[position] for position in positions)
    state = {
        x.buffer: Buffer(BufferKind.STATE, x.buffer.size) for x in outputs if isinstance(x, Tensor)
    }

    def moved(x: _Operand) -> _Operand:
        if isinstance(x, Tensor) and x.buffer in state:
            return replace(x, buffer=state[x.buffer])
        return x

    tasks = [
        replace(
            task, inputs=tuple(map(moved, task.inputs)), outputs=tuple(map(moved, task.outputs))
        )
        for task in program.tasks
    ]
    return replace(program, tasks=tasks, outputs=tuple(map(moved, program.outputs)))
