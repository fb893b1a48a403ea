"""Dataclasses that cost next to nothing to define.

`dataclass` compiles up to six methods for each class, and a session's start-up needs some fifty.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

_Class = TypeVar("_Class", bound=type)


@overload
def record(cls: _Class, /) -> _Class: ...


@overload
def record(
    *, eq: bool = True, frozen: bool = True, kw_only: bool = False
) -> Callable[[_Class], _Class]: ...


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(
    cls: Any = None, /, *, eq: bool = True, frozen: bool = True, kw_only: bool = False
) -> Any:
    """Makes a dataclass with slots. Unless `eq` is off, it is compared and hashed by its fields.

    It is the type checker that keeps a `frozen` one from being changed.
    """
    without_methods = dataclasses.dataclass(
        init=False, repr=False, eq=False, kw_only=kw_only, slots=True
    )

    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or else `dataclass` spells out a signature.
        cls = without_methods(cls)

        def initialize(self: Any, /, *arguments: Any, **keywords: Any) -> None:
            cls.__init__ = _compile_initializer(cls)
            cls.__init__(self, *arguments, **keywords)

        cls.__init__ = initialize
        if "__repr__" not in vars(cls):
            cls.__repr__ = _spell
        if eq:
            cls.__eq__, cls.__hash__ = _equal, _hash if frozen else None
        return cls

    return define if cls is None else define(cls)


def _compile_initializer(cls: type) -> Any:
    scope: dict[str, Any] = {"MISSING": dataclasses.MISSING}
    positional, named, lines = ["self"], ["*"], []
    for field in dataclasses.fields(cls):
        name = parameter = value = field.name
        if field.default is not dataclasses.MISSING:
            scope[f"default_{name}"], parameter = field.default, f"{name}=default_{name}"
        elif field.default_factory is not dataclasses.MISSING:
            scope[f"make_{name}"], parameter = field.default_factory, f"{name}=MISSING"
            value = f"make_{name}() if {name} is MISSING else {name}"
        (named if field.kw_only else positional).append(parameter)
        lines.append(f"self.{name} = {value}")
    parameters = ", ".join(positional + named if named[1:] else positional)
    exec(f"def __init__({parameters}): {'; '.join(lines) or 'pass'}", scope)
    scope["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return scope["__init__"]


def _values(self: Any) -> tuple[Any, ...]:
    return tuple([getattr(self, name) for name in self.__dataclass_fields__])


def _equal(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _spell(self: Any) -> str:
    shown = (field.name for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__name__}({', '.join(f'{x}={getattr(self, x)!r}' for x in shown)})"
