"""ConvTranspose: the native kernels against the reference, and that against onnxruntime."""

import numpy as np
import pytest

from ms_dispatch.lowering.epilogue import RELU
from tests.support.cases import check_op
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    random,
    run_onnxruntime,
)

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
CASES = {
    "doubling": ((2, 24, 5, 7), (24, 24, 2, 2), {"strides": [2, 2]}),
    "doubling to one channel": ((1, 24, 9, 11), (24, 1, 2, 2), {"strides": [2, 2]}),
    "overlapping": ((1, 33, 6, 5), (33, 9, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
    "uneven": ((1, 5, 4, 6), (5, 7, 3, 5), {"strides": [2, 3], "pads": [1, 2, 0, 1]}),
    "with gaps": ((1, 6, 3, 4), (6, 5, 1, 2), {"strides": [2, 4], "output_padding": [1, 3]}),
    "one row, with room for gaps": ((2, 70, 1, 5), (70, 40, 1, 1), {"strides": [2, 1]}),
    "doubling one row": ((2, 70, 1, 5), (70, 40, 1, 2), {"strides": [2, 2]}),
    "with gaps, wide": ((1, 32, 40), (32, 32, 2), {"strides": [3]}),
    "long phases": ((1, 64, 300), (64, 48, 9), {"strides": [2], "pads": [3, 4]}),
    "dilated": ((1, 8, 4, 4), (8, 3, 3, 3), {"strides": [4, 3], "dilations": [2, 2]}),
    "no stride": ((1, 40, 20, 21), (40, 40, 3, 3), {"pads": [1] * 4}),
    "groups": ((2, 12, 3, 4), (12, 5, 3, 3), {"group": 3, "strides": [2, 2]}),
    "depthwise": ((1, 19, 5, 9), (19, 1, 4, 4), {"group": 19, "strides": [2, 2], "pads": [1] * 4}),
    "same, upper": ((1, 3, 4, 5), (3, 2, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    "same, lower": ((1, 3, 4, 5), (3, 2, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    "given shape": ((1, 3, 3, 3), (3, 2, 3, 3), {"strides": [3, 2], "output_shape": [10, 6]}),
    "vocoder": ((2, 32, 19), (32, 16, 16), {"strides": [8], "pads": [4, 4]}),
    "overlap and add": ((1, 34, 7), (34, 1, 256), {"strides": [64]}),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(name):
    x_shape, w_shape, attributes = CASES[name]
    channels = w_shape[1] * attributes.get("group", 1)
    x, w, b = random(*x_shape), random(*w_shape) / 4, random(channels)
    y = check_op("ConvTranspose", x, w, b, constants=(1, 2), **TOLERANCE, **attributes)
    inputs = (x, w, random(channels, seed=1), b, random(*y.shape))
    check_op("ms_dispatch::FusedConvTranspose", *inputs, epilogue=RELU, **TOLERANCE, **attributes)
    net = model([node("ConvTranspose", "x w b", "y", **attributes)], {"x": x}, {"w": w, "b": b})
    assert_same([y], run_onnxruntime(net, {"x": x}), **TOLERANCE)


@pytest.mark.parametrize("seed", range(30))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    rank, group = rng.integers(1, 3), int(rng.choice([1, 1, 3]))
    kernel, strides = rng.integers(1, 6, rank), rng.integers(1, 5, rank)
    inputs, outputs = rng.choice([1, 2, 9, 35], 2)
    check_op(
        "ConvTranspose",
        random(rng.integers(1, 3), group * inputs, *rng.integers(1, 8, rank)),
        random(group * inputs, outputs, *kernel),
        constants=(1,),
        group=group,
        dilations=rng.integers(1, 4, rank).tolist(),
        strides=strides.tolist(),
        output_padding=rng.integers(0, strides).tolist(),
        pads=rng.integers(0, np.tile((kernel + 1) // 2, 2)).tolist(),
        **TOLERANCE,
    )


def test_one_session_serves_every_length():
    transpose = node("ConvTranspose", "x w", "y", strides=[4], pads=[1, 2])
    net = model([transpose], {"x": (np.float32, [1, 8, "length"])}, {"w": random(8, 5, 7)})
    assert_matches_onnxruntime(net, *({"x": random(1, 8, length)} for length in (9, 1, 2, 300)))


@pytest.mark.parametrize(
    "window",
    [
        {"strides": [1, 2, 3]},
        {"strides": [2, 2, 2], "pads": [1, 0, 1, 0, 2, 1], "group": 2},
        {"strides": [4, 1, 1], "output_padding": [1, 0, 0]},
        {"strides": [2, 1, 4], "dilations": [2, 1, 1]},
    ],
)
def test_volumes(window):
    x, w = random(2, 4, 3, 3, 4), random(4, 3, 3, 2, 3)
    b = random(3 * window.get("group", 1))
    y = check_op("ConvTranspose", x, w, b, constants=(1,), rtol=1e-4, atol=1e-5, **window)
    net = model([node("ConvTranspose", "x w b", "y", **window)], {"x": x}, {"w": w, "b": b})
    assert_same([y], run_onnxruntime(net, {"x": x}), rtol=1e-4, atol=1e-5)
