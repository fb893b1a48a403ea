"""The error bounds that csrc/simd/math.h and math64.h state, on every ISA level."""

import math

import numpy as np
import pytest

from ms_dispatch import operators
from tests.support.cases import native_kernels

#: The exact function, and the most ulps of error in single precision.
BOUNDS = {
    "Exp": (np.exp, 3),
    "Expm1": (np.expm1, 3),
    "Log": (np.log, 2),
    "Log1p": (np.log1p, 3),
    "Tanh": (np.tanh, 7),
    "Sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 4),
    "Erf": (lambda x: np.vectorize(math.erf)(x.astype(float)), 8),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "ms_dispatch::Log2": (np.log2, 4),
    "ms_dispatch::Log10": (np.log10, 4),
}
DOUBLE_ULPS = 4


def samples(dtype):
    """Every exponent and sign, subnormals included, and densely where the functions bend."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(20000 * info.dtype.itemsize), dtype)
    overflow = math.log(info.max)
    ranges = [rng.uniform(-limit, limit, 10000) for limit in (1, 10, 1.2 * overflow, 12000)]
    edges = [0, -0.0, np.inf, -np.inf, np.nan, info.max, info.min, 1, -1, overflow - 1e-3]
    return np.concatenate([anywhere, np.concatenate([*ranges, edges]).astype(dtype)])


def assert_within_ulps(got, exact, bound, label):
    rounded = exact.astype(got.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite], err_msg=label)
    errors = abs(got - exact)[is_finite] / np.spacing(abs(rounded[is_finite]))
    assert errors.max() <= bound, label


@pytest.mark.parametrize("op", BOUNDS)
@pytest.mark.parametrize(
    ("dtype", "wider"), [(np.float32, np.float64), (np.float64, np.longdouble)]
)
@np.errstate(all="ignore")
def test_error_bound(op, dtype, wider):
    function, bound = BOUNDS[op]
    x = samples(dtype)
    exact = function(x.astype(wider))
    for kernel in native_kernels(op, [x], {}):
        ulps = bound if dtype is np.float32 else DOUBLE_ULPS
        assert_within_ulps(kernel(x), exact, ulps, kernel.level)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@np.errstate(all="ignore")
def test_gelu_error_bound(approximate):
    x = samples(np.float32)
    exact = operators.load("Gelu")(x.astype(np.float64), approximate=approximate)
    for kernel in native_kernels("Gelu", [x], {}):
        got = kernel(x, approximate=approximate)
        assert_within_ulps(got[x > -1], exact[x > -1], 6, kernel.level)
        np.testing.assert_allclose(got, exact, 1e-4, 1e-8, err_msg=kernel.level)


def test_tanh_and_erf_reach_one_exactly():
    x = np.geomspace(9.5, 3e38, 999, dtype=np.float32)
    for op in ("Tanh", "Erf"):
        for kernel in native_kernels(op, [x], {}):
            assert set(kernel(x)) == {1} and set(kernel(-x)) == {-1}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_of_powers_are_exact(dtype):
    for op, base, exponents in (("Log2", 2, range(-140, 128)), ("Log10", 10, range(-30, 31))):
        x = np.array([base**exponent for exponent in exponents], dtype)
        for kernel in native_kernels(f"ms_dispatch::{op}", [x], {}):
            assert kernel(x).tolist() == list(exponents), kernel.level


def test_sines_keep_their_digits_next_to_a_root():
    x = np.arange(-3000, 3000) * 97 * (np.pi / 2)
    for op, function in (("Sin", np.sin), ("Cos", np.cos)):
        for kernel in native_kernels(op, [x], {}):
            assert_within_ulps(kernel(x), function(x), DOUBLE_ULPS, kernel.level)
