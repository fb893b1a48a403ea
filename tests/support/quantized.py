"""Quantised data, and a QDQ model of each kind of layer."""

import numpy as np

from tests.support.models import model, node

BYTES = (np.int8, np.uint8)


def codes(*shape, dtype=np.int8, seed=0):
    """Uniform over the whole range of the type."""
    limits, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def octets(*shape, seed=0):
    return codes(*shape, dtype=np.uint8, seed=seed)


def steps_apart(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return np.abs(got.astype(int) - want).max(initial=0)


class Layer:
    """Builds a model whose inputs and output are quantised, and whose inside is float."""

    def __init__(self, dtype):
        self.dtype, self.nodes, self.feeds, self.constants = dtype, [], {}, {}

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def add(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        output = f"v{len(self.nodes)}"
        self.nodes.append(node(op, names, [output], f"{op}_{len(self.nodes)}", **attributes))
        return output

    def zero(self, offset):
        return self.dtype(offset + (128 if self.dtype is np.uint8 else 0))

    def input(self, *shape, scale=0.05, zero=-7):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = codes(*shape, dtype=self.dtype, seed=len(self.feeds))
        return self.add("DequantizeLinear", name, np.float32(scale), self.zero(zero))

    def weights(self, *shape, axis=None):
        """Symmetric where int8, and with zero points off the middle where uint8."""
        count = () if axis is None else (shape[axis],)
        scales = np.random.default_rng(1).uniform(0.002, 0.004, count).astype(np.float32)
        zeros = codes(*count, dtype=np.uint8) // 16 + 120 if self.dtype is np.uint8 else 0
        zeros = np.broadcast_to(np.asarray(zeros, self.dtype), count)
        data = codes(*shape, dtype=self.dtype, seed=2)
        return self.add("DequantizeLinear", data, scales, zeros, axis=axis or 0)

    def bias(self, count):
        return self.add("DequantizeLinear", codes(count).astype(np.int32) * 50, np.float32(1.5e-4))

    def rounded(self, value, scale, zero):
        """As a quantiser leaves the result of every node."""
        form = np.float32(scale), self.zero(zero)
        return self.add("DequantizeLinear", self.add("QuantizeLinear", value, *form), *form)

    def finish(self, value, scale, zero=5):
        output = self.add("QuantizeLinear", value, np.float32(scale), self.zero(zero))
        return model(self.nodes, self.feeds, self.constants, [output]), self.feeds


def _conv(x_shape, w_shape, scale=0.08, after=None, **attributes):
    def build(net):
        inputs = net.input(*x_shape), net.weights(*w_shape, axis=0), net.bias(w_shape[0])
        y = net.add("Conv", *inputs, **attributes)
        return net.finish(net.add(after[0], y, *after[1:]) if after else y, scale)

    return build


def _unary(op, shape, scale, *constants, zero=5, **attributes):
    return lambda net: net.finish(
        net.add(op, net.input(*shape), *constants, **attributes), scale, zero
    )


def _binary(op, a, b, scale, **attributes):
    return lambda net: net.finish(
        net.add(op, net.input(*a), net.input(*b, scale=0.031, zero=11), **attributes), scale
    )


def _coarse(net):
    """One step of the sum is more than one step of the result."""
    w = net.add("DequantizeLinear", np.full((2, 1, 1, 1), net.zero(1)), np.float32(1), net.zero(0))
    return net.finish(net.add("Conv", net.input(1, 1, 8, 8), w), 0.029)


def _dense(net):
    product = net.add("MatMul", net.input(2, 3, 37), net.weights(37, 21, axis=1))
    return net.finish(net.add("Relu", net.add("Add", product, net.bias(21))), 0.08)


def _gemm(net):
    inputs = net.input(1, 40), net.weights(9, 40, axis=0), net.bias(9)
    return net.finish(net.add("Gemm", *inputs, transB=1, alpha=0.5, beta=2.0), 0.05)


def _transposed_weights(net):
    w = net.add("Transpose", net.weights(7, 24, axis=0))
    return net.finish(net.add("MatMul", net.input(5, 24), w), 0.07)


def _residual(net):
    total = net.add("Add", net.input(1, 6, 5, 7), net.input(1, 6, 5, 7, scale=0.02, zero=30))
    return net.finish(net.add("Relu", total), 0.04, -100)


def _swish(net):
    x = net.input(3, 50)
    return net.finish(net.add("Mul", x, net.add("Sigmoid", x)), 0.03, -100)


def _rounded_swish(net):
    x = net.input(3, 150)
    gate = net.rounded(net.add("Sigmoid", x), 1 / 256, -128)
    return net.finish(net.add("Mul", x, gate), 0.03, -100)


def padded_by_rounded(filler):
    def build(net):
        pads, rounded = np.array([0, 1, 2, 1, 0, 1]), net.rounded(np.float32(filler), 1, -128)
        return net.finish(net.add("Pad", net.input(2, 3, 4), pads, rounded), 0.05, -7)

    return build


_SIX = ("Clip", np.float32(0), np.float32(6))
_WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 0]}

