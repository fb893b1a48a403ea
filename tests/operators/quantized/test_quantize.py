"""QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and DequantizePacked."""

import struct

import ml_dtypes
import numpy as np
import pytest
from onnx import defs

from ms_dispatch import errors, operators
from tests.support.cases import check_op
from tests.support.fusing import assert_routes_agree, kernels
from tests.support.models import assert_matches_onnxruntime, model, node, random
from tests.support.quantized import BYTES, codes


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 100])
def test_each_tail_width(dtype, size):
    scale, zero = np.float32(0.013), codes(dtype=dtype)
    check_op("QuantizeLinear", random(size), scale, zero)
    check_op("DequantizeLinear", codes(size, dtype=dtype), scale, zero, rtol=0, atol=0)
    check_op("DynamicQuantizeLinear", random(size), rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_scale_for_each_channel(axis):
    x = random(3, 5, 19)
    scales, zeros = abs(random(x.shape[axis])) / 50, codes(x.shape[axis])
    y = check_op("QuantizeLinear", x, scales, zeros, axis=axis)
    check_op("DequantizeLinear", y, scales, zeros, axis=axis, rtol=0, atol=0)


def test_ties_go_to_even_and_the_rest_saturates():
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    y = check_op("QuantizeLinear", x, np.float32(1), np.int8(1))
    assert y.tolist() == [1, 3, 3, 1, -1, 127, -128, 127, -128, -128]


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize("channels", [(), (12,)])
def test_16_bits_run_natively_to_the_bit(dtype, channels):
    edges = [0.5, 1.5, -0.5, -1.5, 32763.5, 65531.5, -32771.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.float32([edges]), random(9, 12) * 3e4])
    constants = {"s": np.ones(channels, np.float32), "z": np.full(channels, 3, dtype)}
    constants["s"].flat[1::5] = 0.37
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "y")]
    session = assert_routes_agree(
        model(nodes, {"x": x}, constants, "q y"), {"x": x}, rtol=0, atol=0
    )
    assert "reference" not in kernels(session)


@pytest.mark.parametrize("x", [random(9, 33), abs(random(70)), -abs(random(70)), 0 * random(5)])
def test_dynamic_quantisation_matches_onnxruntime(x):
    net = model([node("DynamicQuantizeLinear", "x", "y s z")], {"x": x}, outputs="y s z")
    assert_matches_onnxruntime(net, {"x": x}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("shape", "block_size"), [((), 0), ((7,), 0), ((4, 3), 3)])
def test_round_trips_match_onnxruntime(dtype, shape, block_size):
    constants = {
        "s": np.asarray(abs(random(*shape)) / 4 + 0.01),
        "z": np.full(shape, 3).astype(dtype),
    }
    nodes = [
        node("QuantizeLinear", "x s z", "q", block_size=block_size),
        node("DequantizeLinear", "q s z", "y", block_size=block_size),
    ]
    feeds = {"x": random(4, 7) * 3}
    assert_matches_onnxruntime(model(nodes, feeds, constants), feeds, rtol=0, atol=0)


def test_float8_saturates_unless_told_not_to():
    quantize, x = operators.load("QuantizeLinear"), np.array([1e6, -3.1], np.float32)
    one, zero = np.ones((), np.float32), np.zeros((), ml_dtypes.float8_e5m2)
    assert quantize(x, one, zero).astype(float).tolist() == [57344, -3]
    assert quantize(x, one, zero, saturate=0).astype(float).tolist() == [np.inf, -3]


def test_a_scale_of_the_wrong_length_is_refused():
    with pytest.raises(errors.ShapeError, match=r"\(3,\) is needed"):
        operators.load("QuantizeLinear")(random(2, 3), random(2))


def test_packed_blocks_decode():
    unpack = operators.load("DequantizePacked")
    data = np.frombuffer(struct.pack("<ee", 0.25, 3) + bytes([0x21] * 16), np.uint8)
    assert unpack(data, format="gguf:q4_1", shape=[32]).tolist() == [3.25] * 16 + [3.5] * 16
    with pytest.raises(errors.ShapeError, match="takes 18 bytes"):
        unpack(data, format="gguf:q4_0", shape=[32])
    with pytest.raises(errors.UnsupportedError, match="iq2_xxs"):
        unpack(data, format="gguf:iq2_xxs", shape=[256])


@pytest.mark.skipif(not defs.has("DequantizePacked"), reason="this onnx is older than the op")
def test_every_packed_format_agrees_with_onnx():
    """onnxruntime has no such op, so ONNX's own evaluator is the only second opinion."""
    from onnx.reference import ReferenceEvaluator

    from ms_dispatch.operators.quantized.packed_blocks import FORMATS

    for name, (elements, fields, _) in FORMATS.items():
        data, attributes = codes(6 * sum(fields), dtype=np.uint8), {"shape": [2, 3 * elements]}
        evaluator = ReferenceEvaluator(
            node("DequantizePacked", "x", "y", format=name, **attributes)
        )
        with np.errstate(all="ignore"):
            (want,) = evaluator.run(None, {"x": data})
        got = operators.load("DequantizePacked")(data, format=name, **attributes)
        np.testing.assert_array_equal(got, want, err_msg=name)


def test_one_constant_bias_is_dequantised_by_each_of_its_scales():
    weights = {
        "bias": np.int32([2**30 + 1, -7, 0]),
        "each": np.float32([0.1, 0.3, 2]),
        "all": np.array(0.7, np.float32),
    }
    nodes = [
        node("DequantizeLinear", "bias each", "a", axis=0),
        node("DequantizeLinear", "bias all", "b"),
        node("Add", "x a", "y"),
        node("Add", "x b", "z"),
    ]
    feed = {"x": random(2, 3)}
    assert_matches_onnxruntime(model(nodes, feed, weights, outputs="y z"), feed)
