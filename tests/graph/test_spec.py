import numpy as np
import pytest

import ms_dispatch as msd


def test_whole_numbers_of_any_type_become_ints():
    shape = msd.Spec("f4", [np.int32(2), 3.0]).shape
    assert shape == (2, 3) and set(map(type, shape)) == {int}


@pytest.mark.parametrize("shape", [3, [2.5], [None], ["2"], [np.inf], None])
def test_anything_else_is_no_shape(shape):
    with pytest.raises(msd.Error, match="sequence of integers"):
        msd.Spec("f4", shape)
