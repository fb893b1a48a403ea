"""Bounds on the elements of a node's result, from those of its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch import operators
from ms_dispatch.fusion.axes import GEMM, INTEGER_PRODUCT, NORMS, is_pointwise
from ms_dispatch.fusion.subgraph import RESHAPES, spec_of
from ms_dispatch.graph import Constant, Node
from ms_dispatch.graph.dims import bounds
from ms_dispatch.lowering.epilogue import UNCHANGED

#: They only move the elements of their first input.
MOVES = (*RESHAPES, "Expand", "Gather", "GatherElements", "Slice", "Split", "Tile", "Transpose")
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
#: Covers the rounding of a long sum.
SLACK = 1.01


class Interval(NamedTuple):
    """It holds every element. Where one may be NaN, so are both ends."""

    low: float
    high: float

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def is_unknown(self) -> bool:
        return math.isnan(self.low)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


UNKNOWN, ZERO, UNIT = Interval(math.nan, math.nan), Interval(0, 0), Interval(0, 1)


def spanning(ends: Iterable[float]) -> Interval:
    ends = list(ends)
    return UNKNOWN if any(map(math.isnan, ends)) else Interval(min(ends), max(ends))


def hull(*intervals: Interval) -> Interval:
    return spanning(end for interval in intervals for end in interval)


def within(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude) if math.isfinite(magnitude) else UNKNOWN


@functools.cache
def any_of(dtype: np.dtype[Any]) -> Interval:
    if dtype.kind in "iu":
        return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return UNIT if dtype.kind == "b" else UNKNOWN


def rounded(exact: Interval, dtype: np.dtype[Any]) -> Interval:
    """As the type holds it: a float overflows to infinity, and an integer wraps round."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return Interval(*np.array(exact, np.float64).astype(dtype).tolist())
    whole = any_of(dtype)
    return exact if whole.low <= exact.low and exact.high <= whole.high else whole


def of_constant(constant: Constant) -> Interval:
    def scan() -> Interval:
        array = constant.array
        if array.dtype.kind not in "biuf" or not array.size:
            return any_of(array.dtype)
        return spanning([array.min().item(), array.max().item()])

    return constant.derive("interval", scan)


def add(a: Interval, b: Interval) -> Interval:
    return spanning([a.low + b.low, a.high + b.high, a.low + b.high, a.high + b.low])


def multiply(a: Interval, b: Interval) -> Interval:
    for x, y in ((a, b), (b, a)):
        if x.low <= 0 <= x.high and not y.is_finite:
            return UNKNOWN
    return spanning(x * y for x in a for y in b)


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return (a if condition.low else b) if condition.is_point else hull(a, b)


def _divide(a: Interval, b: Interval) -> Interval:
    return spanning(x / y for x in a for y in b) if b.low > 0 or b.high < 0 else UNKNOWN


def _larger(*inputs: Interval) -> Interval:
    return UNKNOWN if hull(*inputs).is_unknown else Interval(*map(max, zip(*inputs, strict=True)))


def _smaller(*inputs: Interval) -> Interval:
    return UNKNOWN if hull(*inputs).is_unknown else Interval(*map(min, zip(*inputs, strict=True)))


def _clip(x: Interval, low: Interval | None = None, high: Interval | None = None) -> Interval:
    x = x if low is None else _larger(x, low)
    return x if high is None else _smaller(x, high)


def _power(x: Interval, exponent: Interval) -> Interval:
    is_small = exponent.is_point and exponent.low in (1, 2, 3, 4)
    return functools.reduce(multiply, [x] * int(exponent.low)) if is_small else UNKNOWN


def _bounded(result: Interval) -> Callable[[Interval], Interval]:
    return lambda x: result if x.is_finite else UNKNOWN


def _shrinking(x: Interval) -> Interval:
    return within(x.magnitude * SLACK)


