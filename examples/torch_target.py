"""A "torch" target: its kernels run on PyTorch tensors, on a GPU if there is one.

The model's two MatMuls and the Gelu between them run there, and the rest on ms_dispatch's kernels.
"""

import contextlib

import numpy as np
import onnx.parser
import torch

import ms_dispatch as msd

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HOST = msd.Place("cpu")

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
net (float[n, 16] x) => (float[n, 4] y) {
    squashed = Tanh(x)
    hidden = MatMul(squashed, w1)
    active = Gelu(hidden)
    logits = MatMul(active, w2)
    y = Softmax(logits)
}
"""


def to_torch(x):
    return torch.from_numpy(x).to(DEVICE)


def from_torch(x):
    return x.cpu().numpy()


def matmul(a, b):
    return a @ b


def gelu(x, *, approximate="none"):
    return torch.nn.functional.gelu(x, approximate=approximate)


def register():
    """Adds the target. Closing what this returns takes it away again."""
    io_copy, registrations = msd.conversions.io_copy, contextlib.ExitStack()
    for registration in (
        msd.register_target("torch", torch.Tensor),
        io_copy.register("torch", inputs={0: HOST})(to_torch),
        io_copy.register("torch", outputs={0: HOST})(from_torch),
        msd.ops.matmul.register("torch", "float32")(matmul),
        msd.ops.gelu.register("torch", "float32")(gelu),
    ):
        registrations.enter_context(registration)
    return registrations


def make_model():
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in {"w1": (16, 32), "w2": (32, 4)}.items():
        weights = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString()


def main():
    register()
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 16), np.float32)}
    with msd.use("torch", "cpu"):
        session = msd.InferenceSession(make_model())
        print(msd.ops.gelu(torch.ones(2, device=DEVICE)))
    (mixed,) = session.run(None, feeds)
    (native,) = msd.InferenceSession(make_model()).run(None, feeds)
    print(session.explain())
    print("largest difference from the native kernels:", np.abs(mixed - native).max())


if __name__ == "__main__":
    main()
