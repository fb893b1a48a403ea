"""A run does not go through the tables that a node has as attributes."""

import tracemalloc

import numpy as np
import onnx
import pytest

from tests.support.models import assert_matches_onnxruntime, model, node

COUNT = 5000
KEYS, NUMBERS = [f"key{at}" for at in range(COUNT)], list(range(COUNT))
WORDS = np.array(["key7"], object)
MAP = onnx.helper.make_map_type_proto(
    onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
)
UNIGRAMS = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
#: For each op its input, its attributes, and whether its result has a column for each key.
LOOKUPS = {
    "ai.onnx.ml::LabelEncoder": (WORDS, {"keys_strings": KEYS, "values_int64s": NUMBERS}, False),
    "ai.onnx.ml::CategoryMapper": (WORDS, {"cats_strings": KEYS, "cats_int64s": NUMBERS}, False),
    "ai.onnx.ml::OneHotEncoder": (WORDS, {"cats_strings": KEYS}, True),
    "ai.onnx.ml::DictVectorizer": ({"key7": 2.0}, {"string_vocabulary": KEYS}, True),
    "StringNormalizer": (WORDS, {"stopwords": KEYS, "locale": "C.UTF-8"}, False),
    "TfIdfVectorizer": (
        WORDS,
        {"pool_strings": KEYS, "ngram_indexes": NUMBERS, "mode": "TF", **UNIGRAMS},
        True,
    ),
}


def bytes_for_a_run(nodes, x):
    """Any pass over a table leaves a list, a set or an array of its size."""
    net = model(nodes, {"x": MAP if isinstance(x, dict) else x})
    session = assert_matches_onnxruntime(net, {"x": x})
    tracemalloc.start()
    try:
        session.run(None, {"x": x})
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op", LOOKUPS)
def test_a_lookup_makes_nothing_but_its_result(op):
    x, attributes, is_wide = LOOKUPS[op]
    result_and_callers_copy = 2 * 4 * COUNT * is_wide
    assert bytes_for_a_run([node(op, "x", "y", **attributes)], x) < result_and_callers_copy + COUNT


@pytest.mark.parametrize("op", [op for op, (_, _, is_wide) in LOOKUPS.items() if is_wide])
def test_a_model_after_a_lookup_keeps_its_weights(op):
    x, attributes, _ = LOOKUPS[op]
    weights = {"coefficients": np.linspace(0, 1, 8 * COUNT).tolist(), "targets": 8}
    nodes = [node(op, "x", "f", **attributes)]
    nodes += [node("ai.onnx.ml::LinearRegressor", "f", "y", **weights)]
    assert bytes_for_a_run(nodes, x) < 16 * COUNT
