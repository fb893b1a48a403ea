"""Every algorithm is a kernel: costs rank them, and pins and removals hold, fused or not."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native
from ms_dispatch.dispatch import tuning
from ms_dispatch.errors import Error
from tests.support.cases import removed
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

pytestmark = pytest.mark.usefixtures("msd_registries")

BEST = native.levels()[-1]
X, W = random(1, 32, 20, 20), random(32, 32, 3, 3) / 17
PACKED = msd.pack(W, "filter_panels")
PADDED = {"pads": [1, 1, 1, 1]}
CODES = (X * 20).astype(np.int8)


def algorithm_of(kernel_name):
    return kernel_name.partition("[")[0]


def kernels(nodes, constants, x=X):
    """The kernels of a session's convolutions and products, once its answer is found right."""
    session = assert_matches_onnxruntime(model(nodes, {"x": x}, constants), {"x": x}, atol=1e-4)
    ours = (task for task in session.explain().tasks if task.op != "Copy")
    return list(dict.fromkeys(task.kernel for task in ours))


def layer(op="Conv", inputs="x w", **attributes):
    return [node(op, inputs, "c", **attributes), node("Relu", "c", "y")]


@pytest.fixture
def pin(monkeypatch):
    """Tunes an op with a clock by which one kernel is the fastest."""

    def tune(name, op, *arguments, **attributes):
        monkeypatch.setattr(tuning, "_time", lambda calls: {k: 1 + (k.name != name) for k in calls})
        result = msd.tune(op, arguments, attributes)
        assert result.kernel.name == name
        return result

    return tune


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes", "algorithm"),
    [
        ((1, 32, 20, 20), (32, 32, 3, 3), {}, "conv_winograd"),
        ((1, 32, 5, 5), (32, 32, 3, 3), {}, "conv_direct"),
        ((1, 200, 5, 5), (64, 200, 1, 1), {}, "conv_pointwise"),
        ((1, 20, 9, 9), (2, 20, 3, 3), {}, "conv_narrow"),
        ((1, 20, 9, 9), (20, 1, 3, 3), {"group": 20}, "conv_depthwise"),
        ((1, 2, 1, 90), (2, 1, 1, 41), {"group": 2}, "conv_channelwise"),
    ],
)
def test_calls_and_sessions_run_the_cheapest_algorithm(x_shape, w_shape, attributes, algorithm):
    x, w, name = random(*x_shape), random(*w_shape) / 16, f"{algorithm}[{BEST}]"
    assert msd.ops.conv.resolve(x, msd.pack(w, "filter_panels"), **attributes).name == name
    assert kernels(layer(**attributes), {"w": w}, x) == [name]


def test_explain_gives_the_cost_of_each_loser():
    text = msd.ops.conv.explain(X, PACKED)
    (row, *_) = (line for line in text.splitlines() if f"conv_direct[{BEST}]" in line)
    assert "shadowed" in row and f"times as much as conv_winograd[{BEST}]" in row
    assert "argument w is not packed" in msd.ops.conv.explain(X, W)


def test_an_eager_call_runs_what_explain_says():
    winograd = msd.ops.conv(X, PACKED)
    np.testing.assert_array_equal(winograd, msd.ops.conv.resolve(X, PACKED)(X, PACKED))
    with removed(msd.ops.conv, lambda name: "winograd" in name):
        direct = msd.ops.conv(X, PACKED)
    np.testing.assert_array_equal(direct, msd.ops.conv(X, W))
    assert not np.array_equal(direct, winograd)


@pytest.mark.parametrize(
    ("op", "nodes", "w", "x", "first", "second"),
    [
        ("conv", layer(), W, X, "conv_winograd", "conv_direct"),
        (
            "conv_transpose",
            layer("ConvTranspose"),
            W,
            X,
            "conv_transpose_winograd",
            "conv_transpose_direct",
        ),
        ("matmul", layer("MatMul"), random(90, 2), random(5, 90), "matmul_dots", "matmul"),
        ("gemm", layer("Gemm", transB=1), random(2, 90), random(5, 90), "matmul_dots", "matmul"),
        (
            "conv_integer",
            [node("ConvInteger", "x w", "y", group=32)],
            CODES[0, :, None, :3, :3],
            CODES,
            "integer_depthwise",
            "integer_conv",
        ),
    ],
)
def test_a_removed_algorithm_does_not_run_in_a_fused_node(op, nodes, w, x, first, second):
    assert list(map(algorithm_of, kernels(nodes, {"w": w}, x))) == [first]
    with removed(getattr(msd.ops, op), lambda name: algorithm_of(name) == first):
        assert list(map(algorithm_of, kernels(nodes, {"w": w}, x))) == [second]


def test_a_pin_overrules_the_cost_for_its_own_window(pin):
    direct, winograd = f"conv_direct[{BEST}]", f"conv_winograd[{BEST}]"
    spelt_out = {"auto_pad": "SAME_UPPER", "strides": [1, 1], "kernel_shape": [3, 3], "group": 1}
    with pin(direct, msd.ops.conv, X, PACKED, **PADDED) as made:
        assert {"conv_winograd", "conv_direct"} <= {algorithm_of(k.name) for k in made.timings}
        for attributes, name in [(PADDED, direct), (spelt_out, direct), ({}, winograd)]:
            assert kernels(layer(**attributes), {"w": W}) == [name]
            chosen = msd.ops.conv.resolve(X, PACKED, **attributes)
            assert chosen.name == name
            want = chosen(X, PACKED, **attributes)
            np.testing.assert_array_equal(msd.ops.conv(X, PACKED, **attributes), want)
    assert kernels(layer(**PADDED), {"w": W}) == [winograd]


