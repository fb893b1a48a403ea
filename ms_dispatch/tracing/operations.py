"""Python's operators, and truth, on every kind of object that the interpreter has."""

from __future__ import annotations

import enum
import functools
import operator

import numpy as np

from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.tracing import boundary, control, lists, prelude, views
from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.calls import call
from ms_dispatch.tracing.classes import describe, special_method, type_of
from ms_dispatch.tracing.control import Flag
from ms_dispatch.tracing.iteration import as_list, is_number, series_of
from ms_dispatch.tracing.objects import (
    DictObject,
    Either,
    Function,
    Instance,
    ListObject,
    Mutable,
    Partial,
    Range,
    Series,
    is_constant,
)
from ms_dispatch.tracing.outside import MAX_ITEMS, outside
from ms_dispatch.tracing.scalars import UFUNCS, Operator, arithmetic, as_bool
from ms_dispatch.tracing.sizes import Size, Symbolic, dim_of, size_of
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Number, Tracer, is_weak, lift, python_type

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_EQUALITIES = (operator.eq, operator.ne)


def truth(x: StandIn) -> Flag:
    if isinstance(x, Either):
        return control.as_flag(control.for_each_option(lambda each: as_bool(truth(each)), x))
    if isinstance(x, Number | Tracer):
        scalar = lift(x)
        return control.as_flag(lift(views.reshaped(scalar, ()) if scalar.ndim else scalar, bool))
    if isinstance(x, Size):
        return current().compare(x.dim, Relation.NOT_ZERO)
    if isinstance(x, ListObject | DictObject | Range):
        return truth(length(x))
    if isinstance(x, Instance):
        method = special_method(x, "__bool__") or special_method(x, "__len__")
        return method is None or truth(call(method))
    if isinstance(x, Series) and x.spent is None:
        return truth(length(x))
    return bool(x) if isinstance(x, tuple) or is_constant(x) else True


def length(x: StandIn) -> StandIn:
    if isinstance(x, Either):
        return control.for_each_option(length, x)
    if isinstance(x, ListObject):
        return lists.length_of(x)
    if isinstance(x, Instance) and (method := special_method(x, "__len__")):
        return call(method)
    if isinstance(x, tuple) or is_constant(x):
        return len(x)
    if isinstance(x, Series) and x.spent is not None:
        raise TypeError("an iterator has no len()")
    return size_of(series_of(x).length)


def unary(function: Operator, x: StandIn) -> StandIn:
    if isinstance(x, Either):
        return control.for_each_option(functools.partial(unary, function), x)
    if method := special_method(x, f"__{function.__name__}__"):
        return call(method)
    if is_constant(x):
        return boundary.evaluated(function, [x], {})
    if not (is_weak(x) or isinstance(x, Tracer)):
        refuse(describe(x))
    return boundary.with_real(
        functools.partial(arithmetic, function), [x], {}, _to_try(function, x)
    )


def binary(function: Operator, a: StandIn, b: StandIn) -> StandIn:
    """Arithmetic, or a comparison of values."""
    if isinstance(a, Either) or isinstance(b, Either):
        return control.for_each_option(functools.partial(binary, function), a, b)
    if isinstance(a, Instance) or isinstance(b, Instance) or _is_overloaded(function, a, b):
        return _by_methods(function, a, b)
    if is_constant(a) and is_constant(b):
        return boundary.from_real(boundary.evaluated(function, [a, b], {}))
    is_array = [isinstance(x, Tracer | np.generic) for x in (a, b)]
    is_sequence = [isinstance(x, tuple | ListObject) for x in (a, b)]
    repeats = function is operator.mul and any(map(is_number, (a, b)))
    if any(is_sequence) and (repeats or not any(is_array)):
        return _on_sequences(function, a, b)
    for x, other in ((a, b), (b, a)):
        if not (is_weak(x) or isinstance(x, Tracer | np.number | np.bool_ | tuple | ListObject)):
            is_plain = x is None or type(x) is str
            if function in _EQUALITIES and is_plain and isinstance(other, Symbolic):
                return function is operator.ne
            if function in _EQUALITIES and x is None and getattr(other, "is_scalar", False):
                return function(other.dtype.type(0), None)
            if x is None and function not in _EQUALITIES:
                raise TypeError("None is not a number")
            refuse(describe(x))
    translation = functools.partial(_on_numbers, function)
    return boundary.with_real(translation, [a, b], {}, _to_try(function, a, b))


def _to_try(function: Operator, *operands: StandIn) -> Operator | None:
    """An operator needs no trial where its operands are in C's order, as its result then is."""
    return None if all(getattr(x, "is_c_ordered", True) for x in operands) else function


def _on_numbers(function: Operator, a: StandIn, b: StandIn) -> StandIn:
    shortcut = _shortcut_of_power(function, a, b)
    return shortcut(a) if shortcut else arithmetic(function, a, b)


def _shortcut_of_power(function: Operator, a: StandIn, b: StandIn) -> np.ufunc | None:
    """What NumPy calls for `a ** b` in place of np.power, which differs on -inf and on bools."""
    if function is not operator.pow or not isinstance(a, Tracer) or a.is_scalar:
        return None
    if type(b) is int and b == 2:
        return np.square
    return np.sqrt if type(b) is float and b == 0.5 and a.dtype.kind in "fc" else None


def _method_names(function: Operator) -> tuple[str, str]:
    """Those of the left operand's method, and of the right one's."""
    name = function.__name__.rstrip("_")
    return f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"


def _is_overloaded(function: Operator, a: StandIn, b: StandIn) -> bool:
    return any(map(special_method, (a, b), _method_names(function)))


