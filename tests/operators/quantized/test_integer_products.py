"""Integer convolutions and matrix products are exact on every ISA level."""

import numpy as np
import pytest

from ms_dispatch import errors, operators
from ms_dispatch.graph import Constant
from ms_dispatch.operators.quantized._spills import narrowed
from tests.support.cases import check_op, native_kernels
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


@pytest.mark.parametrize("weight", [-128, -65, -64, -33, -32, 32, 33, 64, 65, 127])
@pytest.mark.parametrize("depth", [300, 304])
def test_extreme_products_do_not_saturate(weight, depth):
    a, b = np.full((9, depth), 255, np.uint8), np.full((depth, 33), weight, np.int8)
    assert (check_op("MatMulInteger", a, b, constants=(1,)) == depth * 255 * weight).all()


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


@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (1, 3)])
@pytest.mark.parametrize("channels", [3, 16, 37])
def test_depthwise_3x3_to_bytes(channels, strides):
    x, w, scale = codes(2, channels, 9, 11), codes(channels, 1, 3, 3), np.float32([3e-3])
    inputs = x, w, np.int8(9), None, scale, codes(channels).astype(np.int32), np.uint8(120)
    check_op(CONV, *inputs, constants=WEIGHTS, group=channels, strides=strides, pads=(1, 0, 2, 1))


