"""Hand-written NumPy steps, captured, beside the same steps left alone."""

from functools import partial

import numpy as np
import pytest

import ms_dispatch as msd

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


W, U, B = random(32, 192), random(64, 192), random(192)
QKV, OUT, UP, DOWN = random(64, 192), random(64, 64), random(64, 256), random(256, 64)


def gru_step(x, h):
    a, b = x @ W + B, h @ U
    reset, update = np.split(sigmoid(a[:, :128] + b[:, :128]), 2, axis=1)
    return (1 - update) * np.tanh(a[:, 128:] + reset * b[:, 128:]) + update * h


def transformer_block(x):
    q, k, v = (norm(x) @ QKV).reshape(x.shape[0], 3, 4, 16).transpose(1, 2, 0, 3)
    scores = q @ k.transpose(0, 2, 1) / 4
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = weights / weights.sum(-1, keepdims=True) @ v
    x = x + mixed.transpose(1, 0, 2).reshape(-1, 64) @ OUT
    return x + gelu(norm(x) @ UP) @ DOWN


def pointwise_chain(x, y):
    return np.where(x > y, gelu(x), sigmoid(y)) * 2 - np.abs(x - y)


STEPS = {
    "GRU step, 64 units": (gru_step, [(1, 32), (1, 64)]),
    "Transformer block, 8 x 64": (transformer_block, [(8, 64)]),
    "Pointwise chain, 1,000,000 elements": (pointwise_chain, [(1_000_000,)] * 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(race, name):
    step, shapes = STEPS[name]
    arguments = [RNG.standard_normal(shape, np.float32) for shape in shapes]
    ours = partial(msd.capture(step), *arguments)
    race("Captured NumPy", name, ours=ours, NumPy=partial(step, *arguments))
