"""What the interpreter has in place of Python's objects.

Constants stand for themselves, and so do tuples and slices of these objects.
"""

from __future__ import annotations

import abc
import enum
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ms_dispatch import dispatch, storage
from ms_dispatch.graph import Dim, Value
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.definitions import Definition
from ms_dispatch.tracing.refusals import Location, Refusal
from ms_dispatch.tracing.trace import Slot, current, refuse, tick

#: Objects that cannot change, or that are known by their identity alone.
_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(frozenset, type, enum.Enum, types.ModuleType, np.generic, np.dtype, np.ufunc),
    *(np.finfo, np.iinfo, dispatch.Op, storage.Packed),
)


_ITEM_ACCESS = (
    *("__getitem__", "__iter__", "__reversed__", "__len__", "__bool__", "__contains__"),
    *("__getattr__", "__getattribute__", "__array__", "__array_ufunc__", "__array_function__"),
)


class Marker(enum.Enum):
    #: A variable that is not bound, or a key or an attribute that is missing.
    ABSENT = enum.auto()
    #: Whatever the real object holds there, which has not been needed yet.
    UNREAD = enum.auto()


ABSENT, UNREAD = Marker.ABSENT, Marker.UNREAD


@dataclass(frozen=True, eq=False)
class Unusable:
    """What a variable holds that cannot leave a branch or a loop. Reading it is refused."""

    refusal: Refusal


@dataclass(frozen=True, eq=False)
class Either:
    """One of several objects of different kinds: that whose flag is true in the run."""

    options: tuple[tuple[Value, StandIn], ...]


@dataclass(frozen=True)
class Source:
    """Where an outside object is found on each call."""

    register: int
    #: The same for every compilation of the function.
    path: Hashable


class Mutable(abc.ABC):
    """An object with an identity: one from outside, or one that the function makes."""

    def __init__(self, cls: type, source: Source | None = None) -> None:
        self.cls, self.source = cls, source
        self.born = 0 if source else tick()
        #: Whether it was spelled out as an item of a list, and has not been looked at since.
        self.is_unshared = False

    @abc.abstractmethod
    def contents(self) -> Sequence[StandIn]:
        """What one that the function has made holds now."""

    @abc.abstractmethod
    def copied(self) -> Mutable:
        """A shallow copy of one that the function has made."""


class Fields(Mutable):
    """Has a slot for each key or attribute. `load` reads one from the real object."""

    def __init__(
        self, cls: type, source: Source | None = None, load: Callable[[Any], object] | None = None
    ) -> None:
        super().__init__(cls, source)
        self.slots: dict[Any, Slot] = {}
        #: The keys that have been written to, in the order in which that first happened.
        self.written: dict[Any, None] = {}
        self._load = load

    def contents(self) -> Sequence[StandIn]:
        return [*map(self.get, self.written)]

    def copied(self) -> Fields:
        copy = type(self)(self.cls)
        for key in self.written:
            copy.set(key, self.get(key))
        return copy

    def slot(self, key: Hashable) -> Slot:
        if key not in self.slots:
            load = self._load and functools.partial(self._load, key)
            self.slots[key] = Slot(UNREAD if load else ABSENT, self.born, load)
        return self.slots[key]

    def get(self, key: Hashable) -> StandIn:
        return content_of(self.slot(key))

    def set(self, key: Hashable, content: object) -> None:
        self.written.setdefault(key)
        self.slot(key).assign(content)


class DictObject(Fields):
    """A dict. `load_keys` gives the keys that the real one has."""

    load_keys: Callable[[], Sequence[Hashable]] = tuple

    def __init__(
        self, cls: type, source: Source | None = None, load: Callable[[Any], object] | None = None
    ) -> None:
        super().__init__(cls, source, load)
        self.deleted = set[Hashable]()

    @classmethod
    def of(cls, items: Mapping[Any, object]) -> DictObject:
        made = cls(dict)
        for key, content in items.items():
            made.set(key, content)
        return made

    def set(self, key: Hashable, content: object) -> None:
        may_be_new = any(option is ABSENT for _, option in options_of(self.slot(key).content))
        if may_be_new and content is not ABSENT:
            self.require_never_deleted(key)
        super().set(key, content)

    def require_never_deleted(self, key: Hashable) -> None:
        """Such a key would move to the end, and the order of `written` is fixed."""
        if key in self.deleted:
            refuse("a key is put back into a dict that it was deleted from")

    def items(self) -> dict[Any, StandIn]:
        found = {key: self.get(key) for key in (*self.load_keys(), *self.written)}
        if any(option is ABSENT for each in found.values() for option in _doubtful(each)):
            refuse("only a run can tell which keys this dict has")
        return {key: content for key, content in found.items() if content is not ABSENT}


class Instance(Fields):
    """An object with attributes. `real` is the outside one, while its function is interpreted."""

    real: object = None


