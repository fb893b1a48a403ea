"""Arithmetic, comparisons, logic and the elementary functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Value
from ms_dispatch.graph import formulas as f
from ms_dispatch.graph.formulas import Element
from ms_dispatch.opdef.definition import Builder
from ms_dispatch.opdef.pointwise import ANYTHING, INTEGERS, NUMBERS, TRUTHS, pointwise

#: A variadic op with more inputs than this is taken in several steps.
_MAX_INPUTS = 16


@pointwise("Add", NUMBERS)
def add(a: Element, b: Element) -> Element:
    return a + b


@pointwise("Sub", NUMBERS)
def sub(a: Element, b: Element) -> Element:
    return a - b


@pointwise("Mul", NUMBERS)
def mul(a: Element, b: Element) -> Element:
    return a * b


@pointwise("Div", NUMBERS)
def div(a: Element, b: Element) -> Element:
    """Integers are divided towards zero."""
    divisor = f.known(b) if a.dtype.kind == "f" else None
    if divisor is not None and 2**-64 <= abs(divisor) <= 2**64 and math.frexp(divisor)[0] == 0.5:
        return a * (1 / float(divisor))
    return f.divide(a, b)


@pointwise("Mod", NUMBERS)
def mod(a: Element, b: Element, *, fmod: int = 0) -> Element:
    """The remainder, with the sign of `b`, or of `a` if `fmod`."""
    rest = f.remainder(a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    rest = f.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return f.copysign(rest, b) if a.dtype.kind == "f" else rest


@pointwise("Pow", NUMBERS, operands=(1,))
def pow(x: Element, y: Element) -> Element:
    """The result has the type of `x`."""
    exponent = f.known(y)
    if exponent in (1, 2, 3, 4):
        return functools.reduce(lambda a, b: a * b, [x] * int(exponent))
    if x.dtype.kind == "f" and exponent in (0.5, -0.5):
        # These two cases are all that tells a power of a half from a square root.
        root = f.where(x == -np.inf, np.inf, f.sqrt(x) + 0)
        return root if exponent > 0 else f.divide(1, root)
    if x.dtype.kind == "f" and exponent == -1:
        return f.divide(1, x)
    if x.dtype == y.dtype:
        return f.power(x, y)
    wide = np.float64 if "f" in (x.dtype.kind, y.dtype.kind) else np.int64
    return f.cast(f.power(f.cast(x, wide), f.cast(y, wide)), x.dtype)


@pointwise("Neg", NUMBERS)
def neg(x: Element) -> Element:
    return -x


@pointwise("Abs", NUMBERS)
def abs_(x: Element) -> Element:
    return abs(x)


@pointwise("Sign", NUMBERS)
def sign(x: Element) -> Element:
    return f.where(x > 0, 1, x if x.dtype.kind == "u" else f.where(x < 0, -1, x))


@pointwise("Reciprocal")
def reciprocal(x: Element) -> Element:
    return f.divide(1, x)


@pointwise("Max", NUMBERS)
def max_(*inputs: Element) -> Element:
    return functools.reduce(f.maximum, inputs)


@pointwise("Min", NUMBERS)
def min_(*inputs: Element) -> Element:
    return functools.reduce(f.minimum, inputs)


@pointwise("Sum", NUMBERS)
def sum_(*inputs: Element) -> Element:
    return functools.reduce(lambda a, b: a + b, inputs)


@pointwise("Mean")
def mean(*inputs: Element) -> Element:
    return f.divide(sum_.formula(*inputs), len(inputs))


def _in_steps(key: str, g: Builder, *inputs: Value) -> Any:
    if len(inputs) <= _MAX_INPUTS:
        return None
    result = inputs[0]
    for start in range(1, len(inputs), _MAX_INPUTS - 1):
        more = inputs[start : start + _MAX_INPUTS - 1]
        result = g.add("Sum" if key == "Mean" else key, result, *more)
    return g.add("Div", result, len(inputs)) if key == "Mean" else result


for _variadic in (max_, min_, sum_, mean):
    _variadic.expansion(functools.partial(_in_steps, _variadic.key))


@pointwise("Clip", NUMBERS)
def clip(input: Element, min: Element = None, max: Element = None) -> Element:
    """`max` wins where the bounds cross."""
    raised = input if min is None else f.maximum(input, min)
    return raised if max is None else f.minimum(raised, max)


clip.promote(before=11, attributes=("min", "max"))


@pointwise("Where", ANYTHING, operands=(0,))
def where(condition: Element, x: Element, y: Element) -> Element:
    return f.where(f.cast(condition, bool), x, y)


@pointwise("Equal", ANYTHING)
def equal(a: Element, b: Element) -> Element:
    return a == b


@pointwise("Less", NUMBERS)
def less(a: Element, b: Element) -> Element:
    return a < b


@pointwise("LessOrEqual", NUMBERS)
def less_or_equal(a: Element, b: Element) -> Element:
    return a <= b


@pointwise("Greater", NUMBERS)
def greater(a: Element, b: Element) -> Element:
    return a > b


@pointwise("GreaterOrEqual", NUMBERS)
def greater_or_equal(a: Element, b: Element) -> Element:
    return a >= b


@pointwise("IsNaN")
def isnan(x: Element) -> Element:
    return x != x


@pointwise("IsInf")
def isinf(x: Element, *, detect_negative: int = 1, detect_positive: int = 1) -> Element:
    if detect_negative and detect_positive:
        return abs(x) == np.inf
    if detect_negative or detect_positive:
        return x == (np.inf if detect_positive else -np.inf)
    return x < x


@pointwise("And", TRUTHS)
def and_(a: Element, b: Element) -> Element:
    return f.cast(a, bool) & f.cast(b, bool)


@pointwise("Or", TRUTHS)
def or_(a: Element, b: Element) -> Element:
    return f.cast(a, bool) | f.cast(b, bool)


@pointwise("Xor", TRUTHS)
def xor(a: Element, b: Element) -> Element:
    return f.cast(a, bool) ^ f.cast(b, bool)


@pointwise("Not", TRUTHS)
def not_(x: Element) -> Element:
    return ~f.cast(x, bool)


@pointwise("BitwiseAnd", INTEGERS)
def bitwise_and(a: Element, b: Element) -> Element:
    return a & b


@pointwise("BitwiseOr", INTEGERS)
def bitwise_or(a: Element, b: Element) -> Element:
    return a | b


@pointwise("BitwiseXor", INTEGERS)
def bitwise_xor(a: Element, b: Element) -> Element:
    return a ^ b


@pointwise("BitwiseNot", INTEGERS)
def bitwise_not(x: Element) -> Element:
    return ~x


@pointwise("BitShift", INTEGERS)
def bit_shift(x: Element, y: Element, *, direction: str) -> Element:
    if direction not in ("LEFT", "RIGHT"):
        raise ShapeError(f"direction must be 'LEFT' or 'RIGHT', not {direction!r}")
    return f.shift_left(x, y) if direction == "LEFT" else f.shift_right(x, y)


@pointwise("Round")
def round_(x: Element) -> Element:
    """Halves go to the even neighbour."""
    return f.rint(x)


@pointwise("Floor")
def floor(x: Element) -> Element:
    return f.floor(x)


@pointwise("Ceil")
def ceil(x: Element) -> Element:
    return f.ceil(x)


@pointwise("Sqrt")
def sqrt(x: Element) -> Element:
    return f.sqrt(x)


@pointwise("Exp")
def exp(x: Element) -> Element:
    return f.exp(x)


@pointwise("Expm1")
def expm1(x: Element) -> Element:
    return f.expm1(x)


@pointwise("Log")
def log(x: Element) -> Element:
    return f.log(x)


@pointwise("Log1p")
def log1p(x: Element) -> Element:
    return f.log1p(x)


@pointwise("Erf")
def erf(x: Element) -> Element:
    return f.erf(x)


@pointwise("Sin")
def sin(x: Element) -> Element:
    return f.sin(x)


@pointwise("Cos")
def cos(x: Element) -> Element:
    return f.cos(x)


@pointwise("Tan")
def tan(x: Element) -> Element:
    return f.tan(x)


@pointwise("Asin")
def asin(x: Element) -> Element:
    return f.asin(x)


@pointwise("Acos")
def acos(x: Element) -> Element:
    return f.acos(x)


@pointwise("Atan")
def atan(x: Element) -> Element:
    return f.atan(x)


@pointwise("Sinh")
def sinh(x: Element) -> Element:
    return f.sinh(x)


@pointwise("Cosh")
def cosh(x: Element) -> Element:
    return f.cosh(x)


@pointwise("Tanh")
def tanh(x: Element) -> Element:
    return f.tanh(x)


@pointwise("Asinh")
def asinh(x: Element) -> Element:
    return f.asinh(x)


@pointwise("Acosh")
def acosh(x: Element) -> Element:
    return f.acosh(x)


@pointwise("Atanh")
def atanh(x: Element) -> Element:
    return f.atanh(x)
