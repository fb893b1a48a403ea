import functools
import itertools
import math

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.layouts import check_strided
from tests.support.models import random

WITH_INTEGERS = ["Sum", "Mean", "SumSquare", "L1", "L2", "Prod", "Max", "Min"]
KINDS = [*WITH_INTEGERS, "LogSum", "LogSumExp"]


def near_one(*shape, dtype=np.float32):
    """Positive, so that a logarithm exists, and with a product that stays finite."""
    return np.exp(random(*shape, dtype=dtype) / 30)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_and_columns_of_every_tail(kind, dtype):
    rtol = 2e-5 if dtype == np.float32 else 1e-12
    for shape in [
        (3, 1),
        (17, 2),
        (33, 3),
        (16, 4),
        (2, 15),
        (5, 67),
        (131, 17),
        (70, 64),
        (1, 4099),
    ]:
        for axis in (0, 1):
            check_op(
                f"Reduce{kind}", near_one(*shape, dtype=dtype), [axis], rtol=rtol, threads=(1,)
            )


@pytest.mark.parametrize("kind", ["Mean", "L2", "LogSumExp", "Max"])
def test_every_set_of_axes(kind):
    x = random(3, 1, 4, 5)
    for count in range(5):
        for axes in itertools.combinations(range(4), count):
            attributes = {"keepdims": count % 2, "noop_with_empty_axes": 1}
            check_op(f"Reduce{kind}", x, list(axes), threads=(1,), **attributes)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)])
@pytest.mark.parametrize("axes", [[1], [2, 3], [0, 2], [-1]])
def test_any_strides(order, axes):
    check_strided("ReduceMean", random(2, 19, 3, 5), axes, order=order)


@pytest.mark.parametrize("kind", WITH_INTEGERS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integers_wrap_as_the_reference_does(kind, dtype):
    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, (4, 3, 5), dtype)
    for axes in ([0, 2], [1]):
        check_op(f"Reduce{kind}", x, axes, threads=(1,))


