"""Eight NumPy programs as people write them, each with the arguments of one pass."""

import math

import numpy as np


def weights(seed):
    rng = np.random.default_rng(seed)
    return lambda *shape: rng.standard_normal(shape) / math.sqrt(shape[0])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


# A decoder in the manner of GPT-2: a dict of weights, and a cache that is written in place.


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def layer_norm(x, g, b):
    return g * (x - x.mean()) / np.sqrt(x.var() + 1e-5) + b


class Decoder:
    def __init__(self, width=64, heads=4, layers=2, words=256, context=48):
        w = weights(1)
        self.heads = heads
        self.params = {"wte": w(words, width), "wpe": w(context, width), "blocks": []}
        self.params["ln_f"] = {"g": 1 + w(width), "b": w(width)}
        for _ in range(layers):
            block = {name: {"g": 1 + w(width), "b": w(width)} for name in ("ln_1", "ln_2")}
            for name, rows, columns in ("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1):
                block[name] = {"w": w(rows * width, columns * width), "b": w(columns * width)}
            self.params["blocks"].append(block)
        self.keys = np.zeros((layers, heads, context, width // heads))
        self.values = np.zeros_like(self.keys)

    def forward(self, token, pos):
        x = self.params["wte"][token] + self.params["wpe"][pos]
        for i, p in enumerate(self.params["blocks"]):
            qkv = layer_norm(x, **p["ln_1"]) @ p["qkv"]["w"] + p["qkv"]["b"]
            q, k, v = qkv.reshape(3, self.heads, -1)
            self.keys[i, :, pos] = k
            self.values[i, :, pos] = v
            mixed = []
            for h in range(self.heads):
                scores = self.keys[i, h, : pos + 1] @ q[h] / np.sqrt(q.shape[-1])
                mixed.append(softmax(scores) @ self.values[i, h, : pos + 1])
            x += np.hstack(mixed) @ p["out"]["w"] + p["out"]["b"]
            hidden = gelu(layer_norm(x, **p["ln_2"]) @ p["up"]["w"] + p["up"]["b"])
            x += hidden @ p["down"]["w"] + p["down"]["b"]
        return layer_norm(x, **self.params["ln_f"]) @ self.params["wte"].T


def decoder_feeds(rng):
    """As in text, a few tokens are common, so the same arguments recur after other histories."""
    return [(int(token), pos) for pos, token in enumerate(rng.zipf(1.3, 48) % 256)]


# A GRU over sequences of differing lengths.

GRU = {
    gate + kind: weights([ord(gate), ord(kind)])(*shape)
    for gate in "zrh"
    for kind, shape in (("x", (16, 32)), ("h", (32, 32)), ("b", (32,)))
}


def gru(xs):
    h = np.zeros(32)
    states = np.empty((len(xs), 32))
    for t, x in enumerate(xs):
        z = sigmoid(x @ GRU["zx"] + h @ GRU["zh"] + GRU["zb"])
        r = sigmoid(x @ GRU["rx"] + h @ GRU["rh"] + GRU["rb"])
        candidate = np.tanh(x @ GRU["hx"] + (r * h) @ GRU["hh"] + GRU["hb"])
        h = (1 - z) * h + z * candidate
        states[t] = h
    return states


def gru_feeds(rng):
    return [(rng.standard_normal((length, 16)),) for length in rng.integers(60, 140, 3)]


# A Kalman filter that ignores outliers.


class Kalman:
    def __init__(self, dt=0.1):
        self.F = np.eye(6) + dt * np.eye(6, k=3)
        self.H, self.Q, self.R = np.eye(3, 6), 0.01 * np.eye(6), 0.5 * np.eye(3)
        self.x, self.P = np.zeros(6), np.eye(6)
        self.rejected = 0

    def update(self, z):
        self.x = self.F @ self.x
        self.P = self.F @ self.P @ self.F.T + self.Q
        y = z - self.H @ self.x
        S = self.H @ self.P @ self.H.T + self.R
        if y @ np.linalg.solve(S, y) > 12.0:
            self.rejected += 1
        else:
            K = self.P @ self.H.T @ np.linalg.inv(S)
            self.x += K @ y
            self.P = (np.eye(6) - K @ self.H) @ self.P
        return self.x[:3].copy(), self.rejected


def kalman_feeds(rng):
    return [(z,) for z in rng.standard_normal((200, 3))]


# Viterbi decoding of a hidden Markov model.

START, MOVES, EMISSIONS = (
    np.log(softmax(6 * weights(seed)(*shape)))
    for seed, shape in enumerate([(12,), (12, 12), (12, 20)])
)


def viterbi(observed):
    T = len(observed)
    delta = np.zeros((T, 12))
    back = np.zeros((T, 12), dtype=int)
    delta[0] = START + EMISSIONS[:, observed[0]]
    for t in range(1, T):
        scores = delta[t - 1][:, None] + MOVES
        back[t] = scores.argmax(axis=0)
        delta[t] = scores.max(axis=0) + EMISSIONS[:, observed[t]]
    path = np.zeros(T, dtype=int)
    path[-1] = np.argmax(delta[-1])
    for t in range(T - 2, -1, -1):
        path[t] = back[t + 1, path[t + 1]]
    return path, delta[-1].max()


def viterbi_feeds(rng):
    return [(rng.integers(20, size=length),) for length in rng.integers(100, 200, 3)]


# Non-maximum suppression after a detector.


def nms(boxes, scores, least=0.3, overlap=0.45):
    boxes, scores = boxes[scores > least], scores[scores > least]
    x1, y1, x2, y2 = boxes.T
    areas = (x2 - x1) * (y2 - y1)
    order = scores.argsort()[::-1]
    keep = []
    while order.size > 0:
        i, rest = order[0], order[1:]
        keep.append(i)
        w = np.maximum(0.0, np.minimum(x2[i], x2[rest]) - np.maximum(x1[i], x1[rest]))
        h = np.maximum(0.0, np.minimum(y2[i], y2[rest]) - np.maximum(y1[i], y1[rest]))
        iou = w * h / (areas[i] + areas[rest] - w * h)
        order = rest[np.where(iou <= overlap)[0]]
    return boxes[keep], scores[keep]


def nms_feeds(rng):
    def frame(count):
        corner = rng.uniform(0, 500, (20, 2))[rng.integers(20, size=count)]
        return np.hstack([corner, corner + 80]) + rng.normal(0, 8, (count, 4)), rng.random(count)

    return [frame(count) for count in rng.integers(150, 300, 8)]


# A log-mel front end, on a fifth of a second of sound at a time.

WINDOW = np.hanning(400)
EDGES = 700 * (np.geomspace(1, 1 + 8000 / 700, 42) - 1)
MELS = np.array([np.interp(np.arange(257) * 31.25, EDGES[i : i + 3], [0, 1, 0]) for i in range(40)])


def log_mel(audio):
    audio = np.append(audio[0], audio[1:] - 0.97 * audio[:-1])
    frames = np.array([audio[i : i + 400] for i in range(0, len(audio) - 399, 160)])
    power = np.abs(np.fft.rfft(frames * WINDOW, 512)) ** 2
    mel = 10 * np.log10(np.maximum(power @ MELS.T, 1e-10))
    return mel - mel.mean(axis=0)


def log_mel_feeds(rng):
    return [(rng.standard_normal(length),) for length in rng.integers(2800, 3600, 8)]


# A biquad filter, whose state is two Python numbers.


class Biquad:
    def __init__(self):
        self.b, self.a = (0.0675, 0.135, 0.0675), (1.0, -1.143, 0.4128)
        self.z1 = self.z2 = 0.0

    def process(self, block):
        b0, b1, b2 = self.b
        _, a1, a2 = self.a
        out = np.zeros_like(block)
        for n in range(len(block)):
            y = b0 * block[n] + self.z1
            self.z1 = b1 * block[n] - a1 * y + self.z2
            self.z2 = b2 * block[n] - a2 * y
            out[n] = y
        return out


def biquad_feeds(rng):
    return [(block,) for block in rng.standard_normal((12, 256))]


# Heat on a plate, advanced in the caller's array.


def heat(u, steps):
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
        u[0, :] = u[1, :]
        u[-1, :] = 1.0
    return u.mean()


def heat_feeds(rng):
    return [(rng.random((64, 64)), 25) for _ in range(4)]
