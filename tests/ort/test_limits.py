"""Hostile sizes and values, in a process with little memory: each is refused, and it lives on."""

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from tests.support.memory import cap_memory
from tests.support.models import graph, model, model_proto, node, open_session
from tests.support.processes import needs_posix, run_script, without_sanitizers

SPARE_BYTES = 512 << 20
X = np.float32([1, 2])
LEAST = np.iinfo(np.int64).min


def one_op(op, fed=True, **inputs):
    """A model of one node and its feeds. The inputs are all fed, or all constants."""
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    feeds = inputs if fed else {}
    return model([node(op, list(inputs), "y")], feeds, {} if fed else inputs), feeds


def doubling_loop():
    state = {"i": np.array(0), "go": np.array(True), "s": (np.float32, [None])}
    body = graph([node("Concat", "s s", "next", axis=0)], state, outputs="go next")
    return model([node("Loop", "n _ x", "y", body=body)], {"x": X}, {"n": np.array(60)}), {"x": X}


def huge_sparse_weight():
    proto = model_proto([], outputs="w")
    values = onnx.numpy_helper.from_array(X, "w")
    indices = onnx.numpy_helper.from_array(np.array([0, 1]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2**28]))
    return proto.SerializeToString(), {}


def mistakes(fed):
    return [
        ("range", one_op("Gather", fed, x=X, at=[2])),
        ("range", one_op("GatherElements", fed, x=X, at=[-3])),
        ("range", one_op("ScatterND", fed, x=X, at=[[2**40]], updates=X[:1])),
        ("zero", one_op("Div", fed, x=[1], by=[0])),
        ("zero", one_op("Mod", fed, x=[1], by=[0])),
        ("overflow", one_op("Div", fed, x=[LEAST], by=[-1])),
        ("-5", one_op("ConstantOfShape", fed, shape=[-5])),
        ("limit|too large", one_op("ConstantOfShape", fed, shape=[2**62, 2**62])),
        ("limit|too large", one_op("Tile", fed, x=X, repeats=[2**62])),
        ("rank 33", one_op("Reshape", fed, x=X[:1], shape=[1] * 33)),
    ]


def exhaustions():
    return [
        *(one_op("ConstantOfShape", fed, shape=[2**32]) for fed in (True, False)),
        *(one_op("Expand", fed, x=X, shape=[2**31, 2]) for fed in (True, False)),
        one_op("Range", start=0, limit=2**34, step=1),
        doubling_loop(),
        huge_sparse_weight(),
    ]


@pytest.mark.parametrize(("problem", "case"), [*mistakes(True), *mistakes(False)], ids=range(20))
def test_a_wrong_value_is_an_error_whether_it_is_fed_or_folded(problem, case):
    content, feeds = case
    with pytest.raises(msd.Error, match=problem):
        open_session(content).run(None, feeds)


def exhaust_memory():
    cases, (sound, feeds) = exhaustions(), one_op("Neg", x=X)
    cap_memory(SPARE_BYTES)
    for content, feed in cases:
        with pytest.raises(msd.Error, match=r"allocate|memory"):
            open_session(content).run(None, feed)
        assert open_session(sound).run(None, feeds)[0].tolist() == [-1, -2]


@without_sanitizers
@needs_posix
def test_a_failed_allocation_is_an_error():
    run_script("from tests.ort.test_limits import exhaust_memory; exhaust_memory()")
