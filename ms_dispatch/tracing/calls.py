"""Calls of anything: Python functions are inlined, and a library's are translated."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ms_dispatch import dispatch
from ms_dispatch.tracing import boundary, classes
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.control import for_each_option
from ms_dispatch.tracing.objects import (
    ABSENT,
    Either,
    Function,
    Instance,
    Partial,
    Primitive,
    is_constant,
    is_named_tuple,
)
from ms_dispatch.tracing.op_nodes import call_op
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.table import TRACED
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, lift
from ms_dispatch.tracing.translation import name_of

#: How to interpret each of Python's own functions. These take the interpreter's objects.
#: One that is written in Python stands under its module and its name.
BUILTINS: dict[Any, Callable[..., Any]] = {}


def call(callee: StandIn, /, *arguments: StandIn, **keywords: StandIn) -> StandIn:
    return call_with(callee, arguments, keywords)


def call_with(
    callee: StandIn, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> StandIn:
    if isinstance(callee, Function):
        if known := BUILTINS.get(callee.home):
            return known(*arguments, **keywords)
        return TRACED["inline"](callee, arguments, keywords)
    if isinstance(callee, Partial):
        given = (*callee.arguments, *arguments)
        return call_with(callee.function, given, {**callee.keywords, **keywords})
    if isinstance(callee, Primitive):
        return callee.run(*arguments, **keywords)
    if isinstance(callee, Either):
        return for_each_option(lambda option: call_with(option, arguments, keywords), callee)
    if isinstance(callee, Instance):
        if not isinstance(classes.defined(callee.cls, "__call__"), types.FunctionType):
            refuse(f"{name_of(callee.real)} is not a function that can be compiled")
        return call_with(classes.special_method(callee, "__call__"), arguments, keywords)
    if isinstance(callee, dispatch.Op):
        return boundary.with_real(lambda *a, **k: call_op(callee, a, k), arguments, keywords)
    if not is_constant(callee) or not callable(callee):
        raise TypeError("the object is not callable")
    if callee in BUILTINS:
        return BUILTINS[callee](*arguments, **keywords)
    if isinstance(callee, type) and issubclass(callee, np.number | np.bool_):
        return boundary.with_real(lambda x=0: _numpy_scalar(callee, x), arguments, keywords, callee)
    if callee in TRACED or boundary.is_pure(callee):
        return boundary.call_pure(callee, arguments, keywords)
    if isinstance(callee, type):
        return _construct(callee, arguments, keywords)
    refuse(f"{name_of(callee)} is not compiled")


def _numpy_scalar(cls: type, x: StandIn) -> StandIn:
    if is_constant(x):
        return cls(x)
    result = lift(x, cls)
    return result if result.ndim else Tracer(result.value)


def _construct(cls: Any, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]) -> StandIn:
    if is_named_tuple(cls):
        given = {*cls._fields[: len(arguments)], *keywords}
        defaults = {k: outside().fixed(x) for k, x in cls._field_defaults.items() if k not in given}
        return cls(*arguments, **keywords, **defaults)
    is_plain = classes.owner_of(cls, "__new__") in (object, types.SimpleNamespace)
    if not is_plain or hasattr(cls, "__del__") or getattr(cls, "__abstractmethods__", None):
        refuse(f"making a {cls.__name__} is not compiled")
    classes.require_plain(cls, "__getattribute__")
    made, initializer = Instance(cls), classes.defined(cls, "__init__")
    if cls is types.SimpleNamespace and not arguments:
        for name, content in keywords.items():
            made.set(name, content)
    elif dataclasses.is_dataclass(cls) and _is_generated(initializer):
        _fill_dataclass(made, arguments, keywords)
    elif initializer is not object.__init__ or arguments or keywords:
        result = call_with(classes.bound_to(made, cls, "__init__"), arguments, keywords)
        if result is not None:
            raise TypeError("__init__() should return None")
    return made


def _is_generated(initializer: object) -> bool:
    return (
        isinstance(initializer, types.FunctionType)
        and initializer.__code__.co_filename == "<string>"
    )


def _fill_dataclass(
    made: Instance, arguments: Sequence[StandIn], keywords: Mapping[str, StandIn]
) -> None:
    """Does what the `__init__` does that dataclasses writes, and whose source is not kept."""
    cls: Any = classes.owner_of(made.cls, "__init__")
    fields, code = dataclasses.fields(cls), cls.__init__.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    is_hooked = (
        not cls.__dataclass_params__.frozen and made.cls.__setattr__ is not object.__setattr__
    )
    members = [classes.defined(made.cls, field.name) for field in fields]
    if (
        is_hooked
        or set(names) - {x.name for x in fields}
        or not all(map(classes.is_inert, members))
    ):
        refuse(f"making a {cls.__name__} is not compiled")
    given = dict(zip(names[: code.co_argcount - 1], arguments, strict=False))
    if len(given) < len(arguments) or not keywords.keys() <= set(names) - given.keys():
        raise TypeError(f"the arguments do not fit {cls.__name__}")
    initializer = outside().class_attribute(cls, "__init__")
    last_names = names[: code.co_argcount - 1][::-1]
    defaults = dict(zip(last_names, initializer.defaults()[::-1], strict=False))
    defaults |= initializer.keyword_defaults()
    given |= keywords
    for field in fields:
        content = given.get(field.name, ABSENT)
        if content is ABSENT and field.default is not dataclasses.MISSING:
            content = defaults[field.name] if field.init else outside().fixed(field.default)
        elif content is ABSENT and field.default_factory is not dataclasses.MISSING:
            content = call(outside().fixed(field.default_factory))
        elif content is ABSENT and field.init:
            raise TypeError(f"{cls.__name__} is missing the argument {field.name!r}")
        made.set(field.name, content)
    if hasattr(cls, "__post_init__"):
        call(classes.bound_to(made, made.cls, "__post_init__"))
