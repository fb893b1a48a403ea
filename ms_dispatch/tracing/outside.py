"""Reads what the function finds outside itself, each thing as an input or under a guard."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import sys
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ms_dispatch.dispatch.registry import is_ours
from ms_dispatch.fusion.registry import builders
from ms_dispatch.graph import Array, Dim, Spec, Value
from ms_dispatch.graph.dims import MAX_DIM
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.tracing import lists
from ms_dispatch.tracing._entry import Code, Entry, Order, order_of, stride_ranks
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.definitions import definition_of
from ms_dispatch.tracing.guards import Guards
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.memory import Memory
from ms_dispatch.tracing.objects import (
    ABSENT,
    DictObject,
    Fields,
    Function,
    Instance,
    ListObject,
    Mutable,
    Partial,
    Source,
    is_constant,
    is_named_tuple,
    like,
)
from ms_dispatch.tracing.scalars import MAX_INTEGER
from ms_dispatch.tracing.sizes import Size, size_of
from ms_dispatch.tracing.strides import Strides
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import Number, Tracer

#: A longer list or tuple is not read item by item.
MAX_ITEMS = 1024
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_FLOATS, _INTEGERS = (float, np.float64), (int, np.int64)
#: A list of more numbers than this is read as one vector.
_FEW_NUMBERS = 32
_BY_VALUE = (str, bytes, range, frozenset)
#: The flag of a class whose attributes cannot be set.
_IMMUTABLE_TYPE = 1 << 8
_active: contextvars.ContextVar[Outside] = contextvars.ContextVar("outside")


@dataclass(eq=False)
class Input:
    """An array or a number that each call hands to the segment."""

    source: Source
    value: Value
    #: For an array: its tracer, and the numbers of its guard.
    array: Tracer | None = None
    form: list[int] | None = None


class Outside:
    """Looks at real objects, and never runs or changes them."""

    def __init__(self, history: History) -> None:
        self.history, self.guards = history, Guards()
        self.inputs: list[Input] = []
        self.mutables: list[Mutable] = []
        #: The numbers that were taken for constants, by the slot that they were read for.
        self.constants: dict[tuple[int, Hashable], Source] = {}
        self._known: dict[int, tuple[object, Source, StandIn]] = {}
        self._read: dict[Source, StandIn] = {}
        self._watched: set[tuple[type, str]] = set()
        self._with_open_sizes: set[int] = set()
        self._sizes: dict[Hashable, tuple[Dim, Source, int]] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            # This object lies in cycles, which would keep the call's arrays until a collection.
            self._known.clear()

    def arguments(
        self, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> tuple[list[StandIn], dict[str, StandIn]]:
        guards = self.guards
        guards.check(Code.LENGTH, guards.ARGUMENTS, numbers=[len(arguments)])
        guards.check(Code.KEYS, guards.KEYWORDS, tuple(keywords))
        if not all(map(is_ours, builders.handles("cpu", True))):
            # A user's builder for sizes that vary would not be asked about constant ones.
            self._with_open_sizes = {*map(id, (*arguments, *keywords.values()))}
        return [
            self.read(guards.find(Code.INDEX, guards.ARGUMENTS, at), argument, is_argument=True)
            for at, argument in enumerate(arguments)
        ], {
            name: self.read(guards.find(Code.ITEM, guards.KEYWORDS, name), each, is_argument=True)
            for name, each in keywords.items()
        }

    def fixed(self, real: object) -> StandIn:
        """An object that is the same on every call, though what it holds may not be."""
        return self.read(self.guards.constant(real), real)

    def class_attribute(self, cls: type, name: str) -> StandIn:
        source = self.guards.find(Code.CLASS_ATTRIBUTE, self.guards.constant(cls), name)
        return self.read(source, getattr(cls, name))

    def watch_member(self, cls: type, name: str) -> None:
        """Guards the type of what a class holds under that name, or that it holds nothing."""
        if not cls.__flags__ & _IMMUTABLE_TYPE and (cls, name) not in self._watched:
            self._watched.add((cls, name))
            kinds = (type(vars(base)[name]) for base in cls.__mro__ if name in vars(base))
            kind = self.guards.constant(next(kinds, None))
            self.guards.check(Code.MEMBER, self.guards.constant(cls), sys.intern(name), kind)

    def read(self, source: Source, real: object, is_argument: bool = False) -> StandIn:
        """What stands for the object that is found there."""
        if source not in self._read:
            self._read[source] = self._classify(source, real, is_argument)
        return self._read[source]

    def source_of(self, stand_in: object) -> Source | None:
        """Where the object is from that this stands for, if it has an identity."""
        return next((source for _, source, each in self._known.values() if each is stand_in), None)

    def stands_for(self, stand_in: object, real: object) -> bool:
        return id(real) in self._known and self._known[id(real)][2] is stand_in

    def _classify(self, source: Source, real: Any, is_argument: bool) -> StandIn:
        cls = type(real)
        if cls in (int, float, complex) or (issubclass(cls, np.generic) and _is_plain(real.dtype)):
            return self._number(source, real, is_argument)
        if cls in _BY_VALUE or (cls is slice and _has_plain_bounds(real)):
            self.guards.check(Code.EQUAL, source, real)
            return real
        if not issubclass(cls, tuple | slice) and is_constant(real) and not _may_change(real):
            self.guards.check(Code.IS, source, real)
            return real
        if cls is types.MethodType:
            function = self.read(self.guards.find(Code.METHOD_FUNCTION, source), real.__func__)
            receiver = self.read(self.guards.find(Code.METHOD_SELF, source), real.__self__)
            return Partial(function, (receiver,), {}, source)
        if id(real) in self._known:
            _, first, stand_in = self._known[id(real)]
            if not issubclass(cls, tuple):
                self.guards.check(Code.SAME, source, other=first)
                return stand_in
        stand_in = self._object(source, real)
        self._known[id(real)] = (real, source, stand_in)
        if isinstance(stand_in, Mutable):
            self.mutables.append(stand_in)
        return stand_in

    def _object(self, source: Source, real: Any) -> StandIn:
        cls, guards = type(real), self.guards
        if cls is np.ndarray and _is_plain(real.dtype) and max(real.shape, default=0) <= MAX_DIM:
            return self._array(source, real)
        if cls is types.FunctionType:
            return self._function(source, real)
        guards.check(Code.TYPE, source, cls)
        if cls is np.ndarray:
            guards.check(Code.DTYPE, source, real.dtype)
        elif (cls is tuple or is_named_tuple(cls)) and len(real) <= MAX_ITEMS:
            return self._tuple(source, real)
        elif cls is list:
            return self._list(source, real)
        elif cls is collections.deque:
            guards.check(Code.EQUAL, guards.find(Code.ATTRIBUTE, source, "maxlen"), real.maxlen)
            made = ListObject(source=source).made_like(cls, real.maxlen)
            made.slot.load = lambda: self._list_parts(guards.find(Code.LISTED, source), list(real))
            return made
        elif cls in _DICTS:
            return self._dict(source, real)
        elif isinstance(real, Entry):
            guards.check(Code.IS, source, real)
            return Partial(self.fixed(real._function), (), {}, source)
        elif cls is staticmethod:
            return Partial(self._attribute(source, real, "__func__"), (), {}, source)
        elif cls is functools.partial:
            function, given, named = (
                self._attribute(source, real, name) for name in ("func", "args", "keywords")
            )
            return Partial(function, given, named.items(), source)
        instance = Instance(cls, source, lambda name: self._field(instance, name))
        instance.real = real
        return instance

    def _number(self, source: Source, real: Any, is_argument: bool) -> StandIn:
        trace, cls = current(), type(real)
        is_variable = self.history.is_variable(source.path, real) or is_argument
        if not is_variable or (cls is int and abs(real) > MAX_INTEGER):
            self.guards.check(Code.EQUAL, source, real)
            return real
        value = trace.new_value(Spec(INT64 if cls is int else np.dtype(cls), ()))
        self.inputs.append(Input(source, value))

        @functools.cache
        def pin(axis: None) -> object:
            self._pin(source.path, repr(real), "a number that keeps changing decides the structure")
            self.guards.check(Code.EQUAL, source, real)
            return real

        trace.pins[value] = pin
        if cls is int:
            is_signed = self.history.has_changed((source.path, "sign"), real < 0) or real < 0
            high = MAX_DIM if abs(real) <= MAX_DIM else MAX_INTEGER
            low = -high if is_signed else 0
            self.guards.check(Code.BETWEEN, source, numbers=(low, high))
            return number_like(real, value, low, high)
        self.guards.check(Code.TYPE, source, cls)
        return number_like(real, value)

    def _array(self, source: Source, real: Array) -> Tracer:
        trace = current()
        value = trace.new_value(Spec(real.dtype, real.shape))
        order, ranks = order_of(real), stride_ranks(real)
        is_in_c_order = order in (Order.C_DENSE, Order.C_STRIDED)
        form = [order, False, real.ndim, *real.shape, *ranks]
        self.guards.check(Code.ARRAY, source, real.dtype, numbers=form)
        dims: list[Dim] = list(real.shape)
        for axis, size in enumerate(real.shape):
            path = (source.path, real.ndim, axis)
            is_open = self.history.has_changed(path, size) or id(real) in self._with_open_sizes
            # In any other order, the guard on the strides tells which sizes are 1.
            if is_open and (is_in_c_order or size > 1):
                form[3 + axis], dims[axis] = -1, self._size(source, value, axis, size, path)
        trace.types[value].shape = tuple(dims)

        def pin(axis: Any, shape: tuple[int, ...] = real.shape) -> None:
            reason = "a size that keeps changing decides the structure"
            self._pin((source.path, axis), shape[axis], reason)
            form[3 + axis] = shape[axis]

        trace.pins[value] = pin
        array = Tracer(value, Memory(value, is_outside=True))
        array.serial = -array.serial
        if is_in_c_order:
            array.strides = replace(array.strides, is_packed=order is Order.C_DENSE)
        elif order is Order.OVERLAPPING:
            array.strides = Strides(ranks)
        else:
            array.strides = Strides.ranked(ranks, is_packed=order is Order.PERMUTED_DENSE)
        self.inputs.append(Input(source, value, array, form))
        self._known[id(real)] = (real, source, array)
        return array

    def _pin(self, path: Hashable, content: Hashable, complaint: str) -> None:
        if not self.history.may_pin(path, content):
            refuse(complaint)

    def _size(self, source: Source, value: Value, axis: int, size: int, path: Hashable) -> Dim:
        """Axes whose sizes have always changed together share a symbol."""
        record = self.history.record(path)
        if record not in self._sizes:
            self._sizes[record] = (current().size_of_axis(value, axis, size), source, axis)
        dim, first, first_axis = self._sizes[record]
        if (first, first_axis) != (source, axis):
            self.guards.check(Code.SAME_SIZE, source, other=first, numbers=(axis, first_axis))
        return dim

    def _tuple(self, source: Source, real: tuple[Any, ...]) -> StandIn:
        """The very same tuple of constants needs no check of its items."""
        if not all(type(item) in (int, float, str) for item in real):
            return like(real, self._items(source, real))
        steps, skipped = self.guards.steps, [0]
        self.guards.check(Code.SKIP, source, real, numbers=skipped)
        first, items = len(steps), self._items(source, real)
        if all(item is constant for item, constant in zip(items, real, strict=True)):
            skipped[0] = len(steps) - first
        return like(real, items)

    def _items(self, source: Source, real: Any) -> tuple[StandIn, ...]:
        if len(real) > MAX_ITEMS:
            refuse(f"it reads a list of more than {MAX_ITEMS} items")
        self.guards.check(Code.LENGTH, source, numbers=[len(real)])
        return tuple(self._item(source, real, at) for at in range(len(real)))

    def _item(self, source: Source, real: Any, at: int) -> StandIn:
        if not -len(real) <= at < len(real):
            self.guards.check(Code.LENGTH, source, numbers=[len(real)])
            raise IndexError("list index out of range")
        return self.read(self.guards.find(Code.INDEX, source, at), real[at])

    def _list(self, source: Source, real: list[object]) -> ListObject:
        made = ListObject(source=source)
        made.slot.load = functools.partial(self._list_parts, source, real)
        made.load_item = functools.partial(self._item, source, real)
        return made

    def _list_parts(self, source: Source, real: list[Any]) -> tuple[StandIn, ...]:
        """Numbers of one type are read as a vector, if they are many or their count changes."""
        path, classes = (source.path, "length"), set(map(type, real))
        is_open = self.history.has_changed(path, len(real)) or len(real) > _FEW_NUMBERS
        cls = classes.pop() if is_open and len(classes) == 1 else object
        if cls in _FLOATS or (cls in _INTEGERS and max(map(abs, map(int, real))) <= MAX_INTEGER):
            rows = self._array(self.guards.find(Code.NUMBERS, source, cls), np.array(real))
            return (lists.stack_of(rows, cls),)
        self._pin(path, len(real), "it reads a list whose length keeps changing")
        return self._items(source, real)

    def _dict(self, source: Source, real: dict[Hashable, object]) -> DictObject:
        def load(key: Hashable) -> object:
            if key not in real:
                self.guards.check(Code.NO_ITEM, source, key)
                return ABSENT
            found = self.constants[source.register, key] = self.guards.find(Code.ITEM, source, key)
            return self.read(found, real[key])

        @functools.cache
        def load_keys() -> tuple[Hashable, ...]:
            if len(real) > MAX_ITEMS or not is_constant(tuple(real)):
                refuse("it goes through a large dict, or one whose keys are not plain constants")
            self.guards.check(Code.KEYS, source, tuple(real))
            return tuple(real)

        made = DictObject(type(real), source, load)
        made.load_keys = load_keys
        return made

    def _attribute(self, source: Source, real: object, name: str) -> StandIn:
        return self.read(self.guards.find(Code.ATTRIBUTE, source, name), getattr(real, name))

    def _field(self, instance: Instance, name: str) -> StandIn:
        """Only for names that no code of the user's stands behind."""
        source = instance.source
        assert source is not None
        try:
            real = object.__getattribute__(instance.real, name)
        except ValueError:
            refuse("it reads a variable of an enclosing function that is not bound yet")
        except AttributeError:
            self.guards.check(Code.NO_ATTRIBUTE, source, name)
            return ABSENT
        found = self.guards.find(Code.ATTRIBUTE, source, name)
        self.constants[source.register, name] = found
        return self.read(found, real)

    def _function(self, source: Source, real: types.FunctionType) -> Function:
        guards, code = self.guards, real.__code__
        guards.check(Code.FUNCTION, source, code, guards.constant(real.__globals__))

        def free(name: str) -> tuple[Fields, str] | None:
            if name not in code.co_freevars:
                return None
            cells = guards.find(Code.ATTRIBUTE, source, "__closure__")
            cell = self._item(cells, real.__closure__, code.co_freevars.index(name))
            return cell, "cell_contents"

        def keyword_defaults() -> dict[str, StandIn]:
            found = self._attribute(source, real, "__kwdefaults__")
            return found.items() if found else {}

        return Function(
            real.__qualname__,
            functools.partial(definition_of, real),
            functools.partial(self.fixed, real.__globals__),
            lambda: self._attribute(source, real, "__defaults__") or (),
            keyword_defaults,
            free,
            source,
            (real.__module__, real.__qualname__),
            born=0,
        )


