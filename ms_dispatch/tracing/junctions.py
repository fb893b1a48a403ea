"""Where paths meet: after a branch, and at the head and the end of a loop.

What the paths leave in the slots that they change is taken apart into *cells*, which are the
outputs of an If or the carried values of a Loop, and is put together again from those.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.graph import Dim, Spec, Value, same
from ms_dispatch.graph.dims import MAX_DIM, bounds, structure
from ms_dispatch.tracing import lists
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.list_layouts import Layout
from ms_dispatch.tracing.memory import Stale
from ms_dispatch.tracing.objects import (
    ABSENT,
    UNREAD,
    Either,
    Fields,
    Function,
    ListObject,
    ListSlot,
    Mutable,
    Unusable,
    content_of,
    is_constant,
    like,
    options_of,
)
from ms_dispatch.tracing.refusals import Refusal
from ms_dispatch.tracing.scalars import MAX_INTEGER, within_limits
from ms_dispatch.tracing.sharing import Sharing, sharing_of
from ms_dispatch.tracing.sizes import Size, dim_of, size_of
from ms_dispatch.tracing.trace import BOOL, INT64, Scope, Slot, current
from ms_dispatch.tracing.tracer import Number, Tracer, broadcast, is_weak, lift, node, python_type

#: A slot, or a place inside what it holds.
Key = Hashable
#: What two objects must have in common to share their cells. Its first item names it.
Kind = tuple[Any, ...]


class Part(NamedTuple):
    """What one path has at one key, and the flag under which it has that, unless it always has."""

    flag: Value | None
    content: StandIn
    value: Value | None = None


@dataclass(eq=False)
class Cell:
    dtype: np.dtype[Any]
    #: None for a size that differs among the paths.
    dims: tuple[Dim | None, ...] = ()
    #: By path. One that has nothing here gives a filler.
    values: dict[int, Value] = field(default_factory=dict)
    #: For a Python int.
    limits: tuple[int, int] | None = None

    @property
    def signature(self) -> Hashable:
        return self.dtype, tuple(dim and structure(dim) for dim in self.dims), self.limits


class Junction:
    """The closed scopes `paths`, which all began in the present state. `born` is before them."""

    def __init__(self, born: int, paths: Sequence[Scope], is_loop: bool = False) -> None:
        self._born, self._paths, self._is_loop = born, paths, is_loop
        changed = (slot for path in paths for slot in path.changes if slot.born < born)
        self._slots = list(dict.fromkeys(changed))
        self._parts: dict[Key, dict[Kind, dict[int, Part]]] = {}
        self._containers: dict[tuple[int, int], tuple[Key, Kind]] = {}
        self.cells: dict[Hashable, Cell] = {}
        layouts = {slot: self._layout(slot) for slot in self._slots if isinstance(slot, ListSlot)}
        trace = current()
        for at, path in enumerate(paths):
            with trace.inside(path):
                for slot in self._slots:
                    if isinstance(slot, ListSlot):
                        self._visit(slot, _list_content(slot, *layouts[slot]), at)
                    else:
                        self._visit(slot, content_of(slot), at)
        for key, kinds in self._parts.items():
            self._add_cells(key, kinds)

    @property
    def signature(self) -> Hashable:
        """Equal for two junctions that give the same objects from the same cells."""
        kinds = {key: tuple(kinds) for key, kinds in self._parts.items()}
        cells = {name: cell.signature for name, cell in self.cells.items()}
        sharing = self._sharing(range(len(self._paths)))
        return frozenset(kinds.items()), frozenset(cells.items()), frozenset(sharing.items())

    @property
    def has_lists_of_many_lengths(self) -> bool:
        lengths = ({x[1] for x in kinds if x[0] == "list"} for kinds in self._parts.values())
        return any(len(each) > 1 for each in lengths)

    def pack(self, path: int) -> list[Value]:
        """What a path gives for each cell."""
        trace, values = current(), []
        with trace.inside(self._paths[path]):
            for cell in self.cells.values():
                value = cell.values.get(path)
                if value is None:
                    zero = lift(np.zeros((), cell.dtype))
                    value = broadcast(zero, [0 if dim is None else dim for dim in cell.dims]).value
                elif cell.limits and self._is_loop:
                    low, high = bounds(dim := trace.dim_in(value))
                    trace.has_speculated |= low < cell.limits[0] or high > cell.limits[1]
                    within_limits(dim, *cell.limits)
                values.append(value)
        return values

    def new_values(self, known: Mapping[tuple[Hashable, int], Dim] = {}) -> dict[Hashable, Value]:
        """A value for each cell, with symbols for the sizes that are not `known`, by axis."""
        trace, values = current(), {}
        for name, cell in self.cells.items():
            value = values[name] = trace.new_value(Spec(cell.dtype, ()))
            dims = [known.get((name, axis), dim) for axis, dim in enumerate(cell.dims)]
            trace.types[value].shape = tuple(
                trace.size_of_axis(value, axis) if dim is None else dim
                for axis, dim in enumerate(dims)
            )
        return values

    def unpack(self, values: Mapping[Hashable, Value], paths: Sequence[int] | None = None) -> None:
        """Fills the slots from the cells. `paths` are those that can have been taken."""
        self._taken = range(len(self._paths)) if paths is None else paths
        self._values, self._shared = values, self._sharing(self._taken)
        self._built: dict[tuple[Key, Kind], StandIn] = {}
        contents = [self._content(slot) for slot in self._slots]
        for (key, kind), sharing in self._shared.items():
            array = self._built.get((key, kind))
            if array is not None and sharing.twin is None:
                peers = [self._built[peer].memory for peer in sharing.peers if peer in self._built]
                array.memory.may_be([*sharing.older, *peers])
                array.has_repeats = sharing.has_repeats
                array.last_row = self._built.get(sharing.last_row) if sharing.last_row else None
                for cousin in (self._built[x].memory for x in sharing.cousins if x in self._built):
                    array.memory.cousins.add(cousin)
                    cousin.cousins.add(array.memory)
        for slot, content in zip(self._slots, contents, strict=True):
            current().write(slot, content)

    def _layout(self, slot: ListSlot) -> tuple[bool, Layout | None]:
        """Whether every path keeps the real list's items, and how to stack those of a list."""
        contents = [path.changes.get(slot, slot.content) for path in self._paths]
        keeps = all(parts and parts[0] is UNREAD for parts in contents)
        contents = [parts[1:] if keeps else lists.expanded(slot, parts) for parts in contents]
        if len(set(map(len, contents))) == 1 and not any(map(lists.has_stack, contents)):
            return keeps, None
        return keeps, lists.layout_of([part for parts in contents for part in parts])

    def _visit(self, key: Key, content: object, path: int) -> None:
        kinds = self._parts.setdefault(key, {})
        for flag, option in options_of(content):
            try:
                kind, value, children = self._examine(option, key, path)
            except Refusal as refusal:
                kind, value, children, option = ("unusable",), None, (), Unusable(refusal)
            if isinstance(option, Unusable) and path in kinds.get(kind, ()):
                # One is enough for any use of the whole to be refused.
                continue
            while path in kinds.get(kind, ()):
                kind = (*kind, "again")
            kinds.setdefault(kind, {})[path] = Part(flag, option, value)
            if isinstance(option, Mutable):
                self._containers.setdefault((path, id(option)), (key, kind))
            for at, child in enumerate(children):
                self._visit((key, kind, at), child, path)

    def _examine(
        self, x: StandIn, key: Key, path: int
    ) -> tuple[Kind, Value | None, Sequence[object]]:
        """An object's kind, its value if it has one, and else the objects in it."""
        if isinstance(x, Value | Stale):
            return ("data",), x if isinstance(x, Value) else None, ()
        if is_weak(x) and not (type(x) is int and abs(x) > MAX_INTEGER):
            return ("python", python_type(x)), lift(x).value, ()
        if isinstance(x, Tracer | np.number | np.bool_):
            x = lift(x)
            kind = ("scalar", x.dtype) if x.is_scalar else ("array", x.dtype, x.ndim)
            return kind, x.value, ()
        if isinstance(x, tuple):
            return ("tuple", type(x), len(x)), None, x
        if isinstance(x, lists.Stack):
            return ("stack", x.layout), None, x.arrays
        if isinstance(x, Unusable):
            return ("unusable",), None, ()
        if isinstance(x, str | bytes | range):
            return ("constant", x), None, ()
        if isinstance(x, Mutable | Function) and x.born > self._born:
            return self._examine_new(x, path)
        if isinstance(x, Mutable | Function) or is_constant(x) or getattr(x, "source", None):
            return ("constant", id(x)), None, ()
        return ("opaque", id(x) if self._is_on_entry(x, key) else None), None, ()

    def _is_on_entry(self, x: object, key: Key) -> bool:
        return isinstance(key, Slot) and x is current().scope.changes.get(key, key.content)

    def _examine_new(self, x: Mutable | Function, path: int) -> tuple[Kind, None, Sequence[object]]:
        if (path, id(x)) in self._containers:
            return ("alias", *self._containers[path, id(x)]), None, ()
        if isinstance(x, ListObject):
            parts = x.slot.content
            if parts and (lists.has_stack(parts) or current().stacks_lists):
                with contextlib.suppress(Refusal):
                    parts = (lists.stacked(parts),)
            return ("list", len(parts), x.cls, x.maxlen), None, parts
        if not isinstance(x, Fields):
            return ("opaque", None), None, ()
        items = {name: x.get(name) for name in x.written if x.get(name) is not ABSENT}
        return ("fields", type(x), x.cls, tuple(items)), None, list(items.values())

    def _add_cells(self, key: Key, kinds: Mapping[Kind, Mapping[int, Part]]) -> None:
        trace = current()
        for kind in list(kinds)[:-1]:
            flags = {at: part.flag or trace.constant(True) for at, part in kinds[kind].items()}
            self.cells[key, kind, "flag"] = Cell(BOOL, (), flags)
        for kind, parts in kinds.items():
            if kind[0] in ("data", "python", "scalar", "array") and self._varies(key, kind):
                self._add_value_cell(key, kind, parts)

    def _varies(self, key: Key, kind: Kind) -> bool:
        """A constant that shares a cell is read from it too, so that no run tells the two apart."""
        kinds, name = self._parts[key], _cell_name(key, kind)
        is_shared = any(other != kind and _cell_name(key, other) == name for other in kinds)
        return is_shared or not _is_fixed(kinds[kind])

    def _add_value_cell(self, key: Key, kind: Kind, parts: Mapping[int, Part]) -> None:
        trace = current()
        values = {at: part.value for at, part in parts.items() if part.value}
        if len(values) < len(parts):
            return
        specs = [trace.types[value] for value in values.values()]
        if kind[0] == "data":
            assert isinstance(key, Slot)
            dims: Any = trace.types[key.content].shape
        else:
            dims = tuple(map(_common_dim, zip(*(spec.shape for spec in specs), strict=True)))
        cell = self.cells.setdefault(_cell_name(key, kind), Cell(specs[0].dtype, dims))
        for at, value in values.items():
            if cell.values.setdefault(at, value) is not value:
                with trace.inside(self._paths[at]):
                    cell.values[at] = node("Where", parts[at].flag, value, cell.values[at]).value
        if kind[:2] == ("python", int):
            cell.limits = self._limits([dim_of(part.content) for part in parts.values()])
        if kind[0] == "array":
            identities = {at: _identity(part.content) for at, part in parts.items()}
            self.cells[key, kind, "identity"] = Cell(INT64, (), identities)

    def _limits(self, dims: Sequence[Dim]) -> tuple[int, int]:
        """In a loop they are wide at once, so that few passes settle them, and trips check them."""
        lows, highs = zip(*map(bounds, dims), strict=True)
        if not self._is_loop:
            return max(min(lows), -MAX_INTEGER), min(max(highs), MAX_INTEGER)
        is_small = current().speculates and max(-lows[0], highs[0]) <= 2 * MAX_DIM
        high = MAX_DIM if is_small else MAX_INTEGER
        return 0 if min(lows) >= 0 else -high, high

    def _sharing(self, paths: Sequence[int]) -> dict[tuple[Key, Kind], Sharing[tuple[Key, Kind]]]:
        arrays, certain = {}, set()
        for key, kinds in self._parts.items():
            for kind, parts in kinds.items():
                if kind[0] == "array" and not _is_fixed(parts):
                    arrays[key, kind] = {at: parts[at].content for at in paths if at in parts}
                    if all(part.flag is None for part in parts.values()):
                        certain.add((key, kind))
        return sharing_of(arrays, certain, self._born)

    def _content(self, key: Key) -> StandIn:
        trace, kinds = current(), self._parts[key]
        possible = [kind for kind, parts in kinds.items() if any(at in parts for at in self._taken)]
        if len(possible) == 1:
            return self._object(key, possible[0])
        *flagged, last = kinds
        flags = {kind: self._values[key, kind, "flag"] for kind in flagged}
        any_other = next(iter(flags.values()))
        for flag in itertools.islice(flags.values(), 1, None):
            any_other = node("Or", any_other, flag).value
        flags[last] = trace.negation(any_other)
        return Either(tuple((flags[kind], self._object(key, kind)) for kind in possible))

    def _object(self, key: Key, kind: Kind) -> StandIn:
        if (key, kind) not in self._built:
            self._built[key, kind] = self._build(key, kind)
        return self._built[key, kind]

    def _build(self, key: Key, kind: Kind) -> StandIn:
        trace, parts = current(), self._parts[key][kind]
        example = next(iter(parts.values())).content
        match kind:
            case ("alias", other, other_kind, *_):
                return self._object(other, other_kind)
            case ("opaque", None, *_):
                reason = f"a {_DESCRIPTIONS.get(type(example).__name__, 'function')}"
                return Unusable(Refusal(f"{reason} is chosen as it runs", trace.location))
            case ("constant" | "opaque" | "unusable", *_):
                return example
            case ("tuple", _, count, *_):
                return like(example, self._children(key, kind, count))
            case ("stack", layout, *_):
                return lists.Stack(layout, self._children(key, kind, len(example.arrays)))
            case ("list", count, cls, maxlen, *_):
                made = self._built[key, kind] = ListObject().made_like(cls, maxlen)
                made.slot.content = self._children(key, kind, count)
                return made
            case ("fields", holder, cls, names, *_):
                fields = self._built[key, kind] = holder(cls)
                for name, child in zip(names, self._children(key, kind, len(names)), strict=True):
                    fields.set(name, child)
                return fields
        if not self._varies(key, kind):
            return example
        if _cell_name(key, kind) not in self.cells:
            return next(part.content for part in parts.values() if part.value is None)
        value, cell = self._values[_cell_name(key, kind)], self.cells[_cell_name(key, kind)]
        if kind[0] == "array":
            return self._array(key, kind, value)
        if kind[0] == "python":
            if cell.limits:
                return size_of(trace.dim_in(value, *cell.limits))
            return Number(Tracer(value))
        return value if kind[0] == "data" else Tracer(value)

    def _children(self, key: Key, kind: Kind, count: int) -> tuple[StandIn, ...]:
        return tuple(self._content((key, kind, at)) for at in range(count))

    def _array(self, key: Key, kind: Kind, value: Value) -> StandIn:
        sharing = self._shared[key, kind]
        if sharing.twin is not None:
            return self._object(*sharing.twin)
        array = Tracer(value).as_array()
        array.strides = sharing.strides or array.strides
        array.identity, array.candidates = self._values[key, kind, "identity"], None
        if sharing.candidates is not None:
            array.candidates = {
                serial: sharing.older_arrays[serial] for serial in sharing.candidates
            }
        return array


