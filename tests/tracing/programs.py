"""Ordinary NumPy programs. Each maker gives a step with fresh state, and draws its arguments."""

import collections
import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

PROGRAMS = {}
#: Those that are not compiled whole, with a word from each line that runs as Python.
MIXED = {}


def program(feed, *python):
    def declare(make):
        PROGRAMS[make.__name__], MIXED[make.__name__] = (make, feed), python
        return make

    return declare


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape) / math.sqrt(shape[0])


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def vectors(size):
    return lambda rng: (rng.standard_normal(size),)


def rows(width, low=20, high=40):
    return lambda rng: (rng.standard_normal((rng.integers(low, high), width)),)


def signal(rng):
    return (rng.standard_normal(rng.integers(40, 90)),)


@program(rows(3))
def k_means():
    def fit(points, k=4, most=20):
        centres = points[:k].copy()
        for iteration in range(most):  # noqa: B007
            distances = ((points[:, None, :] - centres[None]) ** 2).sum(-1)
            labels = distances.argmin(1)
            moved = np.array(
                [
                    points[labels == j].mean(0) if np.any(labels == j) else centres[j]
                    for j in range(k)
                ]
            )
            if np.allclose(moved, centres):
                break
            centres = moved
        return centres, np.bincount(labels, minlength=k), iteration

    return fit


@program(lambda rng: (int(rng.integers(12)), int(rng.integers(3, 9))))
def beam_search():
    table = log_softmax(5 * weights(12, 12))

    def search(start, length, width=3):
        tokens, scores = np.full((1, 1), start), np.zeros(1)
        for _ in range(length):
            candidates = (scores[:, None] + table[tokens[:, -1]]).ravel()
            best = np.argsort(-candidates)[:width]
            parents, words = np.divmod(best, table.shape[1])
            tokens = np.concatenate([tokens[parents], words[:, None]], axis=1)
            scores = candidates[best]
        return tokens[0].tolist(), float(scores[0])

    return search


@program(rows(6, 4, 9))
def beam_search_in_lists():
    def search(logits):
        beams = [(0.0, 0)]
        for row in log_softmax(logits):
            grown = [(score + row[w], code * 6 + w) for score, code in beams for w in range(6)]
            beams = sorted(grown, key=lambda beam: -beam[0])[:3]
        return beams

    return search


@program(lambda rng: (float(rng.normal()),), "normal", "random")
class ParticleFilter:
    def __init__(self, count=50):
        self.rng = np.random.default_rng(0)
        self.particles, self.weights = np.linspace(-2, 2, count), np.full(count, 1 / count)

    def __call__(self, seen):
        count = len(self.particles)
        self.particles = 0.9 * self.particles + self.rng.normal(0, 0.3, count)
        self.weights *= np.exp(-2 * (self.particles - seen) ** 2) + 1e-300
        self.weights /= self.weights.sum()
        positions = (self.rng.random() + np.arange(count)) / count
        if 1 / np.sum(self.weights**2) < count / 2:
            chosen = np.searchsorted(np.cumsum(self.weights), positions)
            self.particles = self.particles[np.minimum(chosen, count - 1)]
            self.weights.fill(1 / count)
        return np.average(self.particles, weights=self.weights)


@program(signal)
class Echo:
    def __init__(self):
        self.line, self.head, self.peak = np.zeros(17), 0, 0.0

    def __call__(self, block):
        out = []
        for sample in block:
            delayed = self.line[(self.head - 11) % len(self.line)]
            self.line[self.head] = sample + 0.5 * delayed
            self.head = (self.head + 1) % len(self.line)
            self.peak = max(self.peak * 0.99, abs(sample))
            out.append(math.tanh(sample + delayed))
        return np.array(out)


@dataclasses.dataclass
class Dense:
    w: np.ndarray
    b: np.ndarray
    activation: str = "relu"

    def __call__(self, x):
        y = x @ self.w + self.b
        return np.maximum(y, 0) if self.activation == "relu" else y


class Prediction(NamedTuple):
    label: int
    confidence: float


@program(vectors(5))
@dataclasses.dataclass
class Classifier:
    layers: list = dataclasses.field(
        default_factory=lambda: [
            Dense(weights(5, 7), np.ones(7)),
            Dense(weights(7, 4), np.zeros(4), "none"),
        ]
    )
    seen: dict = dataclasses.field(default_factory=lambda: {"calls": 0, "labels": []})

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        chances = np.exp(log_softmax(x))
        label = int(np.argmax(chances))
        self.seen["calls"] += 1
        self.seen["labels"].append(label)
        return Prediction(label, chances[label].item())


