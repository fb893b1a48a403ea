"""Small text encoders, in the many ways in which exporters spell masks, attention and pooling."""

import numpy as np

from tests.support.models import model, node, random

LOWEST = float(np.finfo(np.float32).min)
VOCABULARY, LONGEST = 50, 256


def batch(*rows, seed=0):
    """A feed from rows of a mask, each a string such as "1110"."""
    mask = np.array([[int(mark) for mark in row] for row in rows])
    ids = np.random.default_rng(seed).integers(1, VOCABULARY, mask.shape)
    return {"ids": ids * (mask != 0), "mask": mask}


class Encoder:
    """Adds nodes by their ops' names: `net.Add(x, 1.0)`. Numbers and arrays become constants."""

    def __init__(self, size=16, heads=2, shape=("batch", "length")):
        self.size, self.heads = size, heads
        self.nodes, self.constants = [], {}
        self.inputs = {"ids": (np.int64, shape), "mask": (np.int64, shape)}

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.add(op, *inputs, **attributes)

    def add(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op}{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(node(op, [*map(self._named, inputs)], names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def _named(self, x):
        if isinstance(x, str):
            return x
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.float32(x) if isinstance(x, float) else np.asarray(x)
        return name

    def weights(self, *shape):
        return random(*shape, seed=len(self.constants))

    def model(self, *outputs):
        return model(self.nodes, self.inputs, self.constants, outputs, opset=23)

    def linear(self, x, rows=None, columns=None, gain=1.0):
        rows, columns = rows or self.size, columns or self.size
        weights = self.weights(rows, columns) * np.float32(gain / rows**0.5)
        return self.Add(self.MatMul(x, weights), self.weights(columns))

    def norm(self, x):
        return self.LayerNormalization(x, 1 + self.weights(self.size) / 8, self.weights(self.size))

    def positions(self):
        return self.Range(0, self.Gather(self.Shape("ids"), 1), 1)

    def embedded(self, table=None):
        words = self.Gather(self.weights(VOCABULARY, self.size) if table is None else table, "ids")
        places = self.Gather(self.weights(LONGEST, self.size), self.positions())
        return self.norm(self.Add(words, places))

    def real(self, *axes):
        """The mask as floats, with further axes."""
        return self.Cast(self.Unsqueeze("mask", axes), to=1)

    def bias(self, hidden=LOWEST):
        return self.Mul(self.Sub(1.0, self.real(1, 2)), hidden)

    def by_head(self, x, perm=(0, 2, 1, 3)):
        return self.Transpose(self.Reshape(x, [0, 0, self.heads, -1]), perm=perm)

    def joined(self, x):
        return self.Reshape(self.Transpose(x, perm=(0, 2, 1, 3)), [0, 0, self.size])

    def attention(self, x, masked, gain=1.0):
        """Written out. `masked` gives the masked scores."""
        q, v = self.by_head(self.linear(x, gain=gain)), self.by_head(self.linear(x))
        k = self.by_head(self.linear(x, gain=gain), (0, 2, 3, 1))
        scores = self.Div(self.MatMul(q, k), (self.size / self.heads) ** 0.5)
        return self.joined(self.MatMul(self.Softmax(masked(scores), axis=-1), v))

    def layers(self, attend=None, x=None, count=2):
        x, bias = x or self.embedded(), self.bias()
        attend = attend or (lambda x: self.attention(x, lambda scores: self.Add(scores, bias)))
        for _ in range(count):
            x = self.norm(self.Add(self.linear(attend(x)), x))
            wide = self.Gelu(self.linear(x, columns=4 * self.size))
            x = self.norm(self.Add(self.linear(wide, rows=4 * self.size), x))
        return x

    def first(self, x):
        return self.Tanh(self.linear(self.Gather(x, 0, axis=1)))

    def mean(self, x):
        real = self.real(2)
        total, count = (self.ReduceSum(each, [1], keepdims=0) for each in (self.Mul(x, real), real))
        return self.Div(total, self.Max(count, 1e-9))
