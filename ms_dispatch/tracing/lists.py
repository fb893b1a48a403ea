"""Lists whose lengths only a run can tell. Their items are the rows of arrays that grow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.graph import Dim, Spec, maximum, same
from ms_dispatch.graph.traced import APPEND
from ms_dispatch.tracing import views
from ms_dispatch.tracing.objects import UNREAD, Either, ListObject, ListSlot, like, options_of
from ms_dispatch.tracing.scalars import as_python
from ms_dispatch.tracing.sizes import size_of
from ms_dispatch.tracing.table import traces
from ms_dispatch.tracing.trace import BOOL, current, refuse
from ms_dispatch.tracing.tracer import Tracer, broadcast, is_weak, lift, node, python_type


class Column(NamedTuple):
    """What one place in a list's items holds: arrays, or scalars of NumPy's, Python's or both."""

    dtype: np.dtype[Any]
    #: None for a size that is not constant.
    dims: tuple[int | None, ...]
    types: frozenset[type]

    @property
    def is_mixed(self) -> bool:
        return len(self.types) > 1

    @property
    def is_python(self) -> bool:
        return self.types <= {bool, int, float, complex}


@dataclass(frozen=True)
class Layout:
    """How the items of a list are built: `pattern` is None, or a tuple of patterns."""

    pattern: Any
    columns: tuple[Column, ...]


@dataclass(frozen=True, eq=False)
class Stack:
    """Any number of items."""

    layout: Layout
    #: An array for each column. After that of a mixed one, whether each row is a Python number.
    arrays: tuple[Tracer, ...]

    @property
    def length(self) -> Dim:
        return self.arrays[0].dims[0]

    def by_column(self) -> Iterator[tuple[Column, Tracer, Tracer | None]]:
        arrays = iter(self.arrays)
        for column in self.layout.columns:
            yield column, next(arrays), next(arrays) if column.is_mixed else None

    def item(self, index: Dim) -> Any:
        leaves = []
        for column, rows, flags in self.by_column():
            leaf: Any = views.index(rows, [index]).copy()
            if np.ndarray in column.types:
                leaf = _sharing(leaf.as_array(), [rows])
            elif flags is not None:
                flag = views.index(flags, [index]).value
                leaf = Either(((flag, as_python(leaf)), (current().negation(flag), leaf)))
            leaves.append(as_python(leaf) if column.is_python else leaf)
        return filled(self.layout.pattern, iter(leaves))

    def sliced(self, key: slice) -> Stack:
        arrays = (_sharing(views.index(x, [key]).copy(), [x]) for x in self.arrays)
        return Stack(self.layout, tuple(arrays))

    def replacing(self, index: Dim, item: object) -> Stack:
        arrays = []
        for rows, row in zip(self.arrays, _rows(item, self.layout), strict=True):
            arrays.append(_sharing(rows.copy(), []))
            if not all(map(same, rows.dims[1:], row.dims)):
                refuse("the items of a list that is indexed by a computed number differ in shape")
            views.store(arrays[-1], [index], row)
            _sharing(arrays[-1], [rows, row])
        return Stack(self.layout, tuple(arrays))


def filled(pattern: Any, leaves: Iterator[Any]) -> Any:
    return next(leaves) if pattern is None else like(pattern, [filled(x, leaves) for x in pattern])


def _pattern(item: object) -> Any:
    return like(item, [*map(_pattern, item)]) if isinstance(item, tuple) else None


def _leaves(item: object) -> list[Any]:
    return [leaf for x in item for leaf in _leaves(x)] if isinstance(item, tuple) else [item]


def _sharing(array: Tracer, others: Sequence[Tracer]) -> Tracer:
    """A list holds its arrays themselves, so a write to one would show in it."""
    for other in others:
        if not other.is_scalar:
            array.memory.may_be(other.memory.family)
    array.candidates = None
    return array


def _columns_of(leaf: object) -> Iterator[Column]:
    for _, option in options_of(leaf):
        if is_weak(option):
            yield Column(np.dtype(python_type(option)), (), frozenset([python_type(option)]))
        elif isinstance(option, Tracer | np.number | np.bool_):
            x = lift(option)
            dims = tuple(dim if isinstance(dim, int) else None for dim in x.dims)
            yield Column(x.dtype, dims, frozenset([x.dtype.type if x.is_scalar else np.ndarray]))
        else:
            refuse("a list of changing length holds something other than numbers and arrays")


def _joined(columns: Sequence[Column]) -> Column:
    types = frozenset(kind for column in columns for kind in column.types)
    kinds = {(column.dtype, len(column.dims)) for column in columns}
    if len(kinds) > 1 or (np.ndarray in types and len(types) > 1):
        refuse("the items of a list of changing length differ in type or rank")
    dims = []
    for sizes in zip(*(column.dims for column in columns), strict=True):
        if len(set(sizes) - {None}) > 1:
            refuse("the items of a list of changing length differ in shape")
        dims.append(sizes[0] if len(set(sizes)) == 1 else None)
    return Column(columns[0].dtype, tuple(dims), types)


