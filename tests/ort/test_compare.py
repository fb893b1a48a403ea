"""`msd.compare`."""

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import graph, model, node, random

FEED = {"x": random(4, 16)}
NETWORK = model(
    [
        node("MatMul", "x w", "a", name="first"),
        node("Add", "a bias", "b", name="shift"),
        node("Relu", "b", "c", name="relu"),
        node("MatMul", "c w", "d", name="second"),
        node("Softmax", "d", "y", name="softmax"),
    ],
    FEED,
    {"w": random(16, 16), "bias": random(16)},
)


def test_a_sound_model_has_no_divergence():
    assert msd.compare(NETWORK, FEED) is None


def test_the_first_wrong_node_is_named_not_those_after_it():
    with msd.ops.relu.register("cpu", "float32", name="leaky")(lambda x: np.maximum(x, 0.1 * x)):
        found = msd.compare(NETWORK, FEED)
    assert (found.node, found.op, found.value, found.kernel) == ("relu", "Relu", "c", "leaky")
    assert "'relu'" in str(found) and "elements differ" in str(found)


def test_an_error_that_never_reaches_an_output_is_found():
    def wrong_where_negative(a, bias):
        return np.where(a + bias < 0, 2 * (a + bias), a + bias)

    assert msd.compare(NETWORK, FEED, kernels={"shift": wrong_where_negative}).node == "shift"


def test_a_fault_that_only_fusion_has_is_found():
    nodes = [node("Exp", "x", "e", name="exp"), node("Sin", "e", "y", name="sin")]

    @msd.fusion.register("cpu", dynamic=False)
    class Faulty(msd.fusion.GraphKernelBuilder):
        def build(self, subgraph):
            return np.exp

    try:
        found = msd.compare(model(nodes, FEED), FEED)
    finally:
        msd.fusion.builders.handles()[0].remove()
    assert (found.node, set(found.nodes)) == ("sin", {"exp", "sin"})


@pytest.mark.parametrize(("tolerance", "parts"), [(None, False), (1e-6, True)])
def test_the_tolerance_decides_about_small_errors(tolerance, parts):
    kernels = {"relu": lambda x: np.maximum(x, 0) * np.float32(1.00001)}
    assert (msd.compare(NETWORK, FEED, kernels=kernels, tolerance=tolerance) is not None) == parts


def test_nodes_in_a_loop_are_compared_trip_by_trip():
    body = graph(
        [node("Abs", "x", "size", name="inner"), node("Add", "size size", "next")],
        {"i": np.array(0), "go": np.array(True), "x": FEED["x"]},
        outputs="go next",
    )
    looping = model([node("Loop", "trips _ x", "y", body=body)], FEED, {"trips": np.array(4)})
    assert msd.compare(looping, FEED) is None
    found = msd.compare(looping, FEED, kernels={"inner": lambda x: np.minimum(np.abs(x), 8)})
    assert found.node == "inner"


def test_the_result_of_a_rewrite_is_compared_under_its_name_in_the_model():
    feed = {"x": random(1, 8, 6, 6)}
    nodes = [
        node("Conv", "x w", "c", name="conv"),
        node("BatchNormalization", "c k k k variance", "n", name="norm"),
        node("Relu", "n", "r", name="relu"),
        node("Conv", "r w", "y", name="last"),
    ]
    constants = {"w": random(8, 8, 3, 3), "k": random(8), "variance": np.full(8, 3, np.float32)}
    # Folding the normalisation into the weights rounds differently, which no tolerance hides here.
    found = msd.compare(model(nodes, feed, constants), feed, tolerance=0)
    assert (found.node, found.value, set(found.nodes)) == ("relu", "r", {"conv", "norm", "relu"})
