"""Narrow weights stay narrow in flash, and 16-bit activations stay integers."""

import re

import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import ExportError
from tests.support.exported import run_exported, run_selftest, side_by_side
from tests.support.models import assert_same, graph, model, node, open_session, random
from tests.support.quantized import Layer

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    drawn = np.random.default_rng(shape).integers(int(limits.min), int(limits.max) + 1, shape)
    return drawn.astype(dtype)


class Net(Layer):
    """Its data spans about -2 to 2, and its weights about -0.2 to 0.2."""

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        if self.dtype is np.float32:
            self.feeds[name] = random(*shape)
            return name
        self.feeds[name] = integers(self.dtype, *shape)
        return self.add("DequantizeLinear", name, *self.steps(4))

    def steps(self, span):
        limits = np.iinfo(self.dtype)
        count = limits.max - limits.min
        return np.float32(span / count), self.dtype(limits.min + count // 2 + 5)

    def weights(self, dtype, *shape, axis=0, block=0):
        sizes = [-(-n // block) if at == axis else n for at, n in enumerate(shape)] if block else 0
        sizes, limits = sizes or [shape[axis]], ml_dtypes.iinfo(dtype)
        scales = (0.3 + abs(random(*sizes)) / 9) / np.float32(int(limits.max) - int(limits.min))
        zeros = integers(dtype, *sizes) if limits.min == 0 else np.zeros(sizes, dtype)
        how = {"axis": axis, "block_size": block}
        return self.add("DequantizeLinear", integers(dtype, *shape), scales, zeros, **how)

    def finish(self, value, span=8):
        if self.dtype is not np.float32:
            value = self.add("QuantizeLinear", value, *self.steps(span))
        return model(self.nodes, self.feeds, self.constants, [value]), self.feeds


def conv(net, weights):
    x = net.add("Pad", net.input(1, 6, 9, 7), [0, 0, 1, 0, 0, 0, 2, 1])
    w = net.weights(weights, 8, 3, 3, 3)
    return net.add("Relu", net.add("Conv", x, w, random(8), group=2, strides=[2, 1]))


def dense(net, weights):
    product = net.add("MatMul", net.input(2, 3, 33), net.weights(weights, 33, 20, axis=1))
    return net.add("Add", product, random(20))


def gemm(net, weights):
    w = net.weights(weights, 20, 33)
    return net.add("Gemm", net.input(33, 2), w, random(20), transA=1, transB=1)


def built(dtype, build, *arguments, span=8):
    net = Net(dtype)
    return net.finish(build(net, *arguments), span)


def unary(op, **attributes):
    return lambda net: net.add(op, net.input(1, 3, 6, 5), **attributes)


def binary(op, **attributes):
    shape = (2, 3, 4) if op == "Concat" else (3, 1)
    return lambda net: net.add(op, net.input(2, 3, 4), net.input(*shape), **attributes)


WITHOUT_WEIGHTS = {
    **{op: binary(op) for op in ("Add", "Sub", "Mul")},
    **{op: unary(op) for op in ("Relu", "Sigmoid", "Tanh", "Transpose", "GlobalAveragePool")},
    **{op: unary(op, kernel_shape=[3, 2], pads=[1] * 4) for op in ("MaxPool", "AveragePool")},
    "Concat": binary("Concat", axis=1),
    "LeakyRelu": unary("LeakyRelu", alpha=0.2),
    "Softmax": unary("Softmax", axis=1),
    "ReduceMean": lambda net: net.add("ReduceMean", net.input(1, 6, 5, 3), [1, 2]),
}


def exported(cases, folder, target="portable", core=None):
    """The report, and each case's result beside that of NumPy's references."""
    source, feed = side_by_side(cases)
    report = msd.export_c(source, folder, target=target)
    with msd.use("reference"):
        want = open_session(source).run(None, feed)
    (got,) = run_exported(folder, [feed], want, core=core)
    return report, zip(cases, got, want, strict=True)


@pytest.mark.parametrize("core", [None, "m4"])
def test_integer_layers_need_no_float(core, tmp_path):
    pairs = [(np.int16, np.int8), (np.uint16, UINT4), (np.int16, np.int16), (np.int8, INT4)]
    cases = {
        f"{build.__name__}{at}": built(data, build, weights)
        for at, (data, weights) in enumerate([*pairs, (np.uint16, np.uint8)])
        for build in (conv, dense, gemm)
    }
    for at, (name, build) in enumerate(WITHOUT_WEIGHTS.items()):
        cases[name] = built((np.int16, np.uint16)[at % 2], build, span=3)
    report, results = exported(cases, tmp_path, "cortex-m", core)
    for name, got, want in results:
        assert len(np.unique(want)) > 2 and abs(got.astype(int) - want).max() <= 1, name
    assert not re.search(r"AT\((float|double)", (tmp_path / "net.c").read_text())
    assert not any(layer.fell_back or layer.op == "Pad" for layer in report.layers)
    run_selftest(tmp_path, core=core)


def blocks(net):
    return net.add("MatMul", net.input(3, 70), net.weights(UINT4, 70, 24, block=32))


def n_bits(net):
    parts = integers(np.uint8, 24, 3, 16), abs(random(72)) / 9, integers(np.uint8, 48)
    sizes = {"K": 70, "N": 24, "block_size": 32}
    return net.add("com.microsoft::MatMulNBits", net.input(3, 70), *parts, "", random(24), **sizes)


def embedding(net):
    net.feeds["ids"] = np.int64([[3, -1], [0, 39]])
    return net.add("Gather", net.weights(INT4, 40, 64, axis=1, block=32), "ids")


def packed_embedding(net):
    net.feeds["ids"] = np.int64([3, -1, 40, -41])
    table, scales = integers(np.uint8, 40, 32), random(40, 2)
    return net.add("com.microsoft::GatherBlockQuantized", table, "ids", scales, block_size=32)


def recurrent(net, op, gates):
    """The halves of one matrix change places, as where an exporter reorders the gates."""
    w, r = (net.weights(np.int8, 2, gates * 32, size, axis=1) for size in (24, 32))
    halves = [net.add("Slice", r, [start], [end], [1]) for start, end in ((32, 999), (0, 32))]
    r = net.add("Concat", *halves, axis=1)
    return net.add(op, net.input(3, 2, 24), w, r, hidden_size=32, direction="bidirectional")


def dynamic_lstm(net):
    w, r = integers(np.uint8, 2, 24, 128), integers(np.uint8, 2, 32, 128)
    steps = abs(random(2, 128)) / 999, integers(np.uint8, 2, 128)
    inputs = net.input(3, 2, 24), w, r, *[""] * 5, *steps, *steps
    how = {"hidden_size": 32, "direction": "bidirectional"}
    return net.add("com.microsoft::DynamicQuantizeLSTM", *inputs, **how)


#: Each with the bytes that its weights may take, scales and biases included.
BESIDE_FLOATS = {
    "conv": (built(np.float32, conv, INT4), 8 * (14 + 8)),
    "dense": (built(np.float32, dense, np.int8), 20 * (33 + 8)),
    "gemm": (built(np.float32, gemm, UINT4), 20 * (17 + 9)),
    "blocks": (built(np.float32, blocks), 24 * (35 + 15)),
    "n_bits": (built(np.float32, n_bits), 24 * (35 + 19)),
    "embedding": (built(np.float32, embedding), 40 * (32 + 8)),
    "packed_embedding": (built(np.float32, packed_embedding), 41 * (32 + 8)),
    "gru": (built(np.float32, recurrent, "GRU", 3), 192 * (56 + 8) + 4),
    "lstm": (built(np.float32, recurrent, "LSTM", 4), 256 * (56 + 8) + 4),
    "dynamic_lstm": (built(np.float32, dynamic_lstm), 256 * (56 + 24)),
}


def test_weights_stay_narrow_beside_float_activations(tmp_path):
    cases = {name: case for name, (case, _) in BESIDE_FLOATS.items()}
    report, results = exported(cases, tmp_path, "cortex-m")
    for name, got, want in results:
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=name)
        own = [x for x in report.layers if x.nodes and x.nodes[0].startswith(f"{name}/")]
        assert 0 < sum(layer.flash_bytes for layer in own) <= BESIDE_FLOATS[name][1], name
    assert "fell back" not in str(report)
    run_selftest(tmp_path)


def test_the_report_names_what_fell_back_to_float(tmp_path):
    def spread(net):
        return net.add("ConvTranspose", net.input(1, 2, 3, 3), net.weights(INT4, 2, 4, 2, 2))

    def codebook(net):
        parts, sizes = (integers(np.uint8, 64), random(8)), {"K": 32, "N": 4, "block_size": 16}
        return net.add("com.microsoft::MatMulBnb4", net.input(2, 32), *parts, quant_type=1, **sizes)

    cases = {
        "codebook": built(np.float32, codebook),
        "erf": built(np.int16, unary("Erf")),
        "blocks": built(np.int8, blocks),
        "spread": built(np.float32, spread),
        "whole": built(np.int16, dense, INT4),
    }
    report = msd.export_c(side_by_side(cases)[0], tmp_path)
    named = {x.nodes[-1].split("/")[0] for x in report.layers if x.fell_back}
    assert named == cases.keys() - {"whole"}
    assert re.search(r"Layer \d+ fell back to float: Erf \(erf/Erf_1\)", str(report))


def padded(dtype, filler, is_last=False):
    net = Net(dtype)
    x = net.input(1, 5, 6, 3) if is_last else net.input(1, 3, 5, 6)
    pads = [0, 1, 0, 0, 0, 2, 1, 0] if is_last else [0, 0, 1, 0, 0, 0, 2, 1]
    x = net.add("Pad", x, pads, np.float32(filler))
    x = net.add("Transpose", x, perm=[0, 3, 1, 2]) if is_last else x
    w = random(4, 3, 3, 3) if dtype is np.float32 else net.weights(np.int8, 4, 3, 3, 3)
    return net.finish(net.add("Conv", x, w, strides=[2, 2], pads=[1, 0, 0, 0]))


def test_a_convolution_does_the_padding_before_it_if_that_is_zeros(tmp_path):
    cases = {f"{t.__name__}{n}": padded(t, 0, n) for t in (np.float32, np.int8) for n in (0, 1)}
    report, results = exported(cases | {"ones": padded(np.float32, 1)}, tmp_path)
    for name, got, want in results:
        np.testing.assert_allclose(got, want, 1e-4, 1e-5 + name.startswith("int"), err_msg=name)
    assert {x.nodes[0].split("/")[0] for x in report.layers if x.op == "Pad"} == {"ones"}


def two_networks():
    branches = {
        name: graph(
            [node("MatMul", "x w", "z")], constants={"w": random(4, 8, seed=at)}, outputs="z"
        )
        for at, name in enumerate(("then_branch", "else_branch"))
    }
    nodes = [node("Equal", "sr wide", "is_wide"), node("If", "is_wide", "y", **branches)]
    feed = {"sr": np.array(16000), "x": random(1, 4)}
    return model(nodes, feed, {"wide": np.array(16000)}), feed


def test_a_constant_input_drops_the_branch_that_it_rules_out(tmp_path):
    source, feed = two_networks()
    assert msd.export_c(source, tmp_path, constants={"sr": 16000}).flash_bytes == 4 * 8 * 4
    want = open_session(source).run(None, feed)
    assert_same(run_exported(tmp_path, [{"x": feed["x"]}], want), [want])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"constants": {"rate": 1}}, "names the input 'rate'"),
        ({"constants": {"sr": 0.5}}, "int64 cannot hold"),
        ({"constants": {"sr": "16000"}}, "must be numbers"),
        ({"constants": {"sr": [1, 2]}}, "has the shape"),
        ({"constants": {"sr": 1}, "shapes": {"sr": ()}}, "is a constant"),
        ({"constants": [1]}, "must be a mapping"),
        ({"example": (1,)}, "is for captured functions"),
    ],
)
def test_unfit_constants_are_refused(arguments, problem, tmp_path):
    with pytest.raises(ExportError, match=problem):
        msd.export_c(two_networks()[0], tmp_path, **arguments)
