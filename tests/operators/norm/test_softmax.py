import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.layouts import check_strided
from tests.support.models import model, node, open_session, random

both_ops = pytest.mark.parametrize("key", ["Softmax", "LogSoftmax"])
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@both_ops
@both_types
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_of_every_tail(key, dtype, axis):
    rtol = 5e-6 if dtype == np.float32 else 1e-13
    for shape in [(1, 1), (3, 2), (17, 16), (5, 67), (131, 33), (2, 6625), (0, 3)]:
        check_op(key, 3 * random(*shape, dtype=dtype), axis=axis, rtol=rtol, atol=0, threads=(1,))


@both_ops
@both_types
@pytest.mark.parametrize("repeats", [1, 12])
def test_special_values(key, dtype, repeats):
    rows = [[0, -np.inf, 1], [1e4, 1e4, -1e4], [-3e38] * 3, [-np.inf] * 3, [np.nan, 0, 1]]
    x = np.array([[-0.0, 0.0, -0.0], *rows, [0, 1, np.nan], [np.inf, 0, 1]], dtype)
    x = np.tile(x, repeats)
    result = check_op(key, x)
    assert np.isnan(result).all(1).tolist() == [False] * 4 + [True] * 4
    check_op(key, x.T.copy(), axis=0)


@both_types
def test_log_softmax_keeps_a_log_probability_next_to_zero(dtype):
    x = np.array([[0, -40], [-40, 0]], dtype)
    for axis in (0, 1):
        result = check_op("LogSoftmax", x, axis=axis, atol=0)
        np.testing.assert_allclose(result.diagonal(), -np.exp(-40), rtol=1e-6)
    wide = np.pad(x, [(0, 0), (0, 35)], constant_values=-np.inf)
    result = check_op("LogSoftmax", wide, atol=0)
    np.testing.assert_allclose(result.diagonal(), -np.exp(-40), rtol=1e-6)


@both_ops
@pytest.mark.parametrize("axis", [1, 2])
def test_threads_share_large_inputs(key, axis):
    check_op(key, random(3, 130, 150), axis=axis)


@pytest.mark.parametrize("key", ["Softmax", "Hardmax"])
@pytest.mark.parametrize("axis", [1, 3])
def test_any_strides(key, axis):
    check_strided(key, random(2, 19, 3, 5), order=(0, 2, 3, 1), axis=axis)


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_a_float16_sum_of_many_terms_does_not_overflow(place):
    feeds = {"x": np.zeros((1, 1 << 17), np.float16)}
    with msd.use(place):
        session = open_session(model([node("Softmax", "x", "y")], feeds))
    assert (session.run(None, feeds)[0] == 2.0**-17).all()


def test_integers_are_refused():
    with pytest.raises(msd.Error, match="floating-point"):
        msd.ops.softmax(np.arange(3))
