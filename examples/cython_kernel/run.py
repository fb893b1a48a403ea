"""Registers the kernel of rows.pyx, and runs its loop. Build it first, as setup.py says."""

import numpy as np
import rows

import ms_dispatch as msd

x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
kernel = msd.ops.relu.register(precision="float32", name="relu_cython")(rows.relu)
assert msd.ops.relu.resolve(x) is kernel
np.testing.assert_array_equal(msd.ops.relu(x), np.maximum(x, 0))
print(msd.ops.relu.explain(x))

softmax = rows.apply_to_rows(msd.ops.softmax, x)
np.testing.assert_allclose(softmax, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-6)
print(softmax)
