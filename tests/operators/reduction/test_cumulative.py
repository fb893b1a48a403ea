import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.formulas import awkward
from tests.support.layouts import check_strided
from tests.support.models import random


@pytest.mark.parametrize("key", ["CumSum", "CumProd"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_totals_are_exactly_the_references(key, dtype, exclusive, reverse):
    x = (abs(random(1, 9, 19)) * 50).astype(dtype)
    for axis in (0, 1, -1):
        check_op(key, x, axis, exclusive=exclusive, reverse=reverse, rtol=0, atol=0, threads=(1,))


def test_an_empty_axis():
    assert check_op("CumSum", np.zeros((2, 0), np.float32), 1, reverse=1).shape == (2, 0)


def test_any_strides():
    check_strided("CumSum", random(3, 4, 5), 1, order=(2, 0, 1), reverse=1)


def test_threads_share_large_inputs():
    check_op("CumSum", random(50, 700), 1, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint64", "bool"])
@pytest.mark.parametrize("largest", [0, 1])
def test_running_extremes(dtype, largest):
    x = np.random.default_rng(0).choice(awkward(dtype), (3, 9, 5))
    for axis in range(3):
        for view in (x, x.T, x[:, :0]):
            check_op("ms_dispatch::CumExtreme", view, axis=axis, largest=largest, rtol=0, atol=0)