def layout_of(parts: Sequence[Any]) -> Layout:
    """One that serves all of these items and Stacks."""
    patterns = [x.layout.pattern if isinstance(x, Stack) else _pattern(x) for x in parts]
    if len(set(map(repr, patterns))) != 1:
        refuse("the items of a list of changing length differ in structure")
    rows = [
        [[column] for column in part.layout.columns]
        if isinstance(part, Stack)
        else [[*_columns_of(leaf)] for leaf in _leaves(part)]
        for part in parts
    ]
    columns = [_joined([x for found in place for x in found]) for place in zip(*rows, strict=True)]
    if not columns:
        refuse("a list of changing length holds empty tuples")
    return Layout(patterns[0], tuple(columns))


def one_scalar(leaf: object) -> Tracer:
    """The number or array, whichever of several types of one dtype it has."""
    *others, (_, last) = options_of(leaf)
    result = lift(last)
    for flag, option in others:
        if lift(option).value is not result.value:
            result = node("Where", flag, lift(option), result)
    return result


def _rows(item: object, layout: Layout) -> Iterator[Tracer]:
    for leaf, column in zip(_leaves(item), layout.columns, strict=True):
        yield one_scalar(leaf)
        if column.is_mixed:
            flags = [True if flag is None else flag for flag, x in options_of(leaf) if is_weak(x)]
            flag = flags[0] if flags else False
            yield lift(flag) if isinstance(flag, bool) else Tracer(flag)


def _widened(stack: Stack, layout: Layout) -> Iterator[Tracer]:
    for (own, rows, flags), column in zip(stack.by_column(), layout.columns, strict=True):
        yield rows
        if column.is_mixed:
            yield broadcast(lift(own.is_python), rows.dims[:1]) if flags is None else flags


def _empty(layout: Layout) -> Iterator[Tracer]:
    for column in layout.columns:
        yield lift(np.zeros([0, *(dim or 0 for dim in column.dims)], column.dtype))
        if column.is_mixed:
            yield lift(np.zeros(0, BOOL))


def _appended(rows: Tracer, row: Tracer) -> Tracer:
    known = rows.known(), row.known()
    if known[0] is not None and known[1] is not None:
        grown = lift(np.array([*known[0], known[1]]))
    else:
        spec = Spec(rows.dtype, (rows.dims[0] + 1, *row.dims))
        trace = current()
        grown = Tracer(trace.emit(APPEND, [rows.value, row.value], spec))
    return _sharing(grown, [rows, row] if row.ndim or not row.is_scalar else [])


def stacked(parts: Sequence[Any], layout: Layout | None = None) -> Stack:
    """Items and Stacks as one Stack."""
    layout = layout or layout_of(parts)
    arrays = list(_empty(layout))
    for at, part in enumerate(parts):
        if not isinstance(part, Stack):
            arrays = [*map(_appended, arrays, _rows(part, layout))]
        elif at == 0:
            arrays = list(_widened(part, layout))
        else:
            pairs = zip(arrays, _widened(part, layout), strict=True)
            arrays = [_sharing(node("Concat", *pair, axis=0), pair) for pair in pairs]
    return Stack(layout, tuple(arrays))


def expanded(slot: ListSlot, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A list's parts, with the real list's items in place of UNREAD."""
    if parts and parts[0] is UNREAD:
        assert slot.load is not None
        return (*slot.load(), *parts[1:])  # type: ignore[misc]
    return parts


def parts_of(sequence: ListObject | tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(sequence, tuple):
        return tuple(sequence)
    return expanded(sequence.slot, sequence.slot.content)


def has_stack(parts: Sequence[object]) -> bool:
    return any(isinstance(part, Stack) for part in parts)


def items_of(sequence: ListObject | tuple[Any, ...]) -> tuple[Any, ...]:
    """The items one by one."""
    items: list[Any] = []
    for part in parts_of(sequence):
        if isinstance(part, Stack):
            if not isinstance(part.length, int):
                refuse("only a run can tell the length of this list")
            items += map(part.item, range(part.length))
        else:
            items.append(part)
    return tuple(items)


def length_of(sequence: ListObject | tuple[Any, ...]) -> Any:
    return size_of(sum(x.length if isinstance(x, Stack) else 1 for x in parts_of(sequence)))


@traces("rows as list")
def rows_as_list(array: Tracer) -> ListObject:
    """What `tolist()` gives for a vector."""
    if array.ndim != 1 or array.dtype == np.uint64:
        refuse("tolist is compiled for vectors")
    cls = type(array.dtype.type(0).item())
    return ListObject([stack_of(lift(array, cls), cls)])


def stack_of(vector: Tracer, cls: type) -> Stack:
    """The elements, as numbers of that type."""
    return Stack(Layout(None, (Column(vector.dtype, (), frozenset([cls])),)), (vector.copy(),))


def repeated(item: object, count: Dim) -> Stack:
    """What `[item] * count` holds."""
    once = stacked([item])
    grown = (broadcast(x, (maximum(count, 0), *x.dims[1:])) for x in once.arrays)
    return Stack(once.layout, tuple(_sharing(x, once.arrays) for x in grown))
