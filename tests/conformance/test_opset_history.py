"""Operators whose meaning or signature changed."""

import numpy as np
import pytest

from tests.support.models import node
from tests.support.oracles import (
    batchnorm,
    batchnorm_constants,
    softmax,
    standardize,
)
from tests.support.scenarios import check, f32, i64, randoms, runs


def test_softmax_opset11():
    """Before opset 13, Softmax covers every axis from ``axis`` on, by default from 1."""
    nodes = [node("Softmax", "x", "y"), node("LogSoftmax", "x", "z", axis=2)]

    def oracle(x):
        return softmax(x, (1, 2, 3)), np.log(softmax(x, (2, 3)))

    check(nodes, runs((2, 3, 2, 2)), oracle, outputs="y z", opset=11)


def test_softmax_opset13():
    """From opset 13, Softmax covers one axis, by default the last."""
    nodes = [node("Softmax", "x", "y"), node("Softmax", "x", "z", axis=1)]
    feeds = runs((2, 3, 2, 2))
    check(nodes, feeds, lambda x: (softmax(x, -1), softmax(x, 1)), outputs="y z", opset=13)


def test_attributes_opset9():
    """In opset 9, Pad, Clip and Slice take their parameters as attributes."""
    nodes = [
        node("Pad", "x", "p", pads=[1, 0, 0, 2], value=1.5),
        node("Clip", "x", "c", max=0.25),
        node("Slice", "x", "s", starts=[-3], ends=[99], axes=[1]),
    ]

    def oracle(x):
        return np.pad(x, [(1, 0), (0, 2)], constant_values=1.5), np.minimum(x, 0.25), x[:, -3:]

    check(nodes, runs((2, 4)), oracle, outputs="p c s", opset=9)


def test_resize_opset10():
    """Opset 10 Resize takes scales second and samples at index / scale, without half pixels."""
    nodes = [node("Resize", "x scales", "y", mode="linear")]

    def oracle(x):
        return np.interp(np.arange(6) / 2, np.arange(3), x.ravel()).reshape(1, 1, 1, 6)

    constants = {"scales": f32([1, 1, 1, 2])}
    check(nodes, runs((1, 1, 1, 3)), oracle, constants, opset=10)


def test_resize_nearest_rounding():
    """Nearest upsampling by two repeats pixels only under some rounding modes."""
    nodes = [node("Resize", "x _ scales", mode, nearest_mode=mode) for mode in ("floor", "ceil")]
    source = (np.arange(8) + 0.5) / 2 - 0.5

    def oracle(x):
        return tuple(x[..., f(source).clip(0, 3).astype(int)] for f in (np.floor, np.ceil))

    check(nodes, runs((1, 1, 1, 4)), oracle, {"scales": f32([1, 1, 1, 2])}, "floor ceil")


def test_clip_missing_and_crossed_bounds():
    """Clip's lower bound may be omitted, and the upper bound wins if the two cross."""
    nodes = [
        node("Clip", "x _ top", "y"),
        node("Relu", "x", "r"),
        node("Clip", "r bottom top", "z"),
    ]
    constants = {"bottom": f32(-2), "top": f32(-0.5)}
    feeds = [{"x": f32([-3, -1, 0, 2])}]
    check(nodes, feeds, lambda x: (np.minimum(x, -0.5), 0 * x - 0.5), constants, "y z")


def test_clip_bounds_of_rank_one():
    """Published models give Clip one-element vectors where scalars are required."""
    nodes = [node("Clip", "x low high", "y")]
    constants = {"low": f32([0]), "high": f32([0.5])}
    check(nodes, runs((2, 4)), lambda x: x.clip(0, 0.5), constants)


def test_group_norm_opset18():
    """Opset 18 has a scale for each group, and opset 21 one for each channel."""
    scale, bias = randoms(2, 2)
    nodes = [node("GroupNormalization", "x scale bias", "y", num_groups=2)]

    def oracle(x):
        return (standardize(x.reshape(2, -1)) * scale[:, None] + bias[:, None]).reshape(x.shape)

    check(nodes, runs((1, 4, 3)), oracle, {"scale": scale, "bias": bias}, opset=18)


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_one_hot_of_a_negative_index(opset, last):
    """It counts from the end only from opset 11 on."""
    constants, feeds = {"depth": i64(2), "values": f32([0, 1])}, [{"x": i64([0, -1])}]
    nodes = [node("OneHot", "x depth values", "y")]
    check(nodes, feeds, lambda x: f32([[1, 0], [0, last]]), constants, opset=opset)


@pytest.mark.parametrize(("opset", "axis"), [(17, 1), (20, 2)])
def test_the_default_axis_of_a_dft(opset, axis):
    """It is the first axis of the signal before opset 20, and then the last."""

    def oracle(x):
        spectrum = np.fft.fft(x[..., 0], axis=axis)
        return np.stack([spectrum.real, spectrum.imag], -1)

    check([node("DFT", "x", "y")], runs((1, 3, 4, 1)), oracle, opset=opset)


def test_batchnorm_with_momentum_opset9():
    """A momentum does not put BatchNormalization in training mode."""
    constants = batchnorm_constants(3)
    nodes = [node("BatchNormalization", "x scale shift mean var", "y", momentum=0.5)]
    check(nodes, runs((2, 3, 2, 2)), lambda x: batchnorm(x, constants), constants, opset=9)
