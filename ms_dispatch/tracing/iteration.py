"""What can be iterated over, and whether a loop over it is unrolled or becomes a Loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ms_dispatch.graph import Dim, Expr, same
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.tracing import control, lists, views
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.boundary import from_real
from ms_dispatch.tracing.calls import call
from ms_dispatch.tracing.classes import describe, special_method
from ms_dispatch.tracing.control import Flag
from ms_dispatch.tracing.inference import require_equal
from ms_dispatch.tracing.memory import UNSURE
from ms_dispatch.tracing.objects import (
    DictObject,
    Either,
    Generator,
    Instance,
    ListObject,
    Range,
    Series,
    options_of,
)
from ms_dispatch.tracing.refusals import Refusal
from ms_dispatch.tracing.scalars import as_bool
from ms_dispatch.tracing.sizes import dim_of, length_of_range, size_of
from ms_dispatch.tracing.trace import Slot, current, refuse, tick
from ms_dispatch.tracing.tracer import Tracer, is_weak, lift

#: Loops are unrolled for as long as that makes no more copies of a line than this.
_FEW_COPIES = 8
#: A loop that cannot be a Loop is unrolled up to so many copies.
MAX_COPIES = 256
#: So many trips that need no node are made while compiling.
_MAX_CONSTANT_TRIPS = 1024


def series_of(x: StandIn) -> Series:
    """The items that iterating over it gives."""
    if isinstance(x, Series):
        if x.spent is not None:
            _spend(x.spent)
        x.check()
        return x
    if isinstance(x, range | Range):
        count = length_of_range(x.start, x.stop, x.step)
        return Series(count, lambda at: size_of(x.start + at * x.step))
    if isinstance(x, Tracer):
        if not x.ndim:
            raise TypeError("iteration over a 0-d array")
        return Series(x.dims[0], lambda at: from_real(views.index(x, [at])))
    if isinstance(x, ListObject):
        return _series_of_list(x)
    if isinstance(x, DictObject):
        return dict_series(x, lambda key: key)
    if isinstance(x, tuple | str | bytes):
        return fixed_series(tuple(x))
    refuse("only a run can tell what is iterated over" if isinstance(x, Either) else describe(x))


def _spend(spent: Slot) -> None:
    if spent.content is not False:
        refuse("an iterator is gone through a second time")
    spent.assign(True)


def iterate(x: StandIn, visit: Callable[[StandIn], Flag]) -> None:
    """Visits the items of anything, for as long as each visit says that another may follow."""
    if isinstance(x, Either):
        control.for_each_option(lambda option: iterate(option, visit), x)
    elif isinstance(x, Generator):
        _spend(x.spent)
        x.run(visit)
    elif method := special_method(x, "__iter__"):
        iterate(call(method), visit)
    else:
        for_each(series_of(x), visit)


def fixed_series(items: tuple[StandIn, ...]) -> Series:
    return Series(len(items), lambda at: item_at(items, at), not all(map(is_number, items)))


def _series_of_list(x: ListObject) -> Series:
    parts, length = lists.parts_of(x), dim_of(lists.length_of(x))

    def check() -> None:
        if not same(dim_of(lists.length_of(x)), length):
            refuse("a list changes its length while it is iterated over")

    holds_objects = not lists.has_stack(parts) and not all(map(is_number, parts))
    return Series(length, lambda at: item_at(lists.parts_of(x), at), holds_objects, check=check)


def dict_series(x: DictObject, item: Callable[[StandIn], StandIn]) -> Series:
    keys = tuple(x.items())

    def check() -> None:
        if tuple(x.items()) != keys:
            refuse("a dict changes its keys while it is iterated over")

    return Series(len(keys), lambda at: item(keys[current().pin(at)]), True, check=check)


def iterator(length: Dim, item: Callable[[Dim], StandIn], sources: Sequence[Series]) -> Series:
    """One that draws on other series, and can be gone through once."""

    def check() -> None:
        for source in sources:
            source.check()

    holds_objects = any(source.holds_objects for source in sources)
    return Series(length, item, holds_objects, Slot(False, tick()), check)


def is_number(x: object) -> bool:
    return all(
        is_weak(each)
        or isinstance(each, np.generic)
        or (isinstance(each, Tracer) and each.is_scalar)
        for _, each in options_of(x)
    )


def _holds_numbers(x: object) -> bool:
    return bool(x) and all(map(_holds_numbers, x)) if isinstance(x, tuple) else is_number(x)


def item_at(parts: Sequence[StandIn], index: Dim) -> StandIn:
    """An item of a tuple or of a list's parts."""
    trace = current()
    if isinstance(index, int):
        passed = parts[: index + 1] if index >= 0 else parts[index:]
        if not lists.has_stack(passed):
            return parts[index]
    if not parts:
        raise IndexError("index out of range")
    if lists.has_stack(parts) or all(map(_holds_numbers, parts)):
        return lists.stacked(parts).item(index)
    if trace.can_unroll or len(parts) > 2 * _FEW_COPIES:
        return parts[trace.pin(index)]
    return _picked(parts, lift(index), 0)


