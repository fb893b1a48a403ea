"""Cast's conversions that have no native kernel, its roundings, CastLike and BitCast."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.models import assert_matches_onnxruntime, model, node, random


def test_every_half_survives_both_ways():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    singles = check_op("Cast", halves, to=TensorProto.FLOAT, rtol=0, atol=0)
    check_op("Cast", singles, to=TensorProto.FLOAT16, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_halves_are_rounded_once_and_to_even(dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype)
    ties = (halves + np.append(halves[1:], dtype(65536))) / 2
    for x in (ties, np.nextafter(ties, np.inf), -np.nextafter(ties, 0)):
        check_op("Cast", x, to=TensorProto.FLOAT16, rtol=0, atol=0, threads=(1,))


def test_floats_truncate_and_integers_wrap():
    x = np.float32([-2.75, 0.9, 300.5, np.nan, 3e9])
    assert check_op("Cast", x, to=TensorProto.INT32).tolist() == [-2, 0, 300, -(2**31), -(2**31)]
    assert check_op("Cast", x, to=TensorProto.UINT8).tolist() == [254, 0, 44, 0, 0]
    assert check_op("Cast", x[-1:] ** 2 * 2, to=TensorProto.UINT64)[0] > 2**63


def test_float8_saturates_unless_told_not_to():
    x = np.float32([1e6, -np.inf, 0.3])
    saturated = msd.ops.cast(x, to=TensorProto.FLOAT8E4M3FN)
    assert saturated.astype(np.float32).tolist() == [448, -448, 0.3125]
    unbounded = msd.ops.cast(x, to=TensorProto.FLOAT8E5M2, saturate=0)
    assert unbounded.astype(np.float32).tolist() == [np.inf, -np.inf, 0.3125]


@pytest.mark.parametrize(
    ("mode", "want"), [("up", [2, 2, 4]), ("down", [1, 1, 4]), ("nearest", [1, 2, 4])]
)
def test_powers_of_two_round_as_asked(mode, want):
    got = msd.ops.cast(np.float32([1.1, 1.5, 4]), to=TensorProto.FLOAT8E8M0, round_mode=mode)
    assert got.astype(np.float32).tolist() == want


def test_four_bit_integers_wrap():
    narrow = msd.ops.cast(np.float32([-9, -1.5, 7, 8]), to=TensorProto.INT4)
    assert narrow.dtype == ml_dtypes.int4
    assert msd.ops.cast(narrow, to=TensorProto.INT8).tolist() == [7, -1, 7, -8]


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.float32([0.1, 314.15926, 1e20, np.nan, -np.inf]), TensorProto.STRING),
        (np.int64([2**60 + 1, -3]), TensorProto.STRING),
        (np.array(["1e-5", "+INF", "nan", "-2.5"], object), TensorProto.FLOAT),
        (np.array([str(2**60 + 1), "-7", "100.5"], object), TensorProto.INT64),
    ],
)
def test_strings(x, to):
    assert_matches_onnxruntime(model([node("Cast", "x", "y", to=to)], {"x": x}), {"x": x})


def test_a_string_that_is_no_number_is_named():
    with pytest.raises(msd.Error, match="'pear' cannot be cast"):
        msd.ops.cast(np.array(["1", "pear"], object), to=TensorProto.FLOAT)


def test_cast_like_runs_natively():
    feeds = {"x": random(9) * 9, "like": np.int16([0])}
    with msd.use("cpu"):
        assert_matches_onnxruntime(model([node("CastLike", "x like", "y")], feeds), feeds)


def test_bit_cast_keeps_bits_and_needs_one_width():
    assert check_op("BitCast", np.float32([1, -0.0]), to=TensorProto.UINT32).tolist() == [
        0x3F800000,
        0x80000000,
    ]
    with pytest.raises(msd.Error, match="cannot be read as"):
        msd.ops.bit_cast(np.uint8([1]), to=TensorProto.INT4)
