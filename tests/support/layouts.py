"""Runs a built-in op on the strided views that a session's Transposes and Slices make."""

import numpy as np

import ms_dispatch as msd
from ms_dispatch import operators
from ms_dispatch.opdef.rules import as_tuple
from tests.support.cases import assert_close
from tests.support.models import model, node, open_session


def check_strided(key, x, *others, order, rtol=1e-5, atol=1e-6, opset=29, **attributes):
    """The op's native kernel sees `x` stored in that axis order, with gaps and without."""
    definition = operators.load(key)
    inputs, _ = definition.signature.normalized((x, *others), {})
    want = as_tuple(definition.reference(*inputs, **attributes))
    constants = {f"c{at}": other for at, other in enumerate(inputs[1:])}
    outputs = [f"y{at}" for at in range(len(want))]
    stored = np.ascontiguousarray(x.transpose(order))
    for axis in (None, 0, x.ndim - 1):
        spaced = stored if axis is None else stored.repeat(2, axis)
        cut = {
            "start": [0],
            "end": [2**31],
            "axis": [axis or 0],
            "step": [1 if axis is None else 2],
        }
        nodes = [
            node("Slice", "spaced start end axis step", "stored"),
            node("Transpose", "stored", "x", perm=np.argsort(order).tolist()),
            node(key, ["x", *constants], outputs, **attributes),
        ]
        feeds = {"spaced": spaced}
        with msd.use("cpu"):
            session = open_session(model(nodes, feeds, constants | cut, outputs, opset), threads=2)
        for got, expected in zip(session.run(None, feeds), want, strict=True):
            assert_close(got, expected, rtol, atol, f"{key} with gaps along axis {axis}")
