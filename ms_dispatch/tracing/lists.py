"""Lists whose lengths only a run can tell. Their items are the rows of arrays that grow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ms_dispatch.graph import Dim, Spec, maximum, same
from ms_dispatch.graph.traced import APPEND
from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.list_layouts import (
    PYTHON_TYPES,
    Column,
    Layout,
    Record,
    filled,
    leaves_of,
    type_of_leaf,
)
from ms_dispatch.tracing.objects import UNREAD, Either, ListObject, ListSlot, Mutable, options_of
from ms_dispatch.tracing.scalars import MAX_EXACT, as_python
from ms_dispatch.tracing.sizes import size_of
from ms_dispatch.tracing.table import TRACED
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import Tracer, broadcast, lift, node, require


@dataclass(frozen=True, eq=False)
class Stack:
    """Any number of items."""

    layout: Layout
    arrays: tuple[Tracer, ...]

    @property
    def length(self) -> Dim:
        return self.arrays[0].dims[0]

    def by_column(self) -> Iterator[tuple[Column, Tracer, Any]]:
        return self.layout.by_column(self.arrays)

    def item(self, index: Dim) -> StandIn:
        return filled(self.layout.pattern, (_leaf(index, *each) for each in self.by_column()))

    def sliced(self, key: slice) -> Stack:
        if self.layout.is_ragged:
            refuse("a list of arrays of differing lengths is sliced")
        arrays = (_sharing(views.index(x, [key]).copy(), [x]) for x in self.arrays)
        return Stack(self.layout, tuple(arrays))

    def replacing(self, index: Dim, item: object) -> Stack:
        arrays = []
        for rows, row in zip(self.arrays, _rows(item, self.layout), strict=True):
            if self.layout.is_ragged or not all(map(same, rows.dims[1:], row.dims)):
                refuse("the items of a list that is indexed by a computed number differ in shape")
            arrays.append(_sharing(rows.copy(), []))
            views.store(arrays[-1], [index], row)
            _joining(arrays[-1], rows, row)
        return Stack(self.layout, tuple(arrays))


def _leaf(index: Dim, column: Column, first: Tracer, second: Any) -> StandIn:
    row = views.index(first, [index]).copy()
    if column.types == (np.ndarray,):
        if column.is_ragged:
            start = views.index(node("Concat", lift([0]), first, axis=0)[:-1], [index])
            row = views.index(second, [slice(start, row)]).copy()
        item = _sharing(row.as_array(), [second if column.is_ragged else first])
        item.strides = column.strides
        return item
    numbers = [as_python(lift(row, x)) if x in PYTHON_TYPES else lift(row, x) for x in column.types]
    if not column.is_mixed:
        return numbers[0]
    code = views.index(second, [index])
    return Either(tuple(((code == at).value, number) for at, number in enumerate(numbers)))


def _sharing(array: Tracer, others: Sequence[Tracer]) -> Tracer:
    """A list holds its arrays themselves, so a write to one would show in it."""
    for other in others:
        if not other.is_scalar:
            array.memory.may_be(other.memory.family)
    array.candidates = None
    array.has_repeats |= any(other.has_repeats for other in others)
    return array


def _joining(array: Tracer, rows: Tracer, added: Tracer) -> Tracer:
    """The same for one that has the items of both."""
    array.has_repeats = added.memory in rows.memory.family
    return _sharing(array, [rows, added])


def layout_of(parts: Sequence[StandIn]) -> Layout:
    """One that serves all of these items and Stacks."""
    return Layout.joining([x.layout if isinstance(x, Stack) else Layout.of(x) for x in parts])


def _exactly(x: object, dtype: np.dtype[Any] | None) -> Tracer:
    if dtype is not None and lift(x).dtype != dtype:
        require((lift(x) >= -MAX_EXACT) & (lift(x) <= MAX_EXACT))
    return lift(x, dtype)


def one_scalar(leaf: object, dtype: np.dtype[Any] | None = None) -> Tracer:
    """The number or array, whichever of several types it has."""
    return _chosen(leaf, lambda option: _exactly(option, dtype))


def _chosen(leaf: object, convert: Callable[[StandIn], Tracer]) -> Tracer:
    *others, (_, last) = options_of(leaf)
    result = convert(last)
    for flag, option in others:
        if (own := convert(option)).value is not result.value:
            result = node("Where", flag, own, result)
    return result


def _rows(item: object, layout: Layout) -> Iterator[Tracer]:
    """What the item adds to each array of a Stack that is not ragged."""
    for leaf, column in zip(leaves_of(item), layout.columns, strict=True):
        yield one_scalar(leaf, column.dtype)
        if column.is_mixed:
            yield _chosen(leaf, lambda x, types=column.types: lift(types.index(type_of_leaf(x))))  # type: ignore[misc]


def _widened(stack: Stack, layout: Layout) -> Iterator[Tracer]:
    """Its arrays, in a layout that serves its own."""
    for (own, first, second), column in zip(stack.by_column(), layout.columns, strict=True):
        if own.is_ragged:
            yield from (first, second)
        elif column.is_ragged:
            count, length = first.shape[:2]
            yield (TRACED[np.arange](count) + 1) * length
            yield _sharing(views.reshaped(first, [count * length, *first.dims[2:]]), [first])
        else:
            yield _exactly(first, column.dtype)
        if column.is_mixed:
            codes = lift([*map(column.types.index, own.types)])
            yield broadcast(codes, first.dims) if second is None else codes[second]


def _empty(layout: Layout) -> Iterator[Tracer]:
    for column in layout.columns:
        dims = [dim or 0 for dim in column.dims]
        if column.is_ragged:
            yield lift(np.zeros(0, INT64))
        yield lift(np.zeros([0, *dims[column.is_ragged :]], column.dtype))
        if column.is_mixed:
            yield lift(np.zeros(0, INT64))


def _appended(rows: Tracer, row: Tracer) -> Tracer:
    known = rows.known(), row.known()
    if known[0] is not None and known[1] is not None:
        grown = lift(np.array([*known[0], known[1]]))
    else:
        spec = Spec(rows.dtype, (rows.dims[0] + 1, *row.dims))
        grown = Tracer(current().emit(APPEND, [rows.value, row.value], spec))
    if row.is_scalar:
        return _sharing(grown, [])
    grown.last_row = row
    return _joining(grown, rows, row)


def _extended(layout: Layout, arrays: Sequence[Tracer], item: object) -> list[Tracer]:
    if not layout.is_ragged:
        return [*map(_appended, arrays, _rows(item, layout))]
    if layout.pattern is not None or None in layout.columns[0].dims[1:]:
        refuse("a list of changing length holds arrays that differ in shape")
    (ends, joined), array = arrays, one_scalar(item)
    longer = _joining(node("Concat", joined, array, axis=0), joined, array)
    return [_appended(ends, lift(longer.shape[0])), longer]


def stacked(parts: Sequence[StandIn], layout: Layout | None = None) -> Stack:
    """Items and Stacks as one Stack."""
    layout = layout or layout_of(parts)
    arrays = list(_empty(layout))
    for at, part in enumerate(parts):
        if not isinstance(part, Stack):
            arrays = _extended(layout, arrays, part)
        elif at == 0:
            arrays = list(_widened(part, layout))
        elif layout.is_ragged:
            refuse("two lists of arrays of differing lengths are joined")
        else:
            pairs = zip(arrays, _widened(part, layout), strict=True)
            arrays = [_joining(node("Concat", *pair, axis=0), *pair) for pair in pairs]
    return Stack(layout, tuple(arrays))


def expanded(slot: ListSlot, parts: tuple[StandIn, ...]) -> tuple[StandIn, ...]:
    """A list's parts, with the real list's items in place of UNREAD."""
    if parts and parts[0] is UNREAD:
        return (*slot.loaded(), *parts[1:])
    return parts


def parts_of(sequence: ListObject | tuple[StandIn, ...]) -> tuple[StandIn, ...]:
    parts = unopened_parts(sequence)
    for part in parts:
        if isinstance(part, Mutable):
            part.is_unshared = False
        elif isinstance(part, Stack) and isinstance(part.layout.pattern, Record):
            refuse("it reads from a list of changing length that holds lists or dicts")
    return parts


def unopened_parts(sequence: ListObject | tuple[StandIn, ...]) -> tuple[StandIn, ...]:
    """The same, for a caller that keeps no item."""
    if isinstance(sequence, tuple):
        return tuple(sequence)
    return expanded(sequence.slot, sequence.slot.content)


def has_stack(parts: Sequence[object]) -> bool:
    return any(isinstance(part, Stack) for part in parts)


def items_of(sequence: ListObject | tuple[StandIn, ...]) -> tuple[StandIn, ...]:
    """The items one by one."""
    items: list[StandIn] = []
    for part in parts_of(sequence):
        if isinstance(part, Stack):
            if not isinstance(part.length, int):
                refuse("only a run can tell the length of this list")
            items += map(part.item, range(part.length))
        else:
            items.append(part)
    return tuple(items)


def length_of(sequence: ListObject | tuple[StandIn, ...]) -> StandIn:
    return size_of(sum(x.length if isinstance(x, Stack) else 1 for x in unopened_parts(sequence)))


def rows_as_list(array: Tracer) -> ListObject:
    """What `tolist()` gives for a vector."""
    if array.ndim != 1 or array.dtype == np.uint64:
        refuse("tolist is compiled for vectors")
    cls = type(array.dtype.type(0).item())
    return ListObject([stack_of(lift(array, cls), cls)])


def stack_of(vector: Tracer, cls: type) -> Stack:
    """The elements, as numbers of that type."""
    return Stack(Layout(None, (Column(vector.dtype, (), (cls,)),)), (vector.copy(),))


def repeated(item: object, count: Dim) -> Stack:
    """What `[item] * count` holds."""
    once = stacked([item])
    if once.layout.is_ragged:
        refuse("an array whose length only a run can tell is repeated in a list")
    grown = (broadcast(x, (maximum(count, 0), *x.dims[1:])) for x in once.arrays)
    return Stack(once.layout, tuple(map(_joining, grown, once.arrays, once.arrays)))
