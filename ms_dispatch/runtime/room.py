"""Keeps a stream's caches in arrays with room for more positions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ms_dispatch.graph.atoms import Atom
from ms_dispatch.graph.dims import evaluate
from ms_dispatch.graph.elements import Array
from ms_dispatch.program import Program
from ms_dispatch.program.arena import ALIGNMENT
from ms_dispatch.runtime.caches import LENGTHS, POSITIONS, WHOLE, find_caches

#: A full cache gains a quarter, or at least so many positions.
_MIN_ROOM = 64
_Key = TypeVar("_Key")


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
    caches = {
        name: (_filled(x, length), x.shape[POSITIONS])
        for (name, x), length in zip(state.items(), state.get(LENGTHS, ()), strict=False)
        if length != WHOLE
    }
    return {**state, **_moved(caches)}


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
    result, lengths = dict(enumerate(given)), np.full(len(state_inputs), WHOLE, np.int64)
    full = {}
    for element, index in enumerate(state_inputs):
        held, was_cache = arguments[index], arguments[-1][element] != WHOLE
        if index in caches:
            needed = evaluate(caches[index].present.shape[POSITIONS], symbols)
            result[index], lengths[element] = held, given[index].shape[POSITIONS]
            if not was_cache or needed > held.shape[POSITIONS]:
                # With an odd capacity, heads start in different sets of the processor's caches.
                full[index] = given[index], (needed + max(needed // 4, _MIN_ROOM)) | 1
        elif was_cache:
            result[index] = given[index].copy()
    return [*(result | _moved(full)).values(), lengths]


def _filled(value: Any, length: int) -> Any:
    return value if length == WHOLE else value[:, :, :length]


def _moved(caches: Mapping[_Key, tuple[Array, int]]) -> dict[_Key, Array]:
    """Copies each cache into an array of the capacity beside it.

    They all lie in one allocation, for which NumPy asks for huge pages. Those are a third quicker
    to read through.
    """
    shapes = [(*x.shape[:POSITIONS], capacity, x.shape[3]) for x, capacity in caches.values()]
    sizes = [
        math.prod(shape) * x.itemsize for shape, (x, _) in zip(shapes, caches.values(), strict=True)
    ]
    memory = np.empty(sum(sizes) + ALIGNMENT * len(sizes), np.uint8)
    moved, start, address = {}, 0, memory.ctypes.data
    for (key, (x, _)), shape, size in zip(caches.items(), shapes, sizes, strict=True):
        start += -(address + start) % ALIGNMENT
        moved[key] = memory[start : start + size].view(x.dtype).reshape(shape)
        moved[key][:, :, : x.shape[POSITIONS]] = x
        start += size
    return moved


def _symbols(program: Program, arguments: Sequence[Array]) -> dict[Atom, int]:
    """What the executor will read for each of the Program's symbols."""
    values: dict[Atom, int] = {}
    for binding in program.bindings:
        array = arguments[binding.input]
        if binding.axis is not None:
            values[binding.symbol] = array.shape[binding.axis]
        elif binding.padding is not None:
            values[binding.symbol] = int(binding.padding.spans(array)[:, 1].sum())
        else:
            kind = "i" if array.dtype.kind == "i" or array.itemsize == 8 else "u"
            values[binding.symbol] = array.view(f"{kind}{array.itemsize}").item(
                binding.element or 0
            )
    return values
