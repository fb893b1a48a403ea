"""NumPy's ufuncs and other pointwise functions, as ONNX ops with NumPy 2's dtypes."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.tracing.aliases import ArrayLike, Axes
from ms_dispatch.tracing.library import complex_numbers
from ms_dispatch.tracing.library.indexing import nonzero
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.table import Translation, traces
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    is_weak,
    lift,
    node,
    promoted,
    python_type,
    require,
    write_out,
)

_HOMES = ("numpy", "scipy.special")
#: The ufuncs, NumPy's and SciPy's, that are one op.
_OPS = {
    "absolute": "Abs", "add": "Add", "arccos": "Acos", "arccosh": "Acosh", "arcsin": "Asin",
    "arcsinh": "Asinh", "arctan": "Atan", "arctanh": "Atanh", "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor", "ceil": "Ceil", "cos": "Cos",
    "cosh": "Cosh", "divide": "Div", "equal": "Equal", "erf": "Erf", "exp": "Exp",
    "expit": "Sigmoid", "expm1": "Expm1", "fabs": "Abs", "floor": "Floor", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "invert": "BitwiseNot", "isinf": "IsInf", "isnan": "IsNaN",
    "less": "Less", "less_equal": "LessOrEqual", "log": "Log", "log1p": "Log1p",
    "matmul": "MatMul", "maximum": "Max", "minimum": "Min", "multiply": "Mul", "negative": "Neg",
    "reciprocal": "Reciprocal", "rint": "Round",
    "sign": "Sign", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "subtract": "Sub", "tan": "Tan",
    "tanh": "Tanh", "arctan2": "ms_dispatch::Atan2", "cbrt": "ms_dispatch::Cbrt",
    "copysign": "ms_dispatch::CopySign", "erfc": "ms_dispatch::Erfc", "exp2": "ms_dispatch::Exp2",
    "hypot": "ms_dispatch::Hypot", "log10": "ms_dispatch::Log10", "log2": "ms_dispatch::Log2",
}  # fmt: skip
_BOOLEAN_OPS = {
    "absolute": "Identity", "add": "Or", "bitwise_and": "And", "bitwise_or": "Or",
    "bitwise_xor": "Xor", "equal": "Equal", "invert": "Not", "logical_and": "And",
    "logical_not": "Not", "logical_or": "Or", "logical_xor": "Xor", "maximum": "Or",
    "minimum": "And", "multiply": "And", "not_equal": "Xor",
}  # fmt: skip
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_SCANS: dict[str, Translation] = {
    "add": np.cumsum,
    "multiply": np.cumprod,
    "maximum": lambda x, axis: node("ms_dispatch::CumExtreme", x, axis=int(axis), largest=1),
    "minimum": lambda x, axis: node("ms_dispatch::CumExtreme", x, axis=int(axis), largest=0),
}


def _log_sum_exp(x: Tracer, axis: Axes, keepdims: bool = False) -> ArrayLike:
    if x.dtype not in (np.float32, np.float64):
        return None
    peak = np.max(x, axis, keepdims=True, initial=-math.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(x - peak), axis, keepdims=True)) + peak
    return total if keepdims else np.squeeze(total, axis).copy()


_REDUCTIONS: dict[str, Translation] = {
    "add": np.sum, "logical_and": np.all, "logical_or": np.any, "maximum": np.max,
    "minimum": np.min, "multiply": np.prod, "logaddexp": _log_sum_exp,
}  # fmt: skip


def _float_floor_divide(a: ArrayLike, b: ArrayLike) -> ArrayLike:
    rest = np.fmod(a, b)
    quotient = np.rint((a - rest) / b)
    floored = quotient - ((rest != 0) & ((b < 0) != (rest < 0)))
    return np.where(b == 0, a / b, np.copysign(floored, a / b))


def _float_remainder(a: ArrayLike, b: ArrayLike) -> ArrayLike:
    rest = np.fmod(a, b)
    return np.copysign(np.where((rest != 0) & ((b < 0) != (rest < 0)), rest + b, rest), b)


def _integer_rest(a: ArrayLike, b: ArrayLike, fmod: int) -> ArrayLike:
    """NumPy gives 0 for a divisor of 0, as it does for one of 1 or -1."""
    return node("Mod", a, np.where((b == 0) | (b + 1 == 0) & (b < 0), 1, b), fmod=fmod)


def _integer_floor_divide(a: ArrayLike, b: ArrayLike) -> ArrayLike:
    if a.dtype.kind == "u":
        return np.where(b == 0, 0, node("Div", a, np.maximum(b, 1)))
    negates = (b + 1 == 0) & (b < 0)
    divisor = np.where((b == 0) | negates, 1, b)
    quotient = node("Div", a, divisor)
    quotient = quotient - ((quotient * divisor != a) & ((a < 0) != (b < 0)))
    return np.where(b == 0, 0, np.where(negates, 0 - a, quotient))


def _integer_power(base: ArrayLike, exponent: ArrayLike) -> ArrayLike:
    require(exponent >= 0)
    return node("Pow", base, exponent)


def _shift(direction: str, x: ArrayLike, count: ArrayLike) -> ArrayLike:
    """Counts that are negative, or as large as the type is wide, are left to NumPy."""
    require((count >= 0) & (count < 8 * x.dtype.itemsize))
    if direction == "RIGHT" and x.dtype.kind == "i":
        shifted = node("BitShift", np.where(x < 0, ~x, x), count, direction=direction)
        return np.where(x < 0, ~shifted, shifted)
    return node("BitShift", x, count, direction=direction)


def _logaddexp(a: ArrayLike, b: ArrayLike) -> ArrayLike:
    return np.where(a == b, a + math.log(2), np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


_FORMULAS: dict[str, Translation] = {
    "conjugate": Tracer.copy,
    "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
    "float_power": np.power,
    "floor_divide": _float_floor_divide,
    "fmax": lambda a, b: np.where((a >= b) | np.isnan(b), a, b),
    "fmin": lambda a, b: np.where((a <= b) | np.isnan(b), a, b),
    "fmod": lambda a, b: node("Mod", a, b, fmod=1),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "isfinite": lambda x: ~(np.isnan(x) | np.isinf(x)),
    "logaddexp": _logaddexp,
    "matvec": lambda a, b: (a @ b[..., None])[..., 0].copy(),
    "not_equal": lambda a, b: ~(a == b),
    "positive": Tracer.copy,
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "remainder": _float_remainder,
    "signbit": lambda x: np.copysign(1, x) < 0,
    "square": complex_numbers.squared,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "vecdot": lambda a, b: np.einsum("...i,...i->...", a, b),
    "vecmat": lambda a, b: (a[..., None, :] @ b)[..., 0, :].copy(),
}
_INTEGER_FORMULAS: dict[str, Translation | None] = {
    "ceil": Tracer.copy,
    "floor": Tracer.copy,
    "floor_divide": _integer_floor_divide,
    "fmod": functools.partial(_integer_rest, fmod=1),
    "isinf": lambda x: x != x,
    "isnan": lambda x: x != x,
    "left_shift": functools.partial(_shift, "LEFT"),
    "negative": lambda x: 0 - x,
    "power": _integer_power,
    "reciprocal": None,
    "remainder": functools.partial(_integer_rest, fmod=0),
    "right_shift": functools.partial(_shift, "RIGHT"),
    "trunc": Tracer.copy,
}
#: Newer NumPys take a square root for a power of 0.5. The two differ at -inf and at -0.
_POWER_TAKES_ROOTS = bool(np.signbit(np.power(np.full(2, -0.0), 0.5)).all())


def _float_power(x: Tracer, exponent: Tracer) -> ArrayLike:
    known = exponent.known()
    constant = known[()] if known is not None and not known.ndim else None
    if constant == 2:
        return complex_numbers.squared(x)
    is_root = constant == 0.5 and x.ndim > 0 and x.dtype.kind == "f" and _POWER_TAKES_ROOTS
    return np.sqrt(x) if is_root else node("Pow", x, exponent)


def _implementation(ufunc: np.ufunc, kind: str) -> Translation | None:
    name = ufunc.__name__
    if not any(getattr(sys.modules.get(home), name, None) is ufunc for home in _HOMES):
        return None
    if kind == "c":
        return complex_numbers.FORMULAS.get(name)
    if kind == "b" and name in _BOOLEAN_OPS:
        return functools.partial(node, _BOOLEAN_OPS[name])
    if kind in "biu" and name in _INTEGER_FORMULAS:
        return _INTEGER_FORMULAS[name]
    if name == "power":
        return _float_power
    return functools.partial(node, _OPS[name]) if name in _OPS else _FORMULAS.get(name)


def _loop_dtypes(
    ufunc: np.ufunc, operands: list[ArrayLike], dtype: DTypeLike | None
) -> tuple[np.dtype[Any], ...]:
    """The dtypes in which NumPy would read the operands, and then that of its result."""
    if ufunc.__name__.startswith("logical_"):
        return (np.dtype(bool),) * ufunc.nargs
    given = [python_type(x) if is_weak(x) else x.dtype for x in operands]
    if all(map(is_weak, operands)):
        given = [*map(np.dtype, given)]
    given = [np.dtype(bool) if each is bool else each for each in given]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    return ufunc.resolve_dtypes((*given, None), signature=signature)


def _comparable(a: ArrayLike, b: ArrayLike) -> list[ArrayLike]:
    """NumPy compares a Python int exactly, even one that the array's type cannot hold."""
    array, number = (b, a) if is_weak(a) else (a, b)
    if not is_weak(array) and array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        if isinstance(number, Size) and array.dtype != np.uint64:
            number = lift(number)
        elif type(number) is int and not limits.min <= number <= limits.max:
            number = math.inf if number > 0 else -math.inf
    return [number, array] if is_weak(a) else [array, number]


