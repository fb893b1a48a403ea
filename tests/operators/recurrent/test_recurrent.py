import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [
    ("RNN", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1}),
]


def layer_inputs(op, steps=5, batch=3, hidden=19, direction="forward", **_):
    directions, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    inputs = {
        "x": random(steps, batch, 7),
        "w": random(directions, width, 7) / 3,
        "r": random(directions, width, hidden) / np.float32(np.sqrt(hidden)),
        "b": random(directions, 2 * width),
        "lengths": (steps - np.arange(batch, dtype=np.int32) * 2) % (steps + 1),
        "h": random(directions, batch, hidden),
    }
    if op == "LSTM":
        inputs |= {
            "c": random(directions, batch, hidden, seed=1),
            "p": random(directions, 3 * hidden),
        }
    return inputs


def layer_model(op, inputs, feeds, **attributes):
    outputs = "y last_h last_c" if op == "LSTM" else "y last_h"
    layer = node(op, list(inputs), outputs, hidden_size=inputs["r"].shape[2], **attributes)
    return model([layer], feeds, {k: x for k, x in inputs.items() if k not in feeds}, outputs)


def compare_with_onnxruntime(op, inputs, **attributes):
    feeds = {"x": inputs["x"]}
    net = layer_model(op, inputs, feeds, **attributes)
    with msd.use("reference"):
        assert_matches_onnxruntime(net, feeds, **CLOSE)
    return assert_matches_onnxruntime(net, feeds, **CLOSE)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "attributes"), CELLS, ids=str)
def test_every_cell_and_direction(op, attributes, direction):
    inputs = layer_inputs(op, batch=4, steps=6, direction=direction)
    assert 0 in inputs["lengths"]
    check_op(op, *inputs.values(), direction=direction, **attributes, **CLOSE)
    session = compare_with_onnxruntime(op, inputs, direction=direction, **attributes)
    assert sum(task.kernel.startswith("recurrent") for task in session.explain().tasks) == 2


@pytest.mark.parametrize(("batch", "hidden"), [(1, 1), (1, 80), (2, 64), (53, 33)])
@pytest.mark.parametrize(("op", "attributes"), CELLS[:4], ids=str)
def test_sizes_without_optional_inputs(op, attributes, batch, hidden):
    x, w, r, *_ = layer_inputs(op, 9, batch, hidden).values()
    check_op(op, x, w, r, constants=(1, 2), **attributes, **CLOSE)


@pytest.mark.parametrize(("batch", "hidden"), [(1, 32), (1, 19), (4, 32)])
@pytest.mark.parametrize(("op", "attributes"), CELLS[2:4], ids=str)
def test_the_usual_cells_with_a_bias_and_a_state(op, attributes, batch, hidden):
    inputs = layer_inputs(op, 4, batch, hidden, "bidirectional")
    inputs.pop("p", None)
    check_op(op, *inputs.values(), direction="bidirectional", **attributes, **CLOSE)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_is_the_transpose(op):
    inputs = layer_inputs(op, direction="bidirectional")
    y, *states = check_op(op, *inputs.values(), direction="bidirectional", **CLOSE)
    swapped = [x.swapaxes(0, 1).copy() if k in ("x", "h", "c") else x for k, x in inputs.items()]
    got = check_op(op, *swapped, direction="bidirectional", layout=1, constants=(1, 2, 3), **CLOSE)
    assert_same(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize("op", GATES)
def test_clip(op):
    compare_with_onnxruntime(op, layer_inputs(op), clip=0.4)


@pytest.mark.parametrize(
    ("activations", "alphas", "betas"),
    [
        (["HardSigmoid", "LeakyRelu", "Affine"], [0.3, 0.1, 0.5], [0.4, 0.2]),
        (["Sigmoid", "Relu", "Softsign"], [], []),
        (["Softplus", "ScaledTanh", "Elu"], [0.5, 0.9], [0.7]),
        (["Sigmoid", "ThresholdedRelu", "Tanh"], [0.2], []),
    ],
)
def test_activations(activations, alphas, betas):
    given = {"activation_alpha": alphas, "activation_beta": betas}
    attributes = {name: values for name, values in given.items() if values}
    inputs = dict(list(layer_inputs("LSTM", steps=2).items())[:4])
    compare_with_onnxruntime("LSTM", inputs, activations=activations, **attributes)


def test_one_plan_serves_every_length_and_batch():
    inputs = dict(list(layer_inputs("LSTM", direction="bidirectional").items())[:4])
    net = layer_model("LSTM", inputs, {"x": (np.float32, ["t", "n", 7])}, direction="bidirectional")
    sizes = [(4, 1), (1, 5), (30, 2)]
    assert_matches_onnxruntime(net, *({"x": random(*size, 7)} for size in sizes), **CLOSE)


def test_no_steps():
    x, w, r, *_ = layer_inputs("GRU", steps=0).values()
    y, last = check_op("GRU", x, w, r)
    assert y.shape == (0, 1, 3, 19) and not last.any()


def test_no_batch():
    x, w, r, *_ = layer_inputs("LSTM", batch=0).values()
    assert check_op("LSTM", x, w, r)[0].shape == (5, 1, 0, 19)


def test_halves_run_natively():
    inputs = dict(list(layer_inputs("GRU").items())[:4])
    halves = {name: x.astype(np.float16) for name, x in inputs.items()}
    want = run_onnxruntime(layer_model("GRU", inputs, inputs), inputs)
    with msd.use("cpu"):
        got = open_session(layer_model("GRU", halves, halves)).run(None, halves)
    assert_same(got, [x.astype(np.float16) for x in want], atol=5e-3)


@pytest.mark.parametrize("places", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.array([1, 6, 2], np.int32)}, "sequence_lens"),
        ({"lengths": np.array([1, -1, 2], np.int32)}, "sequence_lens"),
        ({"lengths": np.array([1, 1, 2])}, "int32"),
        ({"h": random(1, 2, 19)}, "initial_h"),
        ({"w": random(1, 76, 8)}, "W must be"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(changes, message, places):
    with msd.use(places), pytest.raises(msd.Error, match=message):
        msd.ops.lstm(*(layer_inputs("LSTM") | changes).values())
