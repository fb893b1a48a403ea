"""Runs a model step by step, feeding some of its outputs back in."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.dispatch import Registry
from ms_dispatch.errors import Error, InputError
from ms_dispatch.graph import Value
from ms_dispatch.graph.elements import Array
from ms_dispatch.graph.metadata import may_be_cache
from ms_dispatch.native._native import NamedCall, RunControl
from ms_dispatch.program import Buffer, BufferKind, Operand, Program, Tensor
from ms_dispatch.runtime import room
from ms_dispatch.runtime.builtin import kernels
from ms_dispatch.runtime.caches import LENGTHS, find_caches, grown_in_stream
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
    state before it. A decoder's cache grows in place where it can.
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
        self._initial: dict[str, Any] = {
            name: copy.deepcopy(initial[name]) if name in initial else _zeros(by_name[name])
            for name in state.values()
        }
        fed_back = tuple((list(output_names).index(output), name) for output, name in state.items())
        rewrite = functools.partial(_keep_state, runtime_kernels, dict(fed_back))
        self._input_names, self._prepare = list(by_name), prepare
        self._make_room: Callable[[Sequence[object]], Sequence[object]] | None = None
        declared = (by_name[name].declared for name in state.values())
        if not any(each and may_be_cache(each.shape) for each in declared):
            self._function = function.variant(("state", fed_back), rewrite, calls_too=False)
        else:
            places = {output: self._input_names.index(name) for output, name in fed_back}
            original = functools.partial(room.model_arguments, list(places.values()))
            first = functools.partial(_grow_caches, runtime_kernels, dict(fed_back), places)
            self._function = function.adapted(("state", fed_back), original, first, rewrite)
            self._make_room = functools.partial(_with_room, function, self._function, places)
            self._input_names.append(LENGTHS)
            self._initial = room.as_given(self._initial)
        self._start_from(self._initial)

    def __call__(self, feeds: Feeds, run_options: RunControl | None = None) -> list[Any]:
        return self._call(feeds, run_options)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of what the next step will be given, by input name."""
        # Another thread's step may end during a deep copy, but not during a shallow one.
        return copy.deepcopy(room.committed(self._state.copy()))

    def reset(self) -> None:
        """Goes back to the initial state."""
        self._call.set_state(self._initial)

    def __copy__(self) -> Stream:
        """An independent stream that goes on from the same state."""
        twin = object.__new__(Stream)
        vars(twin).update(vars(self))
        twin._start_from(room.branched(self._state.copy()))
        return twin

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def _start_from(self, state: Feeds) -> None:
        # A step writes only to caches that were given room, so the other arrays can be shared.
        self._state = dict(state)
        with_state = functools.partial(_prepare_with_state, self._prepare, self._state)
        if self._make_room is not None:
            parts = with_state, self._make_room, self._input_names, self._state
            with_state = functools.partial(_prepare_with_room, *parts)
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
    return prepare({**feeds, **{name: x for name, x in state.items() if name != LENGTHS}})


def _prepare_with_room(
    prepare: Callable[[Feeds], Sequence[object]],
    make_room: Callable[[Sequence[object]], Sequence[object]],
    names: Sequence[str],
    state: dict[str, object],
    feeds: Feeds,
) -> Sequence[object]:
    arguments = make_room([*prepare(feeds), state[LENGTHS]])
    # The state is the same as before, in other arrays. One update shows readers all or none.
    state.update({name: x for name, x in zip(names, arguments, strict=True) if name in state})
    return arguments


def _with_room(
    model: Function, step: Function, places: Mapping[int, int], arguments: Sequence[object]
) -> Sequence[object]:
    if step.serves(arguments):
        return arguments
    program = model.program_for(room.model_arguments(list(places.values()), arguments))
    return room.with_room(program, places, arguments)


def _grow_caches(
    registry: Registry,
    fed_back: Mapping[int, str],
    places: Mapping[int, int],
    program: Program,
    externals: Externals,
) -> Program:
    caches, make = find_caches(program, places), TaskMaker(registry, externals, "State")
    program, commit = grown_in_stream(program, caches, list(places.values()), make)
    program = _keep_state(registry, fed_back, program, externals, {x.output for x in caches})
    return replace(program, tasks=[*program.tasks, *commit])


def _keep_state(
    registry: Registry,
    fed_back: Mapping[int, str],
    program: Program,
    externals: Externals,
    grown: Collection[int] = (),
) -> Program:
    """Stores the outputs that are state, but for those that have `grown` in place."""
    if not program.outputs:
        return program
    stored = {position: name for position, name in fed_back.items() if position not in grown}
    program = _with_state_buffers(program, stored)
    make = TaskMaker(registry, externals, "State")
    kept = [program.outputs[position] for position in stored]
    stores = make("assign", "keeps the state for the next step", kept, names=[*stored.values()])
    others = [output for at, output in enumerate(program.outputs) if at not in fed_back]
    return replace(program, tasks=[*program.tasks, *stores], outputs=tuple(others))


def _with_state_buffers(program: Program, positions: Iterable[int]) -> Program:
    """A copy of the Program, which computes those of its outputs in buffers of state."""
    outputs = (program.outputs[position] for position in positions)
    state = {
        x.buffer: Buffer(BufferKind.STATE, x.buffer.size) for x in outputs if isinstance(x, Tensor)
    }
    if not state:
        return program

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