def _by_methods(function: Operator, a: StandIn, b: StandIn) -> StandIn:
    left, right = _method_names(function)
    if isinstance(a, Tracer | np.generic) or (
        type_of(b) is not type_of(a) and issubclass(type_of(b), type_of(a))
    ):
        refuse(describe(b))
    if isinstance(a, tuple) and isinstance(b, tuple) and not special_method(a, left):
        refuse(describe(b))
    for x, other, name in ((a, b, left), (b, a, right)):
        method = special_method(x, name)
        result = NotImplemented if method is None else call(method, other)
        if result is not NotImplemented:
            return result
    has_own = any(special_method(x, "__eq__") for x in (a, b))
    if function in _EQUALITIES and not has_own and not isinstance(b, Tracer):
        return identical(a, b) == (function is operator.eq)
    refuse(describe(a if isinstance(a, Instance) else b))


def _on_sequences(function: Operator, a: StandIn, b: StandIn) -> StandIn:
    if any(isinstance(x, ListObject) and x.cls is not list for x in (a, b)):
        refuse("this operation on a deque is not compiled")
    if function is operator.mul:
        sequence, count = (a, b) if isinstance(a, tuple | ListObject) else (b, a)
        return _repeated(sequence, count)
    is_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, ListObject))
    if function is operator.add and is_alike:
        parts = (*lists.parts_of(a), *lists.parts_of(b))
        return parts if isinstance(a, tuple) else ListObject(parts)
    if function in _EQUALITIES:
        equal = is_alike and truth(call(outside().fixed(prelude.equal), a, b))
        return as_bool(equal if function is operator.eq else control.negation(equal))
    if is_alike and function.__name__ in _MIRRORED:
        return call(outside().fixed(prelude.precedes), function, a, b)
    refuse("this operation on a list or a tuple is not compiled")


def _repeated(sequence: StandIn, count: StandIn) -> StandIn:
    parts, times = lists.parts_of(sequence), dim_of(count)
    is_long = not isinstance(times, int) or times > MAX_ITEMS
    if isinstance(sequence, ListObject) and is_long and len(parts) == 1:
        return ListObject([lists.repeated(parts[0], times)])
    parts = parts * current().pin(times)
    return parts if isinstance(sequence, tuple) else ListObject(parts)


def in_place(function: Operator, a: StandIn, b: StandIn) -> StandIn:
    """What `a += b` and the like bind to the target."""
    if isinstance(a, Either):
        return control.for_each_option(lambda each: in_place(function, each, b), a)
    if isinstance(a, Tracer) and not a.is_scalar:
        if shortcut := _shortcut_of_power(function, a, b):
            return shortcut(a, out=(a,))
        update = functools.partial(UFUNCS[function], a, out=(a,))
        return boundary.with_real(update, [b])
    if isinstance(a, ListObject):
        if function is not operator.add or isinstance(b, Tracer) or a.cls is not list:
            refuse("this operation on a list is not compiled")
        a.slot.assign((*a.slot.content, *as_list(b).slot.content))
        return a
    method = special_method(a, f"__i{function.__name__.rstrip('_')}__")
    result = NotImplemented if method is None else call(method, b)
    return binary(function, a, b) if result is NotImplemented else result


def identical(a: StandIn, b: StandIn) -> StandIn:
    """What `a is b` gives."""
    if isinstance(a, Either) or isinstance(b, Either):
        return control.for_each_option(identical, a, b)
    if a is None or b is None or (a is b and not isinstance(a, Symbolic)):
        return a is b
    if isinstance(a, Partial) or isinstance(b, Partial):
        refuse("the identity of a method is not compiled")
    if type_of(a) is not type_of(b):
        return False
    if is_weak(a) and python_type(a) is bool:
        return binary(operator.eq, a, b)
    if isinstance(a, Mutable | Function) or type_of(a) is np.ndarray:
        arrays = [x for x in (a, b) if isinstance(x, Tracer)]
        if any(x.identity or x.candidates is None for x in arrays):
            refuse("only a run can tell whether these are one array")
        first, second = outside().source_of(a), outside().source_of(b)
        if first and second:
            outside().guards.check(Code.DISTINCT, first, other=second)
        return False
    is_value = isinstance(a, int | float | complex | str | bytes | tuple | np.generic)
    if (is_value or not is_constant(a)) and not isinstance(a, enum.Enum):
        refuse(f"the identity of a {type_of(a).__name__} is not compiled")
    return False


def dict_key(key: StandIn) -> StandIn:
    """A key must be constant, so a number that comes from outside is guarded."""
    if isinstance(key, tuple):
        return tuple(map(dict_key, key))
    if isinstance(key, Size):
        return int(key)
    if isinstance(key, Number) or (isinstance(key, Tracer) and key.is_scalar):
        element = lift(key).__array__()[()]
        return element.item() if isinstance(key, Number) else element
    if not is_constant(key):
        refuse("a dict's key is not a plain constant")
    return key


def contains(container: StandIn, item: StandIn) -> StandIn:
    """What `item in container` gives."""
    if isinstance(container, Either) or isinstance(item, Either):
        return control.for_each_option(contains, container, item)
    if is_constant(container) and is_constant(item):
        return item in container
    if isinstance(container, DictObject):
        return as_bool(control.is_present(container.get(dict_key(item))))
    if isinstance(container, Tracer):
        return as_bool(truth(boundary.with_real(np.any, [binary(operator.eq, container, item)])))
    if method := special_method(container, "__contains__"):
        return as_bool(truth(call(method, item)))
    if isinstance(container, str | bytes) or (isinstance(item, Tracer) and not item.is_scalar):
        refuse("this use of `in` is not compiled")
    items = tuple(container) if isinstance(container, frozenset) else container
    return call(outside().fixed(prelude.contains), items, item)
