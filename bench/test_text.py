"""The ops on strings and maps, as models of one node beside onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from bench.test_runtime import peer_session
from tests.support.models import model, node, open_session

_rng = np.random.default_rng(0)
VOCABULARY = [f"word{n}" for n in range(1000)]
WORDS = _rng.choice(VOCABULARY, (1000, 10)).astype(object)
TEXTS = np.array([" ".join(row) for row in WORDS], object)
SCORES = {int(key): float(_rng.random()) for key in _rng.permutation(1000)[:100]}
FEATURES = {VOCABULARY[key]: score for key, score in SCORES.items()}
ML = "ai.onnx.ml::"

#: A title: the op, its inputs, its outputs, and its attributes.
CASES = {
    "DictVectorizer, 100 of 1,000 keys": (
        f"{ML}DictVectorizer",
        {"x": FEATURES},
        "y",
        {"string_vocabulary": VOCABULARY},
    ),
    "CastMap, 100 keys": (f"{ML}CastMap", {"x": SCORES}, "y", {}),
    "CastMap, 100 of 1,000 keys": (
        f"{ML}CastMap",
        {"x": SCORES},
        "y",
        {"map_form": "SPARSE", "max_map": 1000},
    ),
    "StringSplit, one text": ("StringSplit", {"x": TEXTS[:1]}, "y n", {}),
    "StringSplit, 1,000 texts": ("StringSplit", {"x": TEXTS}, "y n", {"delimiter": " "}),
    "StringConcat, one pair": ("StringConcat", {"x": TEXTS[:1], "z": TEXTS[1:2]}, "y", {}),
    "StringConcat, 1,000 pairs": ("StringConcat", {"x": TEXTS, "z": TEXTS[::-1].copy()}, "y", {}),
}


def declared(x):
    """The type of a map, and an array as it is."""
    if not isinstance(x, dict):
        return x
    keys = TensorProto.STRING if isinstance(next(iter(x)), str) else TensorProto.INT64
    return helper.make_map_type_proto(keys, helper.make_tensor_type_proto(TensorProto.FLOAT, []))


@pytest.mark.parametrize("title", CASES)
def test_one_node(race, title):
    op, feeds, outputs, attributes = CASES[title]
    inputs = {name: declared(x) for name, x in feeds.items()}
    net = model([node(op, [*feeds], outputs, **attributes)], inputs, outputs=outputs, opset=20)
    ours, theirs = open_session(net), peer_session(net)
    np.testing.assert_array_equal(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])
    race(
        "Strings and maps",
        title,
        ours=lambda: ours.run(None, feeds),
        onnxruntime=lambda: theirs.run(None, feeds),
    )
