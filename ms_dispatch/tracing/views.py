"""The views that NumPy makes by basic indexing, by transposing and by reshaping."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from ms_dispatch.graph import (
    Array,
    Dim,
    Expr,
    Node,
    Spec,
    Value,
    maximum,
    minimum,
    same,
    same_shape,
)
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.dims import bounds, ceil_div, simplify, structure
from ms_dispatch.graph.traced import LOAD, STORE, Coverage
from ms_dispatch.tracing import inference
from ms_dispatch.tracing.aliases import Index, ShapeLike
from ms_dispatch.tracing.sizes import Size, dim_of, dims_of
from ms_dispatch.tracing.strides import Strides, c_order
from ms_dispatch.tracing.trace import current
from ms_dispatch.tracing.tracer import Cut, Replay, Tracer, broadcast, lift, node
from ms_dispatch.tracing.trials import Trial


@dataclass(frozen=True, eq=False)
class Region:
    """A part of an array: a Cut for each of its axes."""

    cuts: tuple[Cut, ...]

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(cut.length for cut in self.cuts if cut.step)

    @property
    def is_constant(self) -> bool:
        return all(type(dim) is int for cut in self.cuts for dim in cut)

    @property
    def replay(self) -> Replay:
        if self.is_constant:
            return operator.getitem, (*self._key(), ...)
        return _cut_out, self.cuts

    def read(self, x: Tracer) -> Tracer:
        if self.is_whole(x):
            return x.copy()
        known = x.known()
        if known is not None and self.is_constant:
            return lift(known[self._key()])
        return self._node(LOAD, [x.value], Spec(x.dtype, self.dims))

    def written(self, x: Tracer, content: Tracer) -> Tracer:
        """`x` after a write. The content broadcasts to the region."""
        if self.is_whole(x):
            return broadcast(content, x.dims)
        fitted = inference.stretched(content.value, self.dims)
        return self._node(STORE, [x.value, fitted], Spec(x.dtype, x.dims))

    def within(self, outer: Sequence[Cut], sizes: Sequence[Dim]) -> Region | None:
        """This part of that part of an array of `sizes`, as one region where that is simple."""
        cuts, inner = [], iter(self.cuts)
        for cut, size in zip(outer, sizes, strict=True):
            part = next(inner) if cut.step else None
            if part is None or cut.is_whole(size):
                cuts.append(part or cut)
            elif part.step or _is_inside(part.start, cut.length):
                start = cut.start + part.start * cut.step
                cuts.append(Cut(start, part.step * cut.step, part.length))
            else:
                return None
        return Region(tuple(cuts))

    def strides_in(self, x: Tracer) -> Strides:
        if x.strides.steps is None:
            return x.strides
        pairs = zip(self.cuts, x.strides.steps, strict=True)
        steps = tuple(abs(cut.step) * step for cut, step in pairs if cut.step)
        parts = [(self.cuts[axis], x.dims[axis]) for axis in x.strides.slowest_first()]
        while parts and parts[-1][0].is_whole(parts[-1][1]):
            parts.pop()
        is_unbroken = all(same(cut.length, 1) for cut, _ in parts[:-1]) and (
            not parts or parts[-1][0].step in (0, 1)
        )
        return Strides(steps, x.strides.is_packed and is_unbroken)

    def is_whole(self, x: Tracer) -> bool:
        return all(map(Cut.is_whole, self.cuts, x.dims))

    def _key(self) -> tuple[Any, ...]:
        def item(start: Dim, step: int, length: Dim) -> Dim | slice:
            stop = start + step * length
            return slice(start, None if stop < 0 else stop, step) if length else slice(0)

        return tuple(item(*cut) if cut.step else cut.start for cut in self.cuts)

    def _node(self, op: str, operands: list[Value], spec: Spec) -> Tracer:
        trace = current()
        starts = [trace.integer(cut.start) for cut in self.cuts]
        inputs = [*operands, trace.integers(self.dims), *starts]
        steps = tuple(cut.step for cut in self.cuts)

        def add() -> Node:
            added = trace.append(op, inputs, [spec], {"steps": steps})
            sizes = zip(self.cuts, trace.types[operands[0]].shape, strict=True)
            if not all(cut.step or _is_inside(cut.start, size) for cut, size in sizes):
                # A later access through the same indices checks them too, and so relieves this one.
                indices = {(at, starts[at]) for at, step in enumerate(steps) if not step}
                earlier = trace.scope.cache.get((LOAD, "unchecked", operands[0]))
                if earlier and earlier[1] <= indices:
                    trace.checks.discard(earlier[0])
                trace.scope.cache[LOAD, "unchecked", operands[0]] = (added, indices)
                trace.checks.add(added)
            return added

        return Tracer(next(trace.cached((op, *inputs, steps), add).writes()))


def _is_inside(index: Dim, size: Dim) -> bool:
    return bounds(index)[0] >= 0 and bounds(size - index)[0] > 0


def is_integer(item: object) -> bool:
    """Whether it indexes as one integer does. A bool is a mask instead."""
    if isinstance(item, Tracer):
        return item.is_scalar and item.dtype.kind in "iu"
    return isinstance(item, int | np.integer | Size | Expr) and not isinstance(item, bool)


def is_basic(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice) or is_integer(item)


def spelled_out(items: Sequence[Index], rank: int) -> list[Index]:
    """A key with an item for each axis, in place of an Ellipsis or of nothing at its end."""
    used = sum(item is not None and item is not ... for item in items)
    if used > rank or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for an array of {rank} dimensions")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[slice(None)] * (rank - used), *items[at + 1 :]]


def cut_of(item: Index, size: Dim) -> Cut:
    if not isinstance(item, slice):
        index = dim_of(item)
        if bounds(size - index)[1] <= 0 or bounds(size + index)[1] < 0:
            raise IndexError("an index is out of bounds")
        if bounds(index)[1] < 0 and bounds(size + index)[0] >= 0:
            index += size
        return Cut(index, 0)
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start = first if item.start is None else _bound(dim_of(item.start), size, low, high)
    stop = last if item.stop is None else _bound(dim_of(item.stop), size, low, high)
    span = stop - start if step > 0 else start - stop
    if item.start is not None and item.stop is not None:
        span = span if is_usual(span) else maximum(span, 0)
    return Cut(start, step, ceil_div(span, abs(step)))


def is_usual(margin: Dim) -> bool:
    return current().speculate(margin, Relation.NOT_NEGATIVE)


def _bound(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice's start or stop, counted from the front and clamped."""
    trace = current()
    # `x[-n:]` and `x[:-n]` are spelled with a minus, and `x[i - n:i]` is not.
    is_negated = isinstance(bound, Expr) and all(c < 0 for c in bound.terms.values())
    if bounds(bound)[1] < 0 or (is_negated and is_usual(-1 - bound)):
        bound += size
        return bound if is_usual(bound - low) else maximum(bound, low)
    if is_negated or not is_usual(bound):
        wrapped = node("Where", lift(bound) < 0, lift(bound + size), lift(bound))
        return minimum(maximum(trace.dim_in(wrapped.value), low), high)
    return bound if is_usual(high - bound) else minimum(bound, high)