def _picked(parts: Sequence[StandIn], position: Tracer, first: int) -> StandIn:
    flag = control.as_flag((position == first) | (position == first - len(parts)))
    if first == len(parts) - 1:
        current().require(flag)
        return parts[first]
    return control.branch(flag, lambda: parts[first], lambda: _picked(parts, position, first + 1))


def items_of(x: StandIn, count: int | None = None) -> tuple[StandIn, ...]:
    """All the items one by one. `count` is how many every valid call has."""
    if isinstance(x, tuple):
        items = tuple(x)
    else:
        series = series_of(as_list(x) if isinstance(x, Generator | Instance) else x)
        if count is not None and isinstance(series.length, Expr):
            require_equal(series.length, count)
        length = count if isinstance(series.length, Expr) else series.length
        length = current().pin(series.length) if length is None else length
        if length > _MAX_CONSTANT_TRIPS:
            refuse(f"more than {_MAX_CONSTANT_TRIPS} items are taken one by one")
        items = tuple(map(series.item, range(length)))
    if count is not None and len(items) != count:
        raise ValueError(f"{len(items)} values are unpacked into {count}")
    return items


def for_each(series: Series, visit: Callable[[StandIn], Flag]) -> None:
    """Visits the items for as long as each visit says that another may follow."""
    trace, count = current(), series.length

    def trip(at: Dim) -> Flag:
        goes_on = visit(series.item(at))
        series.check()
        return goes_on

    if isinstance(count, Expr):
        return _loop(count, trip)
    if series.holds_objects or count * trace.copies <= _FEW_COPIES:
        return _unroll(range(count), trip)
    done = 0
    while done < count <= _MAX_CONSTANT_TRIPS:
        goes_on = control.attempt(functools.partial(trip, done))
        if goes_on is None:
            break
        if goes_on is False:
            return None
        done += 1
    if done == count:
        return None
    is_short, location = (count - done) * trace.copies <= MAX_COPIES, trace.location
    outer, trace.can_unroll = trace.can_unroll, trace.can_unroll or is_short
    try:
        return _loop(count - done, lambda at: trip(at + done))
    except Refusal:
        if not is_short:
            raise
    finally:
        trace.can_unroll = outer
    trace.location = location
    return _unroll(range(done, count), trip)


def _loop(count: Dim, trip: Callable[[Dim], Flag]) -> None:
    """Where buffers take turns, the body holds as many trips as bring each back to its place."""
    trace = current()
    location = trace.location
    try:
        return control.loop(count, True, trip)
    except Refusal as refusal:
        if refusal.reason != UNSURE or refusal.location != location:
            raise
        for period in (2, 3):
            trace.location = location
            with contextlib.suppress(Refusal):
                return control.all_or_nothing(
                    functools.partial(_loop_by_periods, count, trip, period)
                )
        raise


def _loop_by_periods(count: Dim, trip: Callable[[Dim], Flag], period: int) -> None:
    def whole(turn: Dim) -> Flag:
        for at in range(period):
            if control.settled(trip(turn * period + at)) is not True:
                refuse("a loop that swaps arrays may end early")
        return True

    def rest(at: Dim, left: int) -> None:
        def again() -> None:
            trip(at)
            rest(at + 1, left - 1)

        if left:
            control.branch(current().compare(count - at - 1, Relation.NOT_NEGATIVE), again)

    control.loop(count // period, True, whole)
    rest(count // period * period, period - 1)


def _unroll(positions: range, trip: Callable[[Dim], Flag]) -> None:
    trace = current()
    outer, trace.copies = trace.copies, trace.copies * max(len(positions), 1)
    try:
        goes_on: Flag = True
        for at in positions:
            again = control.branch(goes_on, lambda at=at: as_bool(trip(at)), lambda: False)  # type: ignore[misc]
            goes_on = control.as_flag(again)
            if goes_on is False:
                break
    finally:
        trace.copies = outer


def while_true(starts: Flag, trip: Callable[[], Flag]) -> None:
    """Makes trips for as long as each says that another follows."""
    trace = current()
    for _ in range(_MAX_CONSTANT_TRIPS):
        goes_on = control.attempt(trip) if starts is True else None
        if goes_on is None:
            break
        starts = goes_on
    if starts is False:
        return
    location = trace.location
    try:
        return control.loop(None, starts, lambda at: trip())
    except Refusal as refusal:
        trace.location = location
        for _ in range(MAX_COPIES // trace.copies):
            if starts is not True:
                break
            starts = control.settled(trip())
        if starts is not False:
            raise refusal from None


def as_list(x: StandIn) -> ListObject:
    """What `list(x)` gives."""
    if isinstance(x, ListObject):
        return ListObject(lists.parts_of(x))
    made = ListObject()
    if not isinstance(x, Generator | Instance | Either):
        x = replace(series_of(x), spent=None)
        if isinstance(x.length, int) and x.length <= 4 * _FEW_COPIES:
            return ListObject([*map(x.item, range(x.length))])

    def append(item: object) -> Flag:
        made.slot.assign((*made.slot.content, item))
        return True

    iterate(x, append)
    return made
