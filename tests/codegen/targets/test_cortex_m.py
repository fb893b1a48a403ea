"""Networks on a Cortex-M4 and, with Helium, on a Cortex-M55."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import CORES, instructions, run_selftest
from tests.support.models import model, node, random
from tests.support.needs import shared
from tests.support.quantized import Layer
from tests.support.tiny import CMSIS_NN

MOST_RAM = {"kws_int8": 6_500, "vww_int8": 33_000, "resnet8_int8": 17_000, "ad_int8": 3_984}


def separable_block():
    """One of the keyword spotter's four: a depthwise and a pointwise layer on 25x5x64."""
    net = Layer(np.int8)
    x = net.input(1, 64, 25, 5)
    x = net.add("Conv", x, net.weights(64, 1, 3, 3, axis=0), net.bias(64), group=64, pads=[1] * 4)
    step = np.float32(0.05), net.zero(-128)
    x = net.add("DequantizeLinear", net.add("QuantizeLinear", x, *step), *step)
    return net.finish(net.add("Conv", x, net.weights(64, 64, 1, 1, axis=0), net.bias(64)), 0.2)[0]


@pytest.mark.parametrize("core", CORES)
def test_a_separable_block_is_right_and_within_its_share_of_the_budget(tmp_path, core):
    report = msd.export_c(separable_block(), tmp_path, target="cortex-m")
    assert "passed" in run_selftest(tmp_path, core=core).stdout
    # The count includes copies to and from the channels-first order.
    copies = 2 * 25 * 5 * 64 * 6
    assert (
        report.macs / 16 < instructions(tmp_path, core) <= CMSIS_NN[core]["kws_int8"] / 4 + copies
    )


def test_helium_takes_half_the_instructions_in_float32(tmp_path):
    nodes = [
        node("Conv", "x taps b", "d", group=18, pads=[1] * 4),
        node("Conv", "d w", "c"),
        node("Flatten", "c", "f"),
        node("Gemm", "f m", "y"),
    ]
    constants = {"taps": random(18, 1, 3, 3), "b": random(18), "w": random(7, 18, 3, 3)}
    source = model(nodes, {"x": random(1, 18, 7, 7)}, constants | {"m": random(175, 30)})
    report = msd.export_c(source, tmp_path / "helium", target="cortex-m")
    msd.export_c(source, tmp_path / "plain")
    coders = {layer.coder for layer in report.layers if layer.macs}
    assert coders == {"HeliumConvCoder", "HeliumGemmCoder"}
    assert "passed" in run_selftest(tmp_path / "helium", core="m55").stdout
    assert instructions(tmp_path / "helium", "m55") < instructions(tmp_path / "plain", "m55") / 2


@pytest.mark.slow
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("name", MOST_RAM)
def test_mlperf_tiny_is_right_and_within_budget(tmp_path, name, core):
    report = msd.export_c(shared("models", f"{name}.onnx"), tmp_path, target="cortex-m")
    assert report.ram_bytes <= MOST_RAM[name]
    assert "passed" in run_selftest(tmp_path, core=core).stdout
    assert report.macs / 16 < instructions(tmp_path, core) <= CMSIS_NN[core][name]
