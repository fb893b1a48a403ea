"""What an object's class says about it."""

from __future__ import annotations

import abc
import enum
import functools
import sys
import types
from typing import Any

import numpy as np

from ms_dispatch.tracing._entry import Entry
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.objects import (
    ABSENT,
    Function,
    Generator,
    Instance,
    Mutable,
    Partial,
    Primitive,
    Range,
    Series,
)
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.sizes import Symbolic
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, python_type

#: The built-in classes whose instances keep attributes as those of a plain class do.
_PLAIN = (object, types.SimpleNamespace, types.CellType)
PLAIN_METACLASSES = (type, abc.ABCMeta, enum.EnumType)
_METHODS = (types.FunctionType, Entry)


def type_of(x: object) -> type:
    if isinstance(x, Tracer):
        return x.dtype.type if x.is_scalar else np.ndarray
    if isinstance(x, Symbolic):
        return python_type(x)
    if isinstance(x, Mutable):
        return x.cls
    if isinstance(x, Partial | Primitive | Series):
        refuse("the type of this method or iterator is not known")
    return {Function: types.FunctionType, Generator: types.GeneratorType, Range: range}.get(
        type(x), type(x)
    )


def owner_of(cls: type, name: str, after: type | None = None) -> type | None:
    """The class that defines the attribute. Calls check that no other kind takes its place."""
    order = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    for each in order if after else [cls]:
        outside().watch_member(each, name)
    return next((base for base in order if name in vars(base)), None)


def defined(cls: type, name: str) -> Any:
    """The attribute as the class holds it, or ABSENT."""
    owner = owner_of(cls, name)
    return ABSENT if owner is None else vars(owner)[name]


def require_plain(cls: type, hook: str) -> None:
    """Refuses a class with a `__getattribute__` or a `__setattr__` of its own."""
    if type(cls) not in PLAIN_METACLASSES or owner_of(cls, hook) not in _PLAIN:
        refuse(f"the attributes of a {cls.__name__} are not compiled")


def is_inert(member: object) -> bool:
    """Whether reading it through an instance runs no code."""
    if isinstance(member, (*_METHODS, staticmethod, classmethod, types.MemberDescriptorType)):
        return True
    return not hasattr(type(member), "__get__") or member is types.CellType.cell_contents


def bound_to(receiver: object, cls: type, name: str) -> StandIn:
    """A class's attribute as it is seen through one of its instances."""
    member = defined(cls, name)
    if not is_inert(member) or type(cls) not in PLAIN_METACLASSES:
        refuse(f"{cls.__name__}.{name} is not compiled")
    found = outside().class_attribute(cls, name)
    return Partial(found, (receiver,)) if isinstance(member, _METHODS) and binds(member) else found


def binds(function: object) -> bool:
    """Whether it gets the instance as its first argument, where it is a class's attribute."""
    if isinstance(function, Entry):
        return binds(function._function)
    if isinstance(function, functools.partial):
        return sys.version_info >= (3, 14)
    is_static = isinstance(function, staticmethod | types.MethodType)
    return hasattr(type(function), "__get__") and not is_static


def special_method(x: object, name: str) -> StandIn:
    """The method behind an operator, if `x` is an instance or a named tuple that has one."""
    if not isinstance(x, Instance | tuple) or (cls := type_of(x)) is tuple:
        return None
    if owner_of(cls, name) in (None, object, tuple if isinstance(x, tuple) else None):
        return None
    if issubclass(cls, np.ndarray):
        refuse(describe(x))
    return bound_to(x, cls, name)


def describe(x: object) -> str:
    """Why an object cannot be computed with."""
    if isinstance(x, Instance) and x.cls is np.ndarray:
        return f"arrays of {getattr(x.real, 'dtype', '')} are not compiled"
    if isinstance(x, Function | Partial | Primitive | functools.partial):
        return "a function as an argument of this call is not compiled"
    return f"this use of a {type_of(x).__name__} is not compiled"
