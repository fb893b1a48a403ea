"""Tiny weights count, though the kernels that run on ordinary inputs do not meet them."""

import numpy as np
import pytest

from ms_dispatch.graph import Constant
from ms_dispatch.operators.conv.tiny_weights import is_tiny
from tests.support.cases import native_kernels
from tests.support.convolutions import FUSED_CONV, assert_errs_by_rounding, reasons_for
from tests.support.models import assert_same, model, node, open_session, random

PADDED = {"pads": [1, 1, 1, 1]}
LAYERS = {
    "1x1": ((1, 130, 3, 3), (70, 130, 1, 1), {}),
    "direct": ((2, 6, 9, 9), (20, 6, 3, 3), {"strides": [2, 2]}),
    "winograd": ((1, 32, 20, 20), (32, 32, 3, 3), PADDED),
    "depthwise": ((1, 20, 7, 9), (20, 1, 3, 3), {"group": 20, **PADDED}),
    "groups": ((1, 16, 5, 5), (16, 4, 3, 3), {"group": 4}),
    "few filters": ((1, 20, 40), (4, 20, 3), {}),
    "volume": ((1, 4, 4, 4, 4), (6, 4, 2, 2, 2), {}),
}


def decayed(*shape):
    """Filters of which one is tiny, one subnormal, and the rest are so in their first channel."""
    w = random(*shape) / 16
    w[2:, 0] *= 1e-38
    w[0] *= 1e-31
    w[1] *= 1e-39
    return w


@pytest.mark.parametrize("size", [1e6, 1e12, 1e25, 1e37, np.inf])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_tiny_weights_count(name, has_bias, size):
    x_shape, w_shape, attributes = LAYERS[name]
    x, w = random(*x_shape) * 1e3, decayed(*w_shape)
    x[-1, 0].flat[-1] = size
    bias = random(len(w)) * np.float32(1e-6) if has_bias else None
    assert_errs_by_rounding(x, w, None, bias, **attributes)


@pytest.mark.parametrize("scale", [1e-30, 1e30, 0])
@pytest.mark.parametrize("largest", [1e-30, 1, 1e25])
def test_scaling_neither_overflows_nor_underflows(largest, scale):
    w = np.float32([[largest, 1e-40], [0, 1e-35]]).reshape(2, 2, 1)
    x = np.float32([[0, 1e11 if scale < 1 else 1e-20], [1e11, 1e11]])[None]
    assert_errs_by_rounding(x, w, np.full(2, scale, np.float32))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_inputs_meet_no_tiny_weight(name, has_bias):
    x_shape, w_shape, attributes = LAYERS[name]
    x, w = random(*x_shape), decayed(*w_shape)
    bias = random(len(w)) if has_bias else None
    kernel = native_kernels(FUSED_CONV, (x, w, None, bias), attributes, (1,))[0]
    slots = [True, Constant(w), False, has_bias and Constant(bias)]
    program, externals = kernel.runner.plan(slots, attributes, [x])
    filters = [
        externals.weights[task.inputs[1].buffer.weight].array
        for task in program.tasks
        if task.action.name not in ("copy", "conv_if_large_f32")
    ]
    assert filters and not any(is_tiny(each).any() for each in filters)


def test_tiny_weights_keep_winograd():
    assert "Winograd" in reasons_for(random(1, 32, 20, 20), decayed(32, 32, 3, 3), **PADDED)


@pytest.mark.parametrize("size", [1, 1e30])
def test_a_transposed_convolution_keeps_its_tiny_weights(size):
    feed, w = {"x": np.full((1, 1, 1, 1), size, np.float32)}, np.float32([[1, 1e-33], [1e-36, 2]])
    layer = node("ConvTranspose", "x w", "y", strides=[2, 2])
    got = open_session(model([layer], feed, {"w": w[None, None]})).run(None, feed)
    assert_same(got, [feed["x"] * w], rtol=1e-6, atol=0)
