"""What the executor itself costs: a tiny run, a trip of a loop, and a step of a stream."""

import numpy as np
import onnxruntime
import pytest

from tests.support.models import graph, model, node, open_session, random

TRIPS = 1000
ROW = (np.float32, (1, 16))


def peer_session(net):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(net, options)


def three_tasks():
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "b"), node("MatMul", "b w", "y")]
    return model(nodes, {"x": ROW}, {"w": random(16, 16)})


def loop(*nodes, carried=ROW):
    inputs = {"i": (np.int64, ()), "go": (bool, ()), "s": carried}
    body = graph(list(nodes), inputs, outputs="go next")
    trips = {"trips": np.array(TRIPS)}
    return model([node("Loop", "trips _ x", "y", body=body)], {"x": ROW}, trips)


MODELS = {
    "a run of three small tasks": three_tasks(),
    f"{TRIPS} trips of a small loop": loop(node("Add", "s x", "next")),
    f"{TRIPS} trips of a loop whose state grows": loop(
        node("Concat", "s x", "next", axis=0), carried=(np.float32, (None, 16))
    ),
}


@pytest.mark.parametrize("title", MODELS)
def test_run(race, title):
    ours, peer = open_session(MODELS[title]), peer_session(MODELS[title])
    feed = {"x": random(1, 16)}
    np.testing.assert_allclose(ours.run(None, feed)[0], peer.run(None, feed)[0], 1e-4, 1e-6)
    race(
        "Executor",
        title,
        ours=lambda: ours.run(None, feed),
        onnxruntime=lambda: peer.run(None, feed),
    )


def test_stream_step(race):
    nodes = [node("MatMul", "h w", "a"), node("Add", "a x", "y"), node("Tanh", "y", "next")]
    net = model(nodes, {"x": ROW, "h": ROW}, {"w": random(16, 16)}, "y next")
    step, peer = open_session(net).stream({"next": "h"}), peer_session(net)
    feed = {"x": random(1, 16)}
    peer_feed = {**feed, "h": np.zeros((1, 16), np.float32)}

    def peer_step():
        _, peer_feed["h"] = peer.run(None, peer_feed)

    race("Executor", "a step of a small stream", ours=lambda: step(feed), onnxruntime=peer_step)
