"""Builds leaky_scale.cpp, loads it, and runs its kernels eagerly and inside a model."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import ms_dispatch as msd

SOURCE = Path(__file__).with_name("leaky_scale.cpp")
MODEL = """
<ir_version: 10, opset_import: ["" : 21, "example" : 1]>
net (float[n, 4] x) => (float[n, 4] y) {
    scaled = example.LeakyScale <gain = 2.0> (x)
    negated = Neg(scaled)
    y = Relu(negated)
}
"""


@msd.op(name="LeakyScale", domain="example", shape=lambda x, **attributes: x)
def leaky_scale(x, *, gain=1.0, slope=0.25):
    return gain * np.where(x < 0, slope * x, x)


def build(folder, source=SOURCE):
    library = Path(folder, f"lib{source.stem}.so")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{msd.get_include()}"]
    subprocess.run([*compiler, *flags, str(source), "-o", str(library)], check=True)
    return library


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(msd.load_plugin(build(folder)))
    x = np.float32([[-2, -1, 1, 2]])
    print(leaky_scale(x, gain=2.0), "by", leaky_scale.resolve(x).name)
    msd.check(leaky_scale, (x,), gain=2.0)
    with msd.use("cpu"):
        session = msd.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    print(session.run(None, {"x": x})[0])
    print(session.explain())


if __name__ == "__main__":
    main()
