"""Integer convolutions and matrix products are exact on every ISA level."""

import numpy as np
import pytest

from ms_dispatch import errors, operators
from tests.support.cases import check_op
from tests.support.models import assert_matches_onnxruntime, model, node, open_session
from tests.support.quantized import BYTES, codes

CONV, MATMUL = "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"
WEIGHTS = (1, 2, 3, 4, 5, 6)


@pytest.mark.parametrize("constants", [(), WEIGHTS])
@pytest.mark.parametrize("b_type", BYTES)
@pytest.mark.parametrize("a_type", BYTES)
def test_matmul_takes_each_pair_of_types(a_type, b_type, constants):
    a, b = codes(11, 37, dtype=a_type), codes(37, 35, dtype=b_type)
    zeros = codes(dtype=a_type), codes(35, dtype=b_type)
    want = check_op("MatMulInteger", a, b, *zeros, constants=constants)
    np.testing.assert_array_equal(want, (a.astype(int) - zeros[0]) @ (b.astype(int) - zeros[1]))
    check_op("MatMulInteger", a, b, constants=constants)


@pytest.mark.parametrize("weight", [-128, -65, -64, 64, 65, 127])
def test_extreme_products_do_not_saturate(weight):
    a, b = np.full((9, 300), 255, np.uint8), np.full((300, 33), weight, np.int8)
    assert (check_op("MatMulInteger", a, b, constants=(1,)) == 300 * 255 * weight).all()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((3,), (3,)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5,)),
        ((2, 1, 4, 6), (3, 6, 17)),
        ((4, 0), (0, 3)),
        ((0, 4), (4, 3)),
        ((1, 700), (700, 650)),
        ((150, 1000), (1000, 20)),
    ],
)
@pytest.mark.parametrize("constants", [(), (1,)])
def test_matmul_shapes(a, b, constants):
    check_op("MatMulInteger", codes(*a), codes(*b) // 2, np.int8(-3), constants=constants)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2, 3, 20]))
    channels, filters = (1, 1) if groups > 2 else rng.integers(1, 36, 2)
    x_type, w_type, y_type = rng.choice(BYTES, 3)
    x = codes(rng.integers(1, 3), groups * channels, *rng.integers(7, 14, rank), dtype=x_type)
    w = codes(groups * filters, channels, *rng.integers(1, 4, rank), dtype=w_type)
    window = {
        "group": groups,
        "strides": tuple(rng.integers(1, 4, rank).tolist()),
        "dilations": tuple(rng.integers(1, 3, rank).tolist()),
        "pads": tuple(rng.integers(0, 4, 2 * rank).tolist()),
    }
    zeros = codes(dtype=x_type, seed=seed), codes(len(w), dtype=w_type) if seed % 2 else None
    scale = rng.uniform(1e-4, 1e-3, len(w)).astype(np.float32)
    bias, constants = codes(len(w)).astype(np.int32) * 99, WEIGHTS if seed % 4 else ()
    for finish, bounds in [
        ((), {}),
        ((scale, bias * scale.astype(np.float32)), {"low": -1.0}),
        ((scale, bias, codes(dtype=y_type)), {"high": 100.0}),
    ]:
        finish = [x.astype(np.float32) if x.dtype == np.float64 else x for x in finish]
        check_op(CONV, x, w, *zeros, *finish, constants=constants, **window, **bounds)


@pytest.mark.parametrize("groups", [1, 24])
def test_images_of_several_bands(groups):
    x, w = codes(1, 24, 70, 66), codes(24, 24 // groups, 3, 3)
    check_op(CONV, x, w, np.int8(9), constants=(1,), group=groups, pads=(1, 1, 1, 1))


def test_a_depthwise_window_too_large_for_float32_stays_exact():
    x, w = np.full((1, 2, 23, 23), 255, np.uint8), np.full((2, 1, 23, 23), 255, np.uint8)
    assert (check_op(CONV, x, w, constants=(1,), group=2) == 529 * 255**2).all()


@pytest.mark.parametrize("are_fed", [False, True])
def test_qlinear_ops_match_onnxruntime(are_fed):
    parameters = {
        "xs": np.float32(0.02),
        "xz": np.uint8(120),
        "w": codes(6, 4, 3, 3, dtype=np.uint8),
        "ws": np.linspace(0.001, 0.003, 6, dtype=np.float32),
        "wz": np.full(6, 125, np.uint8),
        "ys": np.float32(0.03),
        "yz": np.uint8(100),
        "b": codes(6).astype(np.int32) * 30,
        "m": codes(5, 7, dtype=np.uint8),
    }
    nodes = [
        node("QLinearConv", "x xs xz w ws wz ys yz b", "c", pads=[1, 1, 1, 1]),
        node("MaxPool", "c", "p", kernel_shape=[2, 2]),
        node("QLinearMatMul", "p ys yz m xs xz ys yz", "y"),
    ]
    feeds = {"x": codes(2, 4, 5, 6, dtype=np.uint8)}
    if are_fed:
        feeds, parameters = feeds | {k: np.asarray(v) for k, v in parameters.items()}, {}
    session = assert_matches_onnxruntime(model(nodes, feeds, parameters, "c y"), feeds)
    assert all(task.place.target == "cpu" for task in session.explain().tasks)


def test_a_zero_point_for_each_row():
    a, b, zeros = codes(3, 4), codes(4, 3), codes(3)
    got = operators.load("MatMulInteger")(a, b, zeros)
    np.testing.assert_array_equal(got, (a.astype(int) - zeros[:, None]) @ b)


@pytest.mark.parametrize(
    ("op", "feeds", "message"),
    [
        ("MatMulInteger", [codes(2, 3), codes(4, 2)], "do not multiply"),
        ("MatMulInteger", [codes(2, 3), codes(3, 2), codes(dtype=np.uint8)], "zero point of uint8"),
        ("ConvInteger", [codes(1, 1, 3), codes(2, 1, 1), codes(), codes(3)], "one a filter"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(op, feeds, message):
    feeds = {f"x{at}": x for at, x in enumerate(feeds)}
    with pytest.raises(errors.Error, match=message):
        open_session(model([node(op, list(feeds), "y")], feeds)).run(None, feeds)
