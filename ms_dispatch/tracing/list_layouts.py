"""How the items of a list of changing length are kept in arrays: as a column for each leaf."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.tracing.objects import DictObject, Mutable, like, options_of
from ms_dispatch.tracing.strides import Strides, c_order, common
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import Tracer, is_weak, lift, python_type

PYTHON_TYPES = (bool, int, float, complex)
_FLOAT64 = np.dtype(float)


class Column(NamedTuple):
    """What one place in a list's items holds: arrays, or scalars of one or several types.

    It is kept as an array with a row for each item. A mixed column has a second array, of the
    positions of the rows' types in `types`. A ragged one has where each item ends, and then all
    the items, joined along their first axis.
    """

    dtype: np.dtype[Any]
    #: None for a size that is not constant.
    dims: tuple[int | None, ...]
    types: tuple[type, ...]
    is_ragged: bool = False
    #: How the items lie in memory, where they are arrays.
    strides: Strides = c_order(0)

    @property
    def is_c_ordered(self) -> bool:
        return self.strides.is_c_ordered(_any_dims(self))

    @property
    def is_mixed(self) -> bool:
        return len(self.types) > 1


@dataclass(frozen=True)
class Layout:
    """How the items of a list are built: `pattern` is None, a Record, or a tuple of patterns."""

    pattern: Any
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, item: object) -> Layout:
        return cls(_pattern(item), tuple(_joined([*_columns_of(x)]) for x in leaves_of(item)))

    @classmethod
    def joining(cls, layouts: Sequence[Layout]) -> Layout:
        if len({repr(each.pattern) for each in layouts}) != 1:
            refuse("the items of a list of changing length differ in structure")
        columns = tuple(map(_joined, zip(*(each.columns for each in layouts), strict=True)))
        if not columns:
            refuse("a list of changing length holds empty tuples")
        return cls(layouts[0].pattern, columns)

    @property
    def is_ragged(self) -> bool:
        return any(column.is_ragged for column in self.columns)

    def by_column(self, arrays: Sequence[Any]) -> Iterator[tuple[Column, Any, Any]]:
        """Each column, with its first array and its second or None."""
        remaining = iter(arrays)
        for column in self.columns:
            has_two = column.is_mixed or column.is_ragged
            yield column, next(remaining), next(remaining) if has_two else None

    def of_each_array(self) -> Iterator[Column]:
        """For each array of a Stack, the column that it belongs to."""
        for column in self.columns:
            yield from [column] * (1 + (column.is_mixed or column.is_ragged))

    def items(self, *arrays: Array | list[Any]) -> list[Any]:
        """The real list that real arrays stand for."""
        columns = [_real_leaves(*each) for each in self.by_column(arrays)]
        if self.pattern is None:
            return columns[0]
        return [filled(self.pattern, iter(row)) for row in zip(*columns, strict=True)]


def _any_dims(column: Column) -> list[int]:
    return [2 if dim is None else dim for dim in column.dims]


def _apart(column: Column, items: Any) -> list[Array]:
    """A copy of each, with its axes in the column's order."""
    if column.is_c_ordered:
        return [*map(np.ndarray.copy, items)] if column.dims else [*map(np.array, items)]
    return [*map(column.strides.copy_of, items)]


def rows_ending_in(column: Column, rows: Array, last: Array) -> list[Any]:
    """What `Layout.items` takes in place of the rows, so that the last item is that very array."""
    return [*_apart(column, rows[:-1]), last] if len(rows) else []


def _real_leaves(column: Column, first: Any, second: Any) -> list[Any]:
    if column.is_mixed:
        pairs = zip(first.tolist(), second.tolist(), strict=True)
        return [column.types[code](number) for number, code in pairs]
    if column.types != (np.ndarray,):
        return first.tolist() if column.types[0] in PYTHON_TYPES else list(first)
    if column.is_ragged:
        return _apart(column, np.split(second, first)[:-1])
    return first if isinstance(first, list) else _apart(column, first)


@dataclass(frozen=True)
class Record:
    """The pattern of a list, or with `keys` a dict, that nothing holds but the list around it."""

    patterns: tuple[Any, ...]
    keys: tuple[Any, ...] | None


def filled(pattern: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(pattern, Record):
        items = filled(pattern.patterns, leaves)
        return list(items) if pattern.keys is None else dict(zip(pattern.keys, items, strict=True))
    return next(leaves) if pattern is None else like(pattern, [filled(x, leaves) for x in pattern])


def _pattern(item: object) -> Any:
    if isinstance(item, Mutable) and item.is_unshared:
        keys = tuple(item.written) if isinstance(item, DictObject) else None
        return Record(tuple(map(_pattern, item.contents())), keys)
    return like(item, [*map(_pattern, item)]) if isinstance(item, tuple) else None


def leaves_of(item: object) -> list[Any]:
    if isinstance(item, Mutable) and item.is_unshared:
        item = tuple(item.contents())
    return [leaf for x in item for leaf in leaves_of(x)] if isinstance(item, tuple) else [item]


def type_of_leaf(leaf: object) -> type:
    if is_weak(leaf):
        return python_type(leaf)
    if not isinstance(leaf, Tracer | np.number | np.bool_):
        refuse("a list of changing length holds something other than numbers and arrays")
    return lift(leaf).dtype.type if lift(leaf).is_scalar else np.ndarray


def _columns_of(leaf: object) -> Iterator[Column]:
    trace = current()
    for _, option in options_of(leaf):
        cls = type_of_leaf(option)
        if cls in PYTHON_TYPES:
            # The leaf may belong to another scope, so this must add no node.
            yield Column(np.dtype(cls), (), (cls,))
            continue
        x = lift(option)
        # Lengths that only a run can tell are usually equal.
        may_vary = x.ndim > 0 and not trace.guesses.is_seen(x.dims[0])
        trace.has_speculated |= may_vary and trace.speculates
        dims = tuple(dim if isinstance(dim, int) else None for dim in x.dims)
        yield Column(x.dtype, dims, (cls,), may_vary and not trace.speculates, x.strides)


def _joined(columns: Sequence[Column]) -> Column:
    types = tuple(sorted({cls for column in columns for cls in column.types}, key=str))
    dtypes = {column.dtype for column in columns}
    if dtypes == {INT64, _FLOAT64} and np.ndarray not in types:
        dtypes = {_FLOAT64}
    has_ranks = len({len(column.dims) for column in columns}) > 1
    if len(dtypes) > 1 or has_ranks or (np.ndarray in types and len(types) > 1):
        refuse("the items of a list of changing length differ in type or rank")
    axes = [set(sizes) for sizes in zip(*(column.dims for column in columns), strict=True)]
    differ = [len(sizes - {None}) > 1 for sizes in axes]
    if any(differ[1:]):
        refuse("the items of a list of changing length differ in shape")
    dims = tuple(sizes.pop() if len(sizes) == 1 else None for sizes in axes)
    is_ragged = any(differ) or any(column.is_ragged for column in columns)
    strides = common([(column.strides, _any_dims(column)) for column in columns])
    return Column(dtypes.pop(), dims, types, is_ragged, strides)
