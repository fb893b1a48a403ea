"""Col2Im: the native kernel against the reference, and that against onnxruntime."""

from math import prod

import numpy as np
import pytest

from ms_dispatch.lowering.window import window_axes_of
from tests.support.cases import check_op
from tests.support.models import assert_matches_onnxruntime, model, node, random


@pytest.mark.parametrize(
    ("image", "block", "geometry"),
    [
        ((9, 37), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((120, 131), (3, 2), {}),
        ((12, 20), (4, 5), {"strides": [4, 5]}),
        ((11, 13), (2, 2), {"strides": [3, 4]}),
        ((5, 6), (2, 3), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
        ((2, 3), (3, 3), {"dilations": [4, 2], "pads": [7, 5, 6, 4]}),
        ((100,), (16,), {"strides": [4], "pads": [8, 8]}),
    ],
)
def test_blocks_add_up_in_their_places(image, block, geometry):
    count = prod(slide.outputs for slide in window_axes_of((1, 1, *image), block, **geometry))
    x, sizes = random(2, 3 * prod(block), count), {"image": np.array(image), "n": np.array(block)}
    check_op("Col2Im", x, *sizes.values(), constants=(1, 2), **geometry)
    net = model([node("Col2Im", "x image n", "y", **geometry)], {"x": x}, sizes)
    assert_matches_onnxruntime(net, {"x": x})


def test_an_overlap_add_of_any_length():
    inputs = {"x": (np.float32, [1, 8, "frames"]), "image": (np.int64, [2])}
    fold = node("Col2Im", "x image n", "y", strides=[1, 2])
    feeds = [{"x": random(1, 8, n), "image": np.array([1, 2 * n + 6])} for n in (5, 1, 300)]
    assert_matches_onnxruntime(model([fold], inputs, {"n": np.array([1, 8])}), *feeds)
