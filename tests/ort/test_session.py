"""What a session does beyond onnxruntime's API, and how it behaves in a long-lived process."""

import copy
import gc
import inspect
import json
import multiprocessing
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.graph import constant_of
from tests.support.calls import python_calls
from tests.support.models import assert_same, model, model_proto, node, open_session, random
from tests.support.processes import needs_posix

X, W = random(2, 8), random(8, 8)
FEED = {"x": X}
Y = np.maximum(X @ W, 0)
ROWS = (np.float32, ["rows", 8])
LAYER = model(
    [node("MatMul", "x w", "m", name="product"), node("Relu", "m", "y", name="relu")],
    {"x": ROWS},
    {"w": W},
)


def halve(x):
    return x / 2


@pytest.mark.parametrize("names", [None, ["y", "z"], ["z"]])
def test_a_run_makes_one_python_call(names):
    nodes = [node("Neg", "x", "y"), node("Abs", "x", "z")]
    session = open_session(model(nodes, {"x": ROWS}, outputs="y z"))
    session.run(names, FEED)
    assert python_calls(session.run, names, {"x": random(5, 8)}) == 1


def test_outputs_that_are_not_asked_for_are_not_computed():
    feed = {"x": X, "i": np.array([9])}
    nodes = [node("Neg", "x", "y"), node("Gather", "x i", "z")]
    session = open_session(model(nodes, feed, outputs="y z"))
    assert_same(session.run(["y"], feed), [-X])
    with pytest.raises(msd.Error, match="Gather"):
        session.run(None, feed)


def test_many_sets_of_outputs_stay_right():
    names = [f"y{at}" for at in range(20)]
    constants = {f"k{at}": np.float32(at) for at in range(20)}
    nodes = [node("Add", ["x", k], [y]) for k, y in zip(constants, names, strict=True)]
    session = open_session(model(nodes, FEED, constants, names))
    for at in [*range(20), 0]:
        assert_same(session.run([names[at]], FEED), [X + at])


def test_an_output_listed_twice_comes_twice():
    proto = model_proto([node("Neg", "x", "y")], FEED)
    proto.graph.output.add(name="y")
    session = open_session(proto.SerializeToString())
    first, second = session.run(None, FEED)
    assert_same([first, second, *session.run(["y"], FEED)], [-X] * 3)
    assert not np.shares_memory(first, second)


def test_an_unknown_keyword_warns():
    with pytest.warns(UserWarning, match=r"\['kernel'\]"):
        session = open_session(LAYER, kernel={"Relu": halve}, disabled_optimizers=[])
    assert_same(session.run(None, FEED), [Y])


def test_every_unsupported_op_is_listed():
    nodes = [node("vendor::Blur", "x", "b", name="first"), node("Sharpen", "b", "y", name="second")]
    with pytest.raises(msd.Error, match=r"vendor::Blur.*first.*Sharpen.*second"):
        open_session(model(nodes, FEED))


def test_explain_names_kernels_nodes_and_fallbacks():
    report = open_session(LAYER).explain()
    assert {name for task in report.tasks for name in task.nodes} == {"product", "relu"}
    assert all(task.place.target == "cpu" and task.kernel and task.reason for task in report.tasks)
    assert report.fallbacks == () and report.tasks[0].kernel in str(report)
    with msd.use("reference"):
        assert open_session(LAYER).explain().fallbacks == ("product", "relu")


def test_explain_goes_on_through_what_is_planned_at_run_time():
    nodes = [node("NonZero", "x", "n"), node("Neg", "n", "y", name="late")]
    session = open_session(model(nodes, {"x": (np.float32, None)}))
    with pytest.raises(msd.Error, match="give a feed"):
        session.explain()
    assert any("late" in task.nodes for task in session.explain(FEED).tasks)


def test_a_stream_starts_from_an_initializer_and_keeps_its_state():
    nodes = [node("Add", "total x", "next"), node("Neg", "next", "y")]
    session = open_session(model(nodes, {"x": X, "total": X}, {"total": 2 * X}, "next y"))
    step = session.stream(state={"next": "total"})
    assert_same([step(FEED), step(FEED)], [[-3 * X], [-4 * X]])
    step.reset()
    assert_same(step(FEED), [-3 * X])


