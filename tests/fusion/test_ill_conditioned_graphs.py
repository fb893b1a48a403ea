"""Seeded random networks whose constants and data invite cancellation, absorption and overflow.

Every result must lie in the interval that rounding alone can reach in the model's own order.
"""

import functools

import numpy as np
import pytest

from ms_dispatch import operators
from ms_dispatch.fusion.patterns import _affine
from tests.support import intervals
from tests.support.intervals import Interval
from tests.support.models import model, node, open_session

F = np.float32
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
ADDENDS = (1, -1, 0.5, 3, 1e-8, 1e-5, 1e-12, 1.7e9, -1e6, 2**23, 0)
FACTORS = (2, -1, 0.5, 0.1, 3, 6, 7, 3600, 1e-3, 1e20, 1e-20, 1e30, 1e-30, 1e-39)


class Network:
    """Grows a chain of nodes. `y` names its end, and `bounds` holds each value's interval."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        channels = self.pick(1, 3, 8, 12)
        shape = self.pick((5, channels), (37, channels), (1, channels, 6, 9))
        is_quantized = self.chance(0.2)
        self.feeds = {"x": self.bytes(shape) if is_quantized else self.data(shape)}
        self.y, self.bounds = "x", {"x": Interval.at(self.feeds["x"])}
        if is_quantized:
            self.dequantize()
        for depth in range(self.pick(1, 1, 2)):
            self.layer(is_quantized and depth == 0)
            for _ in range(self.rng.integers(1, 6)):
                moves = [self.arithmetic] * 5 + [self.activation] * 2
                self.pick(*moves, self.batch_norm, self.residual, self.cancellation)()
        self.pick(self.logarithm, self.root, self.attention, *[lambda: None] * 3)()

    @property
    def last(self):
        return self.bounds[self.y]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def normal(self, shape):
        return self.rng.standard_normal(shape).astype(F)

    def bytes(self, shape):
        return self.rng.integers(-127, 128, shape).astype(np.int8)

    def data(self, shape):
        steps = self.rng.integers(-8, 9, shape)
        scaled = self.normal(shape) * self.pick(1, 1, 40, 1e15, 1e-15)
        x = F(self.pick(scaled, scaled, steps, steps * 10, 1.7e9 + 128 * steps, 1 + steps / 2**20))
        if self.chance(0.15):
            x.flat[self.rng.integers(x.size)] = self.pick(np.nan, np.inf, 1e20)
        return x

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name], self.bounds[name] = np.asarray(array), Interval.at(array)
        return name

    def add(self, op, inputs, bounds, **attributes):
        self.y = f"v{len(self.nodes)}"
        self.nodes.append(node(op, inputs, self.y, **attributes))
        self.bounds[self.y] = bounds
        return self.y

    def binary(self, op, a, b):
        self.add(op, [a, b], intervals.combined(ARITHMETIC[op], self.bounds[a], self.bounds[b]))

    def dequantize(self):
        scale = self.constant(F(self.pick(1, 0.5, 0.02, 1e-20)))
        real = intervals.combined(np.multiply, self.last, self.bounds[scale])
        self.add("DequantizeLinear", [self.y, scale], real)

    def weights(self, shape, axis, is_quantized):
        """Their name and values: trained ones, small integers, or a single 1 in each filter."""
        picks = np.zeros(np.moveaxis(np.empty(shape), axis, 0).shape)
        rows = picks.reshape(len(picks), -1)
        rows[np.arange(len(rows)), self.rng.integers(rows.shape[1], size=len(rows))] = 1
        plain = self.pick(np.moveaxis(picks, 0, axis), self.rng.integers(-2, 3, shape))
        if not is_quantized:
            w = self.pick(F(plain), self.normal(shape))
            return self.constant(w), w
        codes, scale = self.pick(np.int8(plain), self.bytes(shape)), F(self.pick(1, 0.25, 0.013))
        x, inputs = self.y, [self.constant(codes), self.constant(scale)]
        name, self.y = self.add("DequantizeLinear", inputs, None), x
        return name, codes * np.float64(scale)

    def layer(self, is_quantized):
        channels, filters = self.last.low.shape[1], self.pick(1, 4, 9, 17)
        if self.last.low.ndim == 2:
            op, shape, axis, attributes = self.pick("MatMul", "Gemm"), (channels, filters), 1, {}
        else:
            op = "Conv" if is_quantized else self.pick("Conv", "Conv", "ConvTranspose")
            side, group = self.pick(1, 3), self.pick(1, channels)
            counts = (channels, 1) if group > 1 else (min(filters, 9), channels)
            axis = int(op == "ConvTranspose" and group == 1)
            shape = (*(counts[::-1] if axis else counts), side, side)
            attributes = {"group": group, "pads": [side // 2] * 4}
        name, w = self.weights(shape, axis, is_quantized)
        multiply = functools.partial(operators.load(op).reference, **attributes)
        self.add(op, [self.y, name], intervals.product(multiply, self.last, w), **attributes)

    def along_channels(self, vector):
        return F(vector).reshape(-1, *[1] * (self.last.low.ndim - 2))

    def own_values(self):
        """One element of each channel, so that a difference from it cancels."""
        first = np.moveaxis(self.last.low, 1, 0).reshape(self.last.low.shape[1], -1)[:, 0]
        return np.where(np.isfinite(first), first, 1)

    def arithmetic(self):
        op, channels = self.pick(*ARITHMETIC), self.last.low.shape[1]
        number = F(self.pick(*(ADDENDS if op in ("Add", "Sub") else FACTORS)))
        options = [number, number, self.along_channels([number] * channels)]
        options.append(self.along_channels(self.normal(channels)))
        if op == "Sub":
            options += [F(self.own_values()[0]), self.along_channels(self.own_values())]
        operands = [self.y, self.constant(self.pick(*options))]
        self.binary(op, *(operands[::-1] if op != "Div" and self.chance(0.3) else operands))

    def cancellation(self):
        """A difference that comes out as zero somewhere, and then a guard or a scale."""
        self.binary("Sub", self.y, self.constant(F(self.own_values()[0])))
        op, number = self.pick(("Add", 1e-8), ("Add", 1e-5), ("Div", 3600), ("Mul", 0.1))
        self.binary(op, self.y, self.constant(F(number)))

    def residual(self):
        opposite = F(np.where(np.isfinite(self.last.low), -self.last.low, 0))
        name = f"r{len(self.feeds)}"
        self.feeds[name] = self.pick(opposite, self.normal(opposite.shape))
        self.bounds[name] = Interval.at(self.feeds[name])
        self.binary("Add", self.y, name)

    def batch_norm(self):
        scale, bias, mean, spread = self.normal((4, self.last.low.shape[1]))
        mean, variance = self.pick(mean, F(self.own_values())), spread**2 + F(0.1)
        factor = scale / np.sqrt(variance + 1e-5)
        y = self.last
        for function, vector in ((np.subtract, mean), (np.multiply, factor), (np.add, bias)):
            y = intervals.combined(function, y, Interval.at(self.along_channels(vector)))
        # The results are of the order of the scale, and may be off by a few of its roundings.
        y = y.blurred(4 * intervals.ROUNDING * self.along_channels(np.abs(scale)))
        parameters = map(self.constant, (scale, bias, mean, variance))
        self.add("BatchNormalization", [self.y, *parameters], y)

    def clip(self, low, high):
        clipped = intervals.increasing(lambda x: np.clip(x, low, high), self.last, low, high)
        self.add("Clip", [self.y, self.constant(F(low)), self.constant(F(high))], clipped)

    def activation(self):
        x, kind = self.y, self.pick("Relu", "Clip", "Tanh", "Sigmoid", "Swish", "HardSwish")
        if kind == "Relu":
            self.add(kind, [x], intervals.increasing(lambda x: np.maximum(x, 0), self.last))
        elif kind == "Clip":
            self.clip(self.pick(0, -3), self.pick(1, 6, 7))
        elif kind == "Tanh":
            self.add(kind, [x], intervals.increasing(np.tanh, self.last.blurred(), -1, 1))
        elif kind == "HardSwish":
            self.bounds[x] = self.last.blurred()
            self.binary("Add", x, self.constant(F(3)))
            self.clip(0, 6)
            self.binary("Mul", x, self.y)
            self.binary("Div", self.y, self.constant(F(6)))
        else:
            gate = intervals.increasing(logistic, self.last.blurred(), 0, 1, slack=1e-38)
            self.add("Sigmoid", [x], gate)
            if kind == "Swish":
                self.binary("Mul", x, self.y)

    def logarithm(self):
        self.add("Log", [self.y], intervals.increasing(np.log, self.last))

    def root(self):
        self.add("Sqrt", [self.y], intervals.increasing(np.sqrt, self.last))

    def attention(self):
        def times(w):
            self.add(
                "MatMul", [self.y, self.constant(w)], intervals.product(np.matmul, self.last, w)
            )

        self.binary("Mul", self.y, self.constant(F(self.pick(0.125, 0.3, 1e-9))))
        times(self.normal((self.last.low.shape[-1], 7)) * F(self.pick(1, 30, 1e15)))
        self.binary("Add", self.y, self.constant(self.rng.choice(F([0, 0, -1e4, -90]), 7)))
        self.add("Softmax", [self.y], intervals.softmax(self.last))
        times(self.pick(np.eye(7, dtype=F), self.normal((7, 3))))


def logistic(x):
    return 1 / (1 + np.exp(-x))


def faults(seeds):
    """A line for each network with a result outside its interval."""
    found, bounded = [], []
    for seed in seeds:
        net = Network(seed)
        source = model(net.nodes, net.feeds, net.constants, net.y)
        (y,) = open_session(source).run(None, net.feeds)
        wrong = net.last.excludes(y)
        bounded.append(np.isfinite(net.last.low).mean())
        if wrong.any():
            ops = " ".join(each.op_type for each in net.nodes)
            low, high = net.last.low[wrong][0], net.last.high[wrong][0]
            found.append(f"seed {seed}, {ops}: {y[wrong][0]} is not in [{low}, {high}]")
    assert np.mean(bounded) > 0.6, "most results must have bounds to break"
    return found


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_only_rounding_changes(first):
    assert not faults(range(first, first + 250))


def test_merging_constants_blindly_is_caught(monkeypatch):
    for guard in ("_may_distribute", "_may_merge_addend", "_may_merge_scale"):
        monkeypatch.setattr(_affine.Affine, guard, lambda *_: True)
    assert any(faults(range(first, first + 100)) for first in range(0, 1200, 100))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(2000, 22000, 2000))
def test_only_rounding_changes_in_many_networks(first):
    assert not faults(range(first, first + 2000))
