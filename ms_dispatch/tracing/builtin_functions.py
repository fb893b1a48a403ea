"""Python's built-in functions, and a few of the standard library's."""

from __future__ import annotations

import abc
import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ms_dispatch.graph import Dim, maximum, minimum
from ms_dispatch.tracing import (
    attributes,
    boundary,
    classes,
    control,
    deques,
    lists,
    operations,
    prelude,
)
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.calls import BUILTINS, call_with
from ms_dispatch.tracing.containers import get_item, pairs_of
from ms_dispatch.tracing.inference import require_equal
from ms_dispatch.tracing.iteration import as_list, items_of, iterator, series_of
from ms_dispatch.tracing.objects import (
    ABSENT,
    DictObject,
    Generator,
    Instance,
    ListObject,
    Mutable,
    Partial,
    Primitive,
    Range,
    Series,
    is_constant,
)
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.refusals import Location
from ms_dispatch.tracing.scalars import UFUNCS, as_bool, as_python, truncated
from ms_dispatch.tracing.sizes import Size, dim_of, size_of
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Tracer, is_weak, lift, require
from ms_dispatch.tracing.trials import leaves_of

Builtin = Callable[..., Any]


def builtin(*functions: object) -> Callable[[Builtin], Builtin]:
    """Declares what stands for these, given one option of each argument at a time."""

    def declare(implementation: Builtin) -> Builtin:
        def run(*arguments: StandIn, **keywords: StandIn) -> StandIn:
            return control.for_each_option(
                functools.partial(implementation, **keywords), *arguments
            )

        BUILTINS.update(dict.fromkeys(functions, run))
        return implementation

    return declare


def _inlined(function: Builtin, *first: object) -> Builtin:
    return lambda *given, **named: call_with(outside().fixed(function), (*first, *given), named)


def _on_constants(function: Builtin) -> Builtin:
    complaint = f"{function.__name__} is compiled only for constants"

    def run(*arguments: StandIn, **keywords: StandIn) -> StandIn:
        given = leaves_of([*arguments, *keywords.values()])
        if any(isinstance(x, Tracer) or callable(x) for x in given):
            refuse(complaint)
        return boundary.on_constants(function, arguments, keywords, complaint)

    def checked(*arguments: StandIn, **keywords: StandIn) -> StandIn:
        # The real form of a deque is a list, and that of any mapping a dict, which print otherwise.
        if any(isinstance(x, Mutable) for x in leaves_of([*arguments, *keywords.values()])):
            refuse(complaint)
        return boundary.with_real(run, arguments, keywords)

    return checked


def _extreme(is_better: Builtin, of_sizes: Callable[[Dim, Dim], Dim]) -> Builtin:
    def run(*given: StandIn, **named: StandIn) -> StandIn:
        if len(given) > 1 and not named and all(type(x) in (int, Size) for x in given):
            return size_of(functools.reduce(of_sizes, map(dim_of, given)))
        return _inlined(prelude.extreme, is_better)(*given, **named)

    return run


def _scalar(x: StandIn) -> Tracer:
    if not (is_weak(x) or isinstance(x, Tracer)):
        refuse(classes.describe(x))
    if lift(x).ndim:
        raise TypeError("only an array of no axes is a number")
    return lift(x)


@builtin(int)
def _int(x: StandIn = 0, /) -> StandIn:
    if is_constant(x):
        return int(x)
    return x if isinstance(x, Size) else truncated(_scalar(x))


@builtin(operator.index)
def _index(x: StandIn, /) -> StandIn:
    return size_of(dim_of(x))


@builtin(float)
def _float(x: StandIn = 0.0, /) -> StandIn:
    if is_constant(x):
        return float(x)
    if _scalar(x).dtype.kind == "c":
        refuse("a complex number is made a float")
    return as_python(lift(_scalar(x), float))


@builtin(complex)
def _complex(real: StandIn = 0, imag: StandIn = 0) -> StandIn:
    if is_constant((real, imag)):
        return complex(real) if isinstance(real, str) else complex(real, imag)
    require(np.isfinite(_scalar(imag)))
    return as_python(lift(_scalar(real), complex) + lift(_scalar(imag), complex) * 1j)


