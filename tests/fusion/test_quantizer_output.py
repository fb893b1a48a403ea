"""Networks as onnxruntime's own quantiser writes them."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import model_proto, node, open_session, random, run_onnxruntime

FEED = {"x": random(2, 3, 12, 12)}


def network():
    nodes = [
        node("Conv", "x w b", "c", "conv", pads=[1, 1, 1, 1]),
        node("Relu", "c", "r", "relu"),
        node("MaxPool", "r", "p", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p d", "e", "depthwise", group=8, pads=[1, 1, 1, 1]),
        node("Sigmoid", "e", "s", "sigmoid"),
        node("Mul", "e s", "m", "gate"),
        node("Add", "m p", "a", "residual"),
        node("LeakyRelu", "a", "l", "leaky", alpha=0.2),
        node("Concat", "l p", "j", "concat", axis=1),
        node("AveragePool", "j", "v", "average", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "v", "g", "global"),
        node("Reshape", "g shape", "f", "reshape"),
        node("Gemm", "f n k", "o", "dense", transB=1),
        node("Softmax", "o", "y", "softmax"),
    ]
    weights = {"w": random(8, 3, 3, 3) / 4, "b": random(8), "d": random(8, 1, 3, 3) / 3}
    weights |= {"n": random(10, 16) / 6, "k": random(10) / 2, "shape": np.array([-1, 16])}
    return model_proto(nodes, FEED, weights, {"y": (np.float32, [2, 10])}, opset=17)


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False), ("QOperator", "QUInt8", True)],
)
def test_only_the_edges_are_float(tmp_path, form, activations, per_channel):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(
        network(),
        path,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,
    )
    session, (want,) = open_session(str(path)), run_onnxruntime(str(path), FEED)
    np.testing.assert_allclose(session.run(None, FEED)[0], want, atol=2.01 / 255)
    kernels = [task.kernel.partition("[")[0] for task in session.explain().tasks]
    assert {kernel.partition("_")[0] for kernel in kernels[1:-1]} <= {
        "integer",
        "lookup",
        "copy",
        "concat",
    }
    with msd.use("reference"):
        np.testing.assert_allclose(
            open_session(str(path)).run(None, FEED)[0], want, atol=2.01 / 255
        )
    layers = msd.export_c(path, tmp_path / "c", target="cortex-m").layers
    assert (layers[0].op, layers[-1].op) == ("QuantizeLinear", "DequantizeLinear")
