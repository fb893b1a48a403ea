"""onnxruntime's decoder ops, natively and by their references, against onnxruntime."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

HEADS, KV_HEADS, WIDTH = 4, 2, 16
ANGLES = {"cos": random(20, WIDTH // 2), "sin": random(20, WIDTH // 2, seed=1)}
#: The new tokens, the capacity of the past, and each sequence's whole length.
STEPS = {
    "a prompt": (5, 0, [5]),
    "a token": (1, 5, [6]),
    "a further prompt": (3, 6, [9]),
    "padded prompts": (5, 0, [5, 2]),
    "tokens after padded prompts": (1, 5, [6, 3]),
    "a cache with room to spare": (1, 9, [4, 6]),
}


def one_node(op, inputs, outputs, feeds, **attributes):
    """All axes but those of heads and features are symbolic."""
    free = {2: (0, 1), 3: (0, 1), 4: (0, 2)}
    kinds = {
        name: (x.dtype, [None if a in free.get(x.ndim, (0,)) else n for a, n in enumerate(x.shape)])
        for name, x in feeds.items()
    }
    if "bias" in feeds:
        kinds["bias"] = (feeds["bias"].dtype, [None] * 4)
    return model(
        [node(f"com.microsoft::{op}", inputs, outputs, **attributes)], kinds, ANGLES, outputs
    )


def step_feeds(inputs, count, capacity, lengths):
    batch, total = len(lengths), max(lengths)
    feeds = {
        "qkv": random(batch, count, (HEADS + 2 * KV_HEADS) * WIDTH),
        "q": random(batch, count, HEADS * WIDTH),
        "k": random(batch, count, KV_HEADS * WIDTH),
        "v": random(batch, count, KV_HEADS * WIDTH, seed=1),
        "past_k": random(batch, KV_HEADS, capacity, WIDTH),
        "past_v": random(batch, KV_HEADS, capacity, WIDTH, seed=1),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(total, np.int32),
        "bias": random(1, HEADS, count, total),
        "sinks": random(HEADS),
        "places": np.random.default_rng(0).integers(0, 12, (batch, count)),
    }
    return {name: x for name, x in feeds.items() if name in inputs.split()}


def grouped(inputs, feeds, **attributes):
    heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    return one_node("GroupQueryAttention", inputs, "y all_k all_v", feeds, **heads, **attributes)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("q k v past_k past_v last total", {"local_window_size": 4, "scale": 0.1}),
        ("qkv _ _ past_k past_v last total cos sin", {"do_rotary": 1}),
        ("q k v past_k past_v last total cos sin", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("q k v past_k past_v last total _ _ _ bias", {"softcap": 2.0}),
        ("q k v past_k past_v last total cos sin places", {"do_rotary": 1}),
        ("q k v past_k past_v last total", {"qk_norm_epsilon": 1e-6, "k_quant_type": "NONE"}),
        ("q k v past_k past_v last total", {"smooth_softmax": 1}),
        ("q k v past_k past_v last total _ _ _ _ sinks", {"local_window_size": 5}),
        ("q k v past_k past_v last total _ _ _ bias sinks", {"softcap": 2.0, "scale": 0.1}),
    ],
)
def test_group_query_attention(inputs, attributes, target):
    feeds = [step_feeds(inputs, *step) for step in STEPS.values()]
    with msd.use(target):
        assert_matches_onnxruntime(grouped(inputs, feeds[0], **attributes), *feeds)


@pytest.mark.parametrize("step", ["a prompt", "tokens after padded prompts"])
def test_group_query_attention_in_float16(step):
    inputs = "q k v past_k past_v last total _ _ _ bias"
    feeds = step_feeds(inputs, *STEPS[step])
    halves = {name: x.astype("f2") if x.dtype == "f4" else x for name, x in feeds.items()}
    assert_matches_onnxruntime(grouped(inputs, halves), halves, rtol=4e-3, atol=4e-3)


def test_group_query_attention_needs_no_past():
    inputs = "q k v _ _ last total"
    feeds = step_feeds(inputs, *STEPS["padded prompts"])
    assert_matches_onnxruntime(grouped(inputs, feeds), feeds)


@pytest.mark.parametrize(
    ("more", "attributes", "message"),
    [
        ("", {"causal": 0}, "causal"),
        ("", {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("", {"sliding_window_cache": 1}, "sliding_window_cache"),
        ("", {"do_rotary": 1}, "cos_cache"),
        ("_ _ _ _ _ cos", {}, "k_scale"),
    ],
)
def test_what_is_not_supported_is_refused(more, attributes, message):
    inputs = f"q k v past_k past_v last total {more}"
    feeds = step_feeds(inputs, *STEPS["a token"])
    with pytest.raises(msd.Error, match=message):
        open_session(grouped(inputs, feeds, **attributes)).run(None, feeds)


def test_a_length_beyond_the_cache_is_an_error():
    inputs = "q k v past_k past_v last total"
    feeds = step_feeds(inputs, *STEPS["a token"]) | {"last": np.int32([6])}
    with pytest.raises(msd.Error, match="out of range"):
        open_session(grouped(inputs, feeds)).run(None, feeds)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("positions", [[7], [[3, 1, 4], [1, 5, 9]]])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, HEADS * WIDTH), {}),
        ((2, HEADS, 3, WIDTH), {"interleaved": 1}),
        ((2, 3, HEADS * WIDTH), {"num_heads": 2, "rotary_embedding_dim": WIDTH}),
        ((2, 3, HEADS * WIDTH), {"num_heads": HEADS, "rotary_embedding_dim": 8}),
        ((2, HEADS, 3, WIDTH), {"num_heads": HEADS, "rotary_embedding_dim": 6, "interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, attributes, positions, target):
    feeds = {"x": random(*shape), "positions": np.array(positions)}
    net = one_node("RotaryEmbedding", "x positions cos sin", "y", feeds, **attributes)
    with msd.use(target):
        assert_matches_onnxruntime(net, feeds)
