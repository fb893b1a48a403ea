"""QDQ graphs and dynamic quantisation run on integer kernels, and their look-alikes do not."""

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from tests.support.fusing import kernels
from tests.support.models import (
    assert_matches_onnxruntime,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)
from tests.support.quantized import (
    BYTES,
    LAYERS,
    Layer,
    codes,
    layer_model,
    padded_by_rounded,
    steps_apart,
)


def assert_within_one_step(source, feeds, **arguments):
    session = open_session(source, **arguments)
    (got,), (want,) = session.run(None, feeds), run_onnxruntime(source, feeds)
    assert len(np.unique(want)) > 4, "the case saturates"
    assert steps_apart(got, want) <= 1
    assert (got == want).mean() > 0.9
    return kernels(session)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_integer_and_within_one_step(name, dtype):
    ran = assert_within_one_step(*layer_model(name, dtype))
    assert not {"quantize", "dequantize"} & set(ran)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_with_open_sizes(name):
    source, feeds = layer_model(name, np.int8)
    proto = onnx.load_from_string(source)
    for value in proto.graph.input:
        value.type.tensor_type.ClearField("shape")
    ran = assert_within_one_step(proto.SerializeToString(), feeds)
    assert not {"quantize", "dequantize"} & set(ran)


def test_one_plan_serves_images_of_other_sizes():
    proto = onnx.load_from_string(layer_model("depthwise", np.uint8)[0])
    for axis, dim in enumerate(proto.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"size{axis}"
    source = proto.SerializeToString()
    session = open_session(source)
    for batch, *sizes in [(1, 6, 7), (3, 90, 41), (2, 1, 1), (1, 200, 1)]:
        feeds = {"x0": codes(batch, 20, *sizes, dtype=np.uint8)}
        assert steps_apart(session.run(None, feeds)[0], run_onnxruntime(source, feeds)[0]) <= 1


def test_a_result_that_is_not_quantised_is_still_an_integer_product():
    net = Layer(np.int8)
    y = net.add("Conv", net.input(1, 4, 5, 5), net.weights(6, 4, 3, 3, axis=0), random(6))
    y = net.add("Relu", net.add("Mul", y, random(6, 1, 1)))
    source = model(net.nodes, net.feeds, net.constants, [y])
    assert "integer_conv" in kernels(assert_matches_onnxruntime(source, net.feeds))


def test_weights_quantised_along_the_summed_axis_stay_float():
    net = Layer(np.int8)
    y = net.add("MatMul", net.input(4, 9), net.weights(9, 9, axis=0))
    assert "integer_matmul" not in assert_within_one_step(*net.finish(y, 0.05))


@pytest.mark.parametrize("shape", [(9, 1), (9, 9), (2, 1, 9)])
@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_an_operand_that_is_not_per_column_is_not_absorbed(op, shape):
    net = Layer(np.int8)
    y = net.add(op, net.add("MatMul", net.input(9, 9), net.weights(9, 9)), random(*shape))
    assert_within_one_step(*net.finish(y, 0.05))


def test_nothing_is_absorbed_past_a_clamp():
    net = Layer(np.uint8)
    y = net.add("Relu", net.add("MatMul", net.input(9, 9), net.weights(9, 9)))
    assert_within_one_step(*net.finish(net.add("Add", y, random(9)), 0.05))


def test_a_bias_that_rounding_would_move_stays_float():
    net = Layer(np.int8)
    x = net.input(40, 1, scale=1)
    ones = net.add("DequantizeLinear", np.ones((1, 3), np.int8), np.float32(1e-3))
    y = net.add("Add", net.add("MatMul", x, ones), np.float32([4e-4, -4e-4, 0]))
    assert "quantize" in assert_within_one_step(*net.finish(y, 1.1e-3))


@pytest.mark.parametrize(("steps", "is_absorbed"), [(20, True), (2e5, False)])
def test_a_bias_at_the_end_of_int32_is_absorbed_if_making_room_moves_nothing(steps, is_absorbed):
    """As onnxruntime's quantiser leaves a dead filter."""
    net = Layer(np.uint8)
    scales = np.float32([0.003, steps * 0.08 / 0.05 / 2**31, 0.002])
    w = net.add("DequantizeLinear", codes(3, 16, 1, 1), scales, axis=0)
    bias = np.int32([70, 2**31 - 1000, -900])
    bias = net.add("DequantizeLinear", bias, scales * np.float32(0.05), axis=0)
    y = net.add("Conv", net.input(1, 16, 5, 5), w, bias)
    assert ("quantize" not in assert_within_one_step(*net.finish(y, 0.08))) == is_absorbed


def residual_block(dtype, window=1, shape=(2, 20, 6, 7), op="Add", is_reread=False, **attributes):
    net, pads = Layer(dtype), [window // 2] * 4
    w = net.weights(20, 20 // attributes.get("group", 1), window, window, axis=0)
    y = net.add("Conv", net.input(2, 20, 6, 7), w, net.bias(20), pads=pads, **attributes)
    y = net.add("QuantizeLinear", y, np.float32(0.15), net.zero(9))
    y = net.add("DequantizeLinear", y, np.float32(0.15), net.zero(9))
    other = y if is_reread else net.input(*shape, scale=0.04, zero=-20)
    # A step of the convolution is at most one of the result.
    scale = 0.16 * (2 if is_reread else 6 if op == "Mul" else 1)
    return net.finish(net.add("Relu", net.add(op, other, y)), scale, -60)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("block", [{}, {"window": 3}, {"window": 3, "group": 20}, {"op": "Sub"}])
def test_a_residual_is_added_by_the_convolution(dtype, block):
    assert "integer_arithmetic" not in assert_within_one_step(*residual_block(dtype, **block))


@pytest.mark.parametrize("block", [{"shape": (20, 1, 1)}, {"op": "Mul"}, {"is_reread": True}])
def test_what_is_no_residual_is_not(block):
    source, feeds = residual_block(np.int8, **block)
    session = open_session(source)
    assert steps_apart(session.run(None, feeds)[0], run_onnxruntime(source, feeds)[0]) <= 1
    assert {"integer_arithmetic", "lookup"} & set(kernels(session))


def test_a_pair_with_other_parameters_is_not_dropped():
    net = Layer(np.int8)
    assert assert_within_one_step(*net.finish(net.input(300), 0.05, zero=-6)) == ["lookup"]


@pytest.mark.parametrize("dtype", BYTES)
def test_a_function_that_is_rounded_at_each_node_is_one_table(dtype):
    net = Layer(dtype)
    x = net.input(1000, scale=0.03)
    erf = net.rounded(
        net.add("Erf", net.rounded(net.add("Div", x, np.float32(1.414)), 0.021, 0)), 0.008, 0
    )
    gate = net.rounded(net.add("Add", erf, np.float32(1)), 0.0079, -128)
    doubled = net.rounded(net.add("Mul", x, gate), 0.033, -110)
    source, feeds = net.finish(net.add("Mul", doubled, np.float32(0.5)), 0.017, -110)
    assert assert_within_one_step(source, feeds) == ["lookup"]


def test_a_table_of_another_tensor_is_not_joined():
    net = Layer(np.int8)
    gate = net.rounded(net.add("Sigmoid", net.input(300)), 1 / 256, -128)
    source, feeds = net.finish(net.add("Mul", net.input(300), gate), 0.05)
    assert assert_within_one_step(source, feeds) == ["lookup", "integer_arithmetic"]


def test_a_table_that_changes_nothing_is_not_made_again():
    net = Layer(np.int8)
    gate = net.rounded(net.add("Sigmoid", net.input(2, 150)), 1 / 256, -128)
    total = net.rounded(net.add("Add", gate, net.input(2, 150, scale=0.002)), 1 / 256, -128)
    source, feeds = net.finish(net.add("Concat", gate, total, axis=0), 1 / 256, -128)
    assert assert_within_one_step(source, feeds).count("lookup") == 1


def test_a_pad_with_another_filler_stays_float():
    assert "dequantize" in assert_within_one_step(*padded_by_rounded(2)(Layer(np.int8)))


def test_an_overridden_op_gets_floats():
    source, feeds = layer_model("residual", np.int8)
    seen = []

    def relu(x):
        seen.append(x.dtype)
        return np.maximum(x, 0)

    assert_within_one_step(source, feeds, kernels={"Relu": relu})
    assert seen == [np.float32]


@pytest.mark.parametrize("columns", [(), (20,)])
def test_dynamic_quantisation_is_one_product(columns):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q s z"),
        node("MatMulInteger", "q w z wz", "sums"),
        node("Cast", "sums", "real", to=1),
        node("Mul", "s ws", "scale"),
        node("Mul", "real scale", "scaled"),
        node("Add", "b scaled", "y"),
    ]
    constants = {"w": codes(33, 20) // 2, "wz": np.zeros(columns, np.int8), "b": random(20)}
    constants["ws"] = abs(random(*columns)) / 100
    source = model(nodes, {"x": (np.float32, ["batch", "tokens", 33])}, constants)
    feeds = [{"x": random(*shape, 33)} for shape in [(1, 7), (2, 19), (1, 1)]]
    session = assert_matches_onnxruntime(source, *feeds)
    assert kernels(session) == ["dynamic_quantize", "mul", "integer_matmul"]


def test_weights_that_alone_are_quantised_are_dequantised_once():
    net = Layer(np.int8)
    y = net.add("MatMul", "x", net.weights(700, 600, axis=1))
    feeds = {"x": random(2, 700)}
    source = model(net.nodes, feeds, net.constants, [y])
    assert "dequantize" not in kernels(assert_matches_onnxruntime(source, feeds, atol=1e-4))


def test_the_storage_registry_decides_how_weights_are_kept():
    with msd.storage.register("MatMulInteger").set_index_format(1, lambda node, w: "contiguous"):
        source, feeds = layer_model("dense", np.int8)
        assert_within_one_step(source, feeds)
        assert "kept as contiguous" in open_session(source).explain().tasks[-1].reason