@pytest.mark.parametrize("kernel", [(3, 3), (1, 2), (4, 4), (5, 5), (7, 9), (9, 9)])
@pytest.mark.parametrize("w_type", BYTES)
def test_depthwise_extremes_do_not_saturate(kernel, w_type):
    """Only the last channels have weights beyond int8 once they are centred."""
    x, w = codes(1, 70, 11, 12, dtype=np.uint8), codes(70, 1, *kernel, dtype=w_type)
    limits = np.iinfo(w_type)
    x[:, :4], w[0:4:2], w[1:4:2] = 255, limits.min, limits.max
    w_zero = np.where(np.arange(70) < 66, limits.min + 128, limits.max).astype(w_type)
    scale, bias = np.float32([3e-3 / w[0].size]), codes(70).astype(np.int32)
    inputs = x, w, np.uint8(3), w_zero, scale, bias, np.int8(-4)
    window = {"group": 70, "pads": (1, 0, 2, 3), "dilations": (1, 1 + (kernel[1] < 5))}
    check_op(CONV, *inputs, constants=WEIGHTS, low=-100.0, **window)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((2, 16, 37, 31), (35, 16, 3, 3)),
        ((1, 300, 3, 3), (150, 300, 3, 3)),
        ((1, 40, 9, 7), (40, 1, 3, 3)),
        ((2, 6, 50), (38, 3, 3)),
    ],
)
def test_a_residual_is_added_to_the_rounded_result(x, w, dtype):
    scale, residual = np.float32([4e-4]), codes(x[0], w[0], *x[2:], dtype=dtype, seed=1)
    inputs = codes(*x), codes(*w), np.int8(9), None, scale, None, dtype(70), residual
    window = {"group": x[1] // w[1], "pads": (1, 1) * (len(x) - 2)}
    added = {"residual_zero": 11, "scales": (0.6, -0.3), "sum_zero": 30, "sum_low": 10.0}
    check_op(CONV + "Add", *inputs, constants=WEIGHTS, high=120.0, **window, **added)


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


def kernel_calls(key, *inputs, **attributes):
    """The product's task on each level without exact byte products. Only `x` is fed."""
    slots = [True, *(x is not None and Constant(x) for x in inputs[1:])]
    kernels = native_kernels(key, inputs, attributes, range(1, len(inputs)))
    return [
        next(
            task
            for task in kernel.runner.plan(slots, attributes, inputs[:1]).program.tasks
            if task.macs
        )
        for kernel in kernels
        if kernel.requirements in ("baseline", "avx2", "avx512")
    ]


@pytest.mark.parametrize("seed", range(12))
def test_winograd_is_exact(seed):
    rng = np.random.default_rng(seed)
    channels, filters = rng.integers(16, 50), rng.choice([1, 16, 23, 40, 70])
    x_type, w_type = rng.choice(BYTES, 2)
    x = codes(rng.integers(1, 3), channels, *rng.integers(6, 21, 2), dtype=x_type)
    w = codes(filters, channels, 3, 3, dtype=w_type)
    zeros = codes(dtype=x_type, seed=seed), codes(filters, dtype=w_type) if seed % 2 else None
    scale = rng.uniform(1e-5, 1e-4, filters).astype(np.float32)
    finish = [(), (scale, scale * 99), (scale, codes(filters).astype(np.int32), codes())][seed % 3]
    pads = tuple(rng.integers(0, 4, 4).tolist())
    check_op(CONV, x, w, *zeros, *finish, constants=WEIGHTS, pads=pads)
    for task in kernel_calls(CONV, x, w, *zeros, *finish, pads=pads):
        assert task.action.name == "integer_winograd"


@pytest.mark.parametrize(("channels", "kernel"), [(917, "integer_winograd"), (918, "integer_conv")])
def test_winograd_stops_short_of_overflow(channels, kernel):
    x, w = np.full((1, channels, 6, 6), 255, np.uint8), np.full((2, channels, 3, 3), 255, np.uint8)
    assert (check_op(CONV, x, w, constants=(1,)) == 9 * channels * 255**2).all()
    assert {task.action.name for task in kernel_calls(CONV, x, w)} <= {kernel}


@pytest.mark.parametrize("window", [{"strides": (1, 2)}, {"dilations": (2, 1)}, {"group": 2}])
def test_other_windows_are_convolved_directly(window):
    x, w = codes(1, 32, 12, 12), codes(16, 32 // window.get("group", 1), 3, 3)
    check_op(CONV, x, w, constants=(1,), **window)
    assert {task.action.name for task in kernel_calls(CONV, x, w, **window)} <= {"integer_conv"}


@pytest.mark.parametrize("window", [{}, {"dilations": (1, 2)}, {"group": 2, "strides": (2, 1)}])
@pytest.mark.parametrize("large", [-128, 127])
@pytest.mark.parametrize(("channels", "narrow_quads"), [(19, 1), (24, 2)])
def test_a_few_large_weights_are_spilled_and_stay_exact(channels, narrow_quads, large, window):
    w = codes(170, channels, 2, 3) // 4
    w[::60, 4:7, 1, 1] = w[-1, -2:, -1, -1] = w[0, :8, 0, 0] = large
    x = np.maximum(codes(2, channels * window.get("group", 1), 7, 9, dtype=np.uint8), 200)
    check_op(CONV, x, w, np.uint8(3), constants=(1, 2), **window)
    for task in kernel_calls(CONV, x, w, **window):
        has_spills = len(task.inputs) == 10
        assert has_spills and task.action.params[-1] == narrow_quads


def test_spilled_weights_can_be_rebuilt():
    whole = codes(1, 3, 40, 16, 4) // 4
    whole[0, 1, 6:8] = 127
    panels = Constant(whole.copy())
    assert narrowed(panels, runs=2).tables
    np.testing.assert_array_equal(panels.array, whole)


@pytest.mark.parametrize("spread", [3, 9, 22, 200])
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 250), (np.int8, -9)])
def test_activations_with_a_few_outliers_stay_exact(dtype, zero, spread):
    """Full weights, with activations of each width that is told apart, and some extremes."""
    rng, limits = np.random.default_rng(spread), np.iinfo(dtype)
    a = zero + rng.normal(0, spread, (87, 272)).round()
    a.flat[::151], a.flat[1::302] = limits.max, limits.min
    a = a.clip(limits.min, limits.max).astype(dtype)
    b = rng.choice(np.int8([-128, -128, 127, 127, 5]), (272, 213))
    for b_zero in (None, codes(213, dtype=np.int8)):
        check_op("MatMulInteger", a, b, np.array(zero, dtype), b_zero, constants=(1, 3))


