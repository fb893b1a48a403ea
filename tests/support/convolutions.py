"""Convolutions of constant filters, and the bound on their error."""

import numpy as np

from ms_dispatch import operators
from ms_dispatch.graph import Constant
from tests.support.cases import native_kernels, runs_of
from tests.support.models import model, node, open_session, random

FUSED_CONV = "ms_dispatch::FusedConv"


def layer_session(x, w, **attributes):
    session = open_session(model([node("Conv", "x w", "y", **attributes)], {"x": x}, {"w": w}))
    session.run(None, {"x": x})
    return session


def reasons_for(x, w, **attributes):
    """What `explain` says of a convolution of constant filters."""
    return " ".join(task.reason for task in layer_session(x, w, **attributes).explain().tasks)


def assert_errs_by_rounding(x, w, scale=None, bias=None, residual=None, **attributes):
    """On every level, each output errs by a few roundings of its own terms, and no more."""
    inputs = (x, w, scale, bias, residual)
    reference = operators.load(FUSED_CONV).reference
    wide = [None if each is None else each.astype(np.float64) for each in inputs]
    with np.errstate(all="ignore"):
        want = reference(*wide, **attributes)
        sizes = reference(*(None if each is None else np.abs(each) for each in wide), **attributes)
    is_finite = np.isfinite(want)
    allowed = 1e-5 * sizes[is_finite] + np.where(sizes[is_finite] > 0, 1e-44, 0)
    slots = [True, *(each is not None and Constant(each) for each in inputs[1:])]
    for kernel in native_kernels(FUSED_CONV, inputs, attributes, constants=(1,)):
        for route, (got,) in runs_of(kernel.runner.plan(slots, attributes, [x]), [x], kernel.level):
            np.testing.assert_array_equal(got[~is_finite], want[~is_finite], route)
            wrong = ~(np.abs(got[is_finite] - want[is_finite]) <= allowed)
            assert not wrong.any(), f"{wrong.sum()} outputs are wrong on {route}"


def float_network():
    """A first layer, a 3x3 one, a depthwise and a pointwise one, and a classifier."""
    nodes = [
        node("Conv", "x first", "a", strides=[2, 2]),
        node("Relu", "a", "b"),
        node("Conv", "b square", "c", pads=[1] * 4),
        node("Conv", "c depthwise", "d", group=32),
        node("Conv", "d pointwise", "e"),
        node("MaxPool", "e", "f", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "f", "g"),
        node("Flatten", "g", "h"),
        node("MatMul", "h dense", "scores"),
        node("Softmax", "scores", "y"),
    ]
    shapes = {
        "first": (32, 3, 3, 3),
        "square": (32, 32, 3, 3),
        "depthwise": (32, 1, 3, 3),
        "pointwise": (24, 32, 1, 1),
        "dense": (24, 10),
    }
    feed = {"x": random(1, 3, 33, 33)}
    return model(nodes, feed, {name: random(*shape) / 6 for name, shape in shapes.items()}), feed
