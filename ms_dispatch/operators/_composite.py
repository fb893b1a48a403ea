"""Ops that are wholly defined by the other ops which they are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Expr, Spec, constant_spec, learn
from ms_dispatch.operators.definition import Array, operator

#: `add(op, *inputs, **attributes)`, over arrays, Specs or the Values of a graph.
#: A constant input is given as an array, and a size as an int or an Expr.
Add = Callable[..., Any]


def composite(key: str) -> Callable[[Callable[..., Any]], None]:
    """Defines an op's reference, shape rule and expansion from one function of `add`."""

    def define(build: Callable[..., Any]) -> None:
        def reference(*inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
            return _first(num_outputs, build(_compute, *inputs, **attributes))

        def shape(*inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
            return _first(num_outputs, build(_infer, *inputs, **attributes))

        def expand(g: Any, *inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
            return _first(num_outputs, build(g.add, *inputs, **attributes))

        reference.__name__ = reference.__qualname__ = build.__name__
        reference.__doc__ = build.__doc__
        operator(key, shape=shape)(reference).expansion(expand)

    return define


def described(x: Any) -> Any:
    """What has the dtype and shape of an array, a Spec or a Value."""
    return getattr(x, "spec", x)


def int64s(*values: int) -> Array:
    return np.array(values, np.int64)


def number_like(x: Any, value: float) -> Array:
    return np.array(value, described(x).dtype)


def plus(add: Add, x: Any, addend: Any) -> Any:
    """The sum, where the addend may have been left out."""
    return x if addend is None else add("Add", x, addend)


def refuse_any(**features: Any) -> None:
    """Each feature is an input or an attribute, which must be left out or zero."""
    for name, given in features.items():
        if given is not None and not (isinstance(given, int) and given == 0):
            raise UnsupportedError(f"its {name} is not supported")


def _first(count: int, results: Any) -> Any:
    if not isinstance(results, tuple):
        return results
    return results[0] if count == 1 else results[:count]


def _compute(op: str, /, *inputs: Any, **attributes: Any) -> Any:
    definition: Any = operators.load(op)
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return _alone_if_single(definition.reference(*arrays, **attributes))


def _infer(op: str, /, *inputs: Any, **attributes: Any) -> Any:
    definition: Any = operators.load(op)
    return _alone_if_single(definition.shape(*map(_as_spec, inputs), **attributes))


def _alone_if_single(results: Any) -> Any:
    return results[0] if isinstance(results, tuple) and len(results) == 1 else results


def _as_spec(x: Any) -> Any:
    if not isinstance(x, Expr):
        return constant_spec(np.asarray(x)) if isinstance(x, np.ndarray | int) else x
    return learn(Spec(np.int64, ()), items=np.asarray(x, object))
