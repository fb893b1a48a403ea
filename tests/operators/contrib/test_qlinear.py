"""The ops of onnxruntime's quantiser, natively and by their references, against onnxruntime."""

import itertools

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_exported
from tests.support.fusing import kernels
from tests.support.models import model, node, open_session, random, run_onnxruntime

RNG = np.random.default_rng(0)
X = RNG.integers(-128, 128, (2, 3, 4, 5)).astype(np.int8)
CONSTANTS = {
    "other": RNG.integers(-128, 128, (4, 5)).astype(np.int8),
    "chosen": random(3, 1, 5) > 0,
    "s": np.float32(0.03),
    "z": np.int8(7),
    "ys": np.float32(0.05),
    "yz": np.int8(-20),
    "step": np.float32(1 / 256),
    "lowest": np.int8(-128),
    "filters": RNG.integers(-64, 64, (6, 5, 2, 2)).astype(np.int8),
    "centre": np.int8(0),
}


def outputs(op, inputs, x=X, constants=CONSTANTS, **attributes):
    """Ours by the reference, ours natively, and onnxruntime's."""
    net = model([node(f"com.microsoft::{op}", inputs, "y", **attributes)], {"x": x}, constants)
    results = []
    for target in ("reference", "cpu"):
        with msd.use(target):
            results += open_session(net).run(None, {"x": x})
    return results + run_onnxruntime(net, {"x": x})


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", "x s z other ys z ys yz", {}),
        ("QLinearMul", "x s z other ys z ys", {}),
        ("QLinearWhere", "chosen x s z other ys z ys yz", {}),
        ("QLinearSoftmax", "x s z step lowest", {"opset": 13, "axis": 2}),
        ("QLinearSoftmax", "x s z step lowest", {"opset": 11, "axis": 2}),
        ("QLinearAveragePool", "x s z ys yz", {"kernel_shape": [2, 3], "channels_last": 1}),
        ("NhwcMaxPool", "x", {"kernel_shape": [2, 3], "strides": [2, 1], "ceil_mode": 1}),
        ("QLinearConv", "x s z filters step centre ys yz", {"channels_last": 1, "pads": [1] * 4}),
    ],
)
def test_results_lie_within_a_step_of_onnxruntimes(op, inputs, attributes):
    *ours, want = outputs(op, inputs, **attributes)
    for got in ours:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert np.abs(got.astype(int) - want).max() <= 1


def test_a_mask_times_the_lowest_float_keeps_its_zeros():
    largest = np.finfo(np.float32).max
    constants = CONSTANTS | {
        "mask_scale": np.float32(1 / 255),
        "fill": np.int8(-127),
        "fill_zero": np.int8(0),
        "fill_scale": largest / np.float32(127),
        "y_scale": largest / np.float32(255),
        "highest": np.int8(127),
    }
    inputs = "x mask_scale lowest fill fill_scale fill_zero y_scale highest"
    for got in outputs("QLinearMul", inputs, np.int8([-128, 127]), constants):
        assert got.tolist() == [127, -128]


def test_sixteen_bits_at_an_opset_whose_own_ops_lack_them():
    feeds = {"x": random(2, 3, 5)}
    constants = {"s": np.float32([1e-4, 2e-4, 3e-5]), "z": np.uint16([30000, 9, 40000])}
    nodes = [
        node("com.microsoft::QuantizeLinear", "x s z", "q"),
        node("com.microsoft::DequantizeLinear", "q s z", "y"),
    ]
    net = model(nodes, feeds, constants, "q y", opset=13)
    for got, want in zip(
        open_session(net).run(None, feeds), run_onnxruntime(net, feeds), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_product_between_onnxruntimes_own_conversions_stays_in_integers():
    nodes = [
        node("com.microsoft::DequantizeLinear", "x s z", "a"),
        node("com.microsoft::DequantizeLinear", "other ys", "b"),
        node("MatMul", "a b", "m"),
        node("com.microsoft::QuantizeLinear", "m ys yz", "y"),
    ]
    assert kernels(open_session(model(nodes, {"x": X[..., :4]}, CONSTANTS))) == ["integer_matmul"]


@pytest.mark.parametrize("counts_padding", [0, 1])
@pytest.mark.parametrize(
    "padding",
    [{}, {"pads": [1, 0, 0, 1]}, {"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}],
    ids=str,
)
def test_a_pool_with_ceil_mode_counts_as_onnxruntime_does(padding, counts_padding):
    for kernel, strides in itertools.product([[3, 2], [4, 3]], [[2, 2], [3, 1], [1, 2]]):
        window = {"kernel_shape": kernel, "strides": strides, "ceil_mode": 1, **padding}
        window |= {"count_include_pad": counts_padding, "channels_last": strides[0] % 2}
        *ours, want = outputs("QLinearAveragePool", "x s z s yz", X.reshape(1, 6, 4, 5), **window)
        for got in ours:
            assert got.shape == want.shape, window
            assert np.abs(got.astype(int) - want).max() <= 1, window


@pytest.mark.parametrize("target", ["portable", "host"])
def test_an_exported_pool_counts_the_whole_window(tmp_path, target):
    feeds = {"x": np.full((1, 1, 6), 97, np.int8)}
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    pool = node("com.microsoft::QLinearAveragePool", "x s z s z", "y", **window)
    net = model([pool], feeds, CONSTANTS)
    msd.export_c(net, tmp_path, target=target)
    flags = {"flags": ["-O0"]} if target == "host" else {}
    ((got,),) = run_exported(tmp_path, [feeds], run_onnxruntime(net, feeds), **flags)
    assert got.ravel().tolist() == [97, 97, 67]
