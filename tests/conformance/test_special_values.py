"""Special values and integers."""

import numpy as np

from tests.support.models import node
from tests.support.oracles import (
    relu,
    sigmoid,
    softmax,
    standardize,
)
from tests.support.scenarios import check, f32, i64, randoms


def nan_at_each_position(size):
    (x,) = randoms((size, size))
    np.fill_diagonal(x, np.nan)
    return x


def test_nan_through_elementwise():
    """Relu, Clip, Max and Min pass NaN on, in the vector body and in the tail."""
    nodes = [
        node("Relu", "x", "a"),
        node("Clip", "x zero one", "b"),
        node("Max", "zero x", "c"),
        node("Min", "x one", "d"),
    ]

    def oracle(x):
        return relu(x), x.clip(0, 1), relu(x), np.minimum(x, 1)

    feeds = [{"x": nan_at_each_position(19)}]
    constants = {"zero": f32(0), "one": f32(1)}
    check(nodes, feeds, oracle, constants, "a b c d")


def test_nan_through_reduce_max():
    """A maximum is NaN wherever in the row the NaN sits."""
    nodes = [node("ReduceMax", "x", "y", axes=[1], keepdims=0)]
    check(nodes, [{"x": nan_at_each_position(19)}], lambda x: x.max(1))


def test_softmax_masked_and_huge():
    """Softmax gives zero for minus infinity and does not overflow on large scores."""
    x = f32([[0, -np.inf, 1], [1e4, 1e4, -1e4], [-3e38, -3e38, -3e38]])
    check([node("Softmax", "x", "y")], [{"x": x}], lambda x: softmax(x, -1))


def test_subnormals_are_kept():
    """Subnormal inputs and results are not flushed to zero by default."""
    nodes = [node("Mul", "x half", "y")]
    feeds = [{"x": f32([2.0**-126, 2.0**-140, -(2.0**-148)])}]
    check(nodes, feeds, lambda x: x / 2, {"half": f32(0.5)}, atol=0)


def test_layernorm_large_mean():
    """Variance is taken about the mean, so a large offset does not cancel it away."""
    nodes = [node("LayerNormalization", "x scale", "y")]
    feeds = [{"x": f32([np.arange(16) + 30000, np.full(16, 777)])}]
    check(nodes, feeds, standardize, {"scale": np.ones(16, np.float32)}, atol=1e-3)


def test_integer_division_truncates():
    """Integer Div rounds towards zero, whether it is folded or run."""
    a, b, quotient = i64([9, -9, 9, -9]), i64([4, 4, -4, -4]), i64([2, -2, -2, 2])
    nodes = [node("Div", "x b", "y"), node("Div", "a b", "folded")]
    check(nodes, [{"x": a}], lambda x: (quotient, quotient), {"a": a, "b": b}, "y folded")


def test_int64_is_exact():
    """Integers above 2**53 do not pass through floating point."""
    nodes = [
        node("Div", "x three", "a"),
        node("Mod", "x three", "b"),
        node("ReduceSum", "x", "c", keepdims=0),
        node("ReduceMax", "x", "d", keepdims=0),
    ]
    feeds = [{"x": i64([2**60 + 1, 2**53 + 1, 5])}]
    constants = {"three": i64(3)}
    check(nodes, feeds, lambda x: (x // 3, x % 3, x.sum(), x.max()), constants, "a b c d")


def test_infinity_times_zero_is_nan():
    """Multiplying by zero and subtracting a value from itself are not simplified away."""
    nodes = [node("Mul", "x zero", "y"), node("Sub", "x x", "z")]
    feeds = [{"x": f32([np.inf, np.nan, 1])}]
    check(nodes, feeds, lambda x: (x * 0, x - x), {"zero": f32(0)}, "y z")


def test_saturating_activations_at_the_extremes():
    """Huge inputs give the limits, not the NaN of an overflowed exponential."""
    nodes = [node("Sigmoid", "x", "a"), node("Tanh", "x", "b"), node("Softplus", "x", "c")]
    feeds = [{"x": f32([-np.inf, -1e30, -200, 200, 1e30, np.inf])}]
    check(nodes, feeds, lambda x: (sigmoid(x), np.tanh(x), np.logaddexp(x, 0)), outputs="a b c")


def test_int64_order_is_exact():
    """Neighbouring integers above 2**53 are told apart, and summed exactly."""
    nodes = [node("ArgMax", "x", "a"), node("TopK", "x one", "b at"), node("CumSum", "x zero", "c")]
    feeds = [{"x": i64([2**60, 2**60 + 1, 2**60])}]
    constants = {"one": i64([1]), "zero": i64(0)}
    check(nodes, feeds, lambda x: (i64([1]), x[1:2], x.cumsum()), constants, "a b c")
