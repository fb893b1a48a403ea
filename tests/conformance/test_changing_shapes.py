"""Changing and empty shapes."""

import numpy as np

from tests.support.models import declare, node
from tests.support.oracles import (
    conv,
    relu,
    softmax,
)
from tests.support.scenarios import check, f32, i64, randoms, runs, scenario


def test_shapes_change_between_runs():
    """A plan made for one shape is not reused for another, even one of equal size."""
    (w,) = randoms((16, 3, 3, 3))
    nodes = [
        node("Conv", "x w", "c", auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Relu", "c", "y"),
        node("Shape", "c", "size"),
    ]

    def oracle(x):
        top, left = (size % 2 for size in x.shape[2:])
        c = conv(x, w, (top, left, 1, 1), stride=2)
        return relu(c), i64(c.shape)

    feeds = runs((1, 3, 4, 9), (1, 3, 9, 4), (3, 3, 17, 16), (1, 3, 1, 1), (1, 3, 4, 9))
    check(nodes, feeds, oracle, {"w": w}, "y size")


def test_cache_grows_from_empty():
    """A cache that starts with length zero can be extended run after run."""
    feeds = [
        dict(zip(("past", "new"), randoms((2, n, 4), (2, 1, 4), seed=n), strict=True))
        for n in range(4)
    ]
    nodes = [node("Concat", "past new", "c", axis=1), node("Neg", "c", "y")]
    check(nodes, feeds, lambda past, new: -np.concatenate([past, new], 1))


def test_one_dimension_name_two_sizes():
    """Unequal sizes under one dimension name are computed, never overrun."""
    nodes = [
        node("Neg", "a", "n"),
        node("ReduceSum", "n", "total"),
        node("Add", "b total", "s"),
        node("Abs", "s", "y"),
    ]
    feeds = [dict(zip("ab", randoms(2, size), strict=True)) for size in (2, 50)]
    dims = {"a": ["length"], "b": ["length"]}
    check(nodes, feeds, lambda a, b: np.abs(b - a.sum()), dims=dims)


def test_stale_shape_annotation():
    """A stale batch size in value_info is ignored, never folded in."""
    nodes = [node("Relu", "x", "r"), node("Shape", "r", "y")]
    feeds = runs((1, 3), (4, 3))
    case = scenario(nodes, feeds, lambda x: i64(x.shape))
    case.model.graph.value_info.append(declare("r", ("float32", [1, 3])))
    case.check()


def test_nothing_detected():
    """The shape of a selection depends on the data and may be empty."""
    nodes = [
        node("Greater", "x zero", "mask"),
        node("NonZero", "mask", "where"),
        node("Gather", "x where", "picked"),
        node("Exp", "picked", "y"),
    ]
    feeds = [{"x": f32(x)} for x in ([1, -1, 2], [-1, -2, -3], [1, 2, 3])]
    check(nodes, feeds, lambda x: np.exp(x[x > 0])[None], {"zero": f32(0)})


def test_reduce_over_nothing():
    """An empty sum is zero, an empty product one and an empty maximum minus infinity."""
    nodes = [node(f"Reduce{op}", "x axes", op, keepdims=0) for op in ("Sum", "Prod", "Max")]

    def oracle(x):
        return x.sum(0), x.prod(0), x.max(0, initial=-np.inf)

    check(nodes, runs((2, 3), (0, 3)), oracle, {"axes": i64([0])}, "Sum Prod Max", 20)


def test_reshape_chain_allowzero():
    """Merging two Reshapes must keep the meaning of a literal zero."""
    nodes = [node("Reshape", "x first", "r"), node("Reshape", "r second", "y", allowzero=1)]
    constants = {"first": i64([3, 2, -1]), "second": i64([0, 0, 5])}
    check(nodes, runs((0, 6, 5)), lambda x: np.zeros((0, 0, 5)), constants)


def test_rank_zero_stays_rank_zero():
    """Scalars are not promoted to vectors on the way in or out."""
    nodes = [node("Mul", "s s", "y"), node("Gather", "x index", "z")]
    feeds = [{"s": f32(3), "x": f32([4, 5, 6]), "index": i64(-1)}]
    check(nodes, feeds, lambda s, x, index: (s * s, x[index]), outputs="y z")


def test_a_size_of_one_stops_broadcasting():
    """A plan made where an axis was broadcast does not serve where it is not, nor the reverse."""
    sizes = [(1, 3), (3, 3), (3, 1), (1, 1), (0, 1)]
    feeds = [dict(zip("ab", randoms(m, n), strict=True)) for m, n in sizes]
    check([node("Sub", "a b", "y")], feeds, lambda a, b: a - b)


def test_a_mean_divides_by_each_runs_size():
    """A divisor that follows from a shape is not frozen at its first value."""
    nodes = [node("ReduceMean", "x", "y", axes=[0, 2]), node("Softmax", "x", "z", axis=1)]

    def oracle(x):
        return x.mean((0, 2), keepdims=True), softmax(x, 1)

    check(nodes, runs((1, 1, 1), (2, 3, 40), (5, 2, 1), (1, 20, 3)), oracle, outputs="y z")


def test_k_changes_between_runs():
    """A value that decides a shape is read on every run."""
    (x,) = randoms(9)
    feeds = [{"x": x, "k": i64([k])} for k in (2, 9, 0, 1)]
    check([node("TopK", "x k", "y where")], feeds, lambda x, k: np.sort(x)[::-1][: k[0]])


def test_an_empty_batch_through_a_network():
    """No rows is a size like any other, first or later."""
    (w,) = randoms((4, 3))
    nodes = [node("MatMul", "x w", "m"), node("Softmax", "m", "y")]
    check(nodes, runs((0, 4), (2, 4), (0, 4)), lambda x: softmax(x @ w, 1), {"w": w})
