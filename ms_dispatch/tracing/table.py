"""The tables that say how functions, array methods and array attributes become nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Translation = Callable[..., Any]
Declared = TypeVar("Declared", bound=Translation)

#: By the function itself. A few strings, such as "ufunc" and "getitem", name the entry points that
#: the operators of a Tracer or a Size lead to, which are written in terms of those very classes.
TRACED: dict[Any, Translation] = {}
#: The translations whose results may be their arguments, or views of them. Others' are copied.
VIEWING: set[Translation] = set()
METHODS: dict[Hashable, Translation] = {}
ATTRIBUTES: dict[Hashable, Translation] = {}


class Translated:
    """NumPy's functions go to their translations when they are given one of these."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return TRACED["ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return TRACED["function"](function, arguments, keywords)


def traces(*functions: Hashable) -> Callable[[Declared], Declared]:
    """Declares how these functions are translated. It takes their arguments, or a part of them."""
    return _adding(TRACED, functions)


def traces_view(*functions: Hashable) -> Callable[[Declared], Declared]:
    """The same for functions that may give an argument itself, or a view of it."""

    def declare(translation: Declared) -> Declared:
        VIEWING.add(translation)
        return traces(*functions)(translation)

    return declare


def method(*names: str) -> Callable[[Declared], Declared]:
    """The same for methods of arrays. It takes the array first."""
    return _adding(METHODS, names)


def attribute(*names: str) -> Callable[[Declared], Declared]:
    """The same for attributes of arrays. It takes the array alone."""
    return _adding(ATTRIBUTES, names)


def _adding(
    table: dict[Hashable, Translation], keys: tuple[Hashable, ...]
) -> Callable[[Declared], Declared]:
    def declare(translation: Declared) -> Declared:
        table.update(dict.fromkeys(keys, translation))
        return translation

    return declare
