"""What must be guarded, or read as an input, because the function writes to it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.objects import (
    ABSENT,
    UNREAD,
    DictObject,
    Fields,
    Instance,
    ListObject,
    Mutable,
    Source,
)
from ms_dispatch.tracing.outside import Input, Outside
from ms_dispatch.tracing.trace import refuse


def expect_written_numbers_to_change(outside: Outside) -> bool:
    """Tells whether a number that the function changes has been taken for a constant."""
    stale: list[Hashable] = []
    for mutable in outside.mutables:
        assert mutable.source is not None
        for key, before, after in _changes(mutable):
            found = outside.constants.get((mutable.source.register, key))
            path = mutable.source.path
            path = (path, int(Code.LISTED), None) if mutable.cls is collections.deque else path
            path = found.path if found else (path, int(Code.INDEX), key)
            stale += _changed_numbers(path, before, after)
    for path in stale:
        outside.history.expect_change(path)
    return bool(stale)


def keep_apart(outside: Outside, written: set[Mutable]) -> None:
    """Guards that nothing which is written is reached in a second way too."""
    for first, second in itertools.combinations(outside.mutables, 2):
        if (first in written or second in written) and _could_interfere(first, second):
            assert first.source is not None
            outside.guards.check(Code.DISTINCT, first.source, other=second.source)
        elif first in written or second in written:
            _keep_from_attributes(outside, first, second)
            _keep_from_attributes(outside, second, first)
        if isinstance(first, Instance) and isinstance(second, Instance):
            _keep_attributes_apart(outside, first, second)


def _attributes_of(outside: Outside, instance: Instance) -> tuple[Source, object]:
    assert instance.source is not None
    found = outside.guards.find(Code.ATTRIBUTE, instance.source, "__dict__")
    return found, object.__getattribute__(instance.real, "__dict__")


def _keep_attributes_apart(outside: Outside, first: Instance, second: Instance) -> None:
    """Guards that two objects do not share one `__dict__`, where that would matter."""
    names = first.slots.keys() & second.slots.keys() & {*first.written, *second.written}
    if names and first.cls.__dictoffset__ and second.cls.__dictoffset__:
        (own, real), (other, others) = (_attributes_of(outside, x) for x in (first, second))
        if real is others:
            refuse("two objects share their attributes")
        outside.guards.check(Code.DISTINCT, own, other=other)


def _keep_from_attributes(outside: Outside, mapping: Mutable, instance: Mutable) -> None:
    """Guards that a dict is not `vars(instance)`, where that would matter."""
    if not (isinstance(mapping, DictObject) and isinstance(instance, Instance)):
        return
    if instance.cls.__dictoffset__ and not mapping.slots.keys().isdisjoint(instance.slots):
        assert mapping.source is not None
        attributes, real = _attributes_of(outside, instance)
        if outside.stands_for(mapping, real):
            refuse("it reaches an object's attributes both as such and as a dict")
        outside.guards.check(Code.DISTINCT, mapping.source, other=attributes)


def allow_writes(outside: Outside, written: Input) -> None:
    """Guards that an input is writable, and overlaps no other."""
    assert written.form is not None
    written.form[1] = True
    others = [x.source.register for x in outside.inputs if x.array is not None and x is not written]
    if others:
        outside.guards.check(Code.APART, written.source, numbers=(len(others), *others))


def _changes(mutable: Mutable) -> Iterator[tuple[Hashable, object, object]]:
    """The keys that were both read and written, with their contents before and after."""
    if isinstance(mutable, Fields):
        for key in mutable.written:
            slot = mutable.slots[key]
            if slot.was_loaded and slot.content is not UNREAD and slot.loaded() is not ABSENT:
                yield key, slot.loaded(), slot.content
    elif isinstance(mutable, ListObject) and not mutable.keeps_its_items:
        slot = mutable.slot
        if slot.was_loaded:
            yield from zip(itertools.count(), slot.loaded(), slot.content, strict=False)


def _changed_numbers(path: Hashable, before: Any, after: Any) -> Iterator[Hashable]:
    if isinstance(before, tuple) and isinstance(after, tuple):
        for at, pair in enumerate(zip(before, after, strict=False)):
            yield from _changed_numbers((path, int(Code.INDEX), at), *pair)
    elif before is not after and (
        type(before) in (int, float, complex) or isinstance(before, np.number)
    ):
        yield path


def _could_interfere(first: Mutable, second: Mutable) -> bool:
    if isinstance(first, Instance) and isinstance(second, Instance):
        return first.cls is second.cls and not first.slots.keys().isdisjoint(second.slots)
    return first.cls is second.cls
