"""collections.deque, as a list that may drop its oldest items."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ms_dispatch.graph import maximum, minimum
from ms_dispatch.tracing import containers, lists
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.iteration import as_list
from ms_dispatch.tracing.objects import ListObject
from ms_dispatch.tracing.sizes import size_of

_OF_LISTS = containers.METHODS[ListObject]


def make(iterable: StandIn = (), maxlen: StandIn = None) -> ListObject:
    limit = None if maxlen is None else collections.deque(maxlen=int(maxlen)).maxlen
    made = ListObject().made_like(collections.deque, limit)
    _extend(made, iterable)
    return made


def _keep(x: ListObject, parts: tuple[StandIn, ...], drops_first: bool) -> None:
    limit = x.maxlen
    if limit is not None and lists.has_stack(parts):
        stack = lists.stacked(parts)
        start = maximum(stack.length - limit, 0) if drops_first else 0
        stop = None if drops_first else size_of(minimum(stack.length, limit))
        parts = (stack.sliced(slice(size_of(start), stop)),)
    elif limit is not None:
        parts = parts[max(len(parts) - limit, 0) :] if drops_first else parts[:limit]
    x.slot.assign(parts)


def _extend(x: ListObject, items: object, /) -> None:
    added = as_list(items).slot.content
    _keep(x, (*(x.slot.content if x.maxlen is None else lists.parts_of(x)), *added), True)


METHODS: dict[str, Callable[..., Any]] = {
    "append": lambda x, item, /: _extend(x, ListObject([item])),
    "appendleft": lambda x, item, /: _keep(x, (item, *lists.parts_of(x)), False),
    "clear": _OF_LISTS["clear"],
    "extend": _extend,
    "pop": lambda x: _OF_LISTS["pop"](x),
    "popleft": lambda x: _OF_LISTS["pop"](x, 0),
}