@builtin(round)
def _round(x: StandIn, ndigits: StandIn = None) -> StandIn:
    if is_constant((x, ndigits)):
        return round(x, ndigits)
    if isinstance(x, Tracer) and x.dtype == bool:
        raise TypeError("NumPy's bool cannot be rounded")
    if ndigits is None and (is_weak(x) or getattr(x, "is_scalar", False)):
        scalar = _scalar(x)
        return truncated(lift(np.rint(scalar)) if scalar.dtype.kind == "f" else scalar)
    if isinstance(x, Tracer) and x.is_scalar:
        return boundary.call_pure(np.round, (x, ndigits), {})
    refuse("round with digits is not compiled for a Python float")


@builtin(range)
def _range(*bounds: StandIn) -> StandIn:
    dims = [*map(dim_of, bounds)]
    if not 1 <= len(dims) <= 3 or all(isinstance(dim, int) for dim in dims):
        return range(*dims)
    start, stop = (0, dims[0]) if len(dims) == 1 else dims[:2]
    step = dims[2] if len(dims) == 3 else 1
    if isinstance(step, int):
        range(0, 0, step)  # raises for a step of 0
    else:
        current().require_not_negative(step - 1 if step.hint > 0 else -1 - step)
    return Range(start, stop, step)


@builtin(enumerate)
def _enumerate(iterable: StandIn, start: StandIn = 0) -> StandIn:
    if isinstance(iterable, Generator | Instance):
        return _inlined(prelude.numbered)(iterable, start)
    series, first = series_of(iterable), dim_of(start)
    return iterator(series.length, lambda at: (size_of(first + at), series.item(at)), [series])


@builtin(zip)
def _zip(*iterables: StandIn, strict: bool = False) -> Series:
    sources = [*map(series_of, iterables)]
    if not isinstance(is_strict := operations.truth(strict), bool):
        refuse("only a run can tell whether this zip is strict")
    shortest = require_equal if is_strict else minimum
    length = functools.reduce(shortest, [each.length for each in sources] or [0])
    return iterator(length, lambda at: tuple(each.item(at) for each in sources), sources)


@builtin(reversed)
def _reversed(sequence: StandIn, /) -> Series:
    operations.length(sequence)  # raises for an iterator
    series = series_of(sequence)
    return iterator(series.length, lambda at: series.item(series.length - 1 - at), [series])


@builtin(itertools.pairwise)
def _pairwise(iterable: StandIn, /) -> Series:
    series = series_of(as_list(iterable) if isinstance(iterable, Series) else iterable)
    count = maximum(series.length - 1, 0)
    return iterator(count, lambda at: (series.item(at), series.item(at + 1)), [series])


@builtin(itertools.product)
def _product(*iterables: StandIn, repeat: int = 1) -> Series:
    is_range = [isinstance(x, range | Range) for x in iterables]
    given = (x if plain else as_list(x) for x, plain in zip(iterables, is_range, strict=True))
    sources = [*map(series_of, given)] * repeat

    def item(at: Dim) -> tuple[StandIn, ...]:
        items = []
        for source in sources[::-1]:
            items.append(source.item(at % source.length))
            at //= source.length
        return tuple(items[::-1])

    return iterator(math.prod(source.length for source in sources), item, sources)


def _ndindex(*shape: StandIn) -> Series:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(*map(_range, sizes))


def _next(iterator: StandIn, /, *default: StandIn) -> StandIn:
    if not isinstance(iterator, Generator):
        refuse("next is compiled for a generator that is made in the call")
    return _inlined(prelude.first)(iterator, *default)


@builtin(iter)
def _iter(iterable: StandIn, /) -> StandIn:
    return iterable if isinstance(iterable, Generator) else _inlined(prelude.chained)(iterable)


def _sorting_order(keys: ListObject, reverse: StandIn) -> StandIn:
    """The positions of numbers, or of tuples of numbers, in the order of a stable sort."""
    parts, is_falling = lists.parts_of(keys), operations.truth(reverse)
    if not isinstance(is_falling, bool):
        refuse("only a run can tell the direction of this sort")
    if is_constant(parts):
        return ListObject(sorted(range(len(parts)), key=parts.__getitem__, reverse=is_falling))
    stack = lists.stacked(parts)
    order: StandIn = None
    for _, rows, _ in reversed(list(stack.by_column())):
        if stack.layout.is_ragged or rows.ndim != 1 or rows.dtype.kind not in "if":
            refuse("sorted is compiled for keys that are numbers, or tuples of numbers")
        require(rows == rows)
        ranks = rows if order is None else rows[order]
        if is_falling:
            ranks = -ranks if rows.dtype.kind == "f" else ~ranks
        step = np.argsort(ranks, stable=True)
        order = step if order is None else order[step]
    return order


@builtin(list)
def _list(iterable: StandIn = (), /) -> ListObject:
    return as_list(iterable)