def _located(x: Tracer, items: Sequence[Index]) -> tuple[Tracer, Region]:
    """The region that a key names, in the outermost array that it can be said of."""
    picking = [item for item in items if item is not None]
    region = Region(tuple(map(cut_of, picking, x.dims)))
    window = x.window
    if window is not None and window.cuts is not None:
        joined = region.within(window.cuts, window.parent.dims)
        if joined is not None:
            return window.parent, joined
    return x, region


def _with_new_axes(dims: Sequence[Dim], items: Sequence[Index]) -> list[Dim]:
    sizes = iter(dims)
    return [1 if item is None else next(sizes) for item in items if not is_integer(item)]


def index(x: Tracer, key: Sequence[Index]) -> Tracer:
    """`x[key]` for a key of integers, slices, None and Ellipsis."""
    items = spelled_out(key, x.ndim)
    parent, region = _located(x, items)
    if len(key) == x.ndim and all(map(is_integer, key)):
        return region.read(parent).copy()
    view = parent.viewed(region.read, region.written, region.replay, region.cuts)
    view.strides = region.strides_in(parent)
    has_new_axes = any(item is None for item in items)
    return regrouped(view, _with_new_axes(region.dims, items)) if has_new_axes else view


def _cut_out(array: Array, cuts: tuple[Cut, ...]) -> Array:
    view: Array = array[(*Region(cuts)._key(), ...)]
    return view


