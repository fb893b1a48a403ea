"""Rewrites keep the model's order of arithmetic where another changes more than rounding."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_exported, side_by_side
from tests.support.fusing import kernels, model_of, open_unfused
from tests.support.models import assert_same, open_session, random

F = np.float32
PIXELS = np.array([0, 1, 2, 3, 6, 7, 10, 30, 41, 82, 127, -30, -1, 5], F)
PRODUCTS = {
    "MatMul": ("MatMul(x, w)", (-1, 1), (1, 1)),
    "Gemm": ("Gemm(x, w)", (-1, 1), (1, 1)),
    "Conv": ("Conv(x, w)", (1, 1, 2, -1), (1, 1, 1, 1)),
    "ConvTranspose": ("ConvTranspose(x, w)", (1, 1, 2, -1), (1, 1, 1, 1)),
    "fed weights": ("MatMul(x, fed)", (-1, 1), (1, 1)),
    "int8": ("MatMul(DequantizeLinear(b, 1.0), DequantizeLinear(v, 1.0))", (-1, 1), (1, 1)),
    "int8 Conv": (
        "Conv(DequantizeLinear(b, 1.0), DequantizeLinear(v, 1.0))",
        (1, 1, 2, -1),
        [1] * 4,
    ),
    "MatMulInteger": ("(Cast(MatMulInteger(b, v), to=1) * 0.5)", (-1, 1), (1, 1)),
}
#: What follows the product `M`.
DELICATE = [
    "Log(1 - Sigmoid(M) + 1e-8)",
    "Log(Tanh(M) + 1 + 1e-6)",
    "Log(M - 1 + 1e-8)",
    "Log(M + minus + 1e-8)",
    "(M + 1.7e9 - 1.7e9) / 3600",
    "M / 3 + 8388608 - 8388608",
    "1 / ((M - 7) * 0.1)",
    "1 / ((M - 7) / 3)",
    "Sqrt(1 - M * 0.1)",
    "Sqrt(1 - Clip(M, 0, 6) / 6)",
    "M * 1e38 * 1e-38",
    "M * 1e-30 * 1e-30 * 1e30 * 1e30",
    "M * 1e-30 / 1e-40",
    "(M + 2) * 3e38",
    "1 / (M * -1 + 0)",
]


def case(product, tail):
    text, shape, filters = PRODUCTS[product]
    x, ones = PIXELS.reshape(shape), np.ones(filters, F)
    feeds = {"x": x, "b": x.astype(np.int8), "minus": -x, "fed": ones}
    constants = {"w": ones, "v": ones.astype(np.int8)}
    return model_of(tail.replace("M", text), feeds, **constants), feeds


def assert_as_written(source, feeds):
    session = open_session(source)
    assert_same(session.run(None, feeds), open_unfused(source).run(None, feeds), 2e-6, 0)
    return session


@pytest.mark.parametrize("tail", DELICATE)
@pytest.mark.parametrize("product", PRODUCTS)
def test_what_follows_an_exact_product(product, tail):
    assert_as_written(*case(product, tail))


@pytest.mark.parametrize("product", ["MatMul", "Conv"])
def test_a_quotient_of_exact_sums_is_no_product_with_a_reciprocal(product):
    assert_as_written(*case(product, "Floor(M / 41)"))


@pytest.mark.parametrize("target", ["portable", "host"])
def test_exported_c_keeps_the_order_too(target, tmp_path):
    pairs = [(product, tail) for product in ("MatMul", "int8") for tail in DELICATE]
    source, feeds = side_by_side({f"p{at}": case(*pair) for at, pair in enumerate(pairs)})
    msd.export_c(source, tmp_path, target=target)
    want = open_unfused(source).run(None, feeds)
    assert_same(run_exported(tmp_path, [feeds], want, flags=["-O0"]), [want], 1e-4, 0)


IMAGE = {"x": random(1, 8, 5, 5), "skip": random(1, 8, 5, 5, seed=1)}
TRAINED = {
    "w": random(8, 8, 1, 1),
    "bias": random(8),
    "gamma": random(8, seed=1),
    "beta": random(8, seed=2),
    "mean": random(8, seed=3),
    "var": random(8, seed=4) ** 2 + 0.1,
    "tiny": np.full(8, 1e-4, F),
    "each": random(8, 1, 1),
    "codes": (random(8, 8, 1, 1) * 30).astype(np.int8),
}
CONV = "Conv(x, w, bias)"
INTEGER_CONV = (
    "Conv(DequantizeLinear(QuantizeLinear(x, 0.03), 0.03), DequantizeLinear(codes, 0.01), bias)"
)


def layers(text, **changes):
    source = model_of(text, IMAGE, **TRAINED | changes)
    session = open_session(source)
    assert_same(session.run(None, IMAGE), open_unfused(source).run(None, IMAGE), 1e-4, 1e-4)
    return [name for name in kernels(session) if name not in ("copy", "quantize")]


@pytest.mark.parametrize(
    "text",
    [
        f"Relu(BatchNormalization({CONV}, gamma, beta, mean, var) + skip)",
        f"Relu(BatchNormalization({CONV}, gamma, beta, mean, tiny))",
        f"HardSwish({CONV} * 1.3 + 0.2) * 0.7 - 0.1",
        f"(Tanh({CONV}) + 1) * 0.5",
        f"1 - Sigmoid({CONV} / 3)",
        f"Relu({CONV} + skip + each)",
        f"Relu(BatchNormalization({INTEGER_CONV}, gamma, beta, mean, var))",
    ],
)
def test_the_usual_chains_after_trained_weights_are_one_task(text):
    assert len(layers(text)) == 1


def test_a_decayed_filter_does_not_part_a_layer_from_its_norm():
    w = TRAINED["w"].copy()
    w[0], w[1] = 0, 2.0**-24
    assert len(layers(f"Relu(BatchNormalization({CONV}, gamma, beta, mean, var))", w=w)) == 1


@pytest.mark.parametrize(
    "text",
    [
        f"Log(1 - Sigmoid({CONV} * 100) + 1e-8)",
        f"Sqrt(1 - Clip({CONV} * 9, 0, 6) / 6)",
        f"Acos(Clip({CONV} * 40, 0, 41) / 41)",
        "Log(Abs(Conv(x * 0, w) + 1 + skip * 0 - 1 + 1e-8))",
        f"{CONV} + 12582912 - 12582912",
        f"{INTEGER_CONV} + 12582912 - 12582912",
        "GroupNormalization(x, gamma, beta, num_groups=2) + big - big",
    ],
)
def test_saturated_and_absorbed_values_after_trained_weights(text):
    assert len(layers(text, big=np.full((8, 1, 1), 12582912, F))) > 1


@pytest.mark.parametrize("text", ["x", "Conv(x, identity)"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batch_norm_takes_off_a_large_mean_first(text, dtype):
    step = np.spacing(dtype(1e6))
    feeds = {"x": (1e6 + step * np.arange(-9, 9)).astype(dtype).reshape(1, 2, 3, 3)}
    vectors = {"gamma": 1.3, "beta": 0.1, "mean": 1e6, "var": 7 * step**2}
    source = model_of(
        f"BatchNormalization({text}, gamma, beta, mean, var, epsilon=0.0)",
        feeds,
        identity=np.eye(2, dtype=dtype)[..., None, None],
        **{name: np.full(2, value, dtype) for name, value in vectors.items()},
    )
    (y,) = open_session(source).run(None, feeds)
    np.testing.assert_allclose(y.ravel(), np.arange(-9, 9) / np.sqrt(7) * 1.3 + 0.1, 1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "x * 0.5 * (Erf(x * 0.70710678) + 1.0000005)",
        "Log(1 - Clip(x + 3, 0, 6) * 0.1666666)",
    ],
)
def test_a_nearly_matching_constant_that_shows_in_the_tails(text):
    feeds = {"x": F([-1e6, -100, 100, 1e6])}
    assert_as_written(model_of(text, feeds), feeds)


def test_a_pad_before_an_infinite_weight_gives_nan():
    w = random(8, 1, 3, 3)
    w[0, 0, 0, 0] = np.inf
    source = model_of("Conv(Pad(x, pads), w, group=8)", IMAGE, w=w, pads=[0, 0, 1, 1] * 2)
    got, want = (each(source).run(None, IMAGE) for each in (open_session, open_unfused))
    assert np.isnan(want).any()
    assert_same(got, want)


def test_integer_sums_and_their_bias_do_not_wrap_around():
    feeds = {"x": F([0]), "b": np.full((1, 30000), 255, np.uint8)}
    product = "MatMul(DequantizeLinear(b, 1.0), DequantizeLinear(v, 1.0))"
    text = f"QuantizeLinear({product} + 1e9, 2e7)"
    assert_as_written(model_of(text, feeds, v=np.full((30000, 1), 255, np.uint8)), feeds)


def test_a_small_bias_breaks_the_ties_of_a_quantized_product():
    assert_as_written(*case("int8", "QuantizeLinear(M + 0.01, 2.0)"))


def test_scales_whose_product_underflows():
    feeds = {"x": F([0]), "b": np.full((1, 4096), 127, np.int8)}
    text = "Gemm(DequantizeLinear(b, 1e-15), DequantizeLinear(v, 1e-15), alpha=1e-15)"
    source = model_of(text, feeds, v=np.full((4096, 1), 127, np.int8))
    (y,) = open_session(source).run(None, feeds)
    np.testing.assert_allclose(y, 4096 * 127**2 * 1e-45, 1e-4)


@pytest.mark.parametrize(
    ("scores", "values"),
    [([0, -85, -95], [0, 1, 1]), ([0, -90, -200], [1, 1e38, 1e38]), ([0, 0, 0], [3e38] * 3)],
)
@pytest.mark.parametrize("queries", [1, 37])
def test_attention_keeps_faint_weights_and_large_values(scores, values, queries):
    feeds = {"x": np.ones((queries, 1), F), "k": F([scores]), "v": F([values] * 5).T.copy()}
    source = model_of("MatMul(Softmax(MatMul(x, k)), v)", feeds)
    assert "fused_attention" in kernels(assert_as_written(source, feeds))


def test_an_extreme_scale_stays_on_its_side_of_attention():
    feeds = {"x": random(4, 3) * F(1e25), "k": random(3, 5) * F(1e15), "v": random(5, 2)}
    assert_as_written(model_of("MatMul(Softmax(MatMul(x * 1e-8, k)), v)", feeds), feeds)
