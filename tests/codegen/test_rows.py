"""Layers that take turns by rows give the same answers in less RAM."""

import re

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.codegen import OperatorCoder, register
from ms_dispatch.codegen.targets.portable.printing import PortableCoder
from tests.support.conv_nets import conv_net
from tests.support.exported import run_exported, run_selftest
from tests.support.models import assert_same, graph, model, node, random, run_onnxruntime

pytestmark = pytest.mark.usefixtures("msd_registries")

TYPES = (np.float32, np.int8, np.uint8)
PLACES = [("portable", None), ("cortex-m", "m55"), ("cortex-m", None), ("cortex-m", "m4")]
FEED = {"x": random(1, 1, 40, 8)}
IMAGE_BYTES = 40 * 8 * 16 * 4


def check_net(folder, seed):
    """The self-test holds every row of every 8-bit layer against NumPy."""
    dtype, (target, core) = TYPES[seed % 3], PLACES[seed % 4]
    source, feed = conv_net(seed, dtype)
    msd.export_c(source, folder, target=target)
    if dtype is np.float32:
        want = run_onnxruntime(source, feed)
        assert_same(run_exported(folder, [feed], want, core=core)[0], want)
    else:
        assert "passed" in run_selftest(folder, core=core).stdout


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(tmp_path, seed):
    check_net(tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 250))
def test_many_random_networks(tmp_path, seed):
    check_net(tmp_path, seed)


def chain(last="GlobalAveragePool", outputs="y"):
    nodes = [
        node("Conv", "x w", "a", "first", pads=[1] * 4),
        node("Relu", "a", "b", "relu"),
        node("Conv", "b taps", "c", "second", pads=[1] * 4, group=16),
        node("Conv", "c mix", "d", "third"),
        node(last, "d", "y", "last"),
    ]
    weights = {"w": random(16, 1, 3, 3), "taps": random(16, 1, 3, 3), "mix": random(16, 16, 1, 1)}
    return nodes, weights, model(nodes, FEED, weights, outputs)


def assert_right(folder, source, feed=FEED):
    want = run_onnxruntime(source, feed)
    assert_same(run_exported(folder, [feed], want)[0], want)


def test_no_image_before_a_global_pool_is_ever_whole(tmp_path, monkeypatch):
    source = chain()[2]
    report = msd.export_c(source, tmp_path)
    assert report.ram_bytes < IMAGE_BYTES / 4
    assert report.ram_bytes >= max(layer.ram_bytes for layer in report.layers)
    assert_right(tmp_path, source)
    monkeypatch.setattr(PortableCoder, "row_access", lambda self: None)
    whole = msd.export_c(source, tmp_path)
    assert (whole.ram_bytes, whole.macs) == (2 * IMAGE_BYTES, report.macs)


@pytest.mark.parametrize("outputs", ["y", "y t"])
def test_a_result_is_written_over_its_input_unless_that_is_read_again(tmp_path, outputs):
    nodes = [
        node("Transpose", "x", "image", perm=[0, 3, 1, 2]),
        node("Conv", "image w", "c", pads=[1] * 4),
        node("Transpose", "c", "y", perm=[0, 2, 3, 1]),
        node("Concat", "x y", "both", axis=3),
        node("ReduceSum", "both", "t"),
    ]
    feed = {"x": random(1, 40, 8, 16)}
    source = model(nodes, feed, {"w": random(16, 16, 3, 3) / 12}, outputs)
    is_small = msd.export_c(source, tmp_path).ram_bytes < 1.2 * IMAGE_BYTES
    assert is_small == (outputs == "y")
    assert_right(tmp_path, source, feed)


def test_an_image_that_is_also_an_output_stays_whole(tmp_path):
    source = chain(outputs="y b")[2]
    report = msd.export_c(source, tmp_path)
    assert IMAGE_BYTES < report.layers[3].ram_bytes <= 2.1 * IMAGE_BYTES
    assert_right(tmp_path, source)


