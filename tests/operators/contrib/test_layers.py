"""onnxruntime's layers with an activation or compressed weights, against onnxruntime."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.fusing import kernels
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random


def levels(low, high, shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def one_node(op, x, inputs, outputs="y", **attributes):
    names = ["x", *("_" if value is None else name for name, value in inputs.items())]
    constants = {name: value for name, value in inputs.items() if value is not None}
    layer = node(f"com.microsoft::{op}", " ".join(names), outputs, **attributes)
    return model([layer], {"x": x}, constants, outputs)


def kernels_that_match(op, x, *others, **attributes):
    for target in ("reference", "cpu"):
        with msd.use(target):
            net = one_node(op, x, *others, **attributes)
            session = assert_matches_onnxruntime(net, {"x": x})
    return kernels(session)


@pytest.mark.parametrize(
    "activation",
    [
        {"activation": "Relu"},
        {"activation": "HardSwish"},
        {"activation": "LeakyRelu", "activation_params": [0.2]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
    ],
)
def test_fused_conv(activation):
    inputs = {"w": random(5, 3, 3, 3), "b": random(5), "z": random(2, 5, 6, 6)}
    kernels_that_match("FusedConv", random(2, 3, 6, 6), inputs, pads=[1] * 4, **activation)


def test_fused_gemm():
    inputs, leaky = (
        {"w": random(5, 7), "b": random(5)},
        {"activation_alpha": 0.3, "activation_beta": 9.0},
    )
    attributes = {"activation": "LeakyRelu", "transB": 1, "alpha": 0.5, **leaky}
    assert kernels_that_match("FusedGemm", random(3, 7), inputs, **attributes) == ["matmul"]


def test_an_unknown_activation_is_refused():
    x = random(3, 7)
    with pytest.raises(msd.Error, match="Cos"):
        open_session(one_node("FusedGemm", x, {"w": random(7, 2)}, activation="Cos"))


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "real"), (8, "packed")])
def test_weights_of_a_few_bits_stay_packed(bits, zeros):
    depth, columns, blocks = 40, 5, 3
    packed_zeros = levels(0, 256, columns * -(-blocks * bits // 8))
    inputs = {
        "b": levels(0, 256, (columns, blocks, 2 * bits)),
        "scales": random(columns * blocks) / 2**bits,
        "zeros": {None: None, "packed": packed_zeros, "real": random(columns * blocks)}[zeros],
        "g_idx": None,
        "bias": random(columns),
    }
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 16}
    ran = kernels_that_match("MatMulNBits", random(2, 3, depth), inputs, **sizes)
    assert ran == ["packed_matmul"]


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(("direction", "batch"), [("forward", 1), ("bidirectional", 3)])
def test_dynamically_quantized_lstm(direction, batch, per_column):
    directions, hidden = 1 + (direction == "bidirectional"), 16
    each = (directions, 4 * hidden) if per_column else (directions,)
    scale, zero = (abs(random(*each)) + 1) / 300, np.zeros(each, np.int8)
    inputs = {
        # Seven bits, as onnxruntime saturates the products of eight on some processors.
        "w": levels(-64, 64, (directions, 7, 4 * hidden), np.int8),
        "r": levels(-64, 64, (directions, hidden, 4 * hidden), np.int8),
        "b": random(directions, 8 * hidden),
        "lengths": None,
        "h": random(directions, batch, hidden),
        "c": random(directions, batch, hidden, seed=1),
        "p": None,
        "w_scale": scale,
        "w_zero": zero,
        "r_scale": scale,
        "r_zero": zero,
    }
    attributes = {"direction": direction, "hidden_size": hidden}
    x = random(5, batch, 7)
    kernels_that_match("DynamicQuantizeLSTM", x, inputs, "y last_h last_c", **attributes)
