"""The rewrites around convolutions fire, and their look-alikes do not."""

import numpy as np
import pytest

from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

FEED = {"x": random(2, 8, 6, 7)}
W = random(8, 8, 3, 3) / 8
SUBNORMAL = np.float32(1e-40)


def kernels(nodes, constants, outputs="y"):
    session = assert_matches_onnxruntime(model(nodes, FEED, constants, outputs), FEED)
    return [task.kernel.partition("[")[0] for task in session.explain().tasks]


@pytest.mark.parametrize(
    ("pads", "value", "mode", "window", "folds"),
    [
        ([0, 0, 1, 2, 0, 0, 0, 3], 0, "constant", {}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "constant", {"pads": [1, 0, 2, 0], "strides": [2, 2]}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "constant", {"auto_pad": "VALID"}, True),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "constant", {"auto_pad": "SAME_UPPER"}, False),
        ([0, 0, 1, 1, 0, 0, 1, 1], 2, "constant", {}, False),
        ([0, 0, 1, 1, 0, 0, 1, 1], 0, "reflect", {}, False),
        ([0, 0, -1, 1, 0, 0, 1, 1], 0, "constant", {}, False),
        ([1, 0, 1, 1, 0, 0, 1, 1], 0, "constant", {}, False),
    ],
)
def test_only_zeros_round_the_image_become_padding(pads, value, mode, window, folds):
    nodes = [node("Pad", "x pads value", "p", mode=mode), node("Conv", "p w", "y", **window)]
    constants = {"pads": np.array(pads), "value": np.float32(value), "w": W}
    assert ("pad" not in kernels(nodes, constants)) == folds


def test_a_pad_of_listed_axes():
    nodes = [node("Pad", "x pads _ axes", "p"), node("Conv", "p w", "y")]
    constants = {"pads": np.array([1, 0, 2, 3]), "axes": np.array([-1, 2]), "w": W}
    assert "pad" not in kernels(nodes, constants)


@pytest.mark.parametrize(
    ("parts", "axis", "copies"),
    [("a p", 1, 0), ("p a", -3, 0), ("a x p", 1, 1), ("a p a", 1, 1), ("a p", 2, 2)],
)
def test_images_are_written_into_a_concat_of_channels(parts, axis, copies):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("MaxPool", "a", "p", kernel_shape=[3, 3], pads=[1] * 4),
        node("Concat", parts, "y", axis=axis),
        node("Exp", "a", "z"),
    ]
    assert kernels(nodes, {"w": W}, "y z p").count("concat") == copies


def convolved(x, w, bias):
    nodes = [node("Conv", "x w", "c"), node("Add", "c b", "y")]
    constants = {"w": np.float32(w).reshape(2, 1, 1, 1), "b": np.float32(bias).reshape(2, 1, 1)}
    feed = {"x": np.full((1, 1, 1, 1), x, np.float32)}
    return open_session(model(nodes, feed, constants)).run(None, feed)[0].ravel().tolist()


def test_decayed_weights_beside_ordinary_ones_are_kept():
    assert convolved(1, [2, SUBNORMAL], [1, SUBNORMAL]) == [3, 2 * SUBNORMAL]


@pytest.mark.parametrize("adds_apart", [False, True])
@pytest.mark.parametrize(
    ("reader", "activation", "outputs", "is_dropped"),
    [
        (SUBNORMAL, "Relu", "y", True),
        (1, "Relu", "y", False),
        (SUBNORMAL, "Sqrt", "y", False),
        (SUBNORMAL, "Relu", "y r", False),
    ],
)
def test_a_tiny_bias_goes_only_if_no_sum_can_tell(
    reader, activation, outputs, is_dropped, adds_apart
):
    bias = np.float32([1, SUBNORMAL])
    first = [node("Conv", "x w", "c"), node("Add", "c b", "a")]
    nodes = [
        *(first if adds_apart else [node("Conv", "x w b", "a")]),
        node(activation, "a", "r"),
        node("Conv", "r v", "y"),
    ]
    constants = {
        "w": np.zeros((2, 1, 1), np.float32),
        "b": bias[:, None] if adds_apart else bias,
        "v": np.float32([0, reader]).reshape(1, 2, 1),
    }
    feed = {"x": random(1, 1, 1)}
    session = assert_matches_onnxruntime(model(nodes, feed, constants, outputs), feed)
    ((plan, _),) = session._sess.runners.main.function.linked
    operands = [each.array for each in plan.externals.weights.values()]
    assert any(np.array_equal(np.ravel(each), [1, 0]) for each in operands) == is_dropped


def test_subnormal_inputs_and_wholly_tiny_weights_are_kept():
    assert convolved(SUBNORMAL, [2, 1], [0, 0]) == [2 * SUBNORMAL, SUBNORMAL]
    assert convolved(1, [SUBNORMAL, 0], [0, SUBNORMAL]) == [SUBNORMAL, SUBNORMAL]
