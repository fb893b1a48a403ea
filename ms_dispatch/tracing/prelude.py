"""Python's functions that loop or branch, and a few of SciPy's, written to be inlined.

These are interpreted, and never run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_NOTHING = NotImplemented


def total(items: Iterable[Any], /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def any_true(items: Iterable[object], /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_true(items: Iterable[object], /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def _is_same(a: Any, b: Any) -> Any:
    """Containers ask `a is b` first, which only Python can tell of two NaNs."""
    is_number = isinstance(a, (float, complex, np.inexact))
    if is_number and type(a) is type(b) and a != a and b != b:
        raise ValueError
    return a == b


def contains(items: Iterable[object], wanted: object) -> bool:
    for item in items:  # noqa: SIM110
        if _is_same(item, wanted):
            return True
    return False


def position(items: Iterable[object], wanted: object, /) -> int:
    for at, item in enumerate(items):
        if _is_same(item, wanted):
            return at
    raise ValueError


def equal(first: Sequence[object], second: Sequence[object]) -> bool:
    if len(first) != len(second):
        return False
    for a, b in zip(first, second, strict=False):  # noqa: SIM110
        if not _is_same(a, b):
            return False
    return True


def extreme(
    is_better: Callable[[Any, Any], object],
    /,
    *given: Any,
    key: Callable[[Any], Any] | None = None,
    default: Any = _NOTHING,
) -> Any:
    """`min` or `max`. Of equals, and beside a NaN, the first stays."""
    items = given if len(given) > 1 else list(given[0])
    if not items:
        if default is _NOTHING:
            raise ValueError
        return default
    best = items[0]
    best_rank = best if key is None else key(best)
    for at in range(1, len(items)):
        item = items[at]
        rank = item if key is None else key(item)
        if is_better(rank, best_rank):
            best, best_rank = item, rank
    return best


def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], *initial: Any) -> Any:
    listed = [*initial, *items]
    result = listed[0]
    for at in range(1, len(listed)):
        result = function(result, listed[at])
    return result


def mapped(function: Callable[..., Any], first: Iterable[Any], /, *others: Any) -> Iterator[Any]:
    if others:
        return (function(*items) for items in zip(first, *others, strict=False))
    return (function(item) for item in first)


def filtered(test: Callable[[Any], object] | None, items: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in items if (item if test is None else test(item)))


def first(items: Iterable[Any], default: Any = _NOTHING, /) -> Any:
    for item in items:
        return item
    if default is _NOTHING:
        raise StopIteration
    return default


def numbered(items: Iterable[Any], at: int) -> Iterator[tuple[int, Any]]:
    for item in items:
        yield at, item
        at += 1


def chained(*iterables: Iterable[Any]) -> Iterator[Any]:
    for items in iterables:
        yield from items


def counted(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def accumulated(items: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    running, has_begun = initial, initial is not None
    if has_begun:
        yield running
    for item in items:
        if has_begun:
            running = running + item if func is None else func(running, item)
        else:
            running, has_begun = item, True
        yield running


def ordered(
    order_of: Callable[[list[Any], object], Iterable[int]],
    items: Iterable[Any],
    /,
    *,
    key: Callable[[Any], Any] | None = None,
    reverse: object = False,
) -> list[Any]:
    listed = list(items)
    keys = listed if key is None else [key(item) for item in listed]
    return [listed[at] for at in order_of(keys, reverse)]


def precedes(
    is_less: Callable[[Any, Any], Any], first: Sequence[Any], second: Sequence[Any]
) -> Any:
    """Compares sequences, as `<` and its like do."""
    for a, b in zip(first, second, strict=False):
        if not _is_same(a, b):
            return is_less(a, b)
    return is_less(len(first), len(second))


def softmax(x: Any, axis: Any = None) -> Any:
    powers = np.exp(x - np.max(x, axis, keepdims=True))
    return powers / np.sum(powers, axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    peak = np.max(x, axis, keepdims=True)
    shifted = x - np.where(np.isfinite(peak), peak, 0)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a)
    if a.dtype.kind != "f" or not a.ndim:
        raise TypeError
    peak = np.max(a, axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(a - peak), axis, keepdims=True)) + peak
    return np.sum(total, axis, keepdims=keepdims)


def quotient_and_rest(a: Any, b: Any, /) -> tuple[Any, Any]:
    return a // b, a % b
