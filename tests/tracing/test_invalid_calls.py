"""A call that NumPy rejects raises when it is captured too."""

import warnings

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.captures import assert_alike, outcome

CALLS = [
    lambda x: np.clip(x, 0),
    lambda x: np.clip(x, 0, 1, min=0),
    lambda x: np.clip(x, min=0),
    lambda x: np.copy(x, "Z"),
    lambda x: x.copy(3),
    lambda x: x.sum(0, keepdims="yes"),
    lambda x: x.sum([0, 1]),
    lambda x: x.round(1.5),
    lambda x: x.sort(0.5),
    lambda x: np.sort(x, stable="yes"),
    lambda x: np.diagonal(x, 0.5),
    lambda x: np.diagonal(x, 0, 1, 1),
    lambda x: np.gradient(x, axis=0.0),
    lambda x: np.hsplit(x, sections=1),
    lambda x: np.insert(x, 0, x[0, :0].astype(complex)),
    lambda x: np.linalg.multi_dot([x]),
    lambda x: np.linalg.matrix_power(x @ x.T, 2.0),
    lambda x: np.einsum("ij,kj", x, x, optimize="best"),
    lambda x: np.pad(x, 1, "edge", constant_values=1),
    lambda x: np.astype(x, "f4", casting="unsafe"),
    lambda x: np.reshape(a=x, shape=-1),
    lambda x: np.cov(x, ddof=1.5),
    lambda x: np.interp(x, [0, 1], [0, 1], left="1"),
    lambda x: np.meshgrid(x[0], indexing="ji"),
    lambda x: np.arange(x.shape[0], x[0, 0], 1, 2),
    lambda x: np.add.accumulate(x, axis=None),
    lambda x: np.where(condition=x > 0),
    lambda x: np.take(x, x > 0, mode="wrap", axis=5),
    lambda x: np.unravel_index(x > 0, (2, 2.0)),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS)
def test_the_outcome_is_numpys(call):
    """Some releases take what others reject."""
    fast = msd.capture(call)
    for rows in (3, 4, 5):
        x = np.arange(rows * 4.0).reshape(rows, 4)
        assert_alike(outcome(fast, x.copy()), outcome(call, x.copy()))


def test_an_invalid_call_raises_only_on_the_runs_that_reach_it():
    def step(x):
        return np.sort(x, 0.0) if x[0] > 0 else x * 2

    fast = msd.capture(step)
    assert fast.explain(-np.ones(2)).tasks
    with pytest.raises(TypeError):
        fast(np.ones(2))


def test_a_call_that_fails_only_on_some_elements_is_compiled():
    def step(x, k):
        return np.average(x, weights=k), np.linalg.solve(np.diag(x), x), np.partition(x, 7)

    x, k = np.arange(1.0, 10), np.arange(9)
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"):
        assert_alike(msd.capture(step, strict=True)(x, k), step(x, k))
