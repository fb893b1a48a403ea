"""Calls on which `msd.check` tries the kernels that take or give strings and maps."""

from __future__ import annotations

import numpy as np

_WORDS = np.array([["b", "Z", "Äß"], ["a", "b", ""]], object)
_TEXTS = np.array(["a b, ab_1 Äß", "", "b a b"], object)
_KEYS = ("a", "b")
_GRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 1,
    "mode": "TFIDF",
    "pool_strings": ("a", "b", "a", "b"),
    "ngram_counts": (0, 2),
    "ngram_indexes": (2, 0, 1),
    "weights": (0.5, 1.5, 2.0),
}

#: The arguments and the attributes of one call of each op.
CASES: dict[str, tuple[tuple[object, ...], dict[str, object]]] = {
    "Concat": ((_WORDS, _WORDS), {"axis": 1}),
    "Flatten": ((_WORDS,), {"axis": 0}),
    "Gather": ((_WORDS, np.array([-1, 0])), {"axis": 1}),
    "Reshape": ((_WORDS, np.array([-1, 2])), {}),
    "StringConcat": ((_WORDS, _TEXTS), {}),
    "StringNormalizer": ((_TEXTS,), {"case_change_action": "UPPER", "stopwords": ("",)}),
    "StringSplit": ((_TEXTS,), {"maxsplit": 2}),
    "TfIdfVectorizer": ((_WORDS,), _GRAMS),
    "ai.onnx.ml::ArrayFeatureExtractor": ((_WORDS, np.array([2, 0])), {}),
    "ai.onnx.ml::CastMap": (({3: 1.5, 0: -2.25},), {"map_form": "SPARSE", "max_map": 5}),
    "ai.onnx.ml::CategoryMapper": ((_WORDS,), {"cats_strings": _KEYS, "cats_int64s": (5, 6)}),
    "ai.onnx.ml::DictVectorizer": (({"b": 1.5, "c": 2.0},), {"string_vocabulary": _KEYS}),
    "ai.onnx.ml::LabelEncoder": ((_WORDS,), {"keys_strings": _KEYS, "values_floats": (0.5, 1.5)}),
    "ai.onnx.ml::OneHotEncoder": ((_WORDS,), {"cats_strings": _KEYS}),
    "ai.onnx.ml::ZipMap": ((np.eye(3, 2, dtype=np.float32),), {"classlabels_strings": _KEYS}),
    "com.microsoft::Tokenizer": (
        (_TEXTS,),
        {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "[a-z0-9_]+"},
    ),
}
