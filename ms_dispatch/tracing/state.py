"""Finds the state of a function that is exported: what one call leaves for the next to read."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Expr, Spec, Value
from ms_dispatch.tracing import lists
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.list_layouts import type_of_leaf
from ms_dispatch.tracing.objects import (
    ABSENT,
    UNREAD,
    DictObject,
    Fields,
    ListObject,
    Mutable,
    Source,
    Unusable,
    is_constant,
    like,
    options_of,
)
from ms_dispatch.tracing.outside import Outside, number_like
from ms_dispatch.tracing.sizes import Symbolic
from ms_dispatch.tracing.trace import INT64, Slot, current, refuse
from ms_dispatch.tracing.tracer import Tracer, lift

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_OTHER_KIND = (
    "what it keeps here changes its kind or its size from one call to the next; if only the first "
    "call does that, make one before the export"
)


@dataclass
class Findings:
    """What earlier passes over the function have shown, by the paths of the places."""

    #: What each place that is assigned to starts with, in the type that calls leave there.
    starts: dict[Hashable, Any] = field(default_factory=dict)
    #: The lists whose items are assigned to.
    lists: set[Hashable] = field(default_factory=set)


def as_value(x: object) -> Value | None:
    """That of an array or a number."""
    if isinstance(x, Unusable):
        raise x.refusal
    options = [option for _, option in options_of(x)]
    if not all(isinstance(each, (Tracer, Symbolic, Expr, *_NUMBERS)) for each in options):
        return None
    if len(options) == 1:
        return lift(x).value
    return lists.one_scalar(x, np.result_type(*map(_dtype_of, options))).value


def _dtype_of(x: StandIn) -> np.dtype[Any]:
    return np.dtype(x.dtype if isinstance(x, Tracer | np.ndarray) else type_of_leaf(x))


class FrozenOutside(Outside):
    """Takes all that it finds for constant, but for the arguments and the state."""

    def __init__(self, history: History, findings: Findings) -> None:
        super().__init__(history)
        self._findings, self._has_learnt = findings, False
        #: What each input of the trace holds now.
        self.contents: dict[Value, Array] = {}
        self.arguments_read: list[Value] = []
        self._found: dict[Source, Any] = {}
        self._next: dict[Value, Value] = {}
        #: For each place that is given an array: the one that it had, and the one that it gets.
        self._rebound: list[tuple[Source, Tracer]] = []

    def parameters(self, example: tuple[object, ...]) -> list[StandIn]:
        return [*map(self._parameter, example)]

    def _parameter(self, real: Any) -> StandIn:
        if isinstance(real, tuple):
            return like(real, self.parameters(real))
        if type(real) is list:
            return ListObject(self.parameters(tuple(real)))
        if type(real) is dict:
            return DictObject.of({key: self._parameter(each) for key, each in real.items()})
        if not isinstance(real, (np.ndarray, *_NUMBERS)):
            return self.fixed(real)
        count = len(self.contents)
        found = self.fixed(real.copy()) if isinstance(real, np.ndarray) else self._variable(real)
        if len(self.contents) == count:
            refuse("an argument is no plain array of numbers")
        self.arguments_read.append([*self.contents][-1])
        return found

    def written_arguments(self) -> list[Value]:
        written = self._written_arrays()
        return [written[x] for x in self.arguments_read if x in written]

    def _written_arrays(self) -> dict[Value, Value]:
        contents = {x.value: x.array.memory.value for x in self.inputs if x.array is not None}
        return {before: after for before, after in contents.items() if before is not after}

    def _classify(self, source: Source, real: Any, is_argument: bool) -> StandIn:
        self._found[source] = real
        start = self._findings.starts.get(source.path)
        if start is None:
            is_number = type(real) in _NUMBERS or isinstance(real, np.number | np.bool_)
            return real if is_number else super()._classify(source, real, False)
        if isinstance(start, np.ndarray):
            return self._array(source, start)
        found = self._variable(start)
        self._found[source] = [*self.contents][-1]
        return found

    def _variable(self, real: Any) -> StandIn:
        trace, cls = current(), type(real)
        array = np.array(real, INT64 if cls is int else None)
        value = trace.new_value(Spec(array.dtype, ()))
        self.contents[value] = array

        def pin(axis: int | None) -> object:
            refuse("a number that changes from call to call decides the structure")

        trace.pins[value] = pin
        return number_like(real, value)

    def _array(self, source: Source, real: Array) -> Tracer:
        array = super()._array(source, real)
        self.contents[array.value] = real.copy()
        return array

    def _item(self, source: Source, real: Any, at: int) -> StandIn:
        """An item has one path, from whichever end it is counted."""
        return super()._item(source, real, at + len(real) if -len(real) <= at < 0 else at)

    def _list_parts(self, source: Source, real: list[Any]) -> tuple[StandIn, ...]:
        if source.path in self._findings.lists:
            return self._items(source, real)
        return super()._list_parts(source, real)

    def state(self) -> dict[Value, Value] | None:
        """Each input that is state, with its next value. None asks for another pass."""
        for mutable in list(self.mutables):
            assert mutable.source is not None
            if isinstance(mutable, Fields):
                for key in mutable.written:
                    self._follow_field(mutable, key, mutable.slots[key].content, mutable.slots[key])
            elif isinstance(mutable, ListObject) and not _is_untouched(mutable):
                mutable.slot.blame()
                self._follow(mutable.source, ListObject(lists.parts_of(mutable)))
        if self._has_learnt:
            return None
        self._refuse_sharing()
        written = self._written_arrays()
        return {x: written[x] for x in written if x not in self.arguments_read} | self._next

    def _follow_field(
        self, holder: Fields, key: Hashable, after: object, slot: Slot | None
    ) -> None:
        """What no call reads, the next one cannot tell from what it was."""
        assert holder.source is not None
        if after is UNREAD or not holder.slots[key].was_loaded:
            return
        if slot is not None:
            slot.blame()
        source = self.constants.get((holder.source.register, key))
        if source is not None:
            self._follow(source, after)
        elif after is not ABSENT:
            refuse(_OTHER_KIND)

    def _follow(self, source: Source, after: StandIn) -> None:
        """Notes that the next call finds `after` at that place."""
        before, real = self._read[source], self._found[source]
        if after is before:
            return
        if isinstance(after, Unusable):
            raise after.refusal
        if isinstance(real, (np.ndarray, Value, *_NUMBERS)):
            self._follow_numbers(source, before, after)
        elif isinstance(after, Mutable) and after.source is not None:
            refuse("it moves a list, a dict or an object from one place to another")
        elif isinstance(before, Fields) and type(after) is type(before) and after.cls is before.cls:
            for key in list(before.slots):
                self._follow_field(before, key, after.get(key), None)
        elif isinstance(before, tuple | ListObject) and type(after) is type(before):
            for place, item in self._places(source, real, after):
                self._follow(place, item)
        elif not (is_constant(before) and is_constant(after) and before == after):
            refuse(_OTHER_KIND)

    def _places(
        self, source: Source, real: Any, after: StandIn
    ) -> Iterator[tuple[Source, StandIn]]:
        """Where each item of a tuple, a list or a deque is found, and what is left there."""
        if isinstance(real, collections.deque):
            source = self.guards.find(Code.LISTED, source)
        if isinstance(after, ListObject):
            if source.path not in self._findings.lists:
                self._findings.lists.add(source.path)
                self._has_learnt = True
                return
            after = lists.parts_of(after)
        if len(after) == 1 and isinstance(after[0], lists.Stack) and after[0].length == len(real):
            after = [after[0].item(at) for at in range(len(real))]
        if len(after) != len(real) or lists.has_stack(after):
            refuse(_OTHER_KIND)
        self._items(source, real)
        for at, item in enumerate(after):
            yield self.guards.find(Code.INDEX, source, at), item

    def _follow_numbers(self, source: Source, before: StandIn, after: StandIn) -> None:
        starts, following = self._findings.starts, as_value(after) or refuse(_OTHER_KIND)
        start, spec = starts.get(source.path, self._found[source]), current().types[following]
        sizes = zip(spec.shape, np.shape(start), strict=False)
        if spec.ndim != np.ndim(start) or any(isinstance(n, int) and n != m for n, m in sizes):
            refuse(_OTHER_KIND)
        settled = _retyped(start, after, spec.dtype)
        is_alike = type(settled) is type(start) and _dtype_of(settled) == _dtype_of(start)
        if source.path not in starts or not is_alike:
            starts[source.path], self._has_learnt = settled, True
            return
        is_array = isinstance(start, np.ndarray)
        given = before.memory.initial if is_array else self._found[source]
        self._next[given] = lift(Tracer(following), self.contents[given].dtype).value
        if is_array and isinstance(after, Tracer):
            self._rebound.append((source, after))

    def _refuse_sharing(self) -> None:
        """Each piece of state gets memory of its own, so no write may show in a second."""
        written, own = self._written_arrays(), self.arguments_read
        arrays = {
            x.source: x.array for x in self.inputs if x.array is not None and x.value not in own
        }
        changed = {at for at, x in arrays.items() if x.memory.initial in written}
        reals = {at: real for at in arrays if isinstance(real := self._found.get(at), np.ndarray)}
        memories = {at: x.memory for at, x in arrays.items()}
        memories |= {at: after.memory for at, after in self._rebound}
        for first in changed:
            for second in arrays.keys() - {first}:
                are_read = first in reals and second in reals
                shared = are_read and np.shares_memory(reals[first], reals[second])
                if shared or memories[first] is memories[second]:
                    refuse(
                        "it writes to an array that shares its memory with another that it keeps"
                    )


def _retyped(start: Any, after: StandIn, dtype: np.dtype[Any]) -> Any:
    """`start` in the type of what takes its place, provided that this keeps its value."""
    if isinstance(start, np.ndarray):
        settled = start.astype(dtype)
    else:
        classes = [type_of_leaf(option) for _, option in options_of(after)]
        # Where calls may leave one of several types, NumPy's outlasts Python's.
        cls = max(classes, key=lambda x: (np.dtype(x).kind in "fc", issubclass(x, np.generic)))
        settled = np.array(start, dtype) if cls is np.ndarray else cls(start)
    kinds = np.asarray(start).dtype.kind + np.asarray(settled).dtype.kind
    is_narrower = "biufc".index(kinds[1]) < "biufc".index(kinds[0]) and kinds != "ui"
    if not isinstance(start, np.ndarray):
        return start if is_narrower else settled
    is_rounded = not np.array_equal(start, settled, equal_nan=True)
    return start.copy() if is_narrower or is_rounded else settled


def _is_untouched(items: ListObject) -> bool:
    return items.keeps_its_items and len(items.slot.content) == 1