def test_layers_take_turns_within_a_loop(tmp_path):
    nodes, weights, _ = chain()
    nodes[0].input[0] = "scaled"
    nodes = [node("Mul", "x gain", "scaled"), *nodes, node("ReduceMean", "y", "mean")]
    nodes += [node("Tanh", "mean", "next"), node("Identity", "go", "on")]
    scalars = {"trip": np.int64(0), "go": np.bool_(True), "gain": np.ones((1, 1, 1, 1), np.float32)}
    body = graph(nodes, scalars, None, {"on": scalars["go"], "next": scalars["gain"]})
    constants = weights | {"trips": np.int64(3), "one": scalars["gain"] / 9, "yes": scalars["go"]}
    source = model(
        [node("Loop", "trips yes one", "last_gain", body=body)], FEED, constants, "last_gain"
    )
    assert msd.export_c(source, tmp_path).ram_bytes < IMAGE_BYTES / 2
    assert_right(tmp_path, source)
    assert "passed" in run_selftest(tmp_path).stdout


def test_the_selftest_names_the_first_layer_though_a_later_one_fails_sooner(tmp_path):
    msd.export_c(chain()[2], tmp_path)
    kernel, source = tmp_path / "net_embedded_depthwise_f32.h", tmp_path / "net.c"
    kernel.write_text(kernel.read_text().replace("bias[i] : 0;", "bias[i] : 5;"))
    assert "Conv (second)" in run_selftest(tmp_path, check=False).stdout
    hook = "NET_AFTER_BAND(arena, 0,"
    late = f"if (band_first < 30) {{}} else memset(AT(char, \\1), 0, 512);\n{hook} \\1,"
    source.write_text(re.sub(rf"{re.escape(hook)} (\d+),", late, source.read_text()))
    assert "layer 0: Conv (first)" in run_selftest(tmp_path, check=False).stdout


class Rectifier(OperatorCoder):
    layout = "any"

    def emit(self, context):
        x, y = context.pointer(self.inputs[0]), context.pointer(self.outputs[0])
        context.emit(f"for (int i = 0; i < {self.inputs[0].size}; i++) {y}[i] = fmaxf({x}[i], 0);")


def test_a_pointwise_coder_takes_any_layout_and_its_turn(tmp_path):
    source = chain()[2]
    register("board", "float32", "Relu")(Rectifier)
    report = msd.export_c(source, tmp_path, target="board")
    assert [layer.op for layer in report.layers][:3] == ["Conv", "Relu", "Conv"]
    assert report.layers[1].coder == "Rectifier" and report.ram_bytes < IMAGE_BYTES / 4
    assert_right(tmp_path, source)
    register("board", "float32", "Relu")(type("Dense", (Rectifier,), {"layout": "contiguous"}))
    assert [x.op for x in msd.export_c(source, tmp_path, target="board").layers].count("Copy") == 2


@pytest.mark.parametrize("shape", [(), (1, 16, 40, 8), (16, 1, 1)])
def test_a_pointwise_coder_gets_its_operands_in_one_order(tmp_path, shape):
    @register("board", "float32", "Sub")
    class Difference(OperatorCoder):
        layout = "any"

        def emit(self, context):
            (a, b), (y,) = map(context.pointer, self.inputs), self.outputs
            repeats = y.size // self.inputs[1].size
            line = f"{context.pointer(y)}[i] = {a}[i] - {b}[i / {repeats}];"
            context.emit(f"for (int i = 0; i < {y.size}; i++) {line}")

    nodes, weights, _ = chain()
    nodes[1] = node("Sub", "a offsets", "b")
    source = model(nodes, FEED, weights | {"offsets": random(*shape)})
    assert "Difference" in [x.coder for x in msd.export_c(source, tmp_path, target="board").layers]
    assert_right(tmp_path, source)