class ListObject(Mutable):
    """A list or a deque. Its slot holds a tuple of items, among which a Stack stands for many.

    An UNREAD at the front stands for all that the real list has.
    """

    def __init__(self, parts: Sequence[object] = (), source: Source | None = None) -> None:
        super().__init__(list, source)
        self.slot = ListSlot((UNREAD,) if source else tuple(parts), self.born)
        #: For a deque, how many items it keeps.
        self.maxlen: int | None = None
        #: Reads one item of the real list, and is indifferent to its length.
        self.load_item: Callable[[int], object] | None = None

    def contents(self) -> Sequence[StandIn]:
        return tuple(self.slot.content)

    def copied(self) -> ListObject:
        return ListObject(self.slot.content).made_like(self.cls, self.maxlen)

    def made_like(self, cls: type, maxlen: int | None) -> ListObject:
        self.cls, self.maxlen = cls, maxlen
        return self

    @property
    def keeps_its_items(self) -> bool:
        """Whether it is an outside list that has at most been appended to."""
        return bool(self.slot.content) and self.slot.content[0] is UNREAD


class ListSlot(Slot):
    """The slot of a list. `load` gives the real list's items."""

    __slots__ = ()


def _here() -> Location:
    return current().location


@dataclass(eq=False)
class Function:
    """A function that is written in Python."""

    name: str
    #: These are read only if it is called.
    definition: Callable[[], Definition]
    globals: Callable[[], DictObject]
    defaults: Callable[[], tuple[StandIn, ...]]
    keyword_defaults: Callable[[], Mapping[str, StandIn]]
    #: What keeps a variable that is not its own, and under which key. None for a global.
    free: Callable[[str], tuple[Fields, str] | None]
    source: Source | None = None
    #: For one from outside, the names of its module and of itself.
    home: tuple[str, str] | None = None
    born: int = field(default_factory=tick)
    location: Location = field(default_factory=_here)


@dataclass(frozen=True, eq=False)
class Partial:
    """A bound method, or what functools.partial gives."""

    function: StandIn
    arguments: tuple[StandIn, ...]
    keywords: Mapping[str, StandIn] = field(default_factory=dict)
    #: For one from outside, where it is.
    source: Source | None = None
    location: Location = field(default_factory=_here)


@dataclass(frozen=True, eq=False)
class Primitive:
    """A callable that the interpreter itself supplies, such as the `append` of one list."""

    run: Callable[..., Any]
    location: Location = field(default_factory=_here)


@dataclass(frozen=True, eq=False)
class Range:
    """A range with bounds that are not constant."""

    start: Dim
    stop: Dim
    #: Its sign is that of its hint, on every run.
    step: Dim


@dataclass(eq=False)
class Series:
    """What is iterated over: so many items, each of which can be had by its position."""

    length: Dim
    item: Callable[[Dim], StandIn]
    #: Whether its items are Python objects, so that a loop over it had better be unrolled.
    holds_objects: bool = False
    #: For an iterator, which can be gone through only once, a slot that tells whether it was.
    spent: Slot | None = None
    #: Refuses if what it draws on has changed its length.
    check: Callable[[], None] = lambda: None
    location: Location = field(default_factory=_here)


@dataclass(frozen=True, eq=False)
class Generator:
    """A lazy iterator. `run` calls its argument with each item, while that says to go on."""

    run: Callable[[Callable[[StandIn], Value | bool]], None]
    spent: Slot = field(default_factory=lambda: Slot(False, tick()))
    location: Location = field(default_factory=_here)


def content_of(slot: Slot) -> StandIn:
    return slot.loaded() if slot.content is UNREAD and slot.load else slot.content


def options_of(content: object) -> Sequence[tuple[Value | None, StandIn]]:
    """Each thing that it may be, with the flag for that, or with None if it is certain."""
    return content.options if isinstance(content, Either) else [(None, content)]


def _doubtful(content: object) -> list[object]:
    return [option for _, option in content.options] if isinstance(content, Either) else []


def is_constant(content: object) -> bool:
    if isinstance(content, tuple):
        return all(map(is_constant, content))
    if isinstance(content, slice):
        return is_constant((content.start, content.stop, content.step))
    return isinstance(content, _CONSTANTS) or is_library_function(content)


def is_library_function(content: object) -> bool:
    """Whether it is a function that is never inlined: a built-in one, or one of NumPy's."""
    if isinstance(content, types.BuiltinFunctionType):
        return isinstance(content.__self__, types.ModuleType | np.ufunc | type | None)
    if isinstance(content, types.FunctionType):
        return content.__globals__.get("__name__", "").partition(".")[0] == "numpy"
    return type(content) is type(np.sum)


def is_named_tuple(cls: type) -> bool:
    """Whether it is one that gives its items as a tuple does. It may have operators of its own."""
    members = vars(cls).keys()
    return cls.__bases__ == (tuple,) and "_fields" in members and members.isdisjoint(_ITEM_ACCESS)


def like(model: tuple[StandIn, ...], items: Sequence[object]) -> tuple[StandIn, ...]:
    """A tuple of the model's type, which may be a named one."""
    return tuple.__new__(type(model), items)
