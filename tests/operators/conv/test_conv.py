"""Conv: the native kernels against the reference, and the reference against onnxruntime."""

import ctypes
import math
import mmap
from dataclasses import replace

import numpy as np
import pytest

from ms_dispatch import native, operators, runtime
from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Constant
from ms_dispatch.lowering.epilogue import RELU, Activation, Epilogue
from tests.support.cases import check_op, native_kernels
from tests.support.convolutions import reasons_for
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)

TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}
HARD_SWISH = Epilogue(Activation.HARD_SWISH, 1 / 6, 0.5, gain=1.5, offset=-0.25)


def filters(*shape):
    """Weights that keep the outputs near 1 in size, so that one tolerance suits every case."""
    return random(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))


PADDED = {"pads": [1, 1, 1, 1]}
CASES = {
    "pointwise": ((2, 19, 5, 7), (37, 19, 1, 1), {}),
    "pointwise, strided": ((2, 40, 7, 9), (70, 40, 1, 1), {"strides": [2, 2]}),
    "pointwise, padded": ((1, 40, 3, 4), (20, 40, 1, 1), {"pads": [1, 0, 2, 3]}),
    "first layer": ((2, 3, 33, 41), (24, 3, 3, 3), {"strides": [2, 2], **PADDED}),
    "first layer, wide": ((1, 3, 9, 1100), (8, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "one channel": ((3, 1, 28, 28), (8, 1, 5, 5), {"auto_pad": "SAME_UPPER"}),
    "few channels": ((2, 7, 10, 11), (17, 7, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [1, 3]}),
    "few channels, wide": ((1, 12, 9, 300), (24, 12, 2, 2), {"auto_pad": "SAME_UPPER"}),
    "in place, strided": ((2, 33, 9, 10), (81, 33, 3, 3), {"strides": [2, 1], **PADDED}),
    "several blocks of taps": ((1, 300, 5, 5), (130, 300, 3, 3), PADDED),
    "many taps": ((1, 32, 9, 9), (20, 32, 7, 7), {"pads": [3, 2, 1, 4]}),
    "dilated": ((1, 20, 12, 13), (18, 20, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    "mostly padding": ((1, 32, 1, 2), (16, 32, 3, 3), {"pads": [5, 4, 3, 6]}),
    "many small images": ((70, 32, 2, 2), (48, 32, 3, 3), {"strides": [2, 2], **PADDED}),
    "groups": ((2, 24, 4, 5), (40, 6, 3, 3), {"group": 4, "pads": [0, 1, 2, 0]}),
    "groups of 2": ((2, 6, 5, 90), (6, 2, 2, 3), {"group": 3, "dilations": [1, 2], **PADDED}),
    "groups of 4": ((1, 44, 13, 23), (44, 4, 3, 3), {"group": 11, "strides": [2, 2], **PADDED}),
    "groups of 8": ((1, 40, 30, 31), (40, 8, 3, 3), {"group": 5, **PADDED}),
    "a long filter for each channel": ((2, 2, 700), (2, 1, 101), {"group": 2, "pads": [50, 50]}),
    "wide groups": ((1, 8, 6, 6), (140, 4, 3, 2), {"group": 2}),
    "few filters": ((2, 50, 9, 11), (3, 50, 3, 3), PADDED),
    "few filters, groups": ((1, 80, 6, 7), (4, 40, 3, 3), {"group": 2, **PADDED}),
    "one column": ((2, 32, 40, 1), (24, 32, 4, 1), {"pads": [1, 0, 2, 0]}),
    "whole rows": ((2, 1, 20, 30), (20, 1, 3, 30), {}),
    "multiplier": ((2, 5, 6, 9), (15, 1, 3, 3), {"group": 5, **PADDED}),
    "large multiplier": ((1, 2, 6, 9), (40, 1, 3, 3), {"group": 2, **PADDED}),
    "depthwise, dilated": ((1, 21, 9, 30), (21, 1, 3, 3), {"group": 21, "dilations": [2, 2]}),
    "depthwise, tall": ((2, 20, 25, 5), (20, 1, 3, 2), {"group": 20, "pads": [1, 0, 2, 1]}),
    "large filters and images": ((3, 100, 20, 21), (120, 100, 3, 3), {"strides": [2, 2], **PADDED}),
    "depthwise, low": ((1, 100, 3, 99), (100, 1, 3, 3), {"group": 100, **PADDED}),
    "depthwise, long": ((1, 16, 700), (16, 1, 31), {"group": 16, "pads": [15, 15]}),
    "signal": ((2, 129, 4), (128, 129, 3), {"pads": [1, 1]}),
    "signal, one output": ((1, 64, 1), (128, 64, 3), {"pads": [1, 1]}),
    "filter bank": ((2, 1, 3000), (130, 1, 1024), {"strides": [256], "pads": [512, 512]}),
    "one long filter": ((1, 1, 900), (1, 1, 101), {"pads": [50, 50]}),
    "volume": ((2, 4, 5, 6, 7), (6, 2, 2, 3, 3), {"group": 2, "pads": [1, 0, 1, 0, 1, 2]}),
    "volume, strided": (
        (2, 3, 9, 8, 7),
        (20, 3, 3, 2, 3),
        {"strides": [2, 1, 2], "dilations": [2, 1, 1]},
    ),
    "volume, depthwise": ((1, 19, 4, 5, 6), (19, 1, 3, 3, 3), {"group": 19, "pads": [1] * 6}),
    "winograd, volume": ((1, 32, 3, 12, 12), (32, 32, 3, 3, 3), {"pads": [1] * 6}),
    "winograd 4x4": ((1, 40, 26, 31), (72, 40, 3, 3), PADDED),
    "winograd, few channels": ((1, 16, 36, 36), (27, 16, 3, 3), PADDED),
    "few filters, stride": ((2, 6, 21, 50), (5, 6, 3, 4), {"strides": [3, 2], "dilations": [2, 1]}),
    "few filters, long signal": ((1, 2, 2500), (8, 2, 9), {"pads": [4, 4]}),
    "large image": ((1, 20, 90, 70), (10, 20, 2, 2), {"pads": [0, 0, 1, 1]}),
    "large depthwise": ((1, 70, 60, 50), (70, 1, 5, 5), {"group": 70, "pads": [2] * 4}),
    "wide image": ((1, 8, 9, 150), (16, 8, 3, 5), {"strides": [1, 2], "pads": [1, 3, 1, 4]}),
    "wide image, one filter": ((2, 5, 9, 700), (1, 5, 3, 5), {"pads": [1, 2, 0, 3]}),
    "wide image, sparse": ((1, 8, 9, 90), (3, 8, 3, 3), {"dilations": [3, 3], "pads": [3] * 4}),
    "a vector and a half": ((1, 15, 17, 19), (24, 15, 1, 3), {"strides": [1, 2], **PADDED}),
    "winograd, 2x2 filters": ((1, 48, 23, 41), (24, 48, 2, 2), {"pads": [0, 0, 1, 1]}),
    "winograd 2x2": ((1, 200, 13, 13), (136, 200, 3, 3), PADDED),
    "winograd, batch": ((9, 48, 12, 11), (45, 48, 3, 3), {"pads": [0, 2, 2, 0]}),
    "winograd 3 taps": ((2, 150, 301), (130, 150, 3), {"pads": [1, 1]}),
    "winograd 5 taps": ((1, 70, 203, 1), (90, 70, 5, 1), {}),
    "winograd, dilated": ((1, 64, 37, 41), (48, 64, 3, 3), {"dilations": [2, 3], "pads": [2] * 4}),
    "winograd 11 taps": ((2, 101, 400), (96, 101, 11), {"dilations": [5], "pads": [25, 25]}),
    "winograd 7 taps": ((1, 180, 301), (190, 180, 7), {"pads": [3, 3]}),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(name):
    x_shape, w_shape, attributes = CASES[name]
    x, w, b = random(*x_shape), filters(*w_shape), random(w_shape[0])
    y = check_op("Conv", x, w, b, constants=(1, 2), **TOLERANCE, **attributes)
    finishers = random(len(w), seed=1), b, random(*y.shape)
    check_op(
        "ms_dispatch::FusedConv",
        *(x, w, *finishers),
        constants=(1, 2, 3),
        epilogue=RELU if len(name) % 2 else HARD_SWISH,
        rtol=2e-4,
        atol=1e-4,
        **attributes,
    )
    net = model([node("Conv", "x w b", "y", **attributes)], {"x": x}, {"w": w, "b": b})
    assert_same([y], run_onnxruntime(net, {"x": x}), **TOLERANCE)


@pytest.mark.parametrize(
    "name", ["first layer", "groups", "few filters", "multiplier", "pointwise"]
)
def test_filters_may_be_fed(name):
    x_shape, w_shape, attributes = CASES[name]
    check_op("Conv", random(*x_shape), filters(*w_shape), **TOLERANCE, **attributes)


@pytest.mark.parametrize("name", CASES)
def test_a_plan_runs_on_the_kernels_of_any_level(name):
    """Exported C is planned for the best level of one machine, and compiled for any other."""
    x_shape, w_shape, attributes = CASES[name]
    x, w = random(*x_shape), filters(*w_shape)
    kernels = {each.level: each for each in native_kernels("Conv", (x, w), attributes, (1,))}
    plan = kernels[native.levels()[-1]].runner.plan([True, Constant(w)], attributes, [x])
    want = runtime.Function(lambda _: plan)(x)
    for level in native.levels()[:-1]:
        tasks = [
            replace(task, action=replace(task.action, kernel=kernel))
            for task in plan.program.tasks
            for kernel in [native.builtin_kernel(task.action.name, level)]
        ]
        moved = plan._replace(program=replace(plan.program, tasks=tasks))
        got = runtime.Function(lambda _, moved=moved: moved, guard_bytes=True)(x)
        assert_same(got, want, **TOLERANCE)


@pytest.mark.parametrize("name", ["groups of 2", "groups of 4", "groups of 8"])
def test_small_groups_share_a_vector(name):
    x_shape, w_shape, attributes = CASES[name]
    x, w = random(*x_shape), filters(*w_shape)
    check_op("Conv", x, w, runs="conv_grouped", **TOLERANCE, **attributes)


def test_explain_tells_packing_from_convolving():
    feed = {"x": random(1, 4, 5, 5), "w": filters(32, 4, 3, 3)}
    session = open_session(model([node("Conv", "x w", "y")], feed))
    session.run(None, feed)
    packing = [task for task in session.explain().tasks if task.reason.startswith("packs an input")]
    assert packing and all("conv" not in task.kernel for task in packing)


@pytest.mark.parametrize("name", CASES)
def test_winograd_is_used_where_it_wins(name):
    x_shape, w_shape, attributes = CASES[name]
    reasons = reasons_for(random(*x_shape), filters(*w_shape), **attributes)
    assert ("Winograd" in reasons) == name.startswith("winograd")


@pytest.mark.parametrize("inputs", [1, 3, 8, 21])
@pytest.mark.parametrize("outputs", [1, 2, 3, 4, 6, 8, 12])
def test_few_filters(outputs, inputs):
    x, w = random(1, inputs, 11, 47), filters(outputs, inputs, 2, 3)
    x[0, -1, 5, 20] = np.inf
    finishers = random(outputs), random(outputs, seed=1), random(1, outputs, 12, 47)
    check_op("ms_dispatch::FusedConv", x, w, *finishers, epilogue=RELU, **TOLERANCE, **PADDED)


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("size", [2, 3, 5, 7])
@pytest.mark.parametrize("channels", [3, 16, 41])
def test_depthwise(channels, size, stride):
    x, w = random(2, channels, 11, 39), filters(channels, 1, size, size)
    window = {
        "group": channels,
        "pads": [size // 2, size // 2, 1, size - 1],
        "strides": [stride] * 2,
    }
    y = operators.load("Conv")(x, w, **window)
    finishers = random(channels), random(channels, seed=1), random(*y.shape)
    epilogue = RELU if stride == 1 else HARD_SWISH
    inputs = (x, w, *finishers)
    check_op(
        "ms_dispatch::FusedConv", *inputs, constants=(1,), epilogue=epilogue, **TOLERANCE, **window
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 0, 1, 1], [2, 1, 0, 0], [0, 0, 0, 0]])
@pytest.mark.parametrize("shape", [(2, 41, 5, 3), (1, 8, 4, 8), (1, 100, 30, 37)])
def test_depthwise_3x3_without_a_residual(shape, pads, stride):
    channels = shape[1]
    inputs = random(*shape), filters(channels, 1, 3, 3), random(channels), random(channels, seed=1)
    window = {"group": channels, "pads": pads, "strides": [stride] * 2}
    epilogue = RELU if any(pads) else HARD_SWISH
    check_op("ms_dispatch::FusedConv", *inputs, epilogue=epilogue, **TOLERANCE, **window)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_a_depthwise_layer_beyond_the_cache(size, stride):
    feed, w = {"x": random(1, 41, 190, 195)}, filters(41, 1, size, size)
    window = {"group": 41, "strides": [stride] * 2, **PADDED}
    layer = model([node("Conv", "x w", "y", **window)], feed, {"w": w})
    assert_matches_onnxruntime(layer, feed, **TOLERANCE)


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (33, 1), (20, 20)])
def test_one_session_serves_every_width(channels, group):
    w = filters(20, channels // group, 3, 3)
    inputs = {"x": (np.float32, ["n", channels, "h", "w"])}
    net = model([node("Conv", "x w", "y", group=group, **PADDED)], inputs, {"w": w})
    feeds = [{"x": random(1 + width % 2, channels, 15, width)} for width in range(35, 0, -1)]
    assert_matches_onnxruntime(net, *feeds, **TOLERANCE)


@pytest.mark.parametrize("seed", range(60))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    rank, group = rng.integers(1, 3), int(rng.choice([1, 1, 2, 5]))
    kernel, dilations = rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    sizes = (kernel - 1) * dilations + rng.integers(1, 20, rank)
    inputs, outputs = rng.choice([1, 2, 3, 9, 16, 35], 2)
    check_op(
        "Conv",
        random(rng.integers(1, 4), group * inputs, *sizes),
        filters(group * outputs, inputs, *kernel),
        constants=(1,),
        group=group,
        dilations=dilations.tolist(),
        strides=rng.integers(1, 4, rank).tolist(),
        pads=rng.integers(0, 4, 2 * rank).tolist(),
        **TOLERANCE,
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_wide_images(seed):
    """These are cut into several boxes, some of which stage only their sides."""
    rng = np.random.default_rng(seed)
    kernel, dilations = rng.integers(1, 6, 2), rng.choice([1, 1, 2], 2)
    height, width = (kernel - 1) * dilations + rng.integers((1, 40), (14, 600))
    group, inputs, outputs = rng.choice([1, 1, 1, 3]), *rng.choice([1, 2, 3, 8, 12, 16, 24], 2)
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node(
            "Conv",
            "t w",
            "y",
            group=int(group),
            dilations=dilations.tolist(),
            strides=rng.choice([1, 1, 2, 3], 2).tolist(),
            pads=rng.integers(0, 7, 4).tolist(),
        ),
    ]
    feed = {"x": random(rng.integers(1, 3), height, width, group * inputs)}
    net = model(nodes, feed, {"w": filters(group * outputs, inputs, *kernel)})
    got = open_session(net, threads=1 + seed % 3).run(None, feed)
    assert_same(got, run_onnxruntime(net, feed), **TOLERANCE)


@pytest.mark.parametrize("strides", [[1, 1], [2, 2]])
def test_a_first_layer_reads_interleaved_colours(strides):
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t w", "y", strides=strides, **PADDED),
    ]
    net = model(nodes, {"x": (np.float32, [1, "h", "w", 3])}, {"w": filters(7, 3, 3, 3)})
    assert_matches_onnxruntime(net, *({"x": random(1, 5, width, 3)} for width in range(1, 70, 3)))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name", ["winograd 4x4", "winograd 5 taps", "first layer", "multiplier", "few filters"]
)
def test_a_special_value_reaches_only_its_own_windows(name, special):
    x_shape, w_shape, attributes = CASES[name]
    x = random(*x_shape)
    x[0, 1, 4, 0] = special
    y = check_op("Conv", x, filters(*w_shape), constants=(1,), **TOLERANCE, **attributes)
    assert 0 < np.count_nonzero(~np.isfinite(y)) <= len(y[0]) * math.prod(w_shape[2:])


def between_unreadable_pages(array):
    """Two copies of `array`: one that starts right after such a page, and one that ends at one."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (memory, memory[-mmap.PAGESIZE :]):
        address, size = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    for start in (mmap.PAGESIZE, mmap.PAGESIZE + room - array.nbytes):
        copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        yield copy


@pytest.mark.parametrize("name", CASES)
def test_nothing_beyond_a_channels_last_image_is_read(name):
    x_shape, w_shape, attributes = CASES[name]
    x = np.moveaxis(random(*x_shape), 1, -1)
    to_channels_first = node("Transpose", "x", "t", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
    nodes = [to_channels_first, node("Conv", "t w", "y", **attributes)]
    session = open_session(model(nodes, {"x": x}, {"w": filters(*w_shape)}))
    want = session.run(None, {"x": x})
    for fenced in between_unreadable_pages(x):
        assert_same(session.run(None, {"x": fenced}), want, rtol=0, atol=0)


def test_an_empty_batch():
    assert check_op("Conv", random(0, 8, 5, 5), filters(4, 8, 3, 3)).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_LOWER"])
def test_one_session_serves_every_depth(auto_pad):
    layer = node("Conv", "x w", "y", auto_pad=auto_pad, strides=[2, 1, 1])
    net = model([layer], {"x": (np.float32, ["n", 4, "d", 5, 6])}, {"w": filters(6, 4, 3, 2, 2)})
    feeds = [{"x": random(1 + depth % 2, 4, depth, 5, 6)} for depth in (8, 3, 4, 7)]
    assert_matches_onnxruntime(net, *feeds, **TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "size", "window"),
    [
        ((2, 9, 7, 10), 3, PADDED),
        ((1, 16, 37, 150), 3, {"strides": [2, 2], "pads": [0, 0, 1, 1]}),
        ((1, 5, 41, 130), 5, {"pads": [2] * 4}),
        ((1, 3, 30, 200), 2, {"strides": [3, 1], "pads": [9, 0, 9, 1]}),
        ((1, 4, 25, 160), 3, {"dilations": [2, 2], "auto_pad": "VALID"}),
    ],
)
def test_an_expanded_depthwise_layer(shape, size, window):
    channels = 83
    depthwise = filters(channels, 1, size, size), random(channels), random(channels, seed=1)
    expansion = (
        filters(channels, shape[1], 1, 1),
        random(channels, seed=2),
        random(channels, seed=3),
    )
    check_op(
        "ms_dispatch::ExpandedDepthwise",
        *(random(*shape), *depthwise, *expansion),
        expansion_epilogue=RELU if size == 3 else HARD_SWISH,
        epilogue=HARD_SWISH if size == 3 else RELU,
        rtol=2e-4,
        atol=1e-4,
        **window,
    )


@pytest.mark.parametrize(
    ("side", "first", "outputs", "joins"),
    [
        (64, {}, ["y"], True),
        (16, {}, ["y"], False),
        (64, {}, ["y", "r"], False),
        (64, PADDED, ["y"], False),
        (128, {"strides": [2, 2]}, ["y"], False),
    ],
)
def test_a_large_expansion_joins_its_depthwise_layer(side, first, outputs, joins):
    nodes = [
        node("Conv", "x e b", "c", **first),
        node("Relu", "c", "r"),
        node("Conv", "r w", "y", group=48, **PADDED),
    ]
    feed = {"x": random(1, 8, side, side)}
    weights = {"e": filters(48, 8, 1, 1), "b": random(48), "w": filters(48, 1, 3, 3)}
    net = model(nodes, feed, weights, outputs=outputs)
    session = open_session(net)
    assert_same(session.run(None, feed), run_onnxruntime(net, feed), **TOLERANCE)
    kernels = [task.kernel for task in session.explain().tasks]
    assert any("expanded_depthwise" in kernel for kernel in kernels) == joins


@pytest.mark.parametrize(
    ("w_shape", "attributes", "message"),
    [
        ((4, 5, 3, 3), {}, "channels"),
        ((4, 2, 3, 3), {"group": 3}, "groups"),
        ((4, 6, 3), {}, "one rank"),
        ((4, 6, 9, 3), {}, "longer than axis 2"),
        ((4, 6, 3, 3), {"kernel_shape": [2, 2]}, "kernel_shape"),
        ((4, 6, 3, 3), {"strides": [0, 1]}, "strides"),
        ((4, 6, 3, 3), {"pads": [1, 1]}, "pads"),
        ((4, 6, 3, 3), {"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_what_does_not_fit_is_refused(w_shape, attributes, message):
    with pytest.raises(ShapeError, match=message):
        operators.load("Conv")(random(1, 6, 8, 8), random(*w_shape), **attributes)
