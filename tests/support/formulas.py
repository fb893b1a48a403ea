"""One case for each pointwise op, and inputs with every awkward value of a dtype."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ms_dispatch import operators

FLOATS = ("float32", "float64", "float16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")


class Case(NamedTuple):
    op: str
    arity: int = 1
    dtypes: tuple = FLOATS
    attributes: dict | None = None
    #: The op written independently, where onnxruntime does not have it.
    oracle: Callable | None = None

    def __str__(self):
        return "-".join([self.op, *map(str, (self.attributes or {}).values())])


def _each(ops, *rest):
    return [Case(op, *rest) for op in ops.split()]


def _swish(x, alpha=1):
    return x / (1 + np.exp(-alpha * x))


def _gelu(x):
    return np.array([each * NormalDist().cdf(each) for each in x.tolist()], x.dtype)


CASES = [
    *_each("Floor Ceil Round Sqrt Reciprocal Exp Log Erf IsNaN IsInf"),
    *_each("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"),
    *_each("Sigmoid HardSigmoid HardSwish Gelu Softplus Softsign Mish"),
    *_each("LeakyRelu ThresholdedRelu Elu Selu Celu"),
    *_each("Neg Abs Sign Relu", 1, NUMBERS),
    *_each("Add Sub Mul Div Mod Pow PRelu Less LessOrEqual Greater GreaterOrEqual", 2, NUMBERS),
    *_each("Max Min Sum Clip", 3, NUMBERS),
    *_each("And Or Xor", 2, ("bool",)),
    *_each("BitwiseAnd BitwiseOr BitwiseXor", 2, INTEGERS),
    Case("Expm1", oracle=np.expm1),
    Case("Log1p", oracle=np.log1p),
    Case("ms_dispatch::Log2", oracle=np.log2),
    Case("ms_dispatch::Log10", oracle=np.log10),
    Case("ms_dispatch::Exp2", oracle=np.exp2),
    Case("ms_dispatch::Cbrt", oracle=np.cbrt),
    Case("ms_dispatch::Erfc", oracle=lambda x: np.vectorize(math.erfc)(x).astype(x.dtype)),
    Case("ms_dispatch::Atan2", 2, oracle=np.arctan2),
    Case("ms_dispatch::Hypot", 2, oracle=np.hypot),
    Case("ms_dispatch::CopySign", 2, oracle=np.copysign),
    Case("Swish", oracle=_swish),
    Case("SwiGLU", 2, oracle=lambda gate, x: _swish(gate) * x),
    Case("GeGLU", 2, oracle=lambda gate, x: _gelu(gate) * x),
    Case("Mean", 3),
    Case("Equal", 2, DTYPES),
    Case("Where", 3, DTYPES),
    Case("Not", 1, ("bool",)),
    Case("BitwiseNot", 1, INTEGERS),
    Case("BitShift", 2, INTEGERS, {"direction": "LEFT"}),
    Case("BitShift", 2, INTEGERS, {"direction": "RIGHT"}),
    Case("Mod", 2, NUMBERS, {"fmod": 1}),
    Case("IsInf", attributes={"detect_negative": 0}),
    Case("IsInf", attributes={"detect_positive": 0}),
    Case("Gelu", attributes={"approximate": "tanh"}),
    Case("Swish", attributes={"alpha": 1.702}, oracle=_swish),
    Case("HardSigmoid", attributes={"alpha": 0.25, "beta": 0.375}),
    Case("Shrink", 1, NUMBERS, {"bias": 1.5, "lambd": 2.5}),
    *(Case("Cast", 1, DTYPES, {"to": to}) for to in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13)),
]

#: How far a native float may lie from the reference's: relative, then absolute.
TOLERANCES = {"float16": (1e-3, 1e-7), "float32": (5e-6, 2e-7), "float64": (1e-13, 1e-15)}


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        magnitudes = [0, 0.5, 1, 2.5, 3, 20, 300.7, info.smallest_subnormal, info.max, np.inf]
        return np.array([np.nan, *magnitudes, *np.negative(magnitudes)], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, info.bits - 1, info.bits, 100, info.max, info.max - 1, info.max // 2 + 1]
    return np.array(values + ([-1, -2, -7, info.min] if info.min else []), dtype)


def ordinary(dtype, shape, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape) * 2, dtype)
    low, high = {"i": (-9, 10), "u": (0, 10), "b": (0, 2)}[dtype.kind]
    return np.asarray(rng.integers(low, high, shape), dtype)


def inputs_for(case, dtype, with_awkward=True):
    """Ordinary numbers, and every pair of awkward ones but for integer divisions with no result."""
    inputs = [ordinary(dtype, 37, seed) for seed in range(case.arity)]
    if with_awkward:
        first, second = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
        extra = (first, second, np.roll(first, 5))
        inputs = [np.concatenate(pair) for pair in zip(extra, inputs, strict=False)]
    if case.op in ("Div", "Mod") and np.dtype(dtype).kind != "f":
        a, b = inputs
        b[(b == 0) | ((b == -1) & (a == np.iinfo(dtype).min) & (case.op == "Div"))] = 5
    if case.op == "Where":
        inputs[0] = ordinary(bool, len(inputs[0]))
    return inputs


def expected(case, inputs):
    return operators.load(case.op)(*inputs, **case.attributes or {})


def tolerances(dtype):
    return TOLERANCES.get(np.dtype(dtype).name, (0, 0))
