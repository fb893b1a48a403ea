import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.formulas import ordinary


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float64", 1e-12)])
def test_correlate(mode, dtype, error):
    for length, count in ((1, 1), (4, 4), (37, 2), (211, 19), (60, 59), (9001, 64)):
        signal, taps = ordinary(dtype, length), ordinary(dtype, count, 1)[::-1]
        want = check_op("ms_dispatch::Correlate", signal, taps, mode=mode, rtol=0, atol=error)
        np.testing.assert_allclose(want, np.correlate(signal, taps, mode), 0, error)


def test_a_tap_beyond_the_signal_has_no_effect():
    check_op("ms_dispatch::Correlate", np.ones(9), np.array([np.inf, 1, 1]), mode="full")