def _call(ufunc: np.ufunc, inputs: tuple[ArrayLike, ...], dtype: DTypeLike | None) -> ArrayLike:
    """The result, or None where the ufunc is unknown for these types."""
    operands = [x if is_weak(x) else lift(x) for x in inputs]
    if ufunc.__name__ in _COMPARISONS:
        operands = _comparable(*operands)
    *dtypes, result = _loop_dtypes(ufunc, operands, dtype)
    if len(set(dtypes)) > 1 or dtypes[0].kind not in "biufc":
        return None
    working = dtypes[0]
    if working.kind == "b" and ufunc.__name__ not in _BOOLEAN_OPS:
        # No sum of ones rounds to zero, and only floats have a native product.
        working = np.dtype(np.float32 if ufunc is np.matmul else np.int32)
    implementation = _implementation(ufunc, working.kind)
    if implementation is None:
        return None
    found = implementation(*(lift(lift(x, dtypes[0]), working) for x in operands))
    return None if found is None else lift(found, result).copy()


@traces("ufunc")
def _ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[ArrayLike, ...], options: dict[str, Any]
) -> ArrayLike:
    name, result = ufunc.__name__, None
    rest = dict(options)
    (out, *_), where = rest.pop("out", [None]), True
    if method == "__call__" and out is not None:
        where = rest.pop("where", True)
    if method == "__call__" and ufunc.nout == 1 and rest.keys() <= {"dtype"}:
        result = _call(ufunc, inputs, rest.get("dtype"))
    elif ufunc is np.divmod and method == "__call__" and not options:
        return tuple(_ufunc(part, method, inputs, {}) for part in (np.floor_divide, np.remainder))
    elif method == "reduce" and name in _REDUCTIONS:
        result = _REDUCTIONS[name](*map(lift, inputs), **{"axis": 0, **rest})
    elif method == "accumulate" and name in _SCANS:
        result = _SCANS[name](*map(lift, inputs), **{"axis": 0, **rest})
    elif method == "outer" and not rest:
        left, right = map(lift, inputs)
        result = ufunc(left[(..., *[None] * right.ndim)], right)
    if result is None:
        called = name if method == "__call__" else f"{name}.{method}"
        how = f" with {', '.join(rest)}=" if rest else ""
        refuse(f"{called}{how} is not compiled for these types")
    return result if out is None else write_out(result, out, where)


