"""Ops that are wholly defined by the other ops which they are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import operators
from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Array, Dim, Expr, Spec, Value, constant_spec, describe, learn
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

#: `add(op, *inputs, **attributes)`, over arrays, Specs or the Values of a graph.
#: A constant input is given as an array, and sizes as an int, an Expr or a list of those.
Add = Callable[..., Any]
#: What a composite is given, as it serves as the reference, the shape rule or the expansion.
Operand = Array | Spec | Value


def composite(key: str, *, fold_late: bool = False) -> Callable[[Callable[..., Any]], None]:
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
        operator(key, shape=shape, fold_late=fold_late)(reference).expansion(expand)

    return define


def described(x: Operand) -> Shaped:
    """What has the operand's dtype and shape."""
    if not isinstance(x, Value):
        return x
    if x.spec is None:
        raise InputError("a tensor of numbers is needed")
    return x.spec


def int64s(*values: int) -> Array:
    return np.array(values, np.int64)


def number_like(x: Operand, value: float) -> Array:
    return np.array(value, described(x).dtype)


def cast_to(add: Add, x: Operand, dtype: DTypeLike) -> Any:
    return x if described(x).dtype == dtype else add("Cast", x, to=number_of(dtype))


def cast_like(add: Add, x: Operand, other: Operand) -> Any:
    return cast_to(add, x, described(other).dtype)


def plus(add: Add, x: Operand, addend: Operand | None) -> Any:
    """The sum, where the addend may have been left out."""
    return x if addend is None else add("Add", x, addend)


def positions_up_to(add: Add, count: Dim) -> Any:
    return add("Range", np.array(0, np.int64), count, np.array(1, np.int64))


def by_head(add: Add, x: Operand, heads: int) -> Any:
    """[batch, positions, heads * width] as [batch, heads, positions, width]."""
    shape = described(x).shape
    if len(shape) != 3 or heads < 1 or shape[2] % heads != 0:
        raise ShapeError(f"the shape {describe(shape)} does not split into {heads} heads")
    split = add("Reshape", x, [*shape[:2], heads, shape[2] // heads], allowzero=1)
    return add("Transpose", split, perm=(0, 2, 1, 3))


def heads_joined(add: Add, x: Operand) -> Any:
    """Undoes `by_head`."""
    batch, heads, count, width = described(x).shape
    swapped = add("Transpose", x, perm=(0, 2, 1, 3))
    return add("Reshape", swapped, [batch, count, heads * width], allowzero=1)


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
    if isinstance(x, Expr | list):
        items = np.asarray(x, object)
        return learn(Spec(np.int64, items.shape), items=items)
    return constant_spec(np.asarray(x)) if isinstance(x, np.ndarray | int) else x