def number_like(
    example: Any, value: Value, low: int = -MAX_INTEGER, high: int = MAX_INTEGER
) -> Size | Number | Tracer:
    """The scalar `value` as a number of the example's type. The bounds are for a Python int."""
    trace = current()
    if type(example) is int:
        return size_of(trace.dim_in(value, low, high, example))
    if isinstance(example, np.int64):
        trace.dim_in(value, example=int(example))
    return Tracer(value) if isinstance(example, np.generic) else Number(Tracer(value))


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and is_numeric(dtype)


def _may_change(constant: object) -> bool:
    """A subclass's instance can have attributes, and a structured scalar is a view of an array."""
    if isinstance(constant, enum.Enum):
        return _has_own_operators(type(constant))
    is_subclass = isinstance(constant, (int, float, complex, *_BY_VALUE))
    is_known = isinstance(constant, bool | np.generic)
    return isinstance(constant, np.void) or (is_subclass and not is_known)


def _has_own_operators(cls: type[enum.Enum]) -> bool:
    """Whether a user's code may run when a member is tested, compared or computed with."""
    return any(
        name.startswith("__")
        and name not in ("__new__", "__init__", "__repr__", "__str__")
        and isinstance(member, types.FunctionType)
        and member.__module__ != enum.__name__
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


def _has_plain_bounds(real: slice) -> bool:
    return all(type(bound) in (int, type(None)) for bound in (real.start, real.stop, real.step))


def outside() -> Outside:
    return _active.get()