@pytest.mark.parametrize("kind", ["Sum", "Max", "Min"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_integers_in_long_rows_and_in_wide_and_narrow_columns(kind, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    for shape in [(3, 203, 1), (2, 5, 1031), (2, 167, 3), (1, 128, 32)]:
        check_op(f"Reduce{kind}", rng.integers(info.min, info.max, shape, dtype), [1], threads=(1,))


def test_an_integer_mean_rounds_towards_zero_and_does_not_overflow():
    x = np.array([[-7, 0], [2**31 - 1, 2**31 - 2]], np.int32)
    assert check_op("ReduceMean", x, [1], keepdims=0).tolist() == [-3, 2**31 - 2]


@pytest.mark.parametrize(
    ("kind", "dtype", "terms", "expected"),
    [
        ("Mean", "int64", [2**63 - 1] * 4, 2**63 - 1),
        ("Mean", "int64", [-(2**63)] * 3 + [1 - 2**63], 1 - 2**63),
        ("Mean", "uint64", [2**64 - 1] * 3 + [2**64 - 2], 2**64 - 2),
        ("L2", "int64", [3 << 60, -4 << 60, 0, 0], 5 << 60),
        ("L2", "int64", [2**62 + 1] + [0] * 3, 2**62 + 1),
        # The sum is one short of a square.
        ("L2", "int64", [2**61, 2**31, 0, 0], 2**61),
        ("L2", "int32", [2**29, 2**15, 0, 0], 2**29),
        ("L2", "uint64", [3 << 61, 4 << 61, 0, 0], 5 << 61),
        ("L2", "int64", [-(2**63)] * 4, 2**63 - 1),
        ("L2", "int32", [-(2**31)] * 4, 2**31 - 1),
    ],
)
def test_integer_means_and_norms_are_exact_where_their_sums_overflow(kind, dtype, terms, expected):
    x = np.repeat(np.array(terms, dtype).reshape(2, 1, 2), 3, axis=1)
    run = getattr(msd.ops, f"reduce_{kind.lower()}")
    if dtype != "uint64":
        run = functools.partial(check_op, f"Reduce{kind}", threads=(1,))
    assert run(x, [0, 2], keepdims=0).tolist() == [expected] * 3
    assert run(np.array(terms, dtype), [0], keepdims=0).tolist() == expected


@pytest.mark.parametrize("kind", ["Mean", "L2"])
def test_integer_means_and_norms_of_every_set_of_axes(kind):
    x = np.random.default_rng(0).integers(-(2**60), 2**60, (3, 4, 5))
    for each in (x, x[:, :0], x[0, 0, 0, ...]):
        for count in range(each.ndim + 1):
            for axes in itertools.combinations(range(each.ndim), count):
                check_op(f"Reduce{kind}", each, list(axes), threads=(1,), noop_with_empty_axes=1)


def test_booleans_reduce_to_any_and_all():
    x = np.array([[True, False], [True, True], [False, False]])
    assert check_op("ReduceMax", x, [1], keepdims=0).tolist() == [True, True, False]
    assert check_op("ReduceMin", x, [1], keepdims=0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("kind", "dtype", "identity"),
    [
        ("Sum", "float32", 0),
        ("Prod", "float64", 1),
        ("Max", "float32", -np.inf),
        ("Min", "float32", np.inf),
        ("Mean", "float32", np.nan),
        ("LogSumExp", "float32", -np.inf),
        ("Max", "int32", -(2**31)),
        ("Min", "int64", 2**63 - 1),
        ("Min", "uint8", 255),
    ],
)
def test_an_empty_set_gives_the_identity(kind, dtype, identity):
    for shape, axis in (((2, 0), 1), ((0, 2), 0)):
        result = check_op(f"Reduce{kind}", np.zeros(shape, dtype), [axis], keepdims=0)
        np.testing.assert_array_equal(result, np.full(2, identity, dtype))


@pytest.mark.parametrize("kind", ["Max", "Min", "Sum", "LogSumExp"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_is_found_at_every_position(kind, dtype, axis):
    x = random(83, 83, dtype=dtype)
    np.fill_diagonal(x, np.nan)
    assert np.isnan(check_op(f"Reduce{kind}", x, [axis])).all()


def test_log_sum_exp_survives_huge_and_infinite_terms():
    x = np.array([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 2]], np.float32)
    result = check_op("ReduceLogSumExp", x, [1], keepdims=0)
    np.testing.assert_allclose(result, [1e4 + math.log(2), -np.inf, np.inf, 2])


@pytest.mark.parametrize(("shape", "axis"), [((2, 1 << 20), 1), ((1 << 20, 2), 0), ((1 << 21,), 0)])
def test_long_sums_stay_accurate(shape, axis):
    check_op("ReduceSum", np.full(shape, 0.1, np.float32), [axis], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_threads_share_large_reductions(axis):
    check_op("ReduceMax", random(9, 130, 150), [axis])


def test_a_bad_axis_is_an_error():
    with pytest.raises(msd.Error, match="axis 2 is out of range"):
        msd.ops.reduce_sum(random(2, 3), [2])


@pytest.mark.parametrize("key", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint64"])
def test_arg_extremes_break_ties(key, last, dtype):
    x = np.random.default_rng(1).integers(-3, 4, (3, 601, 19)).astype(dtype)
    for each, axis in ((x, 0), (x, 1), (x, 2), (x[..., 0].copy(), 1)):
        check_op(key, each, axis=axis, select_last_index=last, threads=(1,))


@pytest.mark.parametrize("key", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arg_extremes_of_special_values(key, last, dtype):
    x = random(5, 700, dtype=dtype)
    x[0, [3, 650]], x[1], x[2] = np.nan, -np.inf, np.inf
    x[3] = np.resize([0.0, -0.0, -0.0], 700)
    result = check_op(key, x, axis=1, keepdims=0, select_last_index=last)
    assert result[:4].tolist() == ([650, 699, 699, 699] if last else [3, 0, 0, 0])
    check_op(key, x.T.copy(), axis=0, select_last_index=last)


@pytest.mark.parametrize("key", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_arg_extremes_are_found_wherever_they_lie_in_a_row(key, dtype):
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype != np.float64 else (-1, 1)
    usual, extreme = (low, high) if key == "ArgMax" else (high, low)
    x = np.full((524, 523), usual, dtype)
    x[np.triu_indices(523)] = extreme
    assert check_op(key, x, axis=1, keepdims=0).tolist() == [*range(523), 0]


def test_arg_max_takes_any_strides():
    check_strided("ArgMax", random(2, 21, 4, 5), order=(0, 2, 3, 1), axis=1, keepdims=0)


def test_an_empty_axis_has_no_arg_max():
    with pytest.raises(msd.Error, match="empty"):
        msd.ops.arg_max(np.zeros((2, 0), np.float32), axis=1)