LAYERS = {
    "conv": _conv((2, 8, 7, 6), (19, 8, 3, 3), 0.15, pads=[1, 0, 1, 2]),
    "conv_first": _conv((1, 3, 9, 9), (8, 3, 3, 3), after=_SIX, strides=[2, 2], pads=[0, 0, 1, 1]),
    "conv_pointwise": _conv((1, 20, 3, 5), (33, 20, 1, 1), after=("Relu",)),
    "conv_grouped": _conv((1, 6, 8, 8), (10, 3, 2, 3), group=2, dilations=[2, 2]),
    "conv_signal": _conv((2, 5, 17), (6, 5, 4), auto_pad="SAME_LOWER", strides=[2]),
    "conv_coarse": _coarse,
    "depthwise": _conv((1, 20, 6, 7), (20, 1, 3, 3), 0.05, _SIX, group=20, pads=[1, 1, 1, 1]),
    "depthwise_odd": _conv((2, 5, 9, 8), (5, 1, 3, 2), group=5, strides=[2, 1], dilations=[1, 2]),
    "depthwise_doubling": _conv((1, 4, 5, 5), (8, 1, 3, 3), group=4),
    "dense": _dense,
    "gemm": _gemm,
    "transposed_weights": _transposed_weights,
    "batched_product": _binary("MatMul", (2, 3, 5, 14), (3, 14, 6), 1.0),
    "residual": _residual,
    "subtract": _binary("Sub", (2, 5, 3, 4), (5, 1, 1), 0.08),
    "multiply": _binary("Mul", (2, 5, 3, 4), (2, 5, 1, 1), 0.2),
    "concat": _binary("Concat", (2, 3, 4), (2, 5, 4), 0.05, axis=1),
    "average_pool": _unary("AveragePool", (2, 19, 8, 7), 0.04, **_WINDOW),
    "average_pool_padded": _unary(
        "AveragePool", (1, 3, 8, 8), 0.04, count_include_pad=1, ceil_mode=1, **_WINDOW
    ),
    "max_pool": _unary("MaxPool", (2, 19, 8, 7), 0.05, zero=-7, **_WINDOW),
    "global_pool": _unary("GlobalAveragePool", (2, 21, 5, 4), 0.01),
    "mean": _unary("ReduceMean", (1, 4, 5, 9), 0.01, np.array([1, 2]), keepdims=0),
    "softmax": _unary("Softmax", (3, 21), 1 / 256, zero=-128),
    "softmax_of_columns": _unary("Softmax", (2, 5, 3), 1 / 256, zero=-128, axis=1),
    "tanh": _unary("Tanh", (4, 70), 1 / 128, zero=0),
    "swish": _swish,
    "rounded_swish": _rounded_swish,
    "pad": _unary("Pad", (2, 3, 4), 0.05, np.array([0, 1, 2, 1, 0, 1]), zero=-7),
    "pad_of_rounded_zero": padded_by_rounded(0),
    "reshape": _unary("Reshape", (2, 3, 4), 0.1, np.array([4, 6])),
}


def layer_model(name, dtype):
    """The model's bytes, and a feed."""
    return LAYERS[name](Layer(dtype))
