"""The pools: the native kernels against the references, and those against onnxruntime."""

import numpy as np
import pytest

from ms_dispatch import InferenceSession, operators
from ms_dispatch.errors import Error, InputError, ShapeError
from tests.support.cases import check_op
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    random,
    run_onnxruntime,
)

WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [4, 4], "strides": [3, 3], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 0, 1]},
    {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [4, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [9, 11]},
    {"kernel_shape": [5], "strides": [3], "pads": [2, 1]},
]
POOLS = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]


def image_for(window, channels=5):
    return random(2, channels, *(9, 11)[: len(window["kernel_shape"])])


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("op", "attributes"), POOLS)
def test_kernels_match_the_reference(op, attributes, window):
    x = image_for(window, channels=21)
    y = check_op(op, x, **attributes, **window)
    net = model([node(op, "x", "y", **attributes, **window)], {"x": x})
    assert_same([y], run_onnxruntime(net, {"x": x}))


@pytest.mark.parametrize("channels", [1, 3, 16, 17, 40, 50, 64, 131])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_every_width_of_channels(op, channels):
    check_op(op, random(1, channels, 40, 33), **WINDOWS[1])


@pytest.mark.parametrize(("dilation", "last_mean"), [(1, 1.0), (2, 0.5)])
def test_only_a_dilated_average_counts_what_overhangs(dilation, last_mean):
    x = np.ones((1, 1, 2 + dilation), np.float32)
    window = {"kernel_shape": [2], "strides": [2], "dilations": [dilation], "ceil_mode": 1}
    assert check_op("AveragePool", x, count_include_pad=1, **window).tolist() == [[[1, last_mean]]]


def test_a_long_signal():
    check_op("AveragePool", random(1, 2, 5000), kernel_shape=[3], pads=[1, 1])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("width", "stride"), [(3, 1), (16, 1), (16, 5), (37, 5)])
def test_few_channels(op, channels, width, stride):
    window = {"kernel_shape": [2, width], "strides": [1, stride], "pads": [1, 2, 0, width - 1]}
    check_op(op, random(2, channels, 3, 1100) - 3, **window)


def test_padding_takes_no_part_in_a_maximum_but_nan_does():
    x = -np.abs(random(1, 4, 6, 6)) - 1
    x[0, 1, 2, 2] = np.nan
    y = check_op("MaxPool", x, **WINDOWS[1])
    assert np.isnan(y).sum() == 1 and np.nanmax(y) < 0


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("window", WINDOWS)
def test_indices_of_maxima(window, storage_order):
    x = image_for(window)
    pool = node("MaxPool", "x", "y i", storage_order=storage_order, **window)
    assert_matches_onnxruntime(model([pool], {"x": x}, outputs="y i"), {"x": x})
    check_op("MaxPool", x, storage_order=storage_order, num_outputs=2, **window)


def test_an_index_is_that_of_the_first_maximum_or_nan():
    x = np.array([[[3, 3, 1, np.nan, np.nan, 5, -np.inf, -np.inf]]], np.float32)
    _, indices = check_op("MaxPool", x, kernel_shape=[3], strides=[2], pads=[0, 2], num_outputs=2)
    assert indices.tolist() == [[[0, 3, 4, 6]]]


@pytest.mark.parametrize("outputs", ["y i", "y", "i"])
def test_indices_of_an_image_whose_channels_are_last(outputs):
    x = random(2, 3, 9, 11)
    nodes = [node("Conv", "x w", "c"), node("MaxPool", "c", "y i", **WINDOWS[1])]
    net = model(nodes, {"x": x}, {"w": random(19, 3, 1, 1)}, outputs=outputs)
    assert_matches_onnxruntime(net, {"x": x})


