"""Calls translations and pure library functions, which take real lists and dicts."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch.graph import Array, Expr
from ms_dispatch.tracing import lists, views
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.classes import describe
from ms_dispatch.tracing.control import for_each_option
from ms_dispatch.tracing.float_errors import raising_warnings
from ms_dispatch.tracing.list_layouts import Column, Record
from ms_dispatch.tracing.objects import (
    DictObject,
    Either,
    ListObject,
    Range,
    Series,
    is_constant,
    like,
)
from ms_dispatch.tracing.sizes import Symbolic, length_of_range, size_of
from ms_dispatch.tracing.strides import Strides
from ms_dispatch.tracing.table import TRACED, Translation
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    is_symbolic,
    is_weak,
    lift,
    python_type,
    require,
    require_at_least,
)
from ms_dispatch.tracing.translation import call_function, name_of
from ms_dispatch.tracing.trials import Trial, leaves_of

_PURE_MODULES = ("math", "cmath", "numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
#: How the names of NumPy's functions start that touch files, settings, the screen or the clock.
_IMPURE = (
    *("load", "save", "fromfile", "fromregex", "genfromtxt", "memmap", "get", "show", "info"),
    *("seterr", "setbuf", "set_", "print", "errstate", "test", "array2", "array_str", "array_repr"),
    *("datetime", "busday", "is_busday"),
)
_READING_STRIDES = (
    *(np.nditer, np.isfortran, np.lib.stride_tricks.as_strided),
    *(np.shares_memory, np.may_share_memory),
)
_JOINS = (np.concatenate, np.hstack, np.vstack, np.stack, np.dstack, np.column_stack, np.block)


def is_pure(function: object) -> bool:
    """Whether it is a library's, and its result follows from its arguments alone."""
    if isinstance(function, types.BuiltinFunctionType) and isinstance(function.__self__, np.ufunc):
        return function.__name__ != "at"
    if isinstance(function, np.ufunc):
        return "vectorized" not in function.__name__
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    return module in _PURE_MODULES and not name.startswith(_IMPURE)


def to_real(x: StandIn) -> Any:
    """An argument as translations take it. A list of changing length becomes an array."""
    if isinstance(x, Tracer | Symbolic) or is_constant(x):
        return x
    if isinstance(x, tuple):
        return like(x, [*map(to_real, x)])
    if isinstance(x, slice):
        return slice(*(to_real(bound) for bound in (x.start, x.stop, x.step)))
    if isinstance(x, ListObject):
        parts = lists.unopened_parts(x)
        return _as_array(lists.stacked(parts)) if lists.has_stack(parts) else [*map(to_real, parts)]
    if isinstance(x, DictObject):
        return {key: to_real(item) for key, item in x.items().items()}
    if isinstance(x, Range):
        # Of an empty range NumPy would make floats.
        require_at_least(length_of_range(x.start, x.stop, x.step), 1)
        return TRACED[np.arange](*map(size_of, (x.start, x.stop, x.step)))
    if isinstance(x, Either):
        return _one_number(x)
    refuse("an iterator is given to NumPy" if isinstance(x, Series) else describe(x))


def _one_number(x: Either) -> Tracer:
    """Inside a list or an index, it does not matter whose number it is, Python's or NumPy's."""
    options = [option for _, option in x.options]
    is_number = [is_weak(each) or getattr(each, "ndim", None) == 0 for each in options]
    dtypes = {
        np.dtype(python_type(x)) if is_weak(x) else getattr(x, "dtype", None) for x in options
    }
    if not all(is_number) or len(dtypes) > 1:
        raise _Undecided(x)
    return lists.one_scalar(x)


class _Undecided(Exception):
    """An argument holds an Either that takes a branch for each option."""


def _as_array(stack: lists.Stack) -> Tracer:
    # An empty list tells NumPy neither the dtype nor the shape of its items.
    require_at_least(stack.length, 1)
    columns, pattern = [_column_as_array(*each) for each in stack.by_column()], stack.layout.pattern

    def joined(pattern: Any, remaining: Iterator[Tracer]) -> Any:
        if pattern is None:
            return next(remaining).copy()
        if isinstance(pattern, Record):
            pattern = pattern.patterns if pattern.keys is None else refuse("NumPy is given dicts")
        return TRACED[np.stack]([joined(each, remaining) for each in pattern], 1)

    return joined(pattern, iter(columns))


def _column_as_array(column: Column, first: StandIn, second: StandIn) -> Tracer:
    if column.is_ragged:
        count, length = first.shape[0], second.shape[0] // first.shape[0]
        require(first == (TRACED[np.arange](count) + 1) * length)
        return views.reshaped(second, [count, length, *second.dims[1:]])
    floats = [at for at, cls in enumerate(column.types) if issubclass(cls, float)]
    if 0 < len(floats) < len(column.types):
        # Of integers alone, NumPy would make another dtype.
        require(np.isin(second, floats).any())
    return lift(first)


def _has_turned_items(x: StandIn) -> bool:
    """Such a list becomes one array in C's order, whereas a join would follow its items'."""
    parts = lists.unopened_parts(x) if isinstance(x, ListObject) else ()
    columns = lists.layout_of(parts).columns if lists.has_stack(parts) else ()
    return not all(column.is_c_ordered for column in columns)


