import json
import random as seeded
import threading
import time

import numpy as np
import pytest

import ms_dispatch.ort as ort
from tests.support.models import assert_same, graph, model, node, open_session, random


def parallel_session(net, streams=2, **arguments):
    options = ort.SessionOptions()
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.inter_op_num_threads, options.intra_op_num_threads = streams, 2
    return ort.InferenceSession(net, options, **arguments)


def kernels_of(session):
    return [task.kernel for task in session.explain().tasks]


def diamond():
    nodes = [
        node("Softmax", "x", "a"),
        node("Sin", "a", "b", name="left"),
        node("Cos", "a", "c", name="right"),
        node("Softmax", "c", "d", name="after"),
        node("Add", "b d", "y"),
    ]
    return model(nodes, {"x": random(4)})


def random_graph(seed):
    rng, names, nodes = seeded.Random(seed), ["x"], []
    for index in range(25):
        op = rng.choice(["MatMul", "Softmax", "Add", "Tanh", "Transpose", "Relu"])
        inputs = rng.choices(names[-6:], k=2 if op in ("MatMul", "Add") else 1)
        nodes.append(node(op, inputs, [f"v{index}"]))
        names.append(f"v{index}")
    nodes.append(node("Concat", rng.sample(names, 8), "y", axis=0))
    return model(nodes, {"x": (np.float32, ("n", "n"))})


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_give_the_serial_answer(seed):
    net, kernels = random_graph(seed), {"Softmax": np.sin} if seed % 4 == 0 else {}
    serial = open_session(net, kernels=kernels)
    parallel = parallel_session(net, 2 + seed % 3, kernels=kernels)
    for size in (3, 70, 20, 70):
        feed = {"x": random(size, size) / size}
        assert_same(parallel.run(None, feed), serial.run(None, feed), rtol=1e-5)
    assert "stream_active" in kernels_of(parallel)
    assert not any(kernel.startswith("stream_") for kernel in kernels_of(serial))


def test_independent_branches_run_at_once_and_the_profile_shows_it(tmp_path):
    meeting = threading.Barrier(2, timeout=10)

    def meet(x):
        meeting.wait()
        return x

    session = parallel_session(diamond(), kernels={"left": meet, "right": meet})
    session.profile({"x": random(4)}).save(tmp_path / "trace.json")
    events = {event["name"]: event for event in json.loads((tmp_path / "trace.json").read_text())}
    left, right = events["left"], events["right"]
    assert left["tid"] != right["tid"]
    assert max(left["ts"], right["ts"]) < min(e["ts"] + e["dur"] for e in (left, right))


def test_a_chain_stays_on_one_stream():
    net = model([node("Softmax", "x", "a"), node("MatMul", "a a", "y")], {"x": random(3, 3)})
    assert not any(kernel.startswith("stream_") for kernel in kernels_of(parallel_session(net)))


@pytest.mark.parametrize(("failing", "slow"), [("left", "right"), ("right", "left")])
def test_an_error_on_one_stream_stops_them_all(failing, slow):
    failures, later = [ZeroDivisionError("once")], []

    def fail_once(x):
        if failures:
            raise failures.pop()
        return x

    kernels = {
        failing: fail_once,
        slow: lambda x: time.sleep(0.2) or x,
        "after": lambda x: later.append(x) or x,
    }
    session, feed = parallel_session(diamond(), kernels=kernels), {"x": np.zeros(4, np.float32)}
    with pytest.raises(ZeroDivisionError, match=failing):
        session.run(None, feed)
    assert not later
    assert session.run(None, feed)[0].tolist() == [0.5] * 4


def test_streams_inside_a_loop():
    nodes = [node("MatMul", "s x", "a"), node("Softmax", "s", "b"), node("Sub", "a b", "next")]
    inputs = {"i": (np.int64, ()), "go": (bool, ()), "s": None}
    loop = node("Loop", "count _ x", "y", body=graph(nodes, inputs, outputs="go next"))
    feed = {"x": random(20, 20) / 9}
    net = model([loop], feed, {"count": np.array(6)})
    session = parallel_session(net)
    assert_same(session.run(None, feed), open_session(net).run(None, feed))
    assert "stream_active" in kernels_of(session)
