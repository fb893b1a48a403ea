"""The steps of an LSTM with 8-bit weights."""

import numpy as np
import pytest

from ms_dispatch import errors, operators
from tests.support.cases import check_op, removed
from tests.support.fusing import kernels
from tests.support.models import model, node, open_session, random
from tests.support.quantized import BYTES, codes

OP = "ms_dispatch::IntegerLSTM"


def weights(directions, hidden, dtype=np.int8, columns=1):
    scale = (abs(random(directions, columns)) + 1) / 900
    return (
        codes(directions, hidden, 4 * hidden, dtype=dtype),
        scale,
        codes(*scale.shape, dtype=dtype),
    )


@pytest.mark.parametrize("constants", [(), (1, 2, 3)])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 1), (1, 48), (3, 19), (101, 22)])
def test_a_step_has_one_range_for_a_batch_of_any_size(batch, hidden, dtype, constants):
    r = weights(2, hidden, dtype, 4 * hidden if batch == 3 else 1)
    h, c = random(2, batch, hidden), random(2, batch, hidden, seed=1)
    inputs = random(1, batch, 8 * hidden), *r, None, h, c
    check_op(OP, *inputs, constants=constants, direction="bidirectional", atol=1e-5)


@pytest.mark.parametrize("weight", [-128, 127])
def test_extreme_products_do_not_saturate(weight):
    r, h = np.full((1, 32, 128), weight, np.int8), np.ones((1, 2, 32), np.float32)
    inputs = random(1, 2, 128), r, np.float32([[2e-4]]), np.int8([[0]]), None, h
    check_op(OP, *inputs, constants=(1, 2, 3), atol=1e-5)


@pytest.mark.parametrize(("batch", "hidden"), [(3, 64), (11, 75)])
def test_rows_with_no_outliers_with_some_and_with_many_are_exact(batch, hidden):
    r = np.where(random(1, hidden, 4 * hidden) > 0, 127, -128).astype(np.int8)
    levels = np.rint(random(1, batch, hidden) * 8)
    levels[0, 1::3, [0, 1, 9, 10, -1]] = np.float32([[127], [127], [-128], [127], [-128]])
    levels[0, 2::3] = np.where(levels[0, 2::3] > 0, 127, -128)
    inputs = random(1, batch, 4 * hidden), r, np.float32([[1e-3]]), np.int8([[0]]), None
    check_op(OP, *inputs, levels / 128, constants=(1, 2, 3), atol=1e-5)


@pytest.mark.parametrize("attributes", [{}, {"clip": 0.9, "input_forget": 1}])
@pytest.mark.parametrize("layout", [0, 1])
def test_steps_with_lengths_and_peepholes(layout, attributes):
    projected = random(4, 3, 20).swapaxes(0, layout).copy()
    peepholes = random(1, 15) if attributes else None
    inputs = projected, *weights(1, 5), np.int32([4, 0, 2]), None, None, peepholes
    check_op(OP, *inputs, layout=layout, direction="reverse", atol=1e-5, **attributes)


@pytest.mark.parametrize(
    ("at", "wrong", "message"),
    [
        (0, random(2, 1, 19), "every gate"),
        (2, random(1, 3), "one scale"),
        (1, random(1, 5, 20), "int8"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(at, wrong, message):
    inputs = [random(2, 1, 20), *weights(1, 5)]
    inputs[at] = wrong
    with pytest.raises(errors.Error, match=message):
        operators.load(OP)(*inputs)


def test_a_dynamically_quantised_lstm_keeps_its_weights_in_bytes():
    r, scale, zero = weights(1, 8)
    constants = {"w": codes(1, 7, 32), "r": r, "s": scale[0], "z": zero[0]}
    inputs = ["x", "w", "r", *[""] * 5, "s", "z", "s", "z"]
    lstm = node("com.microsoft::DynamicQuantizeLSTM", inputs, "y", hidden_size=8)
    source = model([lstm], {"x": random(5, 2, 7)}, constants)
    assert {"integer_matmul", "integer_lstm"} <= set(kernels(open_session(source)))
    with removed(OP, lambda name: name.startswith("integer_lstm")):
        assert "integer_lstm" not in kernels(open_session(source))
