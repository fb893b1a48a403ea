"""Feeds as people write them."""

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from tests.support.calls import Foreign, misaligned
from tests.support.models import assert_same, model, node, open_session, random

X = random(2, 3)


def identity(kind):
    return open_session(model([node("Identity", "x", "y")], {"x": kind}))


@pytest.mark.parametrize(
    "value",
    [
        X.tolist(),
        tuple(map(tuple, X)),
        list(X),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        misaligned(X),
        X.view(np.recarray),
        memoryview(X),
        Foreign(X),
    ],
    ids=range(10),
)
def test_every_spelling_of_an_array_is_taken(value):
    session = identity((np.float32, ["rows", 3]))
    for _ in range(2):
        assert_same(session.run(None, {"x": value}), [X])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, 0.1),
        (np.float32, np.float64(0.1)),
        (np.float32, [1, True]),
        (np.float32, [2**70]),
        (np.float16, [0.1]),
        (np.int64, 16000),
        (np.int64, np.int32(5)),
        (np.int64, [-(2**63), 2**63 - 1]),
        (np.int64, []),
        (np.int32, [[1, -2, True], [4, 5, np.int64(6)]]),
        (np.uint8, [[], []]),
        (np.uint64, [2**64 - 1, 0]),
        (np.uint8, range(256)),
        (np.bool_, True),
        (np.bool_, [0, 1]),
        (object, "word"),
        (object, [["a", "größe"], ["", "b\0"]]),
        (object, np.array(["a", "bc"])),
    ],
    ids=range(18),
)
def test_python_values_take_the_inputs_type(dtype, value):
    assert_same(identity((dtype, None)).run(None, {"x": value}), [np.array(value, dtype)])


@pytest.mark.parametrize(
    ("dtype", "value", "problem"),
    [
        (np.float32, X.astype(np.float64), "got float64 where float32"),
        (np.int64, np.array(1, np.int32), "got int32 where int64"),
        (np.float32, Foreign(X.astype(np.float64)), "got float64 where float32"),
        (np.int64, 1.0, "floats where int64"),
        (np.int32, [[1, 2.5]], "floats where int32"),
        (np.int32, [1, 2**31], "2147483648, which does not fit int32"),
        (np.int32, [[1, 2**31]], "does not fit int32"),
        (np.int32, [[1], [2, 3, 4]], "no array"),
        (np.uint64, [-1], "-1, which does not fit uint64"),
        (np.int64, [2**63], "does not fit int64"),
        (np.int64, [2**70], "does not fit int64"),
        (np.bool_, 2, "does not fit bool"),
        (np.float32, ["1.5"], "strings where float32"),
        (np.float32, [1j], "complex"),
        (np.float32, None, "got None"),
        (np.float32, [[1], [2, 3]], "no array"),
        (np.float32, np.zeros([1] * 33, np.float32), "rank 33"),
        (object, [["b"], "a"], "list where strings"),
        (object, X, "float32 where strings"),
    ],
    ids=range(19),
)
def test_a_value_that_would_change_is_refused(dtype, value, problem):
    with pytest.raises(msd.Error, match=f"input 'x'.*{problem}"):
        identity((dtype, None)).run(None, {"x": value})


@pytest.mark.parametrize(
    ("feed", "problem"),
    [
        ({"x": X[0]}, r"'x'.*rank 1 where 2.*\[3\].*\['rows', 3\]"),
        ({"x": X.T}, r"'x'.*size 2 on axis 1 where 3"),
        ({"X": X}, r"no input 'X'.*\['x'\]"),
        ([X], "dict"),
    ],
    ids=range(4),
)
def test_errors_say_what_came_and_what_was_expected(feed, problem):
    session = identity((np.float32, ["rows", 3]))
    session.run(None, {"x": X})
    with pytest.raises(msd.Error, match=problem):
        session.run(None, feed)


def test_sequences_and_optionals_are_checked_and_copied():
    tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    sequence = onnx.helper.make_sequence_type_proto(tensor)
    session = identity(onnx.helper.make_optional_type_proto(sequence))
    (result,) = session.run(None, {"x": (X, [1.0])})
    assert_same(result, [X, np.ones(1, np.float32)])
    assert not np.shares_memory(result[0], X)
    assert session.run(None, {}) == session.run(None, {"x": None}) == [None]
    for wrong in ([X.astype(np.float64)], X):
        with pytest.raises(msd.Error, match="input 'x'"):
            session.run(None, {"x": wrong})