def test_a_profile_has_a_time_for_each_task(tmp_path):
    profile = open_session(LAYER).profile({"x": X.tolist()})
    assert profile.tasks and all(task.seconds > 0 for task in profile.tasks)
    profile.save(tmp_path / "trace.json")
    assert "product" in json.loads((tmp_path / "trace.json").read_text())[0]["name"]


@pytest.mark.parametrize("from_path", [True, False])
def test_a_pickled_session_needs_no_file_and_keeps_its_kernels(tmp_path, from_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(LAYER)
    session = open_session(path if from_path else LAYER, kernels={"relu": halve})
    session.run(None, FEED)
    path.unlink()
    for twin in (pickle.loads(pickle.dumps(session)), copy.deepcopy(session)):
        assert_same(twin.run(None, FEED), [X @ W / 2])
        assert twin.get_session_options().intra_op_num_threads == 1


def test_a_pickled_session_keeps_its_scope():
    with msd.use("reference"):
        session = open_session(LAYER)
    assert pickle.loads(pickle.dumps(session)).explain().fallbacks == ("product", "relu")


def test_errors_pickle_with_their_class():
    with pytest.raises(msd.Error) as caught:
        open_session(LAYER).run(None, {"x": X.T})
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (type(twin), str(twin)) == (type(caught.value), str(caught.value))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@needs_posix
def test_a_forked_child_runs_and_plans():
    session, large = open_session(LAYER, threads=2), random(20000, 8)
    session.run(None, {"x": large})

    def work():
        assert_same(session.run(None, {"x": large}), [np.maximum(large @ W, 0)])
        assert session.run(None, {"x": X[:0]})[0].shape == (0, 8)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_eight_threads_give_the_serial_answers_from_the_first_run():
    session = open_session(LAYER)
    feeds = [{"x": random(rows % 7, 8, seed=rows)} for rows in range(200)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda feed: session.run(["y"], feed), feeds))
    assert_same(together, [session.run(None, feed) for feed in feeds], rtol=0, atol=0)


def test_dropping_a_session_frees_its_weights():
    session = open_session(LAYER)
    assert_same(session.run(["y"], FEED), [Y])
    weight = weakref.ref(constant_of(session._sess.source.model.graph.nodes[0].inputs[1].spec))
    del session
    gc.collect()
    assert weight() is None


class Labelled(msd.InferenceSession):
    def __init__(self, label):
        super().__init__(LAYER)
        self.label = label


def test_a_pickled_session_keeps_its_class_and_the_attributes_that_it_was_given():
    twin = pickle.loads(pickle.dumps(Labelled("first")))
    assert (type(twin), twin.label) == (Labelled, "first")
    assert_same(twin.run(None, FEED), [Y])


def test_output_names_may_be_any_iterable_but_a_string():
    nodes = [node("Neg", "x", "y"), node("Abs", "x", "z")]
    session = open_session(model(nodes, FEED, outputs="y z"))
    assert_same(session.run(iter(["z"]), FEED), [abs(X)])
    with pytest.raises(TypeError, match="is a list"):
        session.run("z", FEED)


@pytest.mark.parametrize(
    "call",
    [
        lambda: open_session(LAYER, threads="2"),
        lambda: msd.compare(open_session(LAYER), FEED),
        lambda: open_session(LAYER).stream({"y": "x"}, [X]),
    ],
)
def test_an_argument_of_the_wrong_type_is_our_error_and_a_type_error(call):
    with pytest.raises(TypeError) as caught:
        call()
    assert isinstance(caught.value, msd.Error)


def test_explain_follows_more_deferred_tasks_than_python_recurses():
    count = 60
    nodes = [node("Compress", f"v{at} v{at}", f"v{at + 1}") for at in range(count)]
    feed = {"v0": np.ones(3, bool)}
    session = open_session(model(nodes, feed, outputs=f"v{count}"))
    session.run(None, feed)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + count // 2)
    try:
        tasks = session.explain().tasks
    finally:
        sys.setrecursionlimit(limit)
    assert [task.op for task in tasks].count("Deferred") == count
