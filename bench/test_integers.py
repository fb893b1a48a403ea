"""8-bit models and layers, as onnxruntime's quantiser writes them, beside the peers."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnxruntime import quantization

from bench.corpus import resnet18
from bench.test_models import calls_of
from tests.support.models import model, node, random

GROUP = "Models and layers in 8 bits, one thread"


def saved(path, nodes, x, weights):
    path.write_bytes(model(nodes, {"x": x}, weights, outputs="y", opset=17))
    return path


def inverted_residual(path, x):
    """A block of MobileNetV2."""
    channels = x.shape[1]
    wide = 6 * channels
    weights = {
        "expand": random(wide, channels, 1, 1) / channels**0.5,
        "taps": random(wide, 1, 3, 3) / 3,
        "reduce": random(channels, wide, 1, 1) / wide**0.5,
    }
    nodes = [
        node("Conv", "x expand", "a"),
        node("Relu", "a", "b"),
        node("Conv", "b taps", "c", group=wide, pads=[1] * 4),
        node("Relu", "c", "d"),
        node("Conv", "d reduce", "e"),
        node("Add", "e x", "y"),
    ]
    return saved(path, nodes, x, weights)


def class_scores(path, x):
    """The head of a segmentation network."""
    nodes = [node("Conv", "x w", "scores"), node("Softmax", "scores", "y", axis=1)]
    return saved(path, nodes, x, {"w": random(4, x.shape[1], 1, 1)})


STATIC = {
    "ResNet-18": (lambda path, x: resnet18(), (1, 3, 224, 224)),
    "Inverted residual, 24 channels of 56x56": (inverted_residual, (1, 24, 56, 56)),
    "Inverted residual, 96 channels of 14x14": (inverted_residual, (1, 96, 14, 14)),
    "Softmax over 4 classes of 128x128": (class_scores, (1, 16, 128, 128)),
}


@pytest.mark.parametrize("name", STATIC)
def test_static(race, tmp_path, name):
    build, shape = STATIC[name]
    feed, path = {"x": random(*shape)}, tmp_path / "quantised.onnx"
    quantization.quant_pre_process(build(path, feed["x"]), path, skip_symbolic_shape=True)
    feeds = iter([feed])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, reader, per_channel=True, activation_type=unsigned)
    race(GROUP, name, **calls_of(path, feed))


@pytest.mark.parametrize(("steps", "batch", "hidden"), [(40, 1, 256), (100, 16, 128)])
def test_lstm(race, tmp_path, steps, batch, hidden):
    feed, path = {"x": random(steps, batch, hidden)}, tmp_path / "quantised.onnx"
    shape, size = (2, 4 * hidden, hidden), np.float32(hidden**-0.5)
    weights = {"w": random(*shape) * size, "r": random(*shape, seed=1) * size}
    lstm = node("LSTM", "x w r", "y", direction="bidirectional", hidden_size=hidden)
    quantization.quantize_dynamic(saved(path, [lstm], feed["x"], weights), path)
    race(GROUP, f"Bi-LSTM of {hidden}, {steps} steps, batch {batch}", **calls_of(path, feed))
