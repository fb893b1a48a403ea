"""Seeded small convolutional networks of odd shapes, in float32 or 8 bits."""

import numpy as np

from tests.support.models import model
from tests.support.quantized import Layer

_STEP = np.float32(0.05)


class _Net:
    """`x` is the latest value, with `channels` and `sizes`."""

    def __init__(self, seed, dtype):
        self.rng, self.is_float = np.random.default_rng(seed), dtype is np.float32
        self.layer = Layer(dtype)
        is_signal = self.chance(0.2)
        self.channels = self.pick(1, 2, 3, 5)
        self.sizes = [self.pick(90, 131)] if is_signal else [self.pick(17, 24, 31), self.pick(5, 9)]
        is_last = self.chance(0.5)
        shape = (1, *self.sizes, self.channels) if is_last else (1, self.channels, *self.sizes)
        if self.is_float:
            self.x, self.layer.feeds["x"] = "x", self.rng.normal(size=shape).astype(dtype)
        else:
            self.x = self.layer.input(*shape)
        if is_last:
            axes = [0, len(shape) - 1, *range(1, len(shape) - 1)]
            self.x = self.rounded(self.layer.add("Transpose", self.x, perm=axes), -7)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def rounded(self, x, zero=None):
        if self.is_float:
            return x
        step = _STEP, self.layer.zero(self.pick(-40, 0, 9) if zero is None else zero)
        return self.layer.add("DequantizeLinear", self.layer.add("QuantizeLinear", x, *step), *step)

    def weights(self, *shape):
        spread = 1 / np.sqrt(np.prod(shape[1:]))
        if self.is_float:
            return self.rng.normal(0, spread, shape).astype(np.float32)
        dtype = self.layer.dtype
        codes = self.rng.integers(-127, 128, shape) + self.layer.zero(0)
        zero = self.layer.zero(3 if dtype is np.uint8 else 0)
        return self.layer.add(
            "DequantizeLinear", codes.astype(dtype), np.float32(spread / 73), zero
        )

    def window(self, keeps_size, is_pool=False):
        """Attributes whose result is not empty, and that result's sizes."""
        axes = []
        for size in self.sizes:
            kernel = min(self.pick(1, 2, 3, 3, 4, 5), size)
            dilation = 2 if not is_pool and size > 9 and self.chance(0.2) else 1
            span = (kernel - 1) * dilation + 1
            stride = 1 if keeps_size or size < 6 else self.pick(1, 1, 1, 2, 2, 3)
            before, after = self.rng.integers(kernel if is_pool else span + 1, size=2).tolist()
            if keeps_size:
                before = min(before, span - 1)
                after = span - 1 - before
            outputs = (size + before + after - span) // stride + 1
            axes.append((kernel, stride, dilation, before, after, outputs))
        kernels, strides, dilations, before, after, sizes = map(list, zip(*axes, strict=True))
        window = {"kernel_shape": kernels, "strides": strides, "pads": before + after}
        return window | ({} if is_pool else {"dilations": dilations}), sizes

    def conv(self, filters=None, keeps_size=False):
        window, self.sizes = self.window(keeps_size)
        if self.chance(0.25) and keeps_size:
            window = {"kernel_shape": [1] * len(self.sizes)}
        filters = filters or self.pick(self.channels, 4, 7, 8, 10, 16, 19, 24)
        groups = self.pick(1, int(np.gcd(filters, self.channels)))
        inputs = [self.x, self.weights(filters, self.channels // groups, *window["kernel_shape"])]
        if self.is_float and self.chance(0.7):
            inputs.append(self.rng.normal(size=filters).astype(np.float32))
        y = self.layer.add("Conv", *inputs, group=groups, **window)
        self.x = self.rounded(self.layer.add("Relu", y) if self.chance(0.5) else y)
        self.channels = filters

    def separable(self):
        self.conv(self.channels)
        self.conv(keeps_size=True)

    def residual(self):
        skipped, channels = self.x, self.channels
        if self.chance(0.5):
            self.conv(keeps_size=True)
        self.conv(channels, keeps_size=True)
        self.x = self.rounded(self.layer.add(self.pick("Add", "Add", "Mul"), self.x, skipped))

    def pool(self):
        window, self.sizes = self.window(keeps_size=False, is_pool=True)
        self.x = self.rounded(self.layer.add(self.pick("MaxPool", "AveragePool"), self.x, **window))

    def activation(self):
        self.x = self.rounded(self.layer.add("Tanh", self.x))

    def excitation(self):
        gates = self.rounded(self.layer.add("GlobalAveragePool", self.x))
        self.x = self.rounded(self.layer.add("Mul", self.x, gates))


def conv_net(seed, dtype):
    """The model's bytes, and a feed."""
    net = _Net(seed, dtype)
    net.conv()
    for _ in range(net.pick(1, 2, 3, 4)):
        blocks = net.conv, net.separable, net.residual, net.pool, net.activation, net.excitation
        net.pick(*blocks[:3], *blocks)()
    y, layer = net.x, net.layer
    if net.chance(0.6):
        y = layer.add(net.pick("GlobalAveragePool", "GlobalMaxPool"), y)
    if net.is_float:
        return model(layer.nodes, layer.feeds, layer.constants, [y]), layer.feeds
    return layer.finish(y, _STEP)
