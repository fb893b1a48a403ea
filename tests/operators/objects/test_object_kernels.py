"""The compiled kernels on strings and maps against their references, and what they replace."""

from types import MappingProxyType

import numpy as np
import pytest
from onnx import TensorProto, helper

import ms_dispatch as msd
from ms_dispatch import operators
from ms_dispatch.operators import object_samples
from tests.support.calls import python_calls
from tests.support.cases import removed
from tests.support.models import model, node, open_session, random

WORDS = np.array([["b", "z", "ÄΣ"], ["a", "b", ""]], object)
NUMBERS = np.array([[2, 9, -(2**63)], [1, 2, 2**63 - 1]])
TOKENS = np.array([list("abcabca"), list("ccabxab")], object)
POOL = {"pool_strings": list("abc" + "abca" + "abc"), "ngram_counts": [0, 3, 7]}
POOL |= {"ngram_indexes": [5, 0, 1, 2, 2, 4], "weights": [0.5, 1.5, 2, 3, 4, 5.25]}
TEXTS = np.array([[" a  b\tä ", ""], [" ", "c"]], object)
MAPS = [
    {3: kind(1.7), 9: kind(4), 0: kind(-2.25), -1: kind(8)}
    for kind in (np.float32, np.float64, np.int64, float, str)
] + [{}]
ML = "ai.onnx.ml::"
CALLS = [
    ("Gather", [WORDS, np.array([[-1], [0]])], {"axis": 1}),
    ("Gather", [WORDS[0], np.array(1)], {}),
    ("Concat", [WORDS, WORDS[:, :1]], {"axis": -1}),
    ("Reshape", [WORDS, np.array([-1, 2])], {}),
    ("Reshape", [WORDS, np.array([0, 1, 3])], {}),
    *(("Flatten", [WORDS], {"axis": axis}) for axis in (-1, 0, 2)),
    (f"{ML}ArrayFeatureExtractor", [WORDS[0], np.array([[2], [0]])], {}),
    (f"{ML}ArrayFeatureExtractor", [WORDS, np.array([1])], {}),
    (f"{ML}OneHotEncoder", [WORDS], {"cats_strings": ["a", "b", "a"]}),
    (f"{ML}OneHotEncoder", [np.float32([1, 2.5])], {"cats_int64s": [2, 1], "zeros": 0}),
    (f"{ML}CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [5, 6]}),
    (f"{ML}CategoryMapper", [NUMBERS], {"cats_strings": ["a", "b"], "cats_int64s": [1, 2]}),
    (f"{ML}LabelEncoder", [WORDS], {"keys_strings": ["", "b"], "values_floats": [0.5, 1.5]}),
    (f"{ML}ZipMap", [random(2, 5).T], {"classlabels_strings": ["a", "b"]}),
    (f"{ML}ZipMap", [random(3)], {"classlabels_int64s": [4, 5, 4]}),
    ("StringConcat", [WORDS, WORDS[:, :1]], {}),
    ("StringConcat", [WORDS[0, :1].reshape(())] * 2, {}),
    *(
        ("StringSplit", [x], attributes)
        for x in (TEXTS, TEXTS[:0], TEXTS[0, :1].reshape(()))
        for attributes in ({}, {"maxsplit": 1}, {"delimiter": " ", "maxsplit": 2})
    ),
    *(
        (f"{ML}DictVectorizer", [x], {"int64_vocabulary": keys})
        for x in MAPS
        for keys in ([3, 2, 0], [3, 3])
    ),
    *(
        (f"{ML}CastMap", [x], {"cast_to": target, "map_form": form, "max_map": 5})
        for x in MAPS
        for target in ("TO_FLOAT", "TO_INT64", "TO_STRING")
        for form in ("DENSE", "SPARSE")
    ),
    ("StringNormalizer", [WORDS[:1]], {"case_change_action": "LOWER", "stopwords": ["Z"]}),
    ("StringNormalizer", [WORDS[0, :1]], {"stopwords": ["b"]}),
    *(
        ("TfIdfVectorizer", [TOKENS], POOL | {"mode": mode, "max_skip_count": skips} | lengths)
        for mode in ("TF", "IDF", "TFIDF")
        for skips in (0, 2)
        for lengths in [{"min_gram_length": 1 + skips // 2, "max_gram_length": 3}]
    ),
]


def assert_kernel_is_the_reference(op, inputs, attributes):
    definition = operators.load(op)
    got, want = definition.object_kernel(*inputs, **attributes), definition(*inputs, **attributes)
    if isinstance(want, list):
        assert got == want
    elif isinstance(want, tuple):
        for each, expected in zip(got, want, strict=True):
            np.testing.assert_array_equal(each, expected, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("op", "inputs", "attributes"), CALLS, ids=[op for op, *_ in CALLS])
def test_a_kernel_gives_what_its_reference_gives(op, inputs, attributes):
    assert_kernel_is_the_reference(op, inputs, attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "problem"),
    [
        ("Gather", [WORDS, np.array([2])], {}, "out of range"),
        (f"{ML}ArrayFeatureExtractor", [WORDS, np.array([-1])], {}, "out of range"),
        (f"{ML}OneHotEncoder", [WORDS], {"cats_strings": ["b"], "zeros": 0}, "'z' is not among"),
        (f"{ML}OneHotEncoder", [NUMBERS], {"cats_strings": ["b"]}, "cannot be looked up"),
        (f"{ML}ZipMap", [random(2, 3)], {"classlabels_int64s": [1]}, "do not fit 1 labels"),
        (f"{ML}CastMap", [{1: "one"}], {}, "could not convert"),
        ("StringConcat", [WORDS, WORDS[:, :2]], {}, "broadcast"),
        ("StringSplit", [NUMBERS], {}, "strings are needed"),
    ],
    ids=range(8),
)
def test_the_reference_says_what_is_wrong(op, inputs, attributes, problem):
    with pytest.raises(msd.Error, match=problem):
        operators.load(op).object_kernel(*inputs, **attributes)


def test_eager_calls_index_a_vocabulary_once_and_see_it_change():
    kernel = operators.load(f"{ML}LabelEncoder").object_kernel
    keys, values = [f"key{at}" for at in range(50)], np.arange(50.0)

    def look_up(default=0.0):
        attributes = {"keys_strings": keys, "values_tensor": values, "default_float": default}
        return kernel(np.array(["key7", "b"], object), **attributes)

    first = python_calls(look_up)
    assert python_calls(look_up) < first - 4
    assert np.signbit(look_up(-0.0)[1]) and not np.signbit(look_up()[1])
    keys[3] = "b"
    assert look_up().tolist() == [7, 3]
    values[3] = 0.5
    assert look_up().tolist() == [7, 0.5]


@pytest.mark.parametrize(
    ("element", "usual", "unusual"),
    [
        (TensorProto.FLOAT, [0.1, 3, np.float64(1e300)], [np.int8(2), 2**60 + 1, True]),
        (TensorProto.DOUBLE, [0.1, 3, np.float32(0.1)], [np.float16(2), 0.5, 2]),
        (TensorProto.INT64, [2**63 - 1, 0, -5], [np.int32(2), 1, 3]),
        (TensorProto.STRING, ["ä", "", "b"], [b"a", 1, "c"]),
    ],
)
def test_a_fed_map_is_converted_with_no_python(element, usual, unusual):
    kind = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(element, [])
    )
    vectorizer = node(f"{ML}DictVectorizer", "x", "y", string_vocabulary=list("abc"))
    with msd.use("cpu"):
        session = open_session(model([vectorizer], {"x": kind}))
    for values in (unusual, usual):
        feed = dict(zip("cab", values, strict=True))
        (got,), (want,) = (session.run(None, {"x": x}) for x in (feed, MappingProxyType(feed)))
        np.testing.assert_array_equal(got, want, strict=True)
        assert all(now is before for now, before in zip(feed.values(), values, strict=True))
    assert python_calls(session.run, None, {"x": feed}) <= 2
    with pytest.raises(msd.Error, match="input 'x'"):
        session.run(None, {"x": {"a": [1, [2]], "b": usual[0]}})


def test_check_has_a_case_for_each_kernel():
    definitions = [each for each in operators.definitions() if each.object_kernel]
    assert {each.key for each in definitions} == object_samples.CASES.keys()
    for definition in definitions:
        checked = [kernel.name for kernel in msd.check(definition.key)]
        assert definition.object_kernel.name in checked


RUNS = ["[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\S+", r"[^\s,]{2,}", r"\p{L}+", "aa+", r"[\]ä]+"]
SPLITS = [{"tokenexp": pattern} for pattern in RUNS]
SPLITS += [{"separators": found} for found in ([" "], [r"\.", r"\s+", "[,ä]"])]


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_runs_are_the_tokens_that_re2_finds(split):
    rng, op = np.random.default_rng(0), "com.microsoft::Tokenizer"
    texts = ["".join(rng.choice([*"aaab_1 \t.,]äß語"], size)) for size in range(60)]
    for mark, shortest in [(0, 1), (1, 3)]:
        attributes = {"mark": mark, "mincharnum": shortest, "pad_value": "#", **split}
        assert operators.load(op).object_kernel.when(None, **attributes)
        assert_kernel_is_the_reference(op, [np.array(texts, object).reshape(6, 10)], attributes)


@pytest.mark.parametrize(
    "split",
    [{"tokenexp": text} for text in ("ab+", r"\w+?", r"\w*", r"\b\S+\b", r"\w+|,", ".", r"\w{2,3}")]
    + [{"separators": found} for found in ([""], [", "], [" ", r"\b"], ["."], [r"\s*"])],
    ids=str,
)
def test_other_patterns_are_left_to_re2(split):
    assert not operators.load("com.microsoft::Tokenizer").object_kernel.when(None, **split)


def pipeline():
    linear = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.5]}
    labels = {"classlabels_strings": ["no", "yes"]}
    nodes = [
        node(f"{ML}OneHotEncoder", "x", "hot", cats_strings=["a", "b"]),
        node(f"{ML}LinearClassifier", "hot", "y scores", **linear, **labels),
        node(f"{ML}ZipMap", "scores", "z", **labels),
    ]
    return model(nodes, {"x": WORDS[:, 0]}, outputs="y z"), {"x": WORDS[:, 0].copy()}


