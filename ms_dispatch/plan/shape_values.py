"""Follows short integer tensors symbolically, so that Shape/Gather/Concat chains cost no task."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import (
    Array,
    Dim,
    Expr,
    Node,
    Spec,
    constant_of,
    constant_spec,
    items_of,
    learn,
    maximum,
    minimum,
    whole_of,
)
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.rules import as_tuple, constant, ints, normalize_axes

#: Longer tensors are data, not shapes.
_MAX_ITEMS = 256

#: Ops that only move elements, so that their reference works on arrays of dims.
_MOVERS = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip

_NUMBER_KEEPERS = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
#: These types hold every whole number up to that size.
_EXACT_FLOATS, _MAX_EXACT = (np.dtype(np.float32), np.dtype(np.float64)), 2**24


def spec_of_dims(dims: Any, dtype: np.dtype[Any]) -> Spec:
    """The spec of an array of dims: a constant where none of them is symbolic."""
    items = np.asarray(dims, object)
    symbolic = [item for item in items.flat if isinstance(item, Expr)]
    if not symbolic:
        return constant_spec(items.astype(dtype))
    return learn(Spec(dtype, items.shape), items=items)


def track(definition: Operator, node: Node, results: Sequence[Spec]) -> list[Spec] | None:
    """The node's outputs with their elements known, where those follow from shapes."""
    inputs = [value and value.spec for value in node.inputs]
    if node.op in ("Shape", "Size"):
        assert inputs[0] is not None
        start, end = node.attributes.get("start", 0), node.attributes.get("end")
        dims = inputs[0].size if node.op == "Size" else inputs[0].shape[start:end]
        return [spec_of_dims(dims, results[0].dtype)]
    if node.op not in _MOVERS and node.op not in _ARITHMETIC:
        return None
    given = [spec for spec in inputs if spec is not None]
    if not any(items_of(spec) is not None for spec in given):
        return None
    if not all(
        _is_short(spec) and (constant_of(spec) or items_of(spec) is not None) for spec in given
    ):
        return None
    if not all(map(_is_short, results)):
        return None
    operands = definition.signature.operands
    arrays = [
        spec and (constant(spec) if at in operands else _items(spec))
        for at, spec in enumerate(inputs)
    ]
    compute = definition.reference if node.op in _MOVERS else _ARITHMETIC[node.op]
    outputs = [np.asarray(each, object) for each in as_tuple(compute(*arrays, **node.attributes))]
    if not all(_fits(items, spec.dtype) for items, spec in zip(outputs, results, strict=False)):
        return None
    return [spec_of_dims(items, spec.dtype) for items, spec in zip(outputs, results, strict=False)]


def whole_number(node: Node, result: Spec) -> Dim | None:
    """The dim that a float result equals. Exporters cast a length before they count up to it."""
    source = node.inputs[0].spec if node.inputs and node.inputs[0] else None
    if source is None or node.op not in _NUMBER_KEEPERS or result.dtype not in _EXACT_FLOATS:
        return None
    items = items_of(source)
    if items is None or items.size != 1:
        return whole_of(source)
    dim: Dim = items.item()
    return dim if -_MAX_EXACT <= dim <= _MAX_EXACT else None


def _is_short(spec: Spec) -> bool:
    is_whole = spec.dtype.kind in "ib"
    return is_whole and all(type(dim) is int for dim in spec.shape) and spec.size <= _MAX_ITEMS


def _items(spec: Spec) -> Array:
    items = items_of(spec)
    return constant(spec).astype(object) if items is None else items


def _fits(items: Array, dtype: np.dtype[Any]) -> bool:
    """Dims never wrap round, so they stand for a narrow integer only within its range."""
    if dtype.kind == "b":
        return True
    limits = np.iinfo(dtype)
    # The executor itself refuses a dim that leaves int64.
    checked = [x for x in items.flat if dtype.itemsize < 8 or not isinstance(x, Expr)]
    return all(limits.min <= item <= limits.max for item in checked)


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*arrays: Array, **attributes: Any) -> Any:
        return np.frompyfunc(functools.partial(function, **attributes), len(arrays), 1)(*arrays)

    return apply


def _divide(a: Dim, b: Dim) -> Dim:
    """ONNX's division, which rounds towards zero."""
    if b == 0:
        raise ShapeError("integer division by zero")
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


def _modulo(a: Dim, b: Dim, fmod: int = 0) -> Dim:
    quotient = _divide(a, b) if fmod or b == 0 else None
    return a % b if quotient is None else a - quotient * b


def _cast(item: Dim, to: int, **ignored: Any) -> Dim:
    return bool(item) if to == 9 else item


def _reduction(combine: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    def reduce(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = normalize_axes(() if axes is None else ints(axes), x.ndim)
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(x.ndim))
        for axis in sorted(chosen, reverse=True):
            reduced = np.frompyfunc(combine, 2, 1).reduce(x, axis, keepdims=bool(keepdims))
            x = np.asarray(reduced, object)
        return x

    return reduce


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": _each(abs),
    "Add": _each(operator.add),
    "Cast": _each(_cast),
    "Div": _each(_divide),
    "Equal": _each(operator.eq),
    "Greater": _each(operator.gt),
    "GreaterOrEqual": _each(operator.ge),
    "Less": _each(operator.lt),
    "LessOrEqual": _each(operator.le),
    "Max": _each(lambda *dims: functools.reduce(maximum, dims)),
    "Min": _each(lambda *dims: functools.reduce(minimum, dims)),
    "Mod": _each(_modulo),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg),
    "ReduceMax": _reduction(maximum),
    "ReduceMin": _reduction(minimum),
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
    "Sub": _each(operator.sub),
    "Where": _each(lambda condition, a, b: a if condition else b),
}
