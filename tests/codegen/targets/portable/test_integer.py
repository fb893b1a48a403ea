"""Each 8-bit layer alone is within one step of onnxruntime, on every embedded target."""

import re

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_exported, run_selftest, side_by_side
from tests.support.models import assert_same, model, node, random, run_onnxruntime
from tests.support.quantized import BYTES, LAYERS, Layer, codes, layer_model, steps_apart


def saturated():
    """A quantiser gives such a scale to a layer that it only saw giving zeros."""
    net = Layer(np.int8)
    return net.finish(net.add("Conv", net.input(1, 8, 4, 4), net.weights(3, 8, 3, 3)), 4e-9)


CASES = {f"{name}_{kind.__name__}": layer_model(name, kind) for name in LAYERS for kind in BYTES}
CASES["saturated"] = saturated()


def test_layers(tmp_path):
    source, feed = side_by_side(CASES)
    want = run_onnxruntime(source, feed)
    msd.export_c(source, tmp_path / "portable")
    (got,) = run_exported(tmp_path / "portable", [feed], want)
    apart = dict(zip(CASES, map(steps_apart, got, want), strict=True))
    assert {name: steps for name, steps in apart.items() if steps > 1} == {}
    assert np.mean([(a == b).mean() for a, b in zip(got, want, strict=True)]) > 0.98
    msd.export_c(source, tmp_path, target="cortex-m")
    for core in (None, "m4", "m55"):
        (own,) = run_exported(tmp_path, [feed], want, core=core)
        apart = dict(zip(CASES, map(steps_apart, own, got), strict=True))
        assert {name for name, steps in apart.items() if steps} == set(), f"on {core}"


def test_a_quantised_network_needs_no_floating_point(tmp_path):
    names = ("conv", "depthwise", "dense", "residual", "average_pool", "softmax", "swish")
    source, _ = side_by_side({name: layer_model(name, np.int8) for name in names})
    report = msd.export_c(source, tmp_path, target="cortex-m")
    code = [path.read_text() for path in report.files if path.parent == tmp_path]
    assert not any(re.search(r"\b(float|double)\b", text) for text in code)
    assert "passed" in run_selftest(tmp_path, core="m4").stdout


def float_result():
    net = Layer(np.uint8)
    y = net.add("Conv", net.input(1, 4, 5, 5), net.weights(6, 4, 3, 3, axis=0), random(6))
    y = net.add("Relu", y)
    return model(net.nodes, net.feeds, net.constants, [y]), net.feeds


def dynamic():
    nodes = [
        node("DynamicQuantizeLinear", "x", "q s z"),
        node("MatMulInteger", "q w z", "sums"),
        node("Cast", "sums", "real", to=1),
        node("Mul", "real s", "y"),
    ]
    feed = {"x": random(3, 10)}
    return model(nodes, feed, {"w": codes(10, 5) // 2}), feed


def sums():
    feed, constants = {"x": codes(1, 3, 5, 4, dtype=np.uint8)}, {"z": np.uint8(9)}
    constants["w"] = codes(3, 1, 2, 2, dtype=np.uint8)
    return model([node("ConvInteger", "x w z z", "y", group=3)], feed, constants), feed


def round_trip():
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "y")]
    feed = {"x": random(2, 3, 9)}
    return model(nodes, feed, {"s": abs(random(3)) / 40, "z": codes(3)}), feed


@pytest.mark.parametrize(
    ("target", "core"), [("portable", None), ("cortex-m", None), ("cortex-m", "m55")]
)
def test_products_whose_results_are_not_bytes(tmp_path, target, core):
    cases = {make.__name__: make() for make in (float_result, dynamic, sums, round_trip)}
    source, feed = side_by_side(cases)
    msd.export_c(source, tmp_path, target=target)
    want = run_onnxruntime(source, feed)
    assert_same(run_exported(tmp_path, [feed], want, core=core)[0], want)


@pytest.mark.parametrize("target", ["portable", "host"])
def test_resized_bytes_and_16_bit_codes(tmp_path, target):
    nodes = [
        node("Resize", "codes _ growth", "wide", mode="linear"),
        node("QuantizeLinear", "x step zero", "fine"),
    ]
    feed = {"codes": codes(1, 2, 3, 4), "x": random(50)}
    constants = {"growth": np.float32([1, 1, 2, 2]), "step": np.float32(5e-5), "zero": np.int16(9)}
    source = model(nodes, feed, constants, "wide fine")
    msd.export_c(source, tmp_path, target=target)
    want, how = run_onnxruntime(source, feed), {"flags": ["-O0"]} if target == "host" else {}
    assert_same(run_exported(tmp_path, [feed], want, **how)[0], want)
    assert "passed" in run_selftest(tmp_path, **how).stdout


@pytest.mark.parametrize(
    ("row", "want"), [(np.uint8([0, 7]), [0, 2, 5, 7]), (np.int8([-128, 7]), [-128, -94, -27, 7])]
)
def test_antialiased_bytes_are_rounded_to_the_nearest(tmp_path, row, want):
    resize = node("Resize", "x _ _ sizes", "y", mode="linear", antialias=1)
    msd.export_c(model([resize], {"x": row}, {"sizes": [4]}), tmp_path, target="portable")
    want = [np.array(want, row.dtype)]
    assert_same(run_exported(tmp_path, [{"x": row}], want)[0], want)