def test_a_pipeline_runs_with_no_python():
    source, feeds = pipeline()
    with msd.use("cpu"):
        session = open_session(source)
    labels, scores = session.run(None, feeds)
    assert (labels.tolist(), scores[1]) == (["yes", "no"], {"no": 1.0, "yes": 0.5})
    assert python_calls(session.run, None, feeds) <= 1


def test_a_removed_kernel_leaves_the_reference():
    source, feeds = pipeline()
    with removed(f"{ML}ZipMap", lambda name: name == "zip_map[objects]"):
        assert "fell back to NumPy" in open_session(source).explain(feeds).tasks[-1].reason


def test_feeds_of_strings_are_still_checked_and_results_are_the_callers():
    session = open_session(model([node("Identity", "x", "y")], {"x": WORDS}))
    for _ in range(2):
        assert not np.shares_memory(session.run(None, {"x": WORDS})[0], WORDS)
    assert session.run(None, {"x": np.array([[1, b"b", "c"]] * 2, object)})[0][0, 1] == "b"
    with pytest.raises(msd.Error, match="axis 0"):
        session.run(None, {"x": WORDS[:1]})


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("LabelEncoder", NUMBERS, {"keys_int64s": [1, 2, 4, 2], "values_int64s": [5, 6, 7, 8]}),
        ("LabelEncoder", NUMBERS, {"keys_int64s": [10**9, 2], "values_floats": [0.5, 1.5]}),
        ("LabelEncoder", NUMBERS, {"keys_int64s": [9, 1], "values_strings": ["a", "b"]}),
        (
            "LabelEncoder",
            np.float32([0.5, np.nan, -0.0, 7, np.inf]),
            {"keys_floats": [np.nan, 0.0, 0.5], "values_int64s": [1, 2, 3]},
        ),
        ("OneHotEncoder", np.float32([[1, 2.5, 7]]), {"cats_int64s": [2, 1]}),
        ("FeatureVectorizer", NUMBERS[:, :2], {"inputdimensions": [1]}),
        ("FeatureVectorizer", NUMBERS[0, :2], {"inputdimensions": [4]}),
    ],
    ids=range(7),
)
def test_numbers_are_encoded_by_native_kernels(op, x, attributes):
    with msd.use("cpu"):
        session = open_session(model([node(ML + op, "x", "y", **attributes)], {"x": x}))
    assert ML + op not in [task.op for task in session.explain({"x": x}).tasks]
    want = operators.load(ML + op)(x, **attributes)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], want, strict=True)


def test_computed_features_are_gathered_and_a_negative_index_is_refused():
    feeds = {"x": random(5), "at": np.array([[4], [0]])}
    with msd.use("cpu"):
        session = open_session(model([node(f"{ML}ArrayFeatureExtractor", "x at", "y")], feeds))
    assert session.run(None, feeds)[0].tolist() == [feeds["x"][[4, 0]].tolist()]
    with pytest.raises(msd.Error, match="out of range"):
        session.run(None, feeds | {"at": np.array([[-1], [0]])})