def store(x: Tracer, key: Sequence[Index], content: Tracer) -> None:
    """`x[key] = content` for such a key. The content has the array's dtype."""
    items = spelled_out(key, x.ndim)
    if content.ndim and len(key) == x.ndim and all(map(is_integer, key)):
        raise ValueError("setting an array element with a sequence")
    parent, region = _located(x, items)
    dims = _with_new_axes(region.dims, items)
    content = without_leading_axes(content, len(dims))
    if len(dims) > len(region.dims):
        content = reshaped(broadcast(content, dims), region.dims)
    coverage = Coverage.ALL if region.is_whole(parent) else Coverage.STORED
    parent.assign(region.written(parent.copy(), content), coverage)


def without_leading_axes(content: Tracer, rank: int) -> Tracer:
    """An assignment drops leading axes of size 1 from its right side."""
    extra = content.ndim - rank
    for dim in content.dims[: max(extra, 0)]:
        inference.require_equal(dim, 1)
    return reshaped(content, content.dims[extra:]) if extra > 0 else content


def reshaped(a: Tracer, shape: ShapeLike) -> Tracer:
    """The elements in another shape, and in memory of their own."""
    dims = dims_of(shape)
    result: Tracer = (
        a.copy() if same_shape(a.dims, tuple(dims)) else node("Reshape", a, dims, allowzero=1)
    )
    return result


def regrouped(a: Tracer, shape: ShapeLike) -> Tracer:
    """A reshape of which NumPy is known to give a view: one that adds or drops axes of size 1."""
    dims = tuple(dims_of(shape))
    view = a.viewed(
        lambda x: reshaped(x, dims), lambda x, part: reshaped(part, x.dims), (np.reshape, dims)
    )
    if a.strides.steps == (0,):
        view.strides = a.strides.picked([0] * view.ndim)
    elif a.is_dense or a.ndim <= 1:
        view.strides = _in_c_order(a, view)
    else:
        own = iter(range(a.ndim))
        view.strides = a.strides.picked(
            None if same(dim, 1) else next(at for at in own if same(a.dims[at], dim))
            for dim in view.dims
        )
    return view


def _in_c_order(a: Tracer, view: Tracer) -> Strides:
    return replace(c_order(view.ndim), is_packed=a.strides.is_packed)


def reshape(a: Tracer, shape: ShapeLike) -> Tracer:
    """np.reshape in C order."""
    dims = tuple(dims_of(shape))
    if a.is_dense or a.ndim <= 1:
        return regrouped(a, dims)
    result = a.viewed(lambda x: reshaped(x, dims), None, (np.reshape, dims))
    if a.is_c_ordered or result.ndim <= 1:
        result.strides = _in_c_order(a, result)
    elif _groups_axes_alike_on_every_run(a.dims, result.dims):
        tried = result.copy()
        Trial(np.reshape, [a, tried.shape]).lay_out(tried, may_shrink=False)
        result.strides = replace(tried.strides, is_packed=a.strides.is_packed)
    return result


def _groups_axes_alike_on_every_run(before: Sequence[Dim], after: Sequence[Dim]) -> bool:
    """Whether a reshape is of constant sizes, only merges axes or only splits them.

    Otherwise sizes that happen to be equal may spare NumPy the copy, and so change the order.
    """
    old, new = (
        {structure(simplify(x)) for x in itertools.accumulate(dims, operator.mul, initial=1)}
        for dims in (before, after)
    )
    return old <= new or new <= old or all(isinstance(dim, int) for dim in (*before, *after))


def transposed(a: Tracer, order: Sequence[int]) -> Tracer:
    order = tuple(order)
    back = tuple(sorted(range(len(order)), key=order.__getitem__))
    if sorted(order) != list(range(a.ndim)):
        raise ValueError("the axes do not match the array")
    if order == tuple(range(a.ndim)):
        return regrouped(a, a.dims)
    replay: Replay = (np.transpose, order)
    view = a.viewed(
        lambda x: node("Transpose", x, perm=order),
        lambda x, view: node("Transpose", view, perm=back),
        replay,
    )
    view.strides = a.strides.picked(order)
    return view


def read_only(parent: Tracer, view: Tracer) -> NoReturn:
    """The `write` of a view that NumPy makes read-only."""
    raise ValueError("assignment destination is read-only")
