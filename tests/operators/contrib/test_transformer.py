"""onnxruntime's fused transformer ops, natively and by their references, against onnxruntime."""

import itertools

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

WIDTH, HEADS = 24, 3
SIZES = [(2, 7), (3, 18)]
RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": random(WIDTH, 3 * WIDTH) / 4,
    "bias3": random(3 * WIDTH),
    "bias": random(WIDTH),
    "gamma": random(WIDTH, seed=1),
    "beta": random(WIDTH, seed=2),
    "table": random(40, WIDTH),
    "places": random(20, WIDTH),
    # Seven bits, as onnxruntime saturates the products of eight on some processors.
    "qw": RNG.integers(-64, 64, (WIDTH, 3 * WIDTH)).astype(np.int8),
    "qtable": RNG.integers(0, 256, (40, WIDTH)).astype(np.uint8),
    "qgamma": RNG.integers(0, 256, WIDTH).astype(np.uint8),
    "scale": np.float32(0.01),
    "scales": RNG.uniform(0.005, 0.01, 3 * WIDTH).astype(np.float32),
    "zero": np.uint8(120),
    "qw_zero": np.int8(0),
}
#: The op, its inputs, its outputs and its attributes.
CASES = [
    ("Gelu", "x", "y", {}),
    ("BiasGelu", "x bias", "y", {}),
    ("FastGelu", "x", "y", {}),
    ("FastGelu", "x bias", "y", {}),
    ("QuickGelu", "x", "y", {}),
    ("FusedMatMul", "x skip", "y", {"transB": 1, "alpha": 0.25}),
    ("FusedMatMul", "x skip", "y", {"transA": 1}),
    ("MatMulIntegerToFloat", "qx qw scale scales zero _ bias3", "y", {}),
    ("DynamicQuantizeMatMul", "x qw scale qw_zero bias3", "y", {}),
    ("SkipLayerNormalization", "x skip gamma", "y", {}),
    ("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum", {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", "x gamma", "y", {"epsilon": 0.1, "axis": -1}),
    ("SimplifiedLayerNormalization", "x gamma", "y factor", {}),
    ("SkipSimplifiedLayerNormalization", "x skip gamma", "y", {}),
    ("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y _ _ sum", {"epsilon": 0.1}),
    ("EmbedLayerNormalization", "ids mask table places table gamma beta mask", "y n sum", {}),
    ("EmbedLayerNormalization", "ids _ table places _ gamma beta _ mask", "y n", {}),
    (
        "QEmbedLayerNormalization",
        "ids mask qtable qtable qtable qgamma qgamma mask" + " scale" * 5 + " zero" * 5,
        "y n",
        {},
    ),
    ("Attention", "x w bias3", "y", {"unidirectional": 1, "scale": 0.2}),
    ("Attention", "x w bias3 lengths", "y", {}),
    ("Attention", "x w bias3 mask _ scores", "y", {"mask_filter_value": -2.0}),
    ("Attention", "x w bias3 square", "y", {"qkv_hidden_sizes": [18, 18, 36]}),
    ("Attention", "x w bias3", "y present", {"unidirectional": 1}),
    ("Attention", "x w bias3 _ pasts", "y present", {"unidirectional": 1}),
    ("Attention", "x w bias3 long_mask pasts", "y present", {"unidirectional": 1}),
    ("Attention", "x w bias3 lengths pasts", "y present", {}),
    ("Attention", "x w bias3 spans", "y", {}),
    ("Attention", "x w bias3 spans pasts", "y present", {"mask_filter_value": -3.0}),
    ("QAttention", "qx qw bias3 scale scales _ zero _ pasts", "y present", {"unidirectional": 1}),
    ("QAttention", "qx qw bias3 scale scales mask zero", "y", {}),
    ("MultiHeadAttention", "x skip skip", "y", {"unidirectional": 1}),
    ("MultiHeadAttention", "x skip x bias3 mask scores", "y", {"scale": 0.2}),
    ("MultiHeadAttention", "x skip x _ lengths", "y", {}),
    ("MultiHeadAttention", "x skip x bias3", "y k v", {}),
    ("MultiHeadAttention", "x skip x bias3 _ _ past past", "y k v", {"unidirectional": 1}),
    ("MultiHeadAttention", "x skip x _ long_mask _ past past", "y k v", {}),
    ("MultiHeadAttention", "x past past bias3", "y", {}),
]


def all_feeds(batch, length):
    lengths = np.arange(length, length - batch, -1, dtype=np.int32)
    return {
        "x": random(batch, length, WIDTH),
        "skip": random(batch, length, WIDTH, seed=1),
        "qx": RNG.integers(0, 256, (batch, length, WIDTH)).astype(np.uint8),
        "ids": RNG.integers(0, 40, (batch, length)).astype(np.int32),
        "lengths": lengths,
        "mask": (np.arange(length) < lengths[:, None]).astype(np.int32),
        "square": np.tile(np.tri(length, dtype=np.int32), (batch, 1, 1)),
        "past": random(batch, HEADS, 5, WIDTH // HEADS),
        "pasts": random(2, batch, HEADS, 5, WIDTH // HEADS),
        "spans": np.concatenate([lengths, np.arange(batch, dtype=np.int32)]),
        "long_mask": RNG.integers(0, 2, (batch, 5 + length)).astype(np.int32),
        "scores": random(batch, HEADS, length, length),
    }


def one_node(op, inputs, outputs, attributes):
    """The model, and feeds of several sizes."""
    names = inputs.split()
    feeds = [{k: x for k, x in all_feeds(*size).items() if k in names} for size in SIZES]
    kinds = {name: (x.dtype, [None] * x.ndim) for name, x in feeds[0].items()}
    constants = {name: x for name, x in CONSTANTS.items() if name in names}
    heads = {"num_heads": HEADS} if "Attention" in op else {}
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft::"
    fused = node(domain + op, inputs, outputs, **attributes, **heads)
    return model([fused], kinds, constants, outputs.replace("_ ", "")), feeds


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_matches_onnxruntime(case, target):
    net, feeds = one_node(*case)
    with msd.use(target):
        assert_matches_onnxruntime(net, *feeds, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("Attention", "x w bias3 _ skip", "y", {}), "past"),
        (("Attention", "x w bias3", "y", {"do_rotary": 1}), "do_rotary"),
        (("Attention", "x w bias3", "y present", {"qkv_hidden_sizes": [18, 18, 36]}), "outputs"),
        (("MultiHeadAttention", "x", "y", {}), "packed"),
        (("MultiHeadAttention", "x x x _ _ _ past past lengths", "y", {}), "past_sequence_length"),
        (("FusedMatMul", "x w", "y", {"transBatchA": 1}), "equal ranks"),
    ],
)
def test_what_is_not_supported_is_refused(case, message):
    net, feeds = one_node(*case)
    with pytest.raises(msd.Error, match=message):
        open_session(net).run(None, feeds[0])


@pytest.mark.parametrize("batch", [(2,), (2, 6)])
def test_fused_matmul_with_every_transposition(batch):
    def stored(x, swaps_last, moves_first):
        x = x.swapaxes(-1, -2) if swaps_last else x
        return np.ascontiguousarray(np.moveaxis(x, -2, 0) if moves_first else x)

    for flags in itertools.product([0, 1], repeat=4):
        a, b = stored(random(*batch, 3, 4), *flags[:2]), stored(random(*batch, 4, 5), *flags[2:])
        named = dict(zip(["transA", "transBatchA", "transB", "transBatchB"], flags, strict=True))
        product = node("com.microsoft::FusedMatMul", "a b", "y", alpha=0.5, **named)
        assert_matches_onnxruntime(model([product], {"a": a, "b": b}), {"a": a, "b": b})
