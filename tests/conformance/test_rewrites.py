"""Fusion and constant folding."""

import numpy as np
from onnx import TensorProto

from tests.support.models import node
from tests.support.oracles import (
    batchnorm,
    batchnorm_constants,
    conv,
    maxpool,
    pad,
    relu,
    standardize,
)
from tests.support.scenarios import check, f32, i64, randoms, runs


def test_pad_then_maxpool():
    """Zeros from a Pad take part in a maximum; a pool's own padding does not."""
    nodes = [node("Pad", "x pads", "p"), node("MaxPool", "p", "y", kernel_shape=[2, 2])]
    feeds = [{"x": -np.abs(feed["x"])} for feed in runs((1, 1, 3, 3))]
    constants = {"pads": i64([0, 0, 1, 1] * 2)}
    check(nodes, feeds, lambda x: maxpool(pad(x, [1] * 4), 2), constants)


def test_conv_relu_batchnorm():
    """A normalization cannot be folded into a convolution across an activation."""
    constants = {"w": randoms((16, 16, 1, 1))[0], **batchnorm_constants(16)}
    nodes = [
        node("Conv", "x w", "c"),
        node("Relu", "c", "r"),
        node("BatchNormalization", "r scale shift mean var", "y"),
    ]
    feeds = runs((1, 16, 2, 2))
    check(nodes, feeds, lambda x: batchnorm(relu(conv(x, constants["w"])), constants), constants)


def test_intermediate_is_output():
    """A value inside a fusable chain keeps its meaning and layout if it is an output."""
    constants = {"w": randoms((16, 16, 1, 1))[0], **batchnorm_constants(16)}
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c scale shift mean var", "n"),
        node("Relu", "n", "y"),
    ]

    def oracle(x):
        c = conv(x, constants["w"])
        return relu(batchnorm(c, constants)), c, batchnorm(c, constants)

    check(nodes, runs((1, 16, 2, 3)), oracle, constants, "y c n")


def test_matmul_add_widens():
    """An Add that enlarges a matrix product is not a Gemm bias."""
    w, b = randoms((3, 1), (2, 1, 4))
    nodes = [node("MatMul", "x w", "m"), node("Add", "m b", "y")]
    check(nodes, runs((2, 3)), lambda x: x @ w + b, {"w": w, "b": b})


def test_gemm_bias_direction():
    """A vector bias runs along a Gemm's columns, a column bias along its rows."""
    w, b = randoms((3, 3), 3)
    nodes = [
        node("Gemm", "x w row", "y", transB=1, alpha=0.5, beta=2.0),
        node("Gemm", "x w column", "z", transA=1),
    ]
    constants = {"w": w, "row": b, "column": b[:, None]}
    feeds = runs((3, 3))
    check(nodes, feeds, lambda x: (x @ w.T / 2 + 2 * b, x.T @ w + b[:, None]), constants, "y z")


def test_cast_through_integer():
    """A cast to an integer type truncates, whatever it is cast to next."""
    nodes = [
        node("Cast", "x", "a", to=TensorProto.INT32),
        node("Cast", "a", "y", to=TensorProto.BOOL),
        node("Cast", "x", "b", to=TensorProto.INT64),
        node("Cast", "b", "z", to=TensorProto.FLOAT),
    ]
    feeds = [{"x": f32([-2.75, -0.5, 0, 0.25, 1.5])}]
    check(nodes, feeds, lambda x: (np.trunc(x) != 0, np.trunc(x)), outputs="y z")


def test_stacked_no_ops():
    """Removing several adjacent no-ops must leave the graph connected."""
    nodes = [
        node("Cast", "x", "c", to=TensorProto.FLOAT),
        node("Div", "one one", "unit"),
        node("Mul", "c unit", "y"),
    ]
    check(nodes, runs(3), lambda x: x, {"one": f32(1)})


def check_layernorm_lookalike(shape, axis, keepdims):
    scale, shift = randoms(shape[-1], shape[-1])
    nodes = [
        node("ReduceMean", "x", "mean", axes=[axis], keepdims=keepdims),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "square"),
        node("ReduceMean", "square", "var", axes=[axis], keepdims=keepdims),
        node("Add", "var eps", "safe"),
        node("Sqrt", "safe", "std"),
        node("Div", "centred std", "unit"),
        node("Mul", "unit scale", "scaled"),
        node("Add", "scaled shift", "y"),
    ]
    constants = {"two": f32(2), "eps": f32(1e-5), "scale": scale, "shift": shift}
    feeds = runs(shape)
    check(nodes, feeds, lambda x: standardize(x, axis, keepdims) * scale + shift, constants)


def test_layernorm_lookalike_keepdims():
    """With keepdims=0 the mean broadcasts along another axis: not a layer norm."""
    check_layernorm_lookalike((4, 4), -1, 0)


def test_layernorm_of_vector():
    """A fusion must tell data from scale when both have rank one."""
    check_layernorm_lookalike((4,), -1, 1)


def test_batchnorm_with_a_negative_scale_before_a_maxpool():
    """A scale cannot move across a maximum, as it may reverse the order."""
    constants = batchnorm_constants(5)
    nodes = [
        node("BatchNormalization", "x scale shift mean var", "n"),
        node("MaxPool", "n", "y", kernel_shape=[2, 2]),
    ]
    check(nodes, runs((1, 5, 3, 3)), lambda x: maxpool(batchnorm(x, constants), 2), constants)


def test_batchnorm_before_a_padded_conv():
    """A shift cannot move into the next convolution's bias, as the padding is not shifted."""
    constants = {"w": randoms((4, 4, 3, 3))[0], **batchnorm_constants(4)}
    nodes = [
        node("BatchNormalization", "x scale shift mean var", "n"),
        node("Conv", "n w", "y", pads=[1] * 4),
    ]

    def oracle(x):
        return conv(batchnorm(x, constants), constants["w"], [1] * 4)

    check(nodes, runs((1, 4, 3, 3)), oracle, constants, atol=1e-4)


def test_conv_add_along_the_width():
    """A vector of as many elements as there are channels still broadcasts along the last axis."""
    w, b = randoms((4, 4, 1, 1), 4)
    nodes = [node("Conv", "x w", "c"), node("Add", "c b", "d"), node("Mul", "d b", "y")]
    check(nodes, runs((1, 4, 4, 4)), lambda x: (conv(x, w) + b) * b, {"w": w, "b": b})


def test_shared_weights_with_two_epilogues():
    """Folding a scale into weights does not change them for their other reader."""
    w, s = randoms((4, 4), 4)
    nodes = [node("MatMul", "x w", "m"), node("Mul", "m s", "a"), node("MatMul", "a w", "y")]
    check(nodes, runs((3, 4)), lambda x: (x @ w * s) @ w, {"w": w, "s": s})


def test_no_ops_that_broadcast():
    """Adding zeros or multiplying by ones may still enlarge the result."""
    nodes = [node("Add", "x zeros", "y"), node("Mul", "x ones", "z")]
    constants = {"zeros": np.zeros((2, 1), np.float32), "ones": np.ones((1, 1, 1), np.float32)}
    check(nodes, runs(3), lambda x: (np.stack([x, x]), x[None, None]), constants, "y z")
