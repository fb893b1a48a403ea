"""Subscripts, and the methods of lists, tuples and dicts."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ms_dispatch.graph import Dim
from ms_dispatch.tracing import boundary, control, lists, prelude
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.calls import call
from ms_dispatch.tracing.classes import describe, special_method
from ms_dispatch.tracing.iteration import (
    as_list,
    dict_series,
    is_number,
    item_at,
    items_of,
    series_of,
)
from ms_dispatch.tracing.objects import (
    ABSENT,
    DictObject,
    Either,
    Instance,
    ListObject,
    Range,
    is_constant,
)
from ms_dispatch.tracing.operations import dict_key
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.sizes import dim_of
from ms_dispatch.tracing.table import TRACED
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Tracer, lift, promoted

_NOTHING = object()


def get_item(x: StandIn, key: StandIn) -> StandIn:
    if isinstance(x, Either) or isinstance(key, Either):
        return control.for_each_option(get_item, x, key)
    _check_sliceable(x, key)
    if is_constant(x) and is_constant(key) and not isinstance(x, type):
        return boundary.from_real(x[key])
    if isinstance(x, Tracer | np.generic):
        return boundary.with_real(lambda at: lift(x)[at], [_as_index(key)])
    if isinstance(x, DictObject):
        found = x.get(dict_key(key))
        if x.cls is collections.defaultdict and control.is_absent(found) is not False:
            refuse("a defaultdict makes a missing item")
        return control.present(found, KeyError(key))
    if isinstance(x, tuple | ListObject):
        return _sliced(x, key) if isinstance(key, slice) else _item(x, dim_of(key))
    if isinstance(x, Instance) and (x.real is np.r_ or x.real is np.c_):
        return _joined(x, key)
    if method := special_method(x, "__getitem__"):
        return call(method, key)
    if isinstance(x, range | Range) and not isinstance(key, slice):
        series, at = series_of(x), dim_of(key)
        if 0 <= at < series.length:
            return series.item(at)
    refuse(describe(x))


def _joined(joiner: Instance, key: StandIn) -> StandIn:
    """`np.r_[...]` and `np.c_[...]`, for arrays and numbers."""
    assert joiner.source is not None
    outside().guards.check(Code.IS, joiner.source, joiner.real)
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, slice | str) for part in parts):
        refuse("np.r_ and np.c_ are compiled for arrays and numbers")
    join = np.column_stack if joiner.real is np.c_ else np.concatenate

    def run(*given: StandIn) -> StandIn:
        return TRACED[join]([np.atleast_1d(part) for part in promoted(*given)])

    return boundary.with_real(run, parts, {}, lambda *given: joiner.real[given])  # type: ignore[index]


def _as_index(key: StandIn) -> StandIn:
    """A list of integers is an index even while it is empty."""
    if isinstance(key, ListObject) and lists.has_stack(parts := lists.parts_of(key)):
        stack = lists.stacked(parts)
        is_flat = stack.layout.pattern is None and not stack.layout.is_ragged
        if is_flat and stack.arrays[0].dtype.kind in "iu":
            return stack.arrays[0].copy() if stack.arrays[0].ndim == 1 else key
    return key


def _item(x: tuple[StandIn, ...] | ListObject, index: Dim) -> StandIn:
    if isinstance(x, ListObject) and x.keeps_its_items and x.load_item and isinstance(index, int):
        added = x.slot.content[1:]
        if not added or (index < -len(added) and not lists.has_stack(added)):
            return x.load_item(index + len(added))
        if -len(added) <= index < 0 and not lists.has_stack(added[index:]):
            return lists.parts_of((added[index],))[0]
    return item_at(lists.parts_of(x), index)


def _check_sliceable(x: object, key: object) -> None:
    if isinstance(key, slice) and isinstance(x, ListObject) and x.cls is not list:
        raise TypeError("a deque cannot be sliced")


def _constant_slice(key: slice) -> slice:
    bounds = (key.start, key.stop, key.step)
    return slice(*(None if bound is None else current().pin(dim_of(bound)) for bound in bounds))


def _sliced(x: tuple[StandIn, ...] | ListObject, key: slice) -> StandIn:
    parts = lists.parts_of(x)
    is_computed = not is_constant(key) and bool(parts) and all(map(is_number, parts))
    if isinstance(x, ListObject) and (lists.has_stack(parts) or is_computed):
        return ListObject([lists.stacked(parts).sliced(boundary.to_real(key))])
    chosen = parts[_constant_slice(key)]
    return chosen if isinstance(x, tuple) else ListObject(chosen)


def set_item(x: StandIn, key: StandIn, content: StandIn) -> None:
    _check_sliceable(x, key)
    if isinstance(x, Either) or isinstance(key, Either):
        control.for_each_option(lambda *each: set_item(each[0], each[1], content), x, key)
    elif isinstance(x, Tracer):
        boundary.with_real(x.__setitem__, [_as_index(key), content])
    elif isinstance(x, DictObject):
        _put(x, dict_key(key), content)
    elif isinstance(x, ListObject):
        _set_in_list(x, key, content)
    elif method := special_method(x, "__setitem__"):
        call(method, key, content)
    else:
        refuse(describe(x))


def _put(x: DictObject, key: StandIn, content: object) -> None:
    """New keys keep the order in which any path first wrote them. A run fails that has another."""
    keys = list(x.written)
    later = keys[keys.index(key) + 1 :] if key in x.written else []
    if later and (is_new := control.is_absent(x.get(key))) is not False:
        x.require_never_deleted(key)
        for other in later:
            slot = x.slots[other]
            if slot.load is None or slot.loaded() is ABSENT:
                in_order = [control.negation(is_new), control.is_absent(x.get(other))]
                current().require(control.any_of(in_order))
    x.set(key, content)


def _set_in_list(x: ListObject, key: StandIn, content: StandIn) -> None:
    parts = lists.parts_of(x)
    if isinstance(key, slice):
        items = list(lists.items_of(x))
        items[_constant_slice(key)] = items_of(content)
    elif isinstance(index := dim_of(key), int) and not lists.has_stack(parts):
        items = list(parts)
        items[index] = content
    elif current().can_unroll and not is_number(content):
        refuse("a list of arrays is indexed by a computed number")
    else:
        items = [lists.stacked(parts, lists.layout_of([*parts, content])).replacing(index, content)]
    x.slot.assign(tuple(items))


def delete_item(x: StandIn, key: StandIn) -> None:
    _check_sliceable(x, key)
    if isinstance(x, DictObject):
        _pop_key(x, key)
    elif isinstance(x, ListObject) and isinstance(key, slice):
        _edit(lambda items: items.__delitem__(_constant_slice(key)), x)
    elif isinstance(x, ListObject):
        _pop(x, key)
    else:
        refuse(describe(x))


def _edit(change: Callable[..., Any], x: ListObject, *arguments: StandIn) -> StandIn:
    """Applies a method of real lists that only moves items."""
    items = list(lists.items_of(x))
    result = change(items, *arguments)
    x.slot.assign(tuple(items))
    return result


def _append(x: ListObject, item: object, /) -> None:
    x.slot.assign((*x.slot.content, item))


def _extend(x: ListObject, items: object, /) -> None:
    added = as_list(items).slot.content
    x.slot.assign((*x.slot.content, *added))


def _pop(x: ListObject, index: StandIn = -1, /) -> StandIn:
    parts, at = lists.parts_of(x), current().pin(dim_of(index))
    if not lists.has_stack(parts) or at not in (0, -1):
        return _edit(list.pop, x, at)
    stack = lists.stacked(parts)
    item = stack.item(at)
    x.slot.assign((stack.sliced(slice(None, -1) if at else slice(1, None)),))
    return item


def _reverse(x: ListObject) -> None:
    x.slot.assign(_sliced(x, slice(None, None, -1)).slot.content)


def _sort(x: ListObject, /, **options: StandIn) -> None:
    x.slot.assign(call(sorted, x, **options).slot.content)


def _insert(x: ListObject, index: StandIn, item: object, /) -> None:
    at = current().pin(dim_of(index))
    if at == 0:
        x.slot.assign((item, *lists.parts_of(x)))
    else:
        _edit(list.insert, x, at, item)


def _position(x: StandIn, item: object, /) -> StandIn:
    return call(outside().fixed(prelude.position), x, item)


def _get(x: DictObject, key: StandIn, default: object = None, /) -> StandIn:
    return control.or_default(x.get(dict_key(key)), default)


def _set_default(x: DictObject, key: StandIn, default: object = None, /) -> StandIn:
    content = _get(x, key, default)
    if control.is_absent(x.get(dict_key(key))) is not False:
        _put(x, dict_key(key), content)
    return content


def _pop_key(x: DictObject, key: StandIn, default: object = _NOTHING, /) -> StandIn:
    key = dict_key(key)
    content = (
        control.present(x.get(key), KeyError(key)) if default is _NOTHING else _get(x, key, default)
    )
    x.set(key, ABSENT)
    x.deleted.add(key)
    return content


def pairs_of(source: StandIn) -> dict[Hashable, StandIn]:
    """What `dict(source)` holds."""
    if isinstance(source, DictObject):
        return source.items()
    return {dict_key(key): item for key, item in (items_of(pair, 2) for pair in items_of(source))}


def _update(x: DictObject, source: object = (), /, **named: object) -> None:
    for key, content in (pairs_of(source) | named).items():
        _put(x, key, content)


def _copy(x: DictObject) -> DictObject:
    if x.cls is not dict:
        refuse(f"a copy of a {x.cls.__name__} is not compiled")
    return DictObject.of(x.items())


METHODS: dict[type, dict[str, Any]] = {
    ListObject: {
        "append": _append,
        "clear": lambda x: x.slot.assign(()),
        "copy": as_list,
        "extend": _extend,
        "index": _position,
        "insert": _insert,
        "pop": _pop,
        "reverse": _reverse,
        "sort": _sort,
    },
    DictObject: {
        "copy": _copy,
        "get": _get,
        "items": lambda x: dict_series(x, lambda key: (key, x.get(key))),
        "keys": lambda x: dict_series(x, lambda key: key),
        "pop": _pop_key,
        "setdefault": _set_default,
        "update": _update,
        "values": lambda x: dict_series(x, x.get),
    },
    tuple: {"index": _position},
}