@program(rows(4))
class Adam:
    def __init__(self):
        self.params = {"w": weights(4, 2), "b": np.zeros(2)}
        self.m = {name: np.zeros_like(x) for name, x in self.params.items()}
        self.v = {name: np.zeros_like(x) for name, x in self.params.items()}
        self.t = 0

    def __call__(self, x, rate=0.01):
        error = x @ self.params["w"] + self.params["b"] - x[:, :2]
        grads = {"w": x.T @ error / len(x), "b": error.mean(axis=0)}
        self.t += 1
        for name, grad in grads.items():
            self.m[name] = 0.9 * self.m[name] + 0.1 * grad
            self.v[name] = 0.999 * self.v[name] + 0.001 * grad**2
            step = self.m[name] / (1 - 0.9**self.t)
            self.params[name] -= rate * step / (np.sqrt(self.v[name] / (1 - 0.999**self.t)) + 1e-8)
        return float((error**2).mean())


@program(lambda rng: (rng.integers(4, size=rng.integers(5, 12)), rng.integers(4, size=7)))
def edit_distance():
    def distance(a, b):
        previous = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            current = [i]
            for j, y in enumerate(b, 1):
                current.append(min(previous[j] + 1, current[-1] + 1, previous[j - 1] + int(x != y)))
            previous = current
        return previous[-1]

    return distance


@program(lambda rng: (*rows(2, 5, 12)(rng), *rows(2, 5, 12)(rng)))
def time_warping():
    def warp(a, b):
        n, m = len(a), len(b)
        cost = np.full((n + 1, m + 1), np.inf)
        cost[0, 0] = 0
        for i in range(1, n + 1):
            for j in range(max(1, i - 8), min(m, i + 8) + 1):
                best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
                cost[i, j] = np.linalg.norm(a[i - 1] - b[j - 1]) + best
        return cost[n, m]

    return warp


@program(vectors(6))
def conjugate_gradients():
    matrix = weights(6, 6) @ weights(6, 6).T + np.eye(6)

    def solve(b, tolerance=1e-7):
        x, r = np.zeros_like(b), b.copy()
        p, size, steps = r.copy(), r @ r, 0
        while math.sqrt(size) > tolerance and steps < 100:
            image = matrix @ p
            alpha = size / p.dot(image)
            x += alpha * p
            r -= alpha * image
            size, before = r @ r, size
            p = r + size / before * p
            steps += 1
        return x, steps

    return solve


@program(rows(4))
def greedy_decoder():
    table = weights(4, 4)

    def decode(biases):
        tokens, best = [1], None
        while len(tokens) < len(biases):
            logits = table[tokens].mean(0) + biases[len(tokens)]
            if best is None or logits.max() > best.max():
                best = logits
            if logits.argmax() == 0 and len(tokens) > 5:
                break
            tokens = [*tokens, int(logits.argmax())]
        return tokens, best.copy()

    return decode


@program(rows(5))
def ctc_decoder():
    def decode(logits, blank=0):
        labels, last = [], None
        for frame in logits:
            label = int(frame.argmax())
            if label != blank and label != last:
                labels.append(label)
            last = label
        return labels

    return decode


@program(vectors(16))
class SpectralGate:
    def __init__(self):
        self.window = np.hanning(32)
        self.frame, self.tail, self.noise = np.zeros(32), np.zeros(16), None

    def __call__(self, hop):
        self.frame = np.roll(self.frame, -16)
        self.frame[-16:] = hop
        spectrum = np.fft.rfft(self.frame * self.window)
        power = spectrum.real**2 + spectrum.imag**2
        self.noise = power if self.noise is None else 0.9 * self.noise + 0.1 * power
        gain = np.clip(1 - 0.5 * self.noise / (power + 1e-9), 0.1, 1)
        cleaned = np.fft.irfft(gain * np.abs(spectrum) * np.exp(1j * np.angle(spectrum)))
        out, self.tail = cleaned[:16] + self.tail, cleaned[16:]
        return out


@program(
    lambda rng: (rng.standard_normal(3), float(rng.uniform(0.01, 0.02)), int(rng.integers(20)))
)
def runge_kutta():
    def lorenz(state):
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def integrate(state, dt, steps):
        path = [state]
        for _ in range(steps):
            k1 = lorenz(state)
            k2 = lorenz(state + dt / 2 * k1)
            state = state + dt * k2
            path.append(state)
        return np.stack(path)

    return integrate


