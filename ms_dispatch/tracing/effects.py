"""What follows a segment's run: making its result, and storing what the function assigned."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from ms_dispatch.graph import Expr, Value
from ms_dispatch.tracing import lists
from ms_dispatch.tracing._entry import make_tuple, numpy_scalar, python_scalar
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.list_layouts import Column, rows_ending_in
from ms_dispatch.tracing.memory import UNSURE_OF_RESULT, Memory
from ms_dispatch.tracing.objects import (
    ABSENT,
    UNREAD,
    DictObject,
    Either,
    Fields,
    Function,
    ListObject,
    Mutable,
    Partial,
    Range,
    Unusable,
    is_constant,
    options_of,
)
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.refusals import Refusal
from ms_dispatch.tracing.sizes import Symbolic
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Tracer, Window, lift, node
from ms_dispatch.tracing.views import read_only

#: A register, an output of the segment, or the result of a step, by its number among those.
Reference = tuple[Literal["register", "output", "step"], int]
Step = tuple[Callable[..., object], Sequence[Reference]]


class Effects:
    """The steps, given every array that outlives the call. `arrays` are those that it met."""

    def __init__(self, result: object, escaping: Sequence[Tracer]) -> None:
        self._shared_outputs: dict[Value, int] = {}
        self.output_values: list[Value] = []
        self.steps: list[Step] = []
        self.arrays: dict[int, Tracer] = {}
        self.written: set[Mutable] = set()
        self._escaping = escaping
        self._inputs = {each.value: each.source.register for each in outside().inputs}
        self._built: dict[int, tuple[object, Reference]] = {}
        self.result = self._build(result)
        stores: list[Step] = []
        for mutable in list(outside().mutables):
            found = self._stores_into(mutable)
            stores += found
            self.written.update([mutable] if found else [])
        self.steps += stores

    @classmethod
    def of(cls, result: object) -> Effects:
        """How an array is made depends on which others leave, so this repeats until all are met."""
        effects = cls(result, [])
        while len(effects.arrays) > len(effects._escaping):
            met = {id(x): x for x in (*effects._escaping, *effects.arrays.values())}
            effects = cls(result, list(met.values()))
        return effects

    def _stores_into(self, mutable: Mutable) -> list[Step]:
        assert mutable.source is not None
        holder: Reference = ("register", mutable.source.register)
        if isinstance(mutable, ListObject):
            parts = mutable.slot.content
            if mutable.keeps_its_items and len(parts) == 1:
                return []
            mutable.slot.blame()
            if mutable.keeps_its_items:
                return [(mutable.cls.extend, [holder, self._list(parts[1:])])]  # type: ignore[attr-defined]
            return [(_refill, [holder, self._list(parts)])]
        assert isinstance(mutable, Fields)
        stores: list[Step] = []
        for key in mutable.written:
            slot = mutable.slots[key]
            if slot.content is UNREAD:
                continue
            slot.blame()
            is_item = isinstance(mutable, DictObject)
            store: Any = operator.setitem if is_item else setattr
            if any(option is ABSENT for _, option in options_of(slot.content)):
                store = _put_item if is_item else _put_attribute
            stores.append((store, [holder, self._build(key), self._build(slot.content)]))
        return stores

    def _step(self, function: Callable[..., object], *arguments: Reference) -> Reference:
        self.steps.append((function, arguments))
        return "step", len(self.steps) - 1

    def _call(self, function: Callable[..., object], *arguments: object) -> Reference:
        return self._step(function, *map(self._build, arguments))

    def _output(self, value: Value, is_shared: bool = False) -> Reference:
        """An array of its own, unless it is only read."""
        if is_shared and value in self._shared_outputs:
            return "output", self._shared_outputs[value]
        self.output_values.append(value)
        if is_shared:
            self._shared_outputs[value] = len(self.output_values) - 1
        return "output", len(self.output_values) - 1

    def _build(self, x: StandIn) -> Reference:
        if id(x) not in self._built:
            self._built[id(x)] = (x, self._make(x))
        return self._built[id(x)][1]

    def _make(self, x: StandIn) -> Reference:
        if isinstance(x, tuple) and (source := outside().source_of(x)):
            return "register", source.register
        if is_constant(x):
            return _constant(x)
        if isinstance(x, Mutable | Function | Partial) and x.source is not None:
            return "register", x.source.register
        if isinstance(x, Tracer) and not x.is_scalar:
            self.arrays[id(x)] = x
            return self._array(x)
        if isinstance(x, Tracer | Symbolic | Expr | Value):
            return self._number(x)
        if type(x) is tuple:
            return self._call(make_tuple, *x)
        if isinstance(x, tuple):
            return self._step(tuple.__new__, _constant(type(x)), self._call(make_tuple, *x))
        if isinstance(x, slice | Range):
            return self._call(slice if isinstance(x, slice) else range, x.start, x.stop, x.step)
        if isinstance(x, Either):
            *flagged, (_, last) = x.options
            return self._call(_first_flagged, last, *(each for pair in flagged for each in pair))
        if isinstance(x, ListObject):
            items = self._list(x.slot.content)
            return items if x.cls is list else self._step(x.cls, items, _constant(x.maxlen))
        if isinstance(x, Fields):
            fields = {key: x.get(key) for key in x.written if x.get(key) is not ABSENT}
            if isinstance(x, DictObject):
                return self._call(_make_dict, tuple(fields), *fields.values())
            return self._call(_make_instance, x.cls, tuple(fields), *fields.values())
        if isinstance(x, Unusable):
            raise x.refusal
        reason = "a function or an iterator that is made here outlives the call"
        raise Refusal(reason, getattr(x, "location", current().location))

    def _number(self, x: StandIn) -> Reference:
        value = x if isinstance(x, Value) else lift(x).value
        convert = numpy_scalar if isinstance(x, Tracer) else python_scalar
        known = current().types[value].value
        if known is not None:
            return _constant(convert(known))
        return self._step(convert, self._output(value, is_shared=True))

    def _list(self, parts: Sequence[object]) -> Reference:
        if not lists.has_stack(parts):
            return self._call(_make_list, *parts)
        pieces = []
        for part in parts:
            if isinstance(part, lists.Stack):
                columns = map(self._column, part.arrays, part.layout.of_each_array())
                pieces.append(self._step(part.layout.items, *columns))
            else:
                pieces.append(self._call(_make_list, part))
        return self._step(_joined, *pieces)

    def _column(self, rows: Tracer, column: Column) -> Reference:
        """One of the arrays of a Stack. A last item that leaves by itself too stays one object."""
        if not column.is_c_ordered:
            column.strides.require_known()
        if column.types == (np.ndarray,) and rows.has_repeats:
            _refuse_doubt(rows.memory)
        if any(rows.last_row is x for x in self._escaping):
            return self._call(functools.partial(rows_ending_in, column), rows, rows.last_row)
        return self._build(rows)

    def _array(self, x: Tracer) -> Reference:
        memory = x.memory
        others = (y for y in self._escaping if x.last_row is not y and y.last_row is not x)
        leaving = {each.memory for each in others}
        doubtful = {other for other in memory.aliases if other.is_outside or other in leaving}
        for cousin in doubtful & memory.cousins:
            shared = memory.aliases & cousin.aliases
            doubtful = (doubtful - {cousin}) | (shared - memory.cousins)
        is_younger = any(other.slot.born < memory.slot.born for other in doubtful)
        is_alone = not any(other.memory is memory and other is not x for other in self._escaping)
        if x.window is not None:
            if memory.is_outside or doubtful or not is_alone or _is_read_only(x):
                return self._replayed(x.window)
            has_own_strides = not x.is_dense and _can_replay(x)
            return self._replayed(x.window) if has_own_strides else self._fresh(x)
        if memory.is_outside:
            return "register", self._inputs[memory.initial]  # type: ignore[index]
        has_own_strides = x.strides.steps is None or not x.strides.is_packed
        if x.derivation and (is_younger or has_own_strides) and memory.value is memory.initial:
            return self._replayed(x.derivation)
        if not is_younger:
            return self._fresh(x)
        older = {other for other in doubtful if other.slot.born < memory.slot.born}
        candidates = {at: c for at, c in (x.candidates or {}).items() if c.memory in older}
        are_all_known = older == {each.memory for each in candidates.values()}
        if x.identity is None or x.candidates is None or not are_all_known:
            _refuse_doubt(memory)
        choices = self._call(_make_dict, tuple(candidates), *candidates.values())
        return self._step(dict.get, choices, self._number(x.identity), self._fresh(x))

    def _fresh(self, x: Tracer) -> Reference:
        if x.is_c_ordered:
            return self._output(x.value)
        order = x.strides.slowest_first()
        turned = self._output(node("Transpose", x, perm=order).value)
        back = _constant(tuple(map(order.index, range(x.ndim))))
        return self._step(np.ndarray.transpose, turned, back)

    def _replayed(self, window: Window) -> Reference:
        if window.replay is None:
            refuse("a view of this kind outlives the call, beside the array that it is a view of")
        function, *arguments = window.replay
        return self._call(function, window.parent, *arguments)


def _can_replay(x: Tracer) -> bool:
    return x.window is None or (x.window.replay is not None and _can_replay(x.window.parent))


def _is_read_only(x: Tracer) -> bool:
    window = x.window
    return window is not None and (window.write is read_only or _is_read_only(window.parent))


def _refuse_doubt(memory: Memory) -> NoReturn:
    raise Refusal(UNSURE_OF_RESULT, memory.location)


def _constant(content: object) -> Reference:
    return "register", outside().guards.constant(content).register


def _first_flagged(otherwise: object, *pairs: object) -> object:
    for at in range(0, len(pairs), 2):
        if pairs[at]:
            return pairs[at + 1]
    return otherwise


def _make_list(*items: object) -> list[object]:
    return list(items)


def _refill(holder: Any, items: list[object]) -> None:
    holder.clear()
    holder.extend(items)


def _joined(*pieces: list[object]) -> list[object]:
    return [item for piece in pieces for item in piece]


def _make_dict(keys: tuple[Hashable, ...], *items: object) -> dict[Hashable, object]:
    return {key: item for key, item in zip(keys, items, strict=True) if item is not ABSENT}


def _make_instance(cls: Any, names: tuple[str, ...], *contents: object) -> object:
    made = cls.__new__(cls)
    store = setattr if isinstance(made, types.SimpleNamespace) else object.__setattr__
    for name, content in zip(names, contents, strict=True):
        if content is not ABSENT:
            store(made, name, content)
    return made


def _put_item(holder: dict[Hashable, object], key: Hashable, content: object) -> None:
    if content is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = content


def _put_attribute(holder: object, name: str, content: object) -> None:
    if content is not ABSENT:
        setattr(holder, name, content)
