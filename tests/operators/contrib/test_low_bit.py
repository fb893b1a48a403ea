"""onnxruntime's ops with weights of a few bits, and its mixtures of experts, against it."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.fusing import kernels
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)
from tests.support.quantized import octets


def one_node(op, inputs, fed, **attributes):
    """The model and its feed. Inputs that are not `fed` are constants, or None."""
    names = ["" if x is None else name for name, x in inputs.items()]
    feeds = {name: inputs[name] for name in fed.split()}
    constants = {name: inputs[name] for name in names if name and name not in feeds}
    kinds = {name: (x.dtype, [None] * x.ndim) for name, x in feeds.items()}
    return model([node(f"com.microsoft::{op}", names, "y", **attributes)], kinds, constants), feeds


def check(op, inputs, fed, tolerance=1e-4, **attributes):
    net, feeds = one_node(op, inputs, fed, **attributes)
    for scope in (["reference"], ["cpu", "reference"]):
        with msd.use(*scope):
            session = assert_matches_onnxruntime(net, feeds, rtol=tolerance, atol=tolerance)
    return session


@pytest.mark.parametrize("zeros", [None, random(16)], ids=["none", "real"])
def test_columns_that_name_their_group(zeros):
    groups = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 32)
    inputs = {"a": random(3, 64), "b": octets(8, 2, 16), "s": random(16), "z": zeros, "g": groups}
    session = check("MatMulNBits", inputs, "a", K=64, N=8, block_size=32)
    assert len(kernels(session)) == 1


def test_groups_keep_their_packed_zero_points():
    """onnxruntime ignores these."""
    inputs = {"a": np.eye(32, dtype=np.float32), "b": np.full((2, 2, 8), 0x77, np.uint8)}
    inputs |= {
        "s": np.float32([1, 2, 3, 4]),
        "z": np.uint8([0x21, 0x43]),
        "g": np.int32([1, 0] * 16),
    }
    net, feeds = one_node("MatMulNBits", inputs, "a", K=32, N=2, block_size=16)
    assert open_session(net).run(None, feeds)[0].tolist() == [[10, 12], [6, 12]] * 16


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("depth", "columns", "block"), [(64, 8, 32), (21, 5, 16)])
def test_matmul_bnb4(depth, columns, block, quant_type):
    count = depth * columns
    inputs = {
        "a": random(2, 3, depth),
        "b": octets(-(-count // 2)),
        "s": random(-(-count // block)),
    }
    sizes = {"K": depth, "N": columns, "block_size": block}
    session = check("MatMulBnb4", inputs, "a", 1e-5, quant_type=quant_type, **sizes)
    assert len(kernels(session)) == 1


def test_matmul_bnb4_without_its_transposition():
    weights, sizes = {"b": octets(256), "s": random(16)}, {"K": 64, "N": 8, "block_size": 32}

    def on_identity(size, **attributes):
        inputs = {"a": np.eye(size, dtype=np.float32), **weights}
        return one_node("MatMulBnb4", inputs, "a", quant_type=1, **sizes, **attributes)

    net, feeds = on_identity(8, transB=0)
    assert_same(open_session(net).run(None, feeds)[0], run_onnxruntime(*on_identity(64))[0].T)


INDICES = [
    np.int64([[3, -1, 0], [4, 4, -5]]),
    np.array(2, np.int32),
    np.int32([]),
    np.int64([1, 99, -99]),
]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rows", [(5,), (5, 3)])
def test_gather_from_bytes(rows, bits, has_zeros):
    zeros = octets(*rows, -(-3 * bits // 8)) if has_zeros else None
    for ids, dtype in zip(INDICES, [np.float32, np.float16] * 2, strict=True):
        table, scales = octets(*rows, 40 * bits // 8), random(*rows, 3, dtype=dtype)
        inputs = {"table": table, "ids": ids, "scales": scales, "zeros": zeros}
        blocks = {"bits": bits, "block_size": 16, "quantize_axis": -1}
        check("GatherBlockQuantized", inputs, "ids", 1e-3, **blocks)


@pytest.mark.parametrize(("axis", "blocked"), [(0, 1), (1, 1), (-1, 0), (0, 0), (1, 2)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn])
def test_gather_from_narrow_types(dtype, axis, blocked):
    shape = [18, 35, 5]
    table = (octets(*shape) % 16).astype(dtype)
    shape[blocked] = -(-shape[blocked] // 16)
    is_float = dtype == ml_dtypes.float8_e4m3fn
    for zeros in [None] if is_float else [None, (octets(*shape) % 16).astype(dtype)]:
        inputs = {"table": table, "ids": INDICES[0], "scales": random(*shape), "zeros": zeros}
        axes = {"gather_axis": axis, "quantize_axis": blocked}
        check("GatherBlockQuantized", inputs, "ids", block_size=16, **axes)


def test_one_scale_for_a_whole_table():
    table = random(5, 7).astype(ml_dtypes.float8_e5m2)
    inputs = {"table": table, "ids": INDICES[0], "scales": random(1, 1)}
    check("GatherBlockQuantized", inputs, "ids", block_size=0)


def test_a_table_is_gathered_before_it_is_dequantised():
    table = octets(4096, 256)
    inputs = {"table": table, "ids": INDICES[0], "scales": random(4096, 4)}
    net, feeds = one_node("GatherBlockQuantized", inputs, "ids")
    with msd.use("cpu"):
        assert_matches_onnxruntime(net, feeds)
        tracemalloc.start()
        try:
            open_session(net).run(None, feeds)
            assert tracemalloc.get_traced_memory()[1] < 3 * table.nbytes
        finally:
            tracemalloc.stop()


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"swiglu_limit": 0.7, "activation_alpha": 1.702, "activation_beta": 1.0}
ACTIVATIONS = [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")]


@pytest.mark.parametrize("routing", [{}, {"k": 2}, {"k": 3, "normalize_routing_weights": 1}])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, SWIGLU, CLAMPED], ids=str)
def test_mixture_of_experts(activation, routing):
    width = 48 if "swiglu_fusion" in activation else 24
    router = random(6, 4)
    router[0] = 1
    inputs = {"x": random(2, 3, 16), "router": router}
    inputs |= {"up": random(4, width, 16) / 4, "up_bias": random(4, width) if routing else None}
    inputs |= {"down": random(4, 16, 24) / 4, "down_bias": random(4, 16)}
    session = check("MoE", inputs, "x router", **activation, **routing)
    assert all(task.kernel.startswith("experts[") for task in session.explain().tasks)


def quantized_experts(bits, block, has_zeros):
    def layer(rows, depth):
        each = (4, rows, depth // block) if block else (4, rows)
        zeros = octets(*each[:-1], -(-each[-1] * bits // 8)) if has_zeros else None
        return octets(4, rows, depth * bits // 8), random(*each) / 2**bits, random(4, rows), zeros

    up, down = layer(96, 32), layer(32, 48)
    arrays = [random(5, 32), random(5, 4), *up[:3], *down[:3], None, None, None, up[3], down[3]]
    return dict(zip(["x", "router", *"abcdefghijk"], arrays, strict=True))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 0), (4, 16), (8, 0)])
def test_quantized_mixture_of_experts(bits, block, has_zeros):
    sizes = {"expert_weight_bits": bits, **({"block_size": block} if block else {})}
    inputs = quantized_experts(bits, block, has_zeros)
    for normalize in (0, 1):
        routing = {"k": 2, "normalize_routing_weights": normalize}
        check("QMoE", inputs, "x router", **routing, **sizes, **CLAMPED)


def test_experts_of_eight_bits_in_blocks_keep_float_activations():
    """onnxruntime quantises them, so its MoE on the dequantised weights is the oracle."""
    inputs = quantized_experts(8, 16, True)
    x, router, *layers, _, _, _, up_zeros, down_zeros = inputs.values()
    plain = {"x": x, "router": router}
    for name, (levels, scales, bias), zeros in zip(
        ("up", "down"), (layers[:3], layers[3:]), (up_zeros, down_zeros), strict=True
    ):
        steps = levels.astype(np.float32) - zeros.repeat(16, -1)
        plain |= {name: steps * scales.repeat(16, -1), f"{name}_bias": bias}
    options = {"k": 2, "normalize_routing_weights": 1, **CLAMPED}
    net, feeds = one_node("QMoE", inputs, "x", expert_weight_bits=8, block_size=16, **options)
    want = run_onnxruntime(*one_node("MoE", plain, "x", **options))
    assert_same(open_session(net).run(None, feeds), want, atol=1e-4)


@pytest.mark.parametrize("fusion", [1, 2])
@pytest.mark.parametrize(("bits", "block"), [(4, 16), (8, 0)])
def test_the_kernels_of_quantized_experts(bits, block, fusion):
    inputs = quantized_experts(bits, block, True) | {"x": random(37, 32), "router": random(37, 4)}
    options = {"k": 2, "expert_weight_bits": bits, "block_size": block, **CLAMPED}
    options |= {"swiglu_fusion": fusion, "constants": range(2, 13)}
    check_op("com.microsoft::QMoE", *inputs.values(), atol=1e-5, runs="experts[", **options)
    rounding = {"accuracy_level": 4, "atol": 0.1, "runs": "experts_int8"}
    check_op("com.microsoft::QMoE", *inputs.values(), **rounding, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_the_kernels_of_float_experts(tokens, dtype):
    up, down = random(5, 21, 19, dtype=dtype), random(5, 19, 21, dtype=dtype)
    inputs = random(tokens, 19), random(tokens, 5).round(), up, random(5, 21), down, random(5, 19)
    check_op("com.microsoft::MoE", *inputs, constants=(2, 4), atol=1e-4, k=3)


@pytest.mark.parametrize("normalize", [0, 1])
def test_experts_that_are_weighted_apart_from_their_choice(normalize):
    inputs = quantized_experts(4, 0, False) | {
        "fc3_zeros": None,
        "shares": abs(random(5, 4, seed=1)),
    }
    check("QMoE", inputs, "x router shares", k=2, normalize_routing_weights=normalize, **SWIGLU)


@pytest.mark.parametrize(
    ("changes", "attributes", "problem"),
    [
        ({}, {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({}, {"quant_type": "fp4"}, "fp4"),
        ({}, {"swiglu_fusion": 0}, "swiglu_fusion"),
        ({}, {"k": 5}, "k is 5"),
        ({"g": octets(4, 48, 16)}, {}, "fc3"),
        ({"d": octets(4, 31, 24)}, {}, "scales have the shape"),
        ({"c": random(4, 95)}, {}, "biases"),
        ({"router": random(5, 3)}, {}, "experts"),
    ],
)
def test_what_experts_do_not_support_is_refused(changes, attributes, problem):
    inputs = quantized_experts(4, 0, False) | changes
    net, feeds = one_node("QMoE", inputs, "x router", **SWIGLU | attributes)
    with pytest.raises(msd.Error, match=problem):
        open_session(net).run(None, feeds)