@program(lambda rng: (rng.standard_normal(20) * 3, rng.random(), rng.uniform(0.5, 1.5)))
def nucleus_sampling():
    def sample(logits, draw, temperature, top_p=0.9):
        top = np.argpartition(logits, -8)[-8:]
        order = top[np.argsort(logits[top])[::-1]]
        chances = np.exp(log_softmax(logits[order] / temperature))
        kept = chances[: np.searchsorted(np.cumsum(chances), top_p) + 1]
        return order[np.searchsorted(np.cumsum(kept / kept.sum()), draw)]

    return sample


@program(lambda rng: (rng.standard_normal(4), rng.normal()))
class LeastSquares:
    def __init__(self):
        self.gram, self.moment = np.eye(4), np.zeros(4)

    @property
    def weights(self):
        return np.linalg.solve(self.gram, self.moment)

    def __call__(self, x, y):
        self.gram += np.outer(x, x)
        self.moment += y * x
        spread = np.linalg.cholesky(np.linalg.inv(self.gram))
        return {
            "guess": self.weights @ x,
            "spread": np.diag(spread).copy(),
            "volume": np.linalg.det(spread),
        }


@program(lambda rng: (rng.uniform(1, 9, (7, 7)), int(rng.integers(7))))
def shortest_paths():
    def dijkstra(lengths, source):
        distance, done = np.full(len(lengths), np.inf), np.zeros(len(lengths), bool)
        distance[source] = 0
        while not done.all():
            nearest = np.where(done, np.inf, distance).argmin()
            done[nearest] = True
            for other in np.flatnonzero(~done):
                through = distance[nearest] + lengths[nearest, other]
                if through < distance[other]:
                    distance[other] = through
        return distance

    return dijkstra


@program(signal)
class Detector:
    def __init__(self):
        self.state, self.level, self.events, self.time = "idle", 0.0, [], 0

    def __call__(self, block):
        for x in block:
            self.level += 0.3 * (x * x - self.level)
            self.time += 1
            if self.state == "idle":
                if self.level > 1.5:
                    self.state = "active"
                    self.events.append((self.time, float(self.level)))
            elif self.level < 0.5:
                self.state = "idle"
        return self.state


@program(vectors(3))
class MovingAverage:
    def __init__(self):
        self.recent = collections.deque(maxlen=3)

    def __call__(self, x):
        self.recent.append(x)
        mean = np.mean(self.recent, axis=0)
        return np.tanh(x - mean) * 2


@program(signal)
class MedianFilter:
    def __init__(self):
        self.window = collections.deque(maxlen=5)

    def __call__(self, block):
        out = np.empty_like(block)
        for n, sample in enumerate(block):
            self.window.append(sample)
            out[n] = sorted(self.window)[len(self.window) // 2]
        return out


@program(lambda rng: (rng.random((7, 7)) < 0.3,))
def breadth_first():
    def search(linked):
        depth, queue = np.full(len(linked), -1), collections.deque([0])
        depth[0] = 0
        while queue:
            node = queue.popleft()
            for other in range(len(linked)):
                if linked[node, other] and depth[other] < 0:
                    depth[other] = depth[node] + 1
                    queue.append(other)
        return depth

    return search


@program(lambda rng: (complex(*rng.uniform(-1, 1, 2)),))
def escape_time():
    def count(c):
        z = 0j
        for n in range(50):
            z = z * z + c
            if abs(z) > 2:
                return n
        return -1

    return count


@program(lambda rng: (rng.integers(256, size=(9, 11), dtype=np.uint8),))
def edges():
    kernel = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]], np.float32)

    def detect(image):
        padded = np.pad(image.astype(np.float32), 1, mode="edge")
        height, width = image.shape
        out = np.zeros((height, width), np.float32)
        for i in range(height):
            for j in range(width):
                out[i, j] = np.sum(padded[i : i + 3, j : j + 3] * kernel)
        return np.clip(np.abs(out), 0, 255).astype(np.uint8)

    return detect


@program(lambda rng: (rng.integers(256, size=rng.integers(10, 30), dtype=np.uint8),))
def checksum():
    def crc(data):
        value = 0xFFFF
        for byte in data:
            value ^= int(byte) << 8
            for _ in range(8):
                value = (value << 1 ^ 0x1021 if value & 0x8000 else value << 1) & 0xFFFF
        return value

    return crc


@program(lambda rng: (rng.integers(9, size=rng.integers(1, 50)).tolist(),))
def perplexity():
    table = log_softmax(weights(9, 9))
    return lambda ids: math.exp(-sum(table[a, b] for a, b in itertools.pairwise(ids)) / len(ids))


@program(signal)
def overlapping_frames():
    def frames(x, size, hop):
        for start in range(0, len(x) - size + 1, hop):
            yield x[start : start + size]

    return lambda x: [np.sqrt(np.mean(frame**2)) for frame in frames(x, 8, 4)]
