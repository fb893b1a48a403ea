"""One layer of a decoder's attention, in each of the forms that exporters give its cache."""

import numpy as np

from tests.support.models import model, node, random

HEADS, KV_HEADS, WIDTH = 6, 2, 24
FORMS = ("GroupQueryAttention", "Attention", "Concat", "MultiHeadAttention")
STATE = {"keys": "past_keys", "values": "past_values"}


def _by_head(name):
    return [
        node("Reshape", f"{name} split", f"{name}_split"),
        node("Transpose", f"{name}_split", f"{name}_heads", perm=(0, 2, 1, 3)),
    ]


def _joined(name):
    return [
        node("Transpose", f"{name}_repeated", f"{name}_by_position", perm=(0, 2, 1, 3)),
        node("Reshape", f"{name}_by_position join", f"{name}_joined"),
    ]


def repeated(name):
    """The nodes that PyTorch traces for `repeat_kv`, which give `name`_repeated."""
    return [
        node("Unsqueeze", f"{name} two", f"{name}_apart"),
        node("Expand", f"{name}_apart group", f"{name}_group"),
        node("Shape", name, f"{name}_rest", start=2),
        node("Concat", f"all_heads {name}_rest", f"{name}_shape", axis=0),
        node("Reshape", f"{name}_group {name}_shape", f"{name}_repeated"),
    ]


def _nodes(form):
    if form == "GroupQueryAttention":
        inputs = "q k v past_keys past_values last total"
        heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
        return [node(f"com.microsoft::{form}", inputs, "y keys values", "layer", **heads)]
    if form == "Attention":
        heads = {"q_num_heads": HEADS, "kv_num_heads": KV_HEADS}
        return [node(form, "q k v mask past_keys past_values", "y keys values", "layer", **heads)]
    grown = [
        *(*_by_head("k"), *_by_head("v")),
        node("Concat", "past_keys k_heads", "keys", axis=-2),
        node("Concat", "past_values v_heads", "values", axis=-2),
        *(*repeated("keys"), *repeated("values")),
    ]
    if form == "MultiHeadAttention":
        inputs = "q keys_joined values_joined _ _ bias"
        return [
            *(*grown, *_joined("keys"), *_joined("values")),
            node("Unsqueeze", "mask front", "bias"),
            node(f"com.microsoft::{form}", inputs, "y", num_heads=HEADS),
        ]
    return [
        *(*grown, *_by_head("q")),
        node("Transpose", "keys_repeated", "columns", perm=(0, 1, 3, 2)),
        node("MatMul", "q_heads columns", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights values_repeated", "mixed"),
        node("Transpose", "mixed", "y", perm=(0, 2, 1, 3)),
    ]


def decoder(form, dtype=np.float32, more=(), outputs=""):
    """Its output `picked` is `y[pick]`, which comes last and fails for a `pick` out of range."""
    cache = dtype, ["batch", KV_HEADS, "past", WIDTH]
    inputs = {
        "q": (dtype, ["batch", "new", HEADS * WIDTH]),
        "k": (dtype, ["batch", "new", KV_HEADS * WIDTH]),
        "v": (dtype, ["batch", "new", KV_HEADS * WIDTH]),
        "past_keys": cache,
        "past_values": cache,
        "pick": (np.int64, []),
    }
    if form == "GroupQueryAttention":
        inputs |= {"last": (np.int32, ["batch"]), "total": (np.int32, [])}
    else:
        inputs["mask"] = dtype, ["new", "total"]
    constants = {
        "split": [0, 0, -1, WIDTH],
        "join": [0, 0, -1],
        "front": [0, 1],
        "two": [2],
        "group": [HEADS // KV_HEADS, 1, 1],
        "all_heads": [-1, HEADS],
    }
    nodes = [*_nodes(form), node("Gather", "y pick", "picked"), *more]
    return model(nodes, inputs, constants, f"y picked keys values {outputs}", opset=23)


def caches(length=0, batch=1, dtype=np.float32):
    shape = batch, KV_HEADS, length, WIDTH
    return {name: random(*shape, dtype=dtype, seed=at) for at, name in enumerate(STATE.values())}


def step_feeds(form, count, *lengths, dtype=np.float32, seed=0):
    """For `count` new positions, after which the sequences have these lengths."""
    total, batch = max(lengths), len(lengths)
    feeds = {
        name: random(batch, count, heads * WIDTH, dtype=dtype, seed=3 * (total + 1000 * seed) + at)
        for at, (name, heads) in enumerate({"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items())
    }
    feeds["pick"] = np.array(0)
    if form == "GroupQueryAttention":
        return feeds | {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
    ahead = np.triu(np.ones((count, total), bool), total - count + 1)
    return feeds | {"mask": np.where(ahead, -np.inf, 0).astype(dtype)}