_DESCRIPTIONS = {"Series": "iterator", "Generator": "generator", "Range": "range", "slice": "slice"}


def _list_content(slot: ListSlot, keeps: bool, layout: Layout | None) -> tuple[StandIn, ...]:
    parts = slot.content[1:] if keeps else lists.expanded(slot, slot.content)
    parts = parts if layout is None else (lists.stacked(parts, layout),)
    return (UNREAD, *parts) if keeps else parts


def _cell_name(key: Key, kind: Kind) -> Hashable:
    """Python's floats and NumPy's share a cell, so that what is computed from either is one."""
    if kind[0] in ("python", "scalar") and np.dtype(kind[1]).kind in "bfc":
        return key, np.dtype(kind[1])
    return key, kind


def _is_fixed(parts: Mapping[int, Part]) -> bool:
    """Whether every path has one and the same thing, which does not come from inside any."""
    first, *others = (part.content for part in parts.values())
    if is_constant(first):
        return all(type(x) is type(first) and repr(x) == repr(first) for x in others)
    if isinstance(first, Size):
        return bool(others) and all(isinstance(x, Size) and same(x.dim, first.dim) for x in others)
    return bool(others) and all(x is first for x in others)


def _common_dim(dims: Sequence[Dim]) -> Dim | None:
    is_older = len(dims) > 1 or current().guesses.is_seen(dims[0])
    return dims[0] if is_older and all(same(dim, dims[0]) for dim in dims) else None


def _identity(array: Tracer) -> Value:
    return array.identity or current().constant(array.serial, INT64)