@builtin(tuple)
def _tuple(iterable: StandIn = (), /) -> tuple[StandIn, ...]:
    return items_of(iterable)


def _dict(source: StandIn = (), /, **named: object) -> DictObject:
    return DictObject.of(pairs_of(source) | named)


@builtin(("copy", "copy"), ("copy", "deepcopy"))
def _copy(x: StandIn, /) -> StandIn:
    if isinstance(x, Tracer):
        return call_with(attributes.get_attribute(x, "copy"), ["K"], {})
    return x if is_weak(x) else refuse("copy is compiled for arrays and numbers")


@builtin(type)
def _type(x: StandIn, /) -> type:
    return classes.type_of(x)


@builtin(isinstance)
def _isinstance(x: StandIn, wanted: StandIn, /) -> bool:
    if isinstance(wanted, tuple):
        return any(_isinstance(x, each) for each in wanted)
    if type(wanted) not in classes.PLAIN_METACLASSES:
        refuse("isinstance is compiled for plain classes")
    is_instance = functools.partial(issubclass, classes.type_of(x), wanted)
    if isinstance(wanted, abc.ABCMeta) and not is_instance():
        # The class may yet be registered.
        guards = outside().guards
        guards.check(Code.IS, guards.find(Code.RESULT, guards.constant(is_instance)), False)
    return is_instance()


@builtin(callable)
def _callable(x: StandIn, /) -> bool:
    return isinstance(x, Partial) or classes.owner_of(classes.type_of(x), "__call__") is not None


@builtin(np.isscalar)
def _isscalar(x: StandIn, /) -> bool:
    if isinstance(x, Instance):
        refuse(classes.describe(x))
    return np.isscalar(x) if is_constant(x) else is_weak(x) or getattr(x, "is_scalar", False)


@builtin(hasattr)
def _hasattr(x: StandIn, name: str, /) -> StandIn:
    if isinstance(x, Tracer):
        return hasattr(classes.type_of(x), name)
    found = attributes.find_attribute(x, name)
    return as_bool(control.is_present(found))


@builtin(getattr)
def _getattr(x: StandIn, name: str, default: StandIn = ABSENT, /) -> StandIn:
    found = control.or_default(attributes.find_attribute(x, name), default)
    return control.present(found, AttributeError(name))


@builtin(super)
def _super(after: type, receiver: StandIn, /) -> attributes.Super:
    if not isinstance(receiver, Instance):
        refuse("super() is compiled in the methods of instances")
    return attributes.Super(after, receiver)


#: These get their arguments as they are, an Either too.
_DIRECT: dict[Hashable, Builtin] = {
    sum: _inlined(prelude.total),
    math.prod: _inlined(prelude.product),
    any: _inlined(prelude.any_true),
    all: _inlined(prelude.all_true),
    divmod: _inlined(prelude.quotient_and_rest),
    functools.reduce: _inlined(prelude.reduce),
    map: _inlined(prelude.mapped),
    filter: _inlined(prelude.filtered),
    itertools.accumulate: _inlined(prelude.accumulated),
    itertools.chain: _inlined(prelude.chained),
    itertools.count: _inlined(prelude.counted),
    sorted: _inlined(prelude.ordered, Primitive(_sorting_order, Location("", 0))),
    ("scipy.special._logsumexp", "softmax"): _inlined(prelude.softmax),
    ("scipy.special._logsumexp", "log_softmax"): _inlined(prelude.log_softmax),
    ("scipy.special._logsumexp", "logsumexp"): _inlined(prelude.logsumexp),
    min: _extreme(operator.lt, minimum),
    max: _extreme(operator.gt, maximum),
    next: _next,
    dict: _dict,
    collections.deque: deques.make,
    np.ndindex: _ndindex,
    setattr: attributes.set_attribute,
    len: operations.length,
    abs: functools.partial(operations.unary, operator.abs),
    pow: lambda a, b, /: operations.binary(operator.pow, a, b),
    bool: lambda x=False, /: as_bool(operations.truth(x)),
    slice: slice,
    operator.getitem: get_item,
    functools.partial: lambda function, /, *given, **named: Partial(function, given, named),
    **{function: _on_constants(function) for function in (str, repr, ord, chr)},
}
BUILTINS.update(_DIRECT)
for _function, _ufunc in UFUNCS.items():
    _apply = operations.unary if _ufunc.nin == 1 else operations.binary
    BUILTINS[_function] = functools.partial(_apply, _function)
