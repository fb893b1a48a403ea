"""The kernels that multiply in bfloat16 pieces: products, convolutions and attention."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.lowering.bfloat import allowing
from ms_dispatch.lowering.epilogue import Activation, Epilogue
from tests.support.cases import check_op
from tests.support.models import random

pytestmark = pytest.mark.usefixtures("amx")
GELU = Epilogue(Activation.GELU)
SPECIALS = (
    np.inf,
    -np.inf,
    np.nan,
    np.finfo(np.float32).max,
    np.uint32(0x7FFFFFFF).view(np.float32),
)


def coarse(*shape, seed=0):
    """Numbers that one piece holds exactly."""
    return np.round(random(*shape, seed=seed) * 16) / np.float32(32)


def check_both(key, stem, *inputs, **arguments):
    """One piece is exact on coarse inputs, and two are nearly so on any."""
    with allowing("medium"):
        rounded = [x if x is None else np.round(x * 16) / np.float32(32) for x in inputs]
        check_op(key, *rounded, runs=f"{stem}_bfloat16", atol=1e-5, **arguments)
    with allowing("high"):
        check_op(key, *inputs, runs=f"{stem}_split_bfloat16", atol=1e-3, **arguments)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 9)),
        ((17, 33), (33, 47)),
        ((48, 64), (64, 64)),
        ((2, 3, 11, 70), (3, 70, 17)),
        ((530, 40), (40, 270)),
        ((37,), (2, 37, 5)),
    ],
)
def test_products(a, b, constants):
    check_both("MatMul", "matmul", random(*a), random(*b, seed=1), constants=constants)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize("epilogue", [GELU, Epilogue(Activation.CLIP, 0, 6)])
def test_transposed_weights_with_an_epilogue(epilogue, constants):
    inputs = random(70, 200), random(300, 200), random(300), random(300), random(70, 300)
    arguments = {"constants": constants, "transB": 1, "epilogue": epilogue}
    check_both("ms_dispatch::FusedGemm", "matmul", *inputs, **arguments)


@pytest.mark.parametrize("depth", [0, 6300])
def test_the_shallowest_and_a_deep_product(depth):
    with allowing("medium"):
        inputs = coarse(70, depth), coarse(depth, 33, seed=1), coarse(33)
        check_op("Gemm", *inputs, constants=(1,), runs="matmul_bfloat16", beta=2.0)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 40, 9, 7), (35, 40, 3, 3), {"pads": (1, 1, 1, 1)}),
        ((1, 3, 21, 19), (20, 3, 7, 7), {"pads": (3, 3, 3, 3), "strides": (2, 2)}),
        ((1, 16, 12, 11), (9, 16, 2, 3), {"dilations": (3, 2), "pads": (0, 2, 1, 0)}),
        ((1, 33, 14, 15), (8, 33, 3, 4), {"strides": (2, 4), "dilations": (3, 2)}),
        ((1, 33, 9, 9), (8, 33, 1, 1), {"strides": (2, 3)}),
        ((3, 50, 5, 4), (70, 50, 1, 1), {}),
        ((1, 20, 1100), (8, 20, 5), {"pads": (4, 0)}),
        ((1, 17, 9, 300), (8, 17, 3, 3), {}),
        ((1, 64, 6, 6), (200, 64, 3, 3), {"pads": (1, 1, 1, 1)}),
        ((1, 18, 4, 5, 6), (7, 18, 2, 3, 2), {}),
        ((0, 18, 4, 5), (7, 18, 2, 3), {}),
    ],
)
def test_convolutions(x, w, attributes):
    inputs = random(*x), random(*w, seed=1), random(w[0])
    check_both("Conv", "conv", *inputs, constants=(1,), **attributes)


def test_a_convolution_with_an_epilogue():
    inputs = random(2, 24, 20, 19), random(40, 24, 3, 3), random(40), random(40)
    residual, arguments = random(2, 40, 18, 17), {"constants": (1,), "epilogue": GELU}
    check_both("ms_dispatch::FusedConv", "conv", *inputs, residual, **arguments)


@pytest.mark.parametrize(("height", "window"), [(6, (4, 3)), (6, (2, 2)), (1, (1, 3))])
def test_a_transposed_convolution(height, window):
    inputs = random(1, 20, height, 7), random(20, 9, *window)
    check_both("ConvTranspose", "conv_transpose", *inputs, constants=(1,), strides=(2, 2))


def check_attention(key, stem, *inputs, **attributes):
    with allowing("high"):
        check_op(key, *inputs, runs=f"{stem}_split_bfloat16", atol=3e-5, **attributes)
    with allowing("medium"):
        check_op(key, *inputs, runs=f"{stem}_bfloat16", atol=2e-2, **attributes)


@pytest.mark.parametrize(
    "attributes", [{}, {"is_causal": 1}, {"is_causal": 1, "left_window_size": 9}]
)
@pytest.mark.parametrize("queries", [5, 77])
def test_attention(queries, attributes):
    q, k, v = random(2, 4, queries, 40), random(2, 2, 90, 40, seed=1), random(2, 2, 90, 21)
    check_attention("Attention", "attention", q, k, v, random(queries, 90) > -1, **attributes)


def test_attention_on_transposed_keys():
    q, k, v = random(3, 49, 32), random(3, 32, 49, seed=1), random(3, 49, 32, seed=2)
    check_attention("ms_dispatch::FusedAttention", "fused_attention", q, k, v, scale=0.17)


def test_attention_in_windows_and_on_given_scores():
    q, k, v = random(4, 2, 49, 32), random(4, 2, 32, 49, seed=1), random(4, 2, 49, 32, seed=2)
    mask = np.where(random(2, 1, 49, 49) > -1, np.float32(0), np.float32(-100))
    check_attention(
        "ms_dispatch::WindowedAttention", "windowed_attention", q, k, v, mask, scale=0.17
    )
    check_attention("ms_dispatch::SoftmaxProduct", "softmax_product", random(4, 2, 30, 49), v)


def test_attention_on_a_cache():
    q, new, past = random(2, 4, 35, 16), random(2, 2, 35, 16, seed=1), random(2, 2, 50, 16)
    inputs = q, past, -past, new, new / 2, np.array([85, 40])
    check_attention("ms_dispatch::CachedAttention", "cached_attention", *inputs, scale=0.25)


def test_attention_on_rows_of_many_lengths():
    q, k, v = (random(1, 2, 61, 24, seed=seed) for seed in range(3))
    spans, width = np.array([[0, 40, 0], [2, 3, 40], [1, 18, 43]]), np.array([40])
    inputs = q, k, v, spans, width
    check_attention("ms_dispatch::RaggedAttention", "ragged_attention", *inputs, scale=0.2)


@pytest.mark.parametrize("special", SPECIALS)
@pytest.mark.parametrize("spoilt", [0, 1])
def test_what_pieces_cannot_hold_gives_what_float32_gives(spoilt, special):
    cases = {
        "MatMul": ("matmul", [(40, 50), (50, 40)], [(), (1,)]),
        "Conv": ("conv", [(1, 20, 9, 8), (33, 20, 3, 3)], [(1,)]),
    }
    for key, (stem, shapes, constant_inputs) in cases.items():
        inputs = [coarse(*shape, seed=at) / 4 for at, shape in enumerate(shapes)]
        inputs[spoilt].flat[77] = special
        for constants in constant_inputs:
            with allowing("medium"):
                check_op(key, *inputs, constants=constants, runs=f"{stem}_bfloat16", threads=(1,))


def test_a_key_of_minus_infinity_is_only_hidden():
    q, k, v = np.abs(random(1, 1, 20, 32)) + 0.1, random(1, 1, 40, 32), random(1, 1, 40, 32)
    k[0, 0, 7, 3] = -np.inf
    check_attention("Attention", "attention", q, k, v)


@pytest.mark.parametrize(
    ("layout", "error"), [("bfloat16_tiles", 2**-8), ("split_bfloat16_tiles", 2**-17)]
)
def test_the_layouts_round_to_nearest(layout, error):
    x = random(2, 45, 170)
    x[0, 0, :3] = np.inf, -np.inf, np.nan
    back = np.asarray(msd.storage.pack(x, layout))
    np.testing.assert_allclose(back, x, rtol=error)
    assert not np.array_equal(back, x, equal_nan=True)
