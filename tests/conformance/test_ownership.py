"""Buffer ownership."""

import numpy as np

from tests.support.models import node
from tests.support.oracles import (
    conv,
    relu,
    softmax,
)
from tests.support.scenarios import check, f32, i64, randoms, runs


def test_outputs_survive_later_runs():
    """An array returned by one run is not touched by the next."""
    (w,) = randoms((4, 4))
    nodes = [node("MatMul", "x w", "m"), node("Tanh", "m", "y")]
    check(nodes, runs(*[(2, 4)] * 4), lambda x: np.tanh(x @ w), {"w": w})


def test_input_is_output():
    """A graph input that is also an output comes back as a copy."""
    nodes = [node("Neg", "x", "y")]
    check(nodes, runs(3, 3), lambda x: (x, -x), outputs="x y")


def test_constant_is_output():
    """Writing to a returned initializer or folded value cannot change later runs."""
    k = f32([1, 2, 3])
    nodes = [node("Neg", "k", "folded"), node("Add", "x k", "y")]
    feeds = runs(3)
    check(nodes, feeds, lambda x: (k, -k, x + k), {"k": k}, "k folded y")


def test_view_outlives_its_source():
    """A buffer stays live as long as any reshaped view of it does."""
    nodes = [
        node("Exp", "x", "e"),
        node("Reshape", "e flat", "view"),
        node("Relu", "e", "r"),
        node("Neg", "r", "n"),
        node("Sin", "n", "s"),
        node("Reshape", "s flat", "other"),
        node("Sub", "view other", "y"),
    ]
    feeds = runs((2, 8), (2, 8))
    check(nodes, feeds, lambda x: (np.exp(x) - np.sin(-np.exp(x))).ravel(), {"flat": i64([-1])})


def test_concurrent_runs():
    """Eight threads sharing one loaded model each get their own answer."""
    (w,) = randoms((8, 8, 3, 3))
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Neg", "r", "y")]
    feeds = runs(*[(1, 8, 24 + run % 5, 32) for run in range(48)])
    check(nodes, feeds, lambda x: -relu(conv(x, w)), {"w": w}, threads=8, atol=1e-4)


def test_two_outputs_of_one_value():
    """Outputs that are equal, or views of each other, still get memory of their own."""
    nodes = [node("Exp", "x", "a"), node("Exp", "x", "b"), node("Flatten", "a", "c", axis=0)]
    check(nodes, runs(4), lambda x: (np.exp(x), np.exp(x), np.exp(x)[None]), outputs="a b c")


def test_a_scatter_leaves_its_data_for_later_readers():
    """An op that can work in place does not while its input is still needed."""
    nodes = [
        node("Exp", "x", "e"),
        node("ScatterElements", "e first zero", "s"),
        node("Add", "s e", "y"),
    ]
    constants = {"first": i64([0]), "zero": f32([0])}
    check(nodes, runs(3, 3), lambda x: np.exp(x) * [1, 2, 2], constants)


def test_a_scatter_whose_updates_are_its_data():
    """Nor does it while it reads the same memory under another name."""
    nodes = [
        node("Exp", "x", "e"),
        node("ScatterElements", "e backwards e", "s"),
        node("Neg", "s", "y"),
    ]
    check(nodes, runs(4), lambda x: -np.exp(x)[::-1], {"backwards": i64([3, 2, 1, 0])})


def test_a_value_added_to_its_own_transpose():
    """A pointwise op cannot overwrite what it also reads in another order."""
    nodes = [
        node("Softmax", "x", "s"),
        node("Transpose", "s", "t"),
        node("Add", "s t", "a"),
        node("Softmax", "a", "y"),
    ]
    check(nodes, runs((33, 33)), lambda x: softmax(softmax(x, 1) + softmax(x, 1).T, 1))
