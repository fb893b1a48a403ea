"""Filters of zeros are merged into one, where nothing can tell."""

import numpy as np
import pytest

from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

FEED = {"x": random(2, 5, 6, 7)}
FILTERS, DEAD, OUTPUTS = 50, 21, 7
FIRST = [node("Conv", "x w b", "c"), node("Relu", "c", "h")]


def constants(dead=DEAD, kernel=3):
    w = random(FILTERS, 5, 1, 1, seed=1)
    w[np.random.default_rng(0).permutation(FILTERS)[:dead]] = 0
    v = random(OUTPUTS, FILTERS, kernel, kernel, seed=2) / 8
    return {"w": w, "b": random(FILTERS, seed=3), "v": v}


def filters_in_use(nodes, constants, outputs="y", feed=FEED):
    """Those of the first layer, once the answers are found right."""
    session = assert_matches_onnxruntime(model(nodes, feed, constants, outputs), feed)
    first = next(task for task in session.profile(feed).tasks if task.flops)
    return first.flops // (2 * FEED["x"].size)


@pytest.mark.parametrize("activation", ["Relu", "Gelu", "Sigmoid", "Identity"])
@pytest.mark.parametrize("window", [{}, {"pads": [1, 2, 1, 0], "strides": [2, 1]}])
def test_one_filter_of_zeros_stands_for_the_others(activation, window):
    nodes = [FIRST[0], node(activation, "c", "h"), node("Conv", "h v", "y", **window)]
    assert filters_in_use(nodes, constants()) == 32


@pytest.mark.parametrize(("dead", "used"), [(2, 50), (3, 48), (18, 48), (19, 32), (50, 16)])
def test_only_whole_panels_are_saved(dead, used):
    nodes = [node("Conv", "x w", "h"), node("Conv", "h v", "y")]
    assert filters_in_use(nodes, constants(dead)) == used


def test_an_infinite_input_still_makes_nan():
    x = FEED["x"].copy()
    x[0, 1, 2, 3] = np.inf
    weights = constants(kernel=1)
    weights["v"] = np.abs(weights["v"])
    source = model([*FIRST, node("Conv", "h v", "y")], FEED, weights)
    (y,) = open_session(source).run(None, {"x": x})
    assert np.isnan(y[0, :, 2, 3]).all() and np.isnan(y).sum() == OUTPUTS


def test_look_alikes_keep_their_filters():
    second, weights = node("Conv", "h v", "y"), constants()
    assert filters_in_use([*FIRST, second], weights, "y h") == FILTERS
    grouped = {**weights, "v": random(4, FILTERS // 2, 1, 1)}
    assert filters_in_use([*FIRST, node("Conv", "h v", "y", group=2)], grouped) == FILTERS
    square = {**weights, "v": random(FILTERS, FILTERS, 1, 1) / 8}
    skipping = [*FIRST, node("Conv", "h v", "s"), node("Add", "s h", "y")]
    assert filters_in_use(skipping, square) == FILTERS
    added = [FIRST[0], node("Add", "c r", "h"), second]
    assert filters_in_use(added, weights, feed=FEED | {"r": random(2, FILTERS, 6, 7)}) == FILTERS
    nearly = weights["w"].copy()
    nearly[:, -1] += np.float32(1e-20)
    assert filters_in_use([*FIRST, second], {**weights, "w": nearly}) == FILTERS
    infinite = weights["v"].copy()
    infinite[0] = np.inf
    assert filters_in_use([*FIRST, second], {**weights, "v": infinite}) == FILTERS