@pytest.mark.parametrize("level", native.levels())
def test_a_pin_by_hand_decides_the_nodes_that_its_predicate_allows(level):
    name = f"conv_direct[{level}]"
    direct = next(kernel for kernel in msd.ops.conv.kernels if kernel.name == name)
    msd.ops.conv.pin(direct, when=lambda x, w, group, **_: x.shape[-1] == 20 and group == 1)
    assert kernels(layer(), {"w": W})[0] == name
    assert kernels(layer(), {"w": W}, random(1, 32, 24, 24)) == [f"conv_winograd[{BEST}]"]
    assert msd.ops.conv.resolve(X, PACKED).name == name


def test_fusion_does_not_take_a_node_from_a_kernel_pinned_by_hand():
    msd.ops.gelu.pin(msd.ops.gelu.reference)
    msd.ops.neg.pin(msd.ops.neg.resolve(X))
    assert kernels([node("Neg", "x", "n"), node("Gelu", "n", "y")], {})[-1] == "reference"


def test_a_pin_does_not_force_winograd_on_filters_that_it_would_spoil(pin):
    with pin(f"conv_winograd[{BEST}]", msd.ops.conv, X, PACKED):
        assert kernels(layer(), {"w": np.abs(W)}) == [f"conv_direct[{BEST}]"]


def test_a_pinned_convolution_keeps_its_own_padding(pin):
    nodes = [node("Pad", "x pads", "p"), *layer(inputs="p w")]
    constants, name = {"w": W, "pads": np.array([0, 0, 1, 1] * 2)}, f"conv_direct[{BEST}]"
    with pin(name, msd.ops.conv, random(1, 32, 22, 22), PACKED):
        assert name in kernels(nodes, constants)


def test_a_pin_reaches_a_quantised_convolution(pin):
    w, one, zero = CODES[0, :, None, :3, :3].copy(), np.float32(1), np.int8(0)
    nodes = [node("QLinearConv", "x one zero w one zero large zero", "y", group=32)]
    constants = {"w": w, "one": one, "zero": zero, "large": np.float32(64)}
    name = f"integer_conv[{native.levels()[0]}]"
    with pin(name, msd.ops.conv_integer, CODES, w, group=32):
        assert kernels(nodes, constants, CODES) == [name]


def test_pinned_products_are_not_merged(pin):
    x, constants = random(5, 90), {"w": random(90, 2), "v": random(90, 2, seed=1)}
    nodes = [node("MatMul", "x w", "a"), node("MatMul", "x v", "b"), node("Mul", "a b", "y")]
    name = f"matmul[{native.levels()[0]}]"
    with pin(name, msd.ops.matmul, x, constants["w"]):
        assert name in kernels(nodes, constants, x)


def test_joined_layers_come_apart_for_a_pin_or_a_removal(pin):
    x, constants = random(1, 8, 64, 64), {"e": random(48, 8, 1, 1), "w": random(48, 1, 3, 3)}
    nodes = [node("Conv", "x e", "c"), node("Conv", "c w", "y", group=48)]
    assert kernels(nodes, constants, x) == [f"expanded_depthwise[{BEST}]"]
    with pin(f"conv_pointwise[{BEST}]", msd.ops.conv, x, constants["e"]):
        assert kernels(nodes, constants, x) == [
            f"conv_pointwise[{BEST}]",
            f"conv_depthwise[{BEST}]",
        ]
    with removed(msd.ops.conv, lambda name: "depthwise" in name):
        assert kernels(nodes, constants, x) == [f"conv_direct[{BEST}]"]


def test_a_cost_that_reads_an_open_size_is_guarded():
    session = open_session(model(layer(), {"x": (np.float32, [1, 32, "h", "w"])}, {"w": W}))
    for side, algorithm in [(60, "winograd"), (5, "direct"), (33, "winograd"), (6, "direct")]:
        report = session.explain({"x": random(1, 32, side, side)})
        assert f"conv_{algorithm}[{BEST}]" in {task.kernel for task in report.tasks}
    assert len(session._sess.runners.main.function.programs) == 2


def test_a_pin_matches_the_attributes_that_were_timed(pin):
    scaled = msd.op(lambda x, *, gain=2.0, mode="plain": x * gain)
    scaled.register(name="pinned")(lambda x, **attributes: x * attributes.get("gain", 2.0))
    scaled.register(name="usual")(lambda x, **attributes: x * attributes.get("gain", 2.0))
    with pin("pinned", scaled, X, gain=0.1):
        assert scaled.resolve(X, gain=float(np.float32(0.1)), mode="plain").name == "pinned"
        assert scaled.resolve(X, gain=0.1, mode="other").name == "usual"
        assert scaled.resolve(X).name == "usual"


@pytest.mark.parametrize("arguments", [(X,), (X, None)])
def test_a_call_without_weights_is_refused_by_name(arguments):
    with pytest.raises(Error, match="Conv"):
        msd.ops.conv(*arguments)


@pytest.mark.parametrize("extension", ["vnni", "dotprod"])
def test_a_kernel_that_needs_a_cpu_feature_exists_only_with_it(extension):
    names = [kernel.name for kernel in msd.ops.matmul_integer.kernels]
    has_feature = extension in native.cpu_features()
    assert any(name.endswith(f"+{extension}]") for name in names) == has_feature
    chosen = msd.ops.matmul_integer.resolve(CODES[0, 0], CODES[0, 1])
    assert (extension in chosen.name) == has_feature