@pytest.mark.parametrize(
    ("window", "passes"),
    [
        ({"kernel_shape": [9, 7], "pads": [4, 3, 2, 6]}, 2),
        ({"kernel_shape": [13, 9], "strides": [2, 3], "pads": [5, 1, 0, 2], "ceil_mode": 1}, 2),
        ({"kernel_shape": [7, 7], "dilations": [2, 3], "pads": [6, 6, 6, 6]}, 2),
        ({"kernel_shape": [3, 3]}, 1),
        ({"kernel_shape": [9, 9], "strides": [9, 9]}, 1),
    ],
)
@pytest.mark.parametrize(("op", "attributes"), POOLS)
def test_large_windows_that_overlap_are_pooled_by_axis(op, attributes, window, passes):
    x = random(2, 1, 61, 43)
    check_op(op, x, **attributes, **window)
    check_op(op, random(1, 19, 61, 43), **attributes, **window)
    net = model([node(op, "x", "y", **attributes, **window)], {"x": x})
    assert [task.op for task in InferenceSession(net).explain().tasks] == [op] * passes


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
def test_maxima_of_other_types(dtype):
    x = np.clip(image_for(WINDOWS[1]) * 30, 0 if dtype is np.uint8 else -100, 100).astype(dtype)
    assert_matches_onnxruntime(model([node("MaxPool", "x", "y", **WINDOWS[1])], {"x": x}), {"x": x})


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("window", WINDOWS[:4])
def test_norms(window, p):
    x = image_for(window)
    net = model([node("LpPool", "x", "y", p=p, **window)], {"x": x})
    assert_matches_onnxruntime(net, {"x": x})
    assert_same([operators.load("LpPool")(x, p=p, **window)], run_onnxruntime(net, {"x": x}))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_volumes(op):
    x, window = random(1, 2, 5, 6, 7), {"kernel_shape": [2, 3, 2], "pads": [1, 0, 1, 0, 2, 1]}
    assert_matches_onnxruntime(model([node(op, "x", "y", **window)], {"x": x}), {"x": x})


@pytest.mark.parametrize(
    ("op", "counting"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_volumes_are_native(op, counting):
    window = {"kernel_shape": [3, 2, 3], "strides": [2, 2, 1], "pads": [1, 0, 1, 0, 1, 2]}
    check_op(op, random(2, 19, 7, 6, 5), ceil_mode=1, **window, **counting)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_window_may_overhang_by_less_than_a_stride(op):
    x = random(1, 3, 2, 8)
    net = model([node(op, "x", "y", kernel_shape=[3, 2], strides=[3, 2])], {"x": x})
    assert_matches_onnxruntime(net, {"x": x})


@pytest.mark.parametrize("shape", [(2, 5, 7), (2, 19, 6, 7), (1, 3, 2, 3, 4), (3, 4, 1, 1)])
@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools_in_both_layouts(op, shape):
    x = random(*shape)
    assert_matches_onnxruntime(model([node(op, "x", "y")], {"x": x}), {"x": x})
    to_channels_first = node("Transpose", "x", "t", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])
    assert_matches_onnxruntime(model([to_channels_first, node(op, "t", "y")], {"x": x}), {"x": x})
    if op != "GlobalLpPool":
        check_op(op, x)


def test_unpooling_puts_maxima_back():
    x = random(2, 3, 8, 6)
    nodes = [node("MaxPool", "x", "m i", **WINDOWS[0]), node("MaxUnpool", "m i", "y", **WINDOWS[0])]
    assert_matches_onnxruntime(model(nodes, {"x": x}), {"x": x})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [None, np.array([2, 3, 11, 15])])
def test_the_last_of_repeated_indices_is_unpooled(dtype, shape):
    indices = np.random.default_rng(0).integers(0, 840, (2, 3, 5, 7))
    x = random(2, 3, 5, 7).astype(dtype)
    check_op("MaxUnpool", x, indices, shape, constants=(2,), **WINDOWS[0])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_outside_the_output_is_refused(index):
    feeds = {"x": random(1, 1, 1, 1), "i": np.full((1, 1, 1, 1), index)}
    with pytest.raises(InputError, match="outside"):
        operators.load("MaxUnpool")(*feeds.values(), **WINDOWS[0])
    session = InferenceSession(model([node("MaxUnpool", "x i", "y", **WINDOWS[0])], feeds))
    with pytest.raises(Error, match="outside"):
        session.run(None, feeds)


def test_padding_as_large_as_the_window_is_refused():
    with pytest.raises(ShapeError, match="smaller than the window"):
        operators.load("MaxPool")(random(1, 1, 4, 4), kernel_shape=[2, 2], pads=[2, 0, 0, 0])
