import pytest

from tests.support.cases import check_op
from tests.support.formulas import ordinary


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5)], ids=str)
def test_parts_undoes_complex(dtype, shape):
    pairs = ordinary(dtype, (2, *shape)).T
    numbers = check_op("ms_dispatch::Complex", pairs)
    assert (numbers == pairs[..., 0] + 1j * pairs[..., 1]).all()
    assert (check_op("ms_dispatch::Parts", numbers.T)[..., 1] == numbers.imag.T).all()
