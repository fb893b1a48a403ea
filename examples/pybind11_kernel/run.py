"""Runs the kernel of scaling.cpp eagerly and in a model. Build it first, as setup.py says."""

import numpy as np
import onnx.parser
import scaling

import ms_dispatch as msd

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "example" : 1]>
net (double[n] x) => (double[n] y) { y = example.Scale <gain = 3.0> (x) }
"""


@msd.op(name="Scale", domain="example", shape=lambda x, **attributes: x)
def scale(x, *, gain=1.0):
    return gain * x


kernel = scale.register(precision="float64")(scaling.scale)
x = np.arange(5.0)
assert scale.resolve(x) is kernel
np.testing.assert_array_equal(scale(x, gain=2.0), 2 * x)

session = msd.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
np.testing.assert_array_equal(session.run(None, {"x": x})[0], 3 * x)
print(session.explain())
