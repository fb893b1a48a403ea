"""A state that has decayed into the subnormal numbers is lifted for its products."""

import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.models import random

F = np.float32
SMALLEST = F(2.0**-149)


def layer(gates, hidden, batch, recurrence):
    """Without a bias or any input."""
    x, w = np.zeros((1, batch, 3), F), random(1, gates * hidden, 3)
    return x, w, np.full((1, gates * hidden, hidden), recurrence, F), None, None


@pytest.mark.parametrize(("hidden", "batch"), [(64, 1), (72, 3)])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_terms_below_the_smallest_float_add_up(op, gates, attributes, hidden, batch):
    """Unlifted, each term would round to zero."""
    state = np.full((1, batch, hidden), 4 * SMALLEST)
    inputs = *layer(gates, hidden, batch, 0.125), state
    want = check_op(op, *inputs, hidden_size=hidden, atol=1.5 * float(SMALLEST), **attributes)
    assert np.min(want[0]) >= 8 * SMALLEST


@pytest.mark.parametrize(("beside", "recurrence"), [(0.5, 0.1), (1e30, 1e-30), (1.0, 1e30)])
def test_large_numbers_beside_a_faded_one_do_not_overflow(beside, recurrence):
    state = np.float32([[[1e-40, beside, 0, 0, 0]]])
    inputs = *layer(1, 5, 1, recurrence), state
    assert np.isfinite(check_op("RNN", *inputs, hidden_size=5, activations=["Relu"])[0]).all()
