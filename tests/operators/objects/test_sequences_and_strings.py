"""Sequences, optionals and strings against onnxruntime, beyond what ONNX's node tests cover."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

X = random(5, 2)
TEXTS = np.array(["a1", "a٣", "A_", "", "a b", "é", "[", "a\n", "Straße", " a  b c "], object)


def assert_op_matches(op, x, outputs="y", **attributes):
    content = model([node(op, "x", outputs, **attributes)], {"x": x}, outputs=outputs)
    assert_matches_onnxruntime(content, {"x": x})


def editing(*nodes):
    """A model in which `s` is the rows of `x`, and `i` a position."""
    inputs = {"x": (np.float32, ["rows", 2]), "i": np.array(0)}
    return model([node("SplitToSequence", "x", "s"), *nodes], inputs)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("SequenceAt", "s i", "t"), node("Exp", "t", "y")],
        [node("SequenceErase", "s i", "t"), node("ConcatFromSequence", "t", "y", axis=-1)],
        [node("Neg", "x", "n"), node("SequenceInsert", "s n i", "y")],
        [node("Optional", "s", "o"), node("OptionalGetElement", "o", "y")],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_sequences_between_native_ops(nodes):
    feeds = [{"x": X[:rows], "i": np.array(i)} for rows in (5, 3) for i in (0, 2, -1, -3)]
    assert_matches_onnxruntime(editing(*nodes), *feeds)


@pytest.mark.parametrize("position", [5, -6])
def test_a_position_out_of_range_is_an_error(position):
    with pytest.raises(msd.Error, match=f"position {position} is out of range"):
        open_session(editing(node("SequenceAt", "s i", "y"))).run(None, {"x": X, "i": position})


@pytest.mark.parametrize("split", [2, 9, [1, 0, 4]])
def test_split_to_sequence(split):
    content = model([node("SplitToSequence", "x n", "y")], {"x": X}, {"n": np.array(split)})
    assert_matches_onnxruntime(content, {"x": X})


@pytest.mark.parametrize(
    "pattern",
    [
        r"a\d",
        r"\w+",
        r"[^\W\d]+",
        r"[[:alpha:]][[:digit:][:space:]]",
        r"[[a]",
        r"(?i)É\z",
        r"a\b.*",
        r"a\p{Arabic}|\pL+",
        r"\Q[\E|\x{e9}",
        r"a$\n?",
        r"(?P<word>\w+ ?)*?",
        "",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    assert_op_matches("RegexFullMatch", TEXTS, pattern=pattern)


@pytest.mark.parametrize("pattern", [r"(a)\1", "(?=a)a", "a{1001}", "("])
def test_a_pattern_that_re2_lacks_is_refused(pattern, capfd):
    content = model([node("RegexFullMatch", "x", "y", pattern=pattern)], {"x": TEXTS})
    with pytest.raises(msd.Error, match="RE2 refuses"):
        open_session(content).run(None, {"x": TEXTS})
    assert capfd.readouterr().err == ""


def test_a_pattern_that_would_backtrack_for_ever():
    texts = np.array(["a" * 5000 + "!", "a" * 5000], object)
    assert msd.ops.regex_full_match(texts, pattern="([a-z]+ ?)*").tolist() == [False, True]


@pytest.mark.parametrize(("mark", "shortest"), [(0, 1), (1, 1), (1, 2)])
@pytest.mark.parametrize(
    "splitting",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"a|a.|\pL*"},
        {"tokenexp": "^."},
        {"separators": [" ", r"\.", "a|aß"]},
        {"separators": [" *"]},
        {"separators": [r"\b"]},
        {"separators": ["^a", "é"], "tokenexp": "b"},
    ],
    ids=str,
)
def test_tokenizer(splitting, mark, shortest):
    attributes = {"mark": mark, "mincharnum": shortest, "pad_value": "#", **splitting}
    for x in (TEXTS, TEXTS.reshape(2, 5), TEXTS[3:4], TEXTS[:0], TEXTS[:0].reshape(2, 0)):
        assert_op_matches("com.microsoft::Tokenizer", x, **attributes)


@pytest.mark.parametrize("splitting", [{"tokenexp": "."}, {"separators": [""]}], ids=str)
def test_tokenizer_by_characters(splitting):
    attributes = {"mark": 1, "mincharnum": 1, "pad_value": "", **splitting}
    for x in (TEXTS, TEXTS[3:4]):
        assert_op_matches("com.microsoft::Tokenizer", x, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"delimiter": " "}, {"delimiter": "a", "maxsplit": 1}])
def test_string_split(attributes):
    assert_op_matches("StringSplit", np.delete(TEXTS, 7), "y n", **attributes)


def test_string_normalizer_changes_case_character_by_character():
    attributes = {"case_change_action": "UPPER", "stopwords": ["A1"], "locale": "C.UTF-8"}
    assert_op_matches("StringNormalizer", TEXTS, **attributes)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf_with_skips_weights_and_shuffled_columns(mode):
    tokens = np.random.default_rng(0).choice(list("abc"), (3, 12)).astype(object)
    pool = {"pool_strings": list("ac" + "abca" + "abc"), "ngram_counts": [0, 2, 6]}
    columns = {"ngram_indexes": [4, 0, 3, 1, 2], "weights": [0.5, 1.0, 1.5, 2.0, 2.5]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    assert_op_matches("TfIdfVectorizer", tokens, mode=mode, **pool, **columns, **lengths)


def test_a_locale_with_case_rules_of_its_own_is_refused():
    lower = node("StringNormalizer", "x", "y", case_change_action="LOWER", locale="tr_TR.UTF-8")
    with pytest.raises(msd.Error, match="the locale 'tr_TR"):
        open_session(model([lower], {"x": TEXTS})).run(None, {"x": TEXTS})
