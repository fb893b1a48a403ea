"""Keeps a stream's caches in arrays with room for more positions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.graph.atoms import Atom
from ms_dispatch.graph.dims import evaluate
from ms_dispatch.graph.elements import Array
from ms_dispatch.program import Program
from ms_dispatch.program.arena import ALIGNMENT
from ms_dispatch.runtime.caches import LENGTHS, POSITIONS, WHOLE, find_caches

#: Room costs no memory until it is written.
_MIN_CAPACITY = 256
#: Added to a capacity, so that heads do not start in the same sets of the processor's caches.
_SKEW = 5


def as_given(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of plain values, as a stream that may have caches holds it."""
    return {**state, LENGTHS: np.full(len(state), WHOLE, np.int64)}


def committed(state: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `as_given` and `with_room`. A cache becomes a view of its array."""
    if LENGTHS not in state:
        return dict(state)
    names = [name for name in state if name != LENGTHS]
    return {name: _filled(state[name], n) for name, n in zip(names, state[LENGTHS], strict=True)}


def branched(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state, with copies of the arrays that steps write to."""
    branch = dict(state)
    for (name, x), length in zip(state.items(), state.get(LENGTHS, ()), strict=False):
        if length != WHOLE:
            branch[name] = _in_room(_filled(x, length), x.shape[POSITIONS])
    return branch


def model_arguments(state_inputs: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    """The arguments of a step, of which LENGTHS is the last, as the model knows them."""
    *given, lengths = arguments
    for index, length in zip(state_inputs, lengths, strict=True):
        given[index] = _filled(given[index], length)
    return given


def with_room(program: Program, fed_back: Mapping[int, int], arguments: Sequence[Any]) -> list[Any]:
    """The arguments of a step, in which each cache of its Program has room for what it adds."""
    state_inputs = list(fed_back.values())
    given = model_arguments(state_inputs, arguments)
    symbols = _symbols(program, given)
    caches = {cache.input: cache for cache in find_caches(program, fed_back)}
    result, lengths = list(given), np.full(len(state_inputs), WHOLE, np.int64)
    for element, index in enumerate(state_inputs):
        held, was_cache = arguments[index], arguments[-1][element] != WHOLE
        if index in caches:
            needed = evaluate(caches[index].present.shape[POSITIONS], symbols)
            has_room = was_cache and needed <= held.shape[POSITIONS]
            capacity = max(2 * needed, _MIN_CAPACITY) + _SKEW
            result[index] = held if has_room else _in_room(given[index], capacity)
            lengths[element] = given[index].shape[POSITIONS]
        elif was_cache:
            result[index] = given[index].copy()
    return [*result, lengths]


def _filled(value: Any, length: int) -> Any:
    return value if length == WHOLE else value[:, :, :length]


def _in_room(cache: Array, capacity: int) -> Array:
    batch, heads, length, width = cache.shape
    shape = batch, heads, capacity, width
    size = math.prod(shape) * cache.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    room = memory[start : start + size].view(cache.dtype).reshape(shape)
    room[:, :, :length] = cache
    return room


def _symbols(program: Program, arguments: Sequence[Array]) -> dict[Atom, int]:
    """What the executor will read for each of the Program's symbols."""
    values: dict[Atom, int] = {}
    for binding in program.bindings:
        array = arguments[binding.input]
        if binding.axis is not None:
            values[binding.symbol] = array.shape[binding.axis]
        else:
            kind = "i" if array.dtype.kind == "i" or array.itemsize == 8 else "u"
            values[binding.symbol] = array.view(f"{kind}{array.itemsize}").item(
                binding.element or 0
            )
    return values
