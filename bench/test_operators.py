"""Reductions, normalisations, indexing and signal ops: models of one node, beside onnxruntime."""

import numpy as np
import onnxruntime
import pytest

from tests.support.models import model, node, open_session, random

_rng = np.random.default_rng(0)


def uniform(high, *shape):
    return _rng.uniform(0, high, shape).astype(np.float32)


def boxes(extent, *shape):
    corners = uniform(extent, *shape, 2)
    return np.concatenate([corners, corners + uniform(extent / 4, *shape, 2)], -1)


#: A Resize's roi, scales and sizes.
TO_224 = [np.float32([]), np.float32([]), [1, 3, 224, 224]]

#: A title: the op, its fed input, its constant inputs, and its attributes.
CASES = {
    "ReduceMean, rows of 128x384": ("ReduceMean", random(128, 384), [[1]], {}),
    "ReduceSum, columns of 512x256": ("ReduceSum", random(512, 256), [[0]], {}),
    "ReduceMax, rows of 8400x80": ("ReduceMax", random(8400, 80), [[1]], {}),
    "ReduceSum, rows of 10000x3": ("ReduceSum", random(10000, 3), [[1]], {}),
    "ReduceSum, columns of 10000x3": ("ReduceSum", random(10000, 3), [[0]], {}),
    "ReduceSum, float64 256x256": ("ReduceSum", random(256, 256, dtype=float), [[1]], {}),
    "ReduceSum, int64 256x256": ("ReduceSum", _rng.integers(0, 9, (256, 256)), [[1]], {}),
    "ArgMax, rows of 80x6625": ("ArgMax", random(80, 6625), [], {"axis": 1}),
    "ArgMax, rows of 8400x80": ("ArgMax", random(8400, 80), [], {"axis": 1}),
    "ArgMax, columns of 21x16384": ("ArgMax", random(21, 16384), [], {}),
    "Softmax, 1536x128": ("Softmax", random(1536, 128), [], {}),
    "Softmax, 8400x2": ("Softmax", random(8400, 2), [], {}),
    "Softmax, columns of 16x8400": ("Softmax", random(16, 8400), [], {"axis": 0}),
    "LogSoftmax, 100x1000": ("LogSoftmax", random(100, 1000), [], {}),
    "LogSoftmax, 1000x7": ("LogSoftmax", random(1000, 7), [], {}),
    "LayerNorm, 128x384": ("LayerNormalization", random(128, 384), [random(384)] * 2, {}),
    "LayerNorm, 1024x32": ("LayerNormalization", random(1024, 32), [random(32)] * 2, {}),
    "InstanceNorm, 64x4096": ("InstanceNormalization", random(1, 64, 4096), [random(64)] * 2, {}),
    "LRN, 64x28x28": ("LRN", random(1, 64, 28, 28), [], {"size": 5}),
    "TopK, 50 of 50257": ("TopK", random(50257), [[50]], {}),
    "TopK, 1000 of 8400": ("TopK", random(8400), [[1000]], {}),
    "TopK, 2 of 8, 1000 rows": ("TopK", random(1000, 8), [[2]], {}),
    "CumSum, 16x4096": ("CumSum", random(16, 4096), [1], {}),
    "NonZero, 256x256": ("NonZero", random(256, 256) > 2, [], {}),
    "GatherElements, 256x256": (
        "GatherElements",
        random(256, 256),
        [_rng.integers(0, 256, (256, 256))],
        {"axis": 1},
    ),
    "ScatterND, 10000 elements": (
        "ScatterND",
        random(256, 256),
        [_rng.integers(0, 256, (10000, 2)), random(10000)],
        {"reduction": "add"},
    ),
    "NonMaxSuppression, 2000 boxes": (
        "NonMaxSuppression",
        boxes(640, 1, 2000),
        [uniform(1, 1, 4, 2000), [200], np.float32([0.5]), np.float32([0.3])],
        {},
    ),
    "RandomNormalLike, 65536": ("RandomNormalLike", random(65536), [], {}),
    "STFT, 1 s in frames of 400": ("STFT", random(1, 16000, 1), [160, random(400)], {}),
    "DFT, one signal of 512": ("DFT", random(1, 512, 1), [], {"onesided": 1}),
    "Div, a million int32": ("Div", _rng.integers(0, 999, 10**6, np.int32), [np.int32(7)], {}),
    "MaxPool, 13x13 on 256x20x20": (
        "MaxPool",
        random(1, 256, 20, 20),
        [],
        {"kernel_shape": [13, 13], "pads": [6] * 4},
    ),
    "Col2Im, 3x3 on 64x56x56": (
        "Col2Im",
        random(1, 64 * 9, 56 * 56),
        [[56, 56], [3, 3]],
        {"pads": [1] * 4},
    ),
    "Resize, 720p to 224x224, antialiased": (
        "Resize",
        random(1, 3, 720, 1280),
        TO_224,
        {"mode": "linear", "antialias": 1},
    ),
    "Resize, 720p of bytes to 224x224": (
        "Resize",
        _rng.integers(0, 256, (1, 3, 720, 1280), np.uint8),
        TO_224,
        {"mode": "linear"},
    ),
    "GridSample, 32x40x40": ("GridSample", random(1, 32, 40, 40), [random(1, 300, 4, 2) / 2], {}),
    "GridSample, 3x128x128": (
        "GridSample",
        random(1, 3, 128, 128),
        [random(1, 128, 128, 2) / 2],
        {},
    ),
    "RoiAlign, 20 of 256x7x7": (
        "RoiAlign",
        random(1, 256, 50, 50),
        [boxes(40, 20), np.zeros(20, np.int64)],
        {"output_height": 7, "output_width": 7, "sampling_ratio": 2},
    ),
}


@pytest.mark.parametrize("title", CASES)
def test_one_node(race, title):
    op, x, others, attributes = CASES[title]
    feeds, constants = {"x": x}, {f"c{at}": other for at, other in enumerate(others)}
    outputs = "y indices" if op == "TopK" else "y"
    net = model([node(op, ["x", *constants], outputs, **attributes)], feeds, constants, outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = open_session(net), onnxruntime.InferenceSession(net, options)
    race(
        "Single ops, one thread",
        title,
        ours=lambda: ours.run(None, feeds),
        onnxruntime=lambda: theirs.run(None, feeds),
    )