def _joined_already(
    function: Translation, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> StandIn:
    """What joining a ragged list along its first axis gives, or None for any other call."""
    is_join = any(function is each for each in (np.concatenate, np.hstack, np.vstack))
    if not is_join or len(arguments) != 1 or not isinstance(arguments[0], ListObject):
        return None
    parts, axis = lists.parts_of(arguments[0]), keywords.get("axis", 0)
    if not lists.has_stack(parts) or keywords.keys() - {"axis"} or type(axis) is not int or axis:
        return None
    stack = lists.stacked(parts)
    joined = stack.arrays[-1]
    if not stack.layout.is_ragged or function is (np.vstack if joined.ndim == 1 else np.hstack):
        return None
    require_at_least(stack.length, 1)
    return joined.copy()


def from_real(x: Any) -> StandIn:
    """What a translation or a library function gave, as the interpreter has it."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray:
            refuse(f"a {type(x).__name__} is not compiled")
        array = lift(x).as_array()
        if not x.flags.writeable:
            array = array.viewed(Tracer.copy, views.read_only)
        array.strides = Strides.of(x)
        return array
    if isinstance(x, Tracer):
        known = x.known() if x.is_scalar else None
        return x if known is None else known[()]
    if isinstance(x, tuple):
        # An array may stand in it twice, as in what np.diag_indices gives.
        made = {id(item): from_real(item) for item in x}
        return like(x, [made[id(item)] for item in x])
    if isinstance(x, ListObject):
        return x
    if isinstance(x, list):
        return ListObject([*map(from_real, x)])
    if not (isinstance(x, Symbolic | Expr) or is_constant(x)):
        refuse(f"a {type(x).__name__} is not compiled")
    return size_of(x) if isinstance(x, Expr) else x


def _replaced(x: StandIn, either: Either, option: object) -> StandIn:
    if isinstance(x, ListObject):
        return ListObject([_replaced(part, either, option) for part in lists.parts_of(x)])
    if isinstance(x, tuple):
        return like(x, [_replaced(item, either, option) for item in x])
    if isinstance(x, slice):
        return slice(*_replaced((x.start, x.stop, x.step), either, option))
    return option if x is either else x


def with_real(
    function: Callable[..., Any],
    arguments: Sequence[StandIn],
    keywords: Mapping[str, StandIn] = {},
    original: Callable[..., Any] | None = None,
) -> StandIn:
    """Calls a translation. NumPy's `original`, if given, tells how its new arrays lie in memory."""

    def run(*given: StandIn) -> StandIn:
        try:
            real = [*map(to_real, given)]
        except _Undecided as undecided:
            (either,) = undecided.args
            return for_each_option(lambda x: run(*_replaced(given, either, x)), either)
        named = dict(zip(keywords, real[len(arguments) :], strict=True))
        positional = real[: len(arguments)]
        result = function(*positional, **named)
        is_translated = not any(isinstance(x, np.ndarray) for x in leaves_of(result))
        if original and is_translated and any(map(is_symbolic, leaves_of(real))):
            Trial(original, positional, named).lay_out(result)
        return from_real(result)

    return for_each_option(run, *arguments, *keywords.values())


def call_pure(
    function: Translation, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> StandIn:
    """A library's function: translated, or simply called where its arguments are constant."""
    if any(function is join for join in _JOINS) and any(map(_has_turned_items, arguments)):
        refuse("a list of changing length is joined whose arrays may not be in C's order")
    if (joined := _joined_already(function, arguments, keywords)) is not None:
        return joined
    return with_real(functools.partial(_call_pure, function), arguments, keywords, function)


def _call_pure(function: Translation, /, *arguments: StandIn, **keywords: StandIn) -> Any:
    leaves = list(leaves_of((arguments, keywords)))
    is_known = not any(isinstance(leaf, Tracer | Symbolic) for leaf in leaves)
    if is_known and (function not in TRACED or not _may_be_large(function)):
        return evaluated(function, arguments, keywords)
    if function in TRACED:
        return call_function(function, arguments, keywords)
    ufunc = getattr(function, "__self__", function)
    if not isinstance(ufunc, np.ufunc):
        return on_constants(function, arguments, keywords, f"{name_of(function)} is not compiled")
    # The call is restated as `__array_ufunc__` would get it.
    method, out = "__call__" if function is ufunc else function.__name__, keywords.pop("out", None)
    if function is ufunc and len(arguments) > ufunc.nin:
        arguments, out = arguments[: ufunc.nin], arguments[ufunc.nin :]
    elif method in ("reduce", "accumulate") and len(arguments) == 2 and "axis" not in keywords:
        arguments, keywords["axis"] = arguments[:-1], arguments[-1]
    if out is not None:
        keywords["out"] = (out,) if isinstance(out, Tracer) else out
    return TRACED["ufunc"](ufunc, method, arguments, keywords)


def _may_be_large(function: object) -> bool:
    """These are better filled on each run than copied from a constant."""
    return any(function is each for each in (np.zeros, np.ones, np.empty, np.full))


def evaluated(
    function: Translation, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> Any:
    """A call that would warn raises instead, and so is left to Python."""
    with np.errstate(all="ignore"), raising_warnings():
        return function(*arguments, **keywords)


def on_constants(
    function: Translation,
    arguments: Sequence[StandIn],
    keywords: Mapping[str, StandIn],
    complaint: str,
) -> Any:
    """Calls a pure function that has no translation, provided that its arrays are constant."""
    arrays: list[Array] = []

    def known(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(known, x))
        if isinstance(x, Tracer) and function in _READING_STRIDES:
            refuse(complaint)
        if isinstance(x, Tracer) and (array := x.known()) is not None:
            if not x.is_c_ordered:
                array = x.strides.copy_of(array) if x.strides.is_packed else refuse(complaint)
            arrays.append(array)
            return array[()] if x.is_scalar else array
        return refuse(complaint) if isinstance(x, Tracer | Symbolic) else x

    given, named = known(tuple(arguments)), {name: known(x) for name, x in keywords.items()}
    result = evaluated(function, given, named)
    for leaf in leaves_of(result):
        if isinstance(leaf, np.ndarray) and any(np.may_share_memory(leaf, x) for x in arrays):
            refuse(complaint)
    return result
