"""Single layers beside onnxruntime, and packing beside NumPy."""

from functools import partial
from math import prod

import numpy as np
import onnxruntime
import pytest

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, open_session, random

PADDED = {"pads": [1] * 4}
#: The op, the shapes of the image and of the filters, and the attributes.
LAYERS = {
    "First layer, 7x7": ("Conv", (1, 3, 224, 224), (64, 3, 7, 7), {"strides": [2, 2]}),
    "First layer, 8 filters": ("Conv", (1, 1, 96, 96), (8, 1, 3, 3), PADDED),
    "1x1": ("Conv", (1, 128, 28, 28), (256, 128, 1, 1), {}),
    "3x3, Winograd": ("Conv", (1, 64, 56, 56), (64, 64, 3, 3), PADDED),
    "3x3, stride 2": ("Conv", (1, 64, 56, 56), (128, 64, 3, 3), {"strides": [2, 2], **PADDED}),
    "3x3, dilated": ("Conv", (1, 64, 40, 40), (64, 64, 3, 3), {"dilations": [2, 2]}),
    "3x3, 8 groups": ("Conv", (1, 128, 28, 28), (128, 16, 3, 3), {"group": 8, **PADDED}),
    "Depthwise 3x3": ("Conv", (1, 96, 28, 28), (96, 1, 3, 3), {"group": 96, **PADDED}),
    "Depthwise 5x5": ("Conv", (1, 240, 14, 14), (240, 1, 5, 5), {"group": 240, "pads": [2] * 4}),
    "1-D filter bank": ("Conv", (1, 1, 16000), (402, 1, 400), {"strides": [160]}),
    "1-D, one long filter": ("Conv", (1, 1, 16000), (1, 1, 255), {}),
    "1-D, dilated": ("Conv", (1, 64, 2000), (64, 64, 7), {"dilations": [3], "pads": [9, 9]}),
    "ConvTranspose 1-D": ("ConvTranspose", (1, 128, 200), (128, 64, 16), {"strides": [8]}),
    "ConvTranspose 2-D": ("ConvTranspose", (1, 64, 32, 32), (64, 32, 4, 4), {"strides": [2, 2]}),
}


@pytest.mark.parametrize("title", LAYERS)
def test_layer(race, title):
    """Both engines take and give channels first, so each pays for its own conversions."""
    op, x_shape, w_shape, attributes = LAYERS[title]
    feed = {"x": random(*x_shape)}
    nodes = [node(op, "x w", "c", **attributes), node("Relu", "c", "y")]
    net = model(nodes, feed, {"w": random(*w_shape) / np.float32(prod(w_shape[1:]) ** 0.5)})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = partial(open_session(net).run, None, feed)
    theirs = partial(onnxruntime.InferenceSession(net, options).run, None, feed)
    assert_same(ours(), theirs(), atol=1e-4)
    filtered = ours()[0] if op == "Conv" else feed["x"]
    flops = 2 * filtered.size * prod(w_shape[1:])
    race("Convolution", title, ours=ours, onnxruntime=theirs, flops=flops)


def test_packing(race):
    x = random(8, 64, 56, 56)

    def with_numpy():
        return np.ascontiguousarray(x.reshape(8, 4, 16, 56, 56).transpose(0, 1, 3, 4, 2))

    ours = partial(msd.pack, x, "nc1hwc0")
    assert_same(ours().data, with_numpy())
    race("Packing", "8x64x56x56 as nc1hwc0", ours=ours, NumPy=with_numpy)