@traces(np.where)
def _where(condition: Tracer, /, *choices: ArrayLike) -> ArrayLike:
    if not choices:
        return nonzero(condition)
    pick = functools.partial(node, "Where", lift(condition, bool))
    x, y = promoted(*choices)
    return (complex_numbers.linear(pick, x, y) if x.dtype.kind == "c" else pick(x, y)).as_array()


@traces(np.clip)
def _clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
) -> ArrayLike:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    result: ArrayLike = lift(a).copy()
    if result.dtype.kind in "iu":
        # NumPy ignores a Python int that lies beyond the array's type.
        limits = np.iinfo(result.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None or high is None:
        result = result if low is None else np.maximum(result, low)
        return result if high is None else np.minimum(result, high)
    x, *bounds = promoted(result, low, high)
    numbers = [bound.known() if bound.ndim == 0 else None for bound in bounds]
    if x.dtype.kind == "f" and all(n is not None and not np.isnan(n) for n in numbers):
        return node("Clip", x, *bounds)
    return np.minimum(np.maximum(x, bounds[0]), bounds[1])


@traces(np.round, np.around)
def _round(a: Tracer, decimals: int = 0) -> ArrayLike:
    decimals = int(decimals)
    if a.dtype.kind != "f":
        refuse("rounding is compiled for floats")
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


@traces(np.nan_to_num)
def _nan_to_num(
    x: Tracer, *, nan: float = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> ArrayLike:
    if x.dtype.kind == "c":
        refuse("nan_to_num is not compiled for complex numbers")
    if x.dtype.kind != "f":
        return x.copy()
    limits = np.finfo(x.dtype)
    result = np.where(x == math.inf, limits.max if posinf is None else posinf, x)
    result = np.where(x == -math.inf, limits.min if neginf is None else neginf, result)
    return lift(np.where(np.isnan(x), nan, result), x.dtype).copy()


@traces(np.result_type)
def _result_type(*operands: ArrayLike) -> Any:
    def example(x: ArrayLike) -> Any:
        if isinstance(x, Tracer):
            return x.dtype
        return python_type(x)() if is_weak(x) else x

    return np.result_type(*map(example, operands))
