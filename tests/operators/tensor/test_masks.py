import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import operators
from tests.support.cases import check_op
from tests.support.models import assert_same, model, node, open_session, random


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [None, -2, 1, 5, -4, 2**63 - 1, -(2**63)])
def test_triangles(upper, k):
    for x in (random(2, 4, 5), random(5, 3) > 0):
        check_op("Trilu", x, k, upper=upper, threads=(1,))


def test_a_triangle_hides_nan_and_blanks_strings():
    assert check_op("Trilu", np.full((2, 2), np.nan))[1, 0] == 0
    assert msd.ops.trilu(np.full((2, 2), "a", object)).tolist() == [["a", "a"], ["", "a"]]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_one_hot_ignores_indices_that_name_no_class(axis, dtype):
    indices = np.array([[0, 4.9, -1], [5, -5, -6]]).astype(dtype)
    result = check_op("OneHot", indices, 5, np.array([2, 7], np.int16), axis=axis)
    assert (result == 7).sum() == 4


def test_one_hot_of_nan_and_infinity_is_all_off():
    indices = np.array([np.nan, np.inf, -1e30], np.float32)
    assert not check_op("OneHot", indices, 3, np.array([False, True])).any()


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("shape", [(1,), (67,), (5, 1, 37), (3, 0)])
def test_true_elements_are_located(density, shape):
    mask = np.random.default_rng(0).random(shape) < density
    count = check_op("ms_dispatch::CountTrue", mask)
    np.testing.assert_array_equal(check_op("ms_dispatch::LocateTrue", mask, count), mask.nonzero())


def test_a_wrong_count_is_an_error():
    with pytest.raises(msd.Error, match="fewer"):
        operators.load("ms_dispatch::LocateTrue").publish().public(np.array([True, False]), 2)


def test_selections_run_natively_whatever_their_size():
    nodes = [
        node("NonZero", "x", "where"),
        node("Greater", "x zero", "positive"),
        node("Compress", "x positive", "picked"),
    ]
    inputs, constants = {"x": ("float32", ["n"])}, {"zero": np.float32(0)}
    with msd.use("cpu"):
        session = open_session(model(nodes, inputs, constants, "where picked"))
    for elements in ([0, 2, -0.0, np.nan, -1], [], [0, 0], [1e-45, 3, 4]):
        x = np.array(elements, np.float32)
        assert_same(session.run(None, {"x": x}), [np.array(x.nonzero()), x[x > 0]])


def test_a_scalar_has_no_coordinates():
    assert msd.ops.non_zero(np.array(3)).shape == (0, 1)


def test_unique_strings_in_their_first_order():
    results = msd.ops.unique(np.array(["b", "a", "b"], object), sorted=0)
    assert [each.tolist() for each in results] == [["b", "a"], [0, 1], [0, 1, 0], [2, 1]]


def test_unique_of_nothing():
    assert [each.shape for each in msd.ops.unique(random(0, 2), axis=0)] == [(0, 2), *[(0,)] * 3]