@pytest.mark.parametrize("quads", [1, 2, 4])
@pytest.mark.parametrize("weight", [-128, 127])
def test_activations_at_the_bound_of_a_word_stay_exact(quads, weight):
    a = np.full((40, 64), 128 // quads, np.uint8)
    a[::7, 5] += 1
    check_op("MatMulInteger", a, np.full((64, 64), weight, np.int8), constants=(1,))


@pytest.mark.parametrize("window", [{"strides": (2, 1)}, {"dilations": (1, 2)}, {"group": 2}])
@pytest.mark.parametrize(("zero", "spread"), [(0, 8), (0, 40), (131, 4), (131, 20)])
@pytest.mark.parametrize("weights", ["full", "narrow", "spilled"])
def test_windows_over_outliers_stay_exact(weights, zero, spread, window):
    rng = np.random.default_rng(spread)
    x = zero + rng.laplace(0, spread, (1, 32 * window.get("group", 1), 13, 10))
    x = x.clip(0, 255).astype(np.uint8)
    x.flat[::301] = 255
    w = codes(150, 32, 3, 3) // (1 if weights == "full" else 2)
    w[::70, :2, 1, 1] = -128 if weights == "spilled" else 0
    check_op(CONV, x, w, np.uint8(zero), constants=(1, 2), pads=(1, 2, 0, 1), **window)


def test_outliers_that_overflow_their_list_stay_exact():
    """Each lies under many windows."""
    x = np.zeros((1, 16, 12, 12), np.uint8)
    x[:, :2, ::3, ::2] = 255
    check_op(CONV, x, codes(128, 16, 5, 5), constants=(1,), pads=(2, 2, 2, 2))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_picture_is_read_from_its_planes(channels):
    x, w = codes(2, channels, 9, 70), codes(20, channels, 3, 3)
    check_op(CONV, x, w, np.int8(5), constants=(1,), strides=(2, 2), pads=(1, 1, 1, 1))
    check_op(CONV, x, w[..., :1, :1] // 4, constants=(1,), strides=(2, 3))
    source = model([node("ConvInteger", "x w", "y")], {"x": x}, {"w": w})
    assert open_session(source).explain().tasks[0].kernel.startswith("integer_conv")


@pytest.mark.parametrize("pads", [(0, 0, 0, 0), (1, 0, 0, 2)])
def test_a_strided_pointwise_convolution(pads):
    x, w = codes(2, 24, 9, 8), codes(20, 24, 1, 1)
    check_op(CONV, x, w, np.int8(5), constants=(1,), strides=(2, 3), pads=pads)


@pytest.mark.parametrize("scale", [2e-3, 1e7])
@pytest.mark.parametrize("bounds", [{}, {"low": 3.0, "high": 90.0}, {"low": 90.0, "high": 3.0}])
@pytest.mark.parametrize("dtype", BYTES)
def test_results_keep_within_their_bounds(dtype, bounds, scale):
    inputs = codes(9, 40), codes(40, 70), None, None, np.float32(scale), None, dtype(20)
    check_op(MATMUL, *inputs, constants=(1, 4, 6), **bounds)


@pytest.mark.parametrize("share_of_large", [0, 0.005, 1])
def test_one_row_reads_large_weights_in_streams(share_of_large):
    rng = np.random.default_rng(0)
    b = rng.integers(-30, 30, (602, 741), np.int8)
    b[rng.random(b.shape) < share_of_large] = -128
    a, zero = codes(1, 602, dtype=np.uint8), np.array(7, np.uint8)
    check_op("MatMulInteger", a, b, zero, codes(741, dtype=np.int8), constants=(1, 3))
