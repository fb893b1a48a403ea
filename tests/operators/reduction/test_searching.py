import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.formulas import INTEGERS, awkward, ordinary


@pytest.mark.parametrize("dtype", ["float32", "float64", *INTEGERS])
def test_search_sorted(dtype):
    keys = np.concatenate([awkward(dtype), ordinary(dtype, 20)])
    for table in (np.sort(keys[::2]), np.sort(np.repeat(keys, 2)), keys[:1], keys[:0]):
        for right in (0, 1):
            check_op("ms_dispatch::SearchSorted", table, keys[:, None], right=right)


@pytest.mark.parametrize(
    "knots", [[1.0], [0.5, 3], [-20, -1, 0, 0, 0.5, 2.5, 3], [-np.inf, 0, 1, np.inf]], ids=str
)
def test_interp(knots):
    knots, x = np.array(knots), np.concatenate([awkward(float), np.linspace(-3, 4, 29)])
    for values in (ordinary(float, len(knots)), np.resize([np.inf, np.inf, 1, np.nan], len(knots))):
        for ends in ((), (np.array(7.0),), (None, np.array(-7.0))):
            check_op("ms_dispatch::Interp", x, knots, values, *ends, rtol=1e-14, atol=1e-15)
