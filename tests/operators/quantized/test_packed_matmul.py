"""Products with weights that stay packed: their kernels, their panels and their place in a plan."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.lowering.epilogue import Activation, Epilogue
from ms_dispatch.storage.code_panels import INTEGER_CODES, Codes, Coding
from tests.support.cases import check_op, removed
from tests.support.exported import SANITIZED, WARNINGS, run_selftest
from tests.support.fusing import kernels
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
)
from tests.support.quantized import octets

PRODUCT, GATHER = "ms_dispatch::PackedMatMul", "ms_dispatch::PackedGather"
WEIGHTS = (1, 5, 6, 7)
HALVES = (np.float16, ml_dtypes.bfloat16)


def in_bytes(bits, depth, columns, block, zeros=None, dtype=np.float32):
    """The coding, weights, scales and zero points of a MatMulNBits."""
    coding = Coding(Codes.BYTES, bits, depth, columns, block)
    scales = (random(columns, coding.blocks) / 2**bits).astype(dtype)
    given = {
        None: None,
        "packed": octets(columns, -(-coding.blocks * bits // 8), seed=1),
        "real": (random(columns, coding.blocks, seed=2) + 2 ** (bits - 1)).astype(dtype),
    }
    return coding, octets(columns, coding.blocks, block * bits // 8), scales, given[zeros]


def already_rounded(rows, depth):
    """Activations that rounding to 8 bits leaves as they are, in any blocks of 16 or more."""
    x = np.random.default_rng(rows).integers(-127, 128, (rows, depth)).astype(np.float32)
    x[:, ::16] = 127 * np.sign(x[:, ::16] + 0.5)
    return x / 128


def check_product(x, coding, weights, scales=None, zeros=None, groups=None, **options):
    addends = options.pop("addends", (None, None, None))
    inputs = (x, weights, *addends, scales, zeros, groups)
    runs = "packed_matmul_int8" if options.get("may_round") else "packed_matmul"
    return check_op(
        PRODUCT, *inputs, constants=WEIGHTS, atol=2e-4, runs=runs, coding=coding, **options
    )


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "dtype"),
    [
        (4, 32, None, np.float32),
        (4, 16, "packed", np.float16),
        (4, 48, "real", ml_dtypes.bfloat16),
        (4, 256, "packed", np.float32),
        (8, 32, None, np.float16),
        (8, 128, "packed", np.float32),
        (8, 512, "real", np.float32),
        (2, 64, "packed", np.float32),
    ],
)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 96, 83), (2, 7, 3), (23, 583, 117)])
def test_integer_codes(rows, depth, columns, bits, block, zeros, dtype):
    weights = in_bytes(bits, depth, columns, block, zeros, dtype)
    check_product(already_rounded(rows, depth), *weights, may_round=True)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_products_do_not_saturate(bits, code):
    coding, weights, scales, _ = in_bytes(bits, 256, 16, 256)
    x = np.float32([[1], [-1]] * 5 + [[1]]).repeat(256, 1)
    check_product(x, coding, np.full_like(weights, code), scales, may_round=True)


@pytest.mark.parametrize("rows", [0, 1, 330])
def test_an_epilogue_over_bands_and_threads(rows):
    addends = random(70), random(70, seed=1), random(rows, 70)
    options = {"addends": addends, "epilogue": Epilogue(Activation.SILU, 1.0), "may_round": True}
    check_product(already_rounded(rows, 1024), *in_bytes(4, 1024, 70, 32), **options)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("sizes", [(32, 32, 26), (0, 83, 7)], ids=["even", "uneven"])
@pytest.mark.parametrize("bits", [4, 8])
def test_columns_that_name_their_group(bits, sizes, rows):
    groups = np.random.default_rng(0).permutation(np.arange(3, dtype=np.int32).repeat(sizes))
    x = np.sign(random(rows, 90))
    check_product(x, *in_bytes(bits, 90, 21, 32, "packed"), groups, may_round=True)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("codes", [Codes.FP4, Codes.NF4])
def test_codebooks(codes, rows):
    check_product(random(rows, 96), Coding(codes, 4, 96, 37, 32), octets(48 * 37), random(3 * 37))


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_floats(dtype, by_rows, rows):
    weights = random(*(301, 37)[:: 1 if by_rows else -1]).astype(dtype)
    check_product(random(rows, 301), Coding(Codes.FLOATS, 16, 301, 37, 301, by_rows), weights)


def test_every_float16_is_read_exactly():
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    coding = Coding(Codes.FLOATS, 16, 1, 2**16, 1, by_rows=True)
    x = np.ones((1, 1), np.float32)
    check_op(PRODUCT, x, weights, constants=WEIGHTS, rtol=0, atol=0, coding=coding)


@pytest.mark.parametrize("rows", [2, 12])
def test_nan_and_zeros_survive_rounding(rows):
    x = already_rounded(rows, 64)
    x[0, 40], x[1] = np.nan, 0
    y = check_product(x, *in_bytes(4, 64, 20, 32), may_round=True)
    assert np.isnan(y[0]).all() and not y[1].any()


@pytest.mark.parametrize(("bits", "zeros"), [(2, None), (4, "packed"), (8, "packed")])
def test_gather(bits, zeros):
    coding, *parts = in_bytes(bits, 40, 19, 16, zeros, np.float16)
    indices = np.int64([[0, 18, -1], [-19, 19, -20]])
    check_op(GATHER, parts[0], indices, *parts[1:], constants=(0, 2, 3), coding=coding)


def elements(dtype, *shape, seed=0):
    codes, bits = INTEGER_CODES[np.dtype(dtype).name]
    least = -(2 ** (bits - 1)) if codes is Codes.SIGNED else 0
    return (octets(*shape, seed=seed).astype(int) % 2**bits + least).astype(dtype)


@pytest.mark.parametrize(
    ("coding", "weights"),
    [
        *(in_bytes(bits, 48, 19, 16)[:2] for bits in (2, 4, 8)),
        (Coding(Codes.NF4, 4, 48, 19, 16), octets(24 * 19)),
        (Coding(Codes.SIGNED, 4, 45, 19, 16, True), elements(ml_dtypes.int4, 45, 19)),
        (Coding(Codes.SIGNED, 8, 45, 19, 45), elements(np.int8, 19, 45)),
        (Coding(Codes.FLOATS, 16, 45, 19, 45, True), random(45, 19, dtype=np.float16)),
    ],
)
def test_packing_can_be_undone(coding, weights):
    orders = [None]
    if coding.codes is Codes.BYTES:
        orders.append(coding.sorted_by_group(octets(48) % 3)[0])
    for order in orders:
        assert coding.restored(coding.code_panels(weights, order), order).tobytes() == (
            weights.tobytes()
        )


def n_bits(depth=128, columns=40, bits=4, block=32, zeros=None, dtype=np.float32, **changes):
    _, weights, scales, zeros = in_bytes(bits, depth, columns, block, zeros, dtype)
    parts = {"w": weights, "s": scales, "z": zeros, "g": None, "b": None}
    parts |= {name: changes.pop(name) for name in [*changes] if name in parts}
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, **changes}
    names = ["x", *("" if x is None else name for name, x in parts.items())]
    constants = {name: x for name, x in parts.items() if x is not None}
    product = node("com.microsoft::MatMulNBits", names, "y", **sizes)
    return model([product], {"x": (dtype, [None, depth])}, constants)


@pytest.mark.parametrize("level", range(5))
@pytest.mark.parametrize("bits", [4, 8])
def test_activations_are_rounded_only_where_the_model_allows(bits, level):
    net, x = n_bits(bits=bits, zeros="packed", b=random(40), accuracy_level=level), random(7, 128)
    session = open_session(net)
    (got,) = session.run(None, {"x": x})
    with msd.use("reference"):
        (want,) = open_session(net).run(None, {"x": x})
    assert kernels(session) == ["packed_matmul_int8" if level == 4 else "packed_matmul"]
    assert (1e-3 < abs(got - want).max() < 0.1) if level == 4 else abs(got - want).max() < 2e-5


def test_rounding_is_onnxruntimes():
    net = n_bits(block=64, zeros="packed", accuracy_level=4)
    assert_matches_onnxruntime(net, {"x": random(7, 128)}, atol=1e-4)


def test_16_bit_activations():
    net = n_bits(dtype=np.float16, b=random(40, dtype=np.float16))
    feed = {"x": random(7, 128, dtype=np.float16)}
    assert "packed_matmul" in kernels(assert_matches_onnxruntime(net, feed, rtol=4e-3, atol=4e-3))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"w": octets(40, 3, 16)}, "weights have the shape"),
        ({"w": octets(40, 4, 16).view(np.int8)}, "must be uint8"),
        ({"s": random(1)}, "scales have the shape"),
        ({"z": octets(40)}, "zero points have the shape"),
        ({"g": np.zeros(100, np.int32)}, "g_idx"),
        ({"g": np.full(128, 4, np.int32)}, "g_idx"),
        ({"b": random(39)}, "bias"),
        ({"K": 127}, "must end in 127"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, problem):
    with pytest.raises(msd.Error, match=f"MatMulNBits_0.*{problem}"):
        open_session(n_bits(**changes)).run(None, {"x": random(2, 128)})


def test_without_its_format_the_weights_are_expanded():
    with msd.storage.register("com.microsoft::MatMulNBits").set_index_format(1, lambda *_: ()):
        session = assert_matches_onnxruntime(n_bits(), {"x": random(3, 128)}, atol=1e-4)
    assert kernels(session) == ["matmul"]


def test_without_the_integer_kernels_the_float_one_runs():
    with removed(PRODUCT, lambda name: "int8" in name):
        assert kernels(open_session(n_bits(accuracy_level=4))) == ["packed_matmul"]


def dequantized(dtype, axis, block, transposes=False, side=80, op="MatMul", **attributes):
    shape = [side, side]
    shape[axis] = -(-side // block) if block else side
    each = shape if block else [side]
    constants = {"q": elements(dtype, side, side), "s": random(*each) / 64}
    constants["z"] = elements(dtype, *each, seed=1)
    nodes = [node("DequantizeLinear", "q s z", "w", axis=axis, block_size=block)]
    nodes += [node("Transpose", "w", "t")] * transposes
    nodes += [node(op, f"x {'t' if transposes else 'w'}", "y", **attributes)]
    return model(nodes, {"x": (np.float32, [None, side])}, constants)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("axis", "block", "options", "is_kept"),
    [
        (0, 32, {}, True),
        (1, 0, {}, True),
        (1, 32, {"transposes": True}, True),
        (0, 0, {"op": "Gemm", "transB": 1, "alpha": 0.5}, True),
        (1, 32, {}, False),
        (0, 0, {}, False),
        (0, 20, {}, False),
    ],
)
def test_dequantized_weights_stay_packed(dtype, axis, block, options, is_kept):
    net, feed = dequantized(dtype, axis, block, **options), {"x": random(5, 80)}
    session = open_session(net)
    with msd.use("reference"):
        assert_same(session.run(None, feed), open_session(net).run(None, feed), atol=2e-4)
    assert kernels(session) == ["packed_matmul" if is_kept else "matmul"]


def cast_weights(dtype, side=80):
    nodes = [node("Cast", "h", "w", to=1), node("MatMul", "x w", "p")]
    nodes += [node("Add", "p b", "q"), node("Add", "q x", "r"), node("Relu", "r", "y")]
    constants = {"h": random(side, side).astype(dtype), "b": random(side)}
    return model(nodes, {"x": (np.float32, [None, side])}, constants)


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_weights_stay_so_and_take_an_epilogue(dtype):
    session = assert_matches_onnxruntime(cast_weights(dtype), {"x": random(5, 80)}, atol=1e-4)
    assert kernels(session) == ["packed_matmul"]


def tied(side, changed=False):
    _, weights, scales, _ = in_bytes(4, side, side, 32)
    constants = {"w": weights, "s": scales, "shape": np.int64([side, -1])}
    constants["other"] = octets(side, side // 2, seed=1)
    nodes = [
        node("Reshape", f"{'other' if changed else 'w'} shape", "table"),
        node("com.microsoft::GatherBlockQuantized", "table x s", "h", block_size=32),
        node("com.microsoft::MatMulNBits", "h w s", "y", K=side, N=side, block_size=32),
    ]
    if not changed:
        del constants["other"]
    return model(nodes, {"x": (np.int64, [None])}, constants)


@pytest.mark.parametrize("changed", [False, True])
def test_an_embedding_beside_the_logits(changed):
    session = assert_matches_onnxruntime(tied(64, changed), {"x": np.int64([3, -1])}, atol=1e-4)
    assert kernels(session) == ["packed_gather", "packed_matmul"]


def test_a_table_without_its_format_is_gathered_by_plain_ops():
    with msd.storage.register("com.microsoft::GatherBlockQuantized") as config:
        config.set_index_format(0, lambda *_: ())
        session = assert_matches_onnxruntime(tied(64), {"x": np.int64([3, -1, 64])}, atol=1e-4)
    assert not {"packed_gather", "reference"} & {*kernels(session)}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
@pytest.mark.parametrize(("axis", "block"), [(1, 32), (0, 0), (0, 32), (1, 0)])
def test_a_dequantized_table_stays_packed_if_each_row_has_its_scales(dtype, axis, block):
    each = [80] if not block else [80, 3] if axis else [3, 80]
    nodes = [node("DequantizeLinear", "q s", "w", axis=axis, block_size=block)]
    constants = {"q": elements(dtype, 80, 80), "s": random(*each)}
    net = model([*nodes, node("Gather", "w x", "y")], {"x": (np.int32, [None])}, constants)
    session = assert_matches_onnxruntime(net, {"x": np.int32([79, -2, 0])})
    assert ("packed_gather" in kernels(session)) == (bool(axis) == bool(block))
    with pytest.raises(msd.Error, match="Gather"):
        session.run(None, {"x": np.int32([80])})


def test_a_block_may_be_longer_than_any_depth():
    parts = {"w": octets(8, 16), "s": random(8)}
    sizes = {"K": 32, "N": 8, "block_size": 2**63 - 1}
    net = model(
        [node("com.microsoft::MatMulNBits", "x w s", "y", **sizes)], {"x": random(2, 32)}, parts
    )
    want = random(2, 32) @ Coding(Codes.BYTES, 4, 32, 8, 32).expanded(*parts.values())[0].T
    assert_same(open_session(net).run(None, {"x": random(2, 32)}), [want], atol=1e-4)


SIDE = 768


@pytest.mark.parametrize(
    ("build", "x", "bytes_a_weight"),
    [
        (lambda: n_bits(SIDE, SIDE), random(1, SIDE), 5 / 8),
        (lambda: tied(SIDE), np.int64([1]), 5 / 8),
        (lambda: dequantized(np.int8, 1, 0, side=SIDE), random(1, SIDE), 1),
        (lambda: cast_weights(np.float16, SIDE), random(1, SIDE), 2),
    ],
)
def test_weights_are_held_once_and_never_as_floats(build, x, bytes_a_weight, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(build())
    msd.InferenceSession(path).run(None, {"x": x})
    tracemalloc.start()
    try:
        session = msd.InferenceSession(path)
        session.run(None, {"x": x})
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.3 * bytes_a_weight * SIDE**2
    assert peak < (bytes_a_weight + 3.5) * SIDE**2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "portable"])
def test_exported_c_passes_its_self_test(target, tmp_path):
    _, weights, scales, _ = in_bytes(4, 96, 40, 32)
    sizes = {"K": 96, "N": 40, "block_size": 32, "accuracy_level": 4}
    product = node("com.microsoft::MatMulNBits", "x w s", "y", **sizes)
    net = model([product], {"x": random(7, 96)}, {"w": weights, "s": scales})
    msd.export_c(net, tmp_path, name="net", target=target)
    run_selftest(tmp_path, flags=[*WARNINGS, *SANITIZED])
