"""Matrix products, attention and recurrent layers beside onnxruntime and NumPy."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, open_session, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def race_model(race, group, title, net, feed, flops):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = partial(open_session(net).run, None, feed)
    theirs = partial(onnxruntime.InferenceSession(net, options).run, None, feed)
    assert_same(ours(), theirs(), atol=1e-3)
    race(group, title, ours=ours, onnxruntime=theirs, flops=flops)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 64, 64), (1, 2048, 4096), (16, 2048, 4096), (128, 384, 1536), (19200, 96, 48), (768,) * 3],
)
def test_weights(race, rows, depth, columns):
    feed = {"x": random(rows, depth)}
    net = model([node("MatMul", "x w", "y")], feed, {"w": random(depth, columns)})
    title = f"{rows}x{depth} by weights of {depth}x{columns}"
    race_model(race, "Matrix products", title, net, feed, 2 * rows * depth * columns)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((8, 8), (8, 8)),
        ((1, 512), (512, 512)),
        ((512, 512), (512,)),
        ((64, 32, 32), (64, 32, 32)),
        ((384, 384), (384, 384)),
    ],
    ids=str,
)
def test_eager(race, left, right, dtype):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype)
    assert_same(msd.ops.matmul(a, b), a @ b, atol=1e-3)
    title = f"{dtype} {'x'.join(map(str, left))} by {'x'.join(map(str, right))}"
    ours, theirs = partial(msd.ops.matmul, a, b), partial(np.matmul, a, b)
    race("Matrix products", title, ours=ours, NumPy=theirs, flops=2 * ours().size * left[-1])


@pytest.mark.parametrize(
    ("queries", "keys", "width", "is_causal"),
    [(16, 16, 32, 0), (128, 128, 32, 0), (512, 512, 64, 1), (1, 1024, 64, 0)],
)
def test_attention(race, queries, keys, width, is_causal):
    feed = {"q": random(1, 12, queries, width)}
    feed |= {name: random(1, 12, keys, width, seed=seed) for seed, name in enumerate("kv")}
    net = model([node("Attention", "q k v", "y", is_causal=is_causal)], feed, opset=23)
    title = f"12 heads of {width}, {queries} queries, {keys} keys{', causal' * is_causal}"
    race_model(
        race, "Attention", title, net, feed, 4 * 12 * queries * keys * width // (1 + is_causal)
    )


@pytest.mark.parametrize(
    ("op", "steps", "batch", "hidden", "directions"),
    [
        ("LSTM", 1, 1, 128, 1),
        ("LSTM", 500, 1, 64, 2),
        ("LSTM", 200, 1, 256, 2),
        ("LSTM", 100, 32, 128, 2),
        ("GRU", 500, 1, 96, 1),
        ("GRU", 100, 16, 256, 1),
        ("RNN", 200, 4, 128, 1),
    ],
)
def test_recurrent(race, op, steps, batch, hidden, directions):
    feed, width = {"x": random(steps, batch, hidden)}, GATES[op] * hidden
    shrink = np.float32(np.sqrt(hidden) * 2)
    weights = {name: random(directions, width, hidden, seed=ord(name)) / shrink for name in "wr"}
    weights["b"] = random(directions, 2 * width)
    direction = "bidirectional" if directions == 2 else "forward"
    net = model([node(op, "x w r b", "y", hidden_size=hidden, direction=direction)], feed, weights)
    title = f"{direction} {op} of {hidden}, {steps} steps, batch {batch}"
    race_model(race, "Recurrent layers", title, net, feed, 4 * feed["x"].size * width * directions)
