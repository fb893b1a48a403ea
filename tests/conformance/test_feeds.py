"""Input arrays and initializers."""

import numpy as np

from tests.support.models import declare, node
from tests.support.oracles import (
    relu,
)
from tests.support.scenarios import check, i64, randoms, runs, scenario


def check_fed_with(arrays):
    (w,) = randoms((4, 2))
    nodes = [node("Relu", "x", "r"), node("MatMul", "r w", "y")]
    feeds = [{"x": x} for x in arrays]
    check(nodes, feeds, lambda x: relu(x) @ w, {"w": w})


def test_strided_inputs():
    """Transposed, sliced, reversed and broadcast arrays are read by their strides."""
    a, b, row = randoms((4, 3), (6, 8), 4)
    check_fed_with([a.T, b[::2, ::2], b[2::-1, :3:-1], np.broadcast_to(row, (3, 4))])


def test_byte_swapped_input():
    """An array in foreign byte order is converted, never misread."""
    (x,) = randoms((3, 4))
    check_fed_with([x.astype(x.dtype.newbyteorder())])


def test_initializer_is_a_default():
    """An initializer listed as an input can be overridden, for that run only."""
    x, w, other = randoms((2, 3), (3, 3), (3, 3))
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t", "y")]
    feeds = [{"x": x}, {"x": x, "w": other}, {"x": x}]
    check(nodes, feeds, lambda x, w=w: x @ w.T, {"w": w})


def test_ir3_weights_listed_as_inputs():
    """Models of IR version 3 list every weight as an input; none has to be fed."""
    (w,) = randoms((3, 2))
    case = scenario([node("MatMul", "x w", "y")], runs((2, 3)), lambda x: x @ w, {"w": w}, opset=8)
    case.model.graph.input.append(declare("w", ("float32", w.shape)))
    case.model.ir_version = 3
    case.check()


def test_misaligned_and_read_only_inputs():
    """An array may start at any byte, and need not be writeable."""
    (x,) = randoms((3, 4))
    check_fed_with([np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(3, 4)])


def test_one_array_for_two_inputs():
    """Feeds may share memory."""
    (x,) = randoms((3, 3))
    nodes = [node("Neg", "a", "n"), node("Add", "n b", "y")]
    check(nodes, [{"a": x, "b": x}, {"a": x, "b": x.T}], lambda a, b: b - a)


def test_a_default_that_decides_a_shape():
    """An overridden initializer is not folded, even where a shape depends on it."""
    (x,) = randoms(6)
    feeds, default = [{"x": x}, {"x": x, "to": i64([3, 2])}, {"x": x}], i64([2, 3])
    nodes = [node("Reshape", "x to", "y")]
    check(nodes, feeds, lambda x, to=default: x.reshape(to), {"to": default})