_POINTWISE: dict[str, Callable[..., Interval]] = {
    "Add": add,
    "Sub": lambda a, b: add(a, Interval(-b.high, -b.low)),
    "Mul": multiply,
    "Div": _divide,
    "Neg": lambda x: Interval(-x.high, -x.low),
    "Abs": lambda x: spanning([0, x.magnitude]),
    "Pow": _power,
    "Where": where,
    "And": _smaller,
    "Or": _larger,
    "Min": _smaller,
    "Max": _larger,
    "Clip": _clip,
    "Relu": lambda x: _larger(x, ZERO),
    "Sigmoid": _bounded(UNIT),
    **dict.fromkeys(("Cos", "Erf", "Sin", "Tanh"), _bounded(within(SLACK))),
    **dict.fromkeys(("Gelu", "HardSwish", "Mish", "Swish"), _shrinking),
    **dict.fromkeys(("GeGLU", "SwiGLU"), lambda a, b: _shrinking(multiply(a, b))),
}


def at_point(node: Node, inputs: Sequence[Interval | None]) -> Interval:
    """What a pointwise node gives for the low end of each input."""
    arrays = [
        None if x is None else np.array(x.low, spec_of(value).dtype)
        for value, x in zip(node.inputs, inputs, strict=True)
    ]
    with np.errstate(all="ignore"):
        result = operators.definition(node.op)(*arrays, **node.attributes)
    return spanning([np.asarray(result).item()])


def of_pointwise(node: Node, inputs: Sequence[Interval | None]) -> Interval:
    dtype, first = spec_of(node.outputs[0]).dtype, inputs[0] or UNKNOWN
    if dtype.kind not in "biuf" or (dtype.kind != "f" and node.op in ("Div", "Mod", "Pow")):
        return any_of(dtype)
    if all(x is None or x.is_point for x in inputs):
        return at_point(node, inputs)
    if node.op == "Cast":
        is_truncated = spec_of(node.inputs[0]).dtype.kind == "f" and dtype.kind != "f"
        return any_of(dtype) if is_truncated or dtype.kind == "b" else rounded(first, dtype)
    rule = _POINTWISE.get(node.op)
    return rounded(rule(*inputs), dtype) if rule else any_of(dtype)


def of_node(node: Node, inputs: Sequence[Interval | None]) -> Interval:
    """For its first output."""
    dtype, known = spec_of(node.outputs[0]).dtype, [x for x in inputs if x is not None]
    if is_pointwise(node.op):
        return of_pointwise(node, inputs)
    if node.op in MOVES:
        return known[0]
    if node.op == "Concat":
        return hull(*known)
    if node.op == "Softmax":
        return UNIT if known[0].is_finite else UNKNOWN
    if dtype.kind != "f":
        return any_of(dtype)
    return rounded(within(SLACK * _largest(node, inputs)), dtype)


def _largest(node: Node, inputs: Sequence[Interval | None]) -> float:
    """The greatest magnitude that a norm or a product can give, or NaN."""

    def size(position: int, absent: float) -> float:
        given = inputs[position] if position < len(inputs) else None
        return absent if given is None else given.magnitude

    x = spec_of(node.inputs[0]) if node.inputs and node.inputs[0] else None
    if node.op == "DequantizeLinear":
        return (size(0, 0) + size(2, 0)) * size(1, 1)
    if x is None or not x.ndim:
        return math.nan
    if node.op in NORMS:
        count = bounds(math.prod(x.shape[node.attributes.get("axis", -1) :]))[1]
        has_variance = 4 * count * size(0, 0) * size(0, 0) < float(np.finfo(np.float32).max)
        is_defined = has_variance and np.float32(node.attributes.get("epsilon", 1e-5)) > 0
        return math.sqrt(count) * size(1, 1) + size(2, 0) if is_defined else math.nan
    depth = bounds(x.shape[-1])[1]
    if node.op == INTEGER_PRODUCT:
        sums = depth * (size(0, 0) + size(2, 0)) * (size(1, 0) + size(3, 0))
        return sums * size(4, 1) + size(5, 0)
    if node.op in ("MatMul", GEMM) and node.attributes.get("epilogue", UNCHANGED) == UNCHANGED:
        return depth * size(0, 0) * size(1, 0) * max(size(2, 1), 1) + size(3, 0) + size(4, 0)
    return math.nan
