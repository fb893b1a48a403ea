"""A small model, and sessions on it that find their plans in the cache."""

import numpy as np
import onnx

import ms_dispatch as msd
from tests.support.models import assert_same, model, model_proto, node, random

X = {"x": random(3, 8)}
FOUND = "the plan came from the cache"


def layer(seed=0, width=8):
    nodes = [node("MatMul", "x w", "m"), node("Add", "m b", "z"), node("Softmax", "z", "y")]
    constants = {"w": random(8, width, seed=seed), "b": random(width)}
    outputs = dict.fromkeys("yz", (np.float32, ["n", width]))
    inputs = {"x": (np.float32, ["n", 8]), "b": constants["b"]}
    net = model_proto(nodes, inputs, constants, outputs)
    onnx.helper.set_model_props(net, {"author": "someone"})
    return net


def uncached(path):
    return msd.InferenceSession(onnx.load(path).SerializeToString())


def note(path, options=None, feed=X, **keywords):
    return msd.InferenceSession(path, options, **keywords).explain(feed).cache


def warm(path, *feeds):
    """A session that was found in the cache, after another has run on the feeds."""
    first = msd.InferenceSession(path)
    for feed in feeds or [X]:
        first.run(None, feed)
    session = msd.InferenceSession(path)
    assert session._sess.source.is_hit
    return session


def files_in(folder):
    return sorted(file for file in (folder / "plans").rglob("*") if file.is_file())


def assert_identical(got, want):
    assert_same(got, want, rtol=0, atol=0)


def revealed_then_deferred():
    nodes = [node("Reshape", "x to", "r"), node("NonZero", "r", "at"), node("Neg", "at", "y")]
    net = model(nodes, {"x": (bool, [6]), "to": (np.int64, [2])})
    return net, lambda turn: [np.arange(6) < turn * 3, np.array([2, 3])]
