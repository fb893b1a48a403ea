import pickle
import subprocess
import sys
import traceback

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import RegistrationError, UnsupportedError
from tests.support.models import assert_same, model, node, open_session, random, run_onnxruntime

X, W = random(2, 3), random(3, 3)
FEEDS = {"x": X}
NET = model(
    [
        node("MatMul", "x w", "a", "project"),
        node("Relu", "a", "b", "first"),
        node("Neg", "b", "c", "negate"),
        node("Relu", "c", "y", "second"),
    ],
    {"x": (np.float32, ["n", 3])},
    {"w": W},
)


def run(source, feeds=FEEDS, **arguments):
    return open_session(source, **arguments).run(None, feeds)[0]


def task_of(session, name):
    (task,) = [task for task in session.explain().tasks if name in task.nodes]
    return task


def test_a_registered_kernel_runs_in_the_sessions_made_while_it_was_there():
    before = open_session(NET)
    with msd.ops.relu.register(precision="float32", name="mine", version="7")(np.abs):
        during = open_session(NET)
        assert not before.run(None, FEEDS)[0].any()
    assert_same(during.run(None, FEEDS), [np.abs(X @ W)])
    task = task_of(during, "first")
    assert (task.kernel, tuple(task.nodes)) == ("mine", ("first",))
    assert "version 7" in task.reason and "test_overrides.py" in str(during.explain())


def test_a_node_name_beats_an_op_type():
    result = run(NET, kernels={"Relu": np.abs, "second": lambda x: x * 2})
    assert_same(result, -2 * np.abs(X @ W))


def test_an_overridden_node_of_constants_is_not_folded():
    net, calls = model([node("Neg", "w", "y")], FEEDS, {"w": W}), []
    session = open_session(net, kernels={"Neg": lambda x: calls.append(1) or x})
    assert_same([session.run(None, FEEDS)[0] for _ in range(2)], [W, W])
    assert len(calls) == 2


def test_an_override_serves_the_models_nodes_not_the_parts_of_composites():
    net = model([node("Sum", "x x x", "s"), node("Add", "s x", "y")], FEEDS)
    with msd.ops.add.register()(lambda a, b: a - b):
        assert_same(run(net), 2 * X)


def test_inputs_are_read_only_views_that_may_be_kept():
    kept = []
    session = open_session(NET, kernels={"MatMul": lambda x, w: kept.append(x) or x @ w})
    session.run(None, FEEDS)
    assert np.shares_memory(kept[0], X) and not kept[0].flags.writeable
    session = open_session(NET, kernels={"second": lambda x: kept.append(x) or x})
    session.run(None, FEEDS)
    del session
    assert np.isfinite(kept[1]).all()


def test_an_exception_keeps_its_traceback_and_names_the_node():
    def failing(x):
        raise ZeroDivisionError("on purpose")

    with pytest.raises(ZeroDivisionError) as raised:
        run(NET, kernels={"second": failing})
    text = "".join(traceback.format_exception(raised.value))
    assert "in failing" in text and "'second'" in text.rpartition("ZeroDivisionError")[2]


@pytest.mark.parametrize("wrong", [lambda x: x[:1], lambda x: x.astype(np.float64), lambda x: None])
def test_a_wrong_result_is_an_error(wrong):
    with pytest.raises(msd.Error, match="second"):
        run(NET, kernels={"second": wrong})


def test_a_name_that_matches_nothing_gets_suggestions():
    with pytest.raises(RegistrationError, match=r"'relu'.*did you mean 'Relu'"):
        open_session(NET, kernels={"relu": np.abs})
    with pytest.raises(RegistrationError, match="callable"):
        open_session(NET, kernels={"Relu": 3})


def test_kernels_can_serve_an_op_that_nobody_defined():
    net = model([node("test::Unheard", "x", "u", gain=2.0), node("Neg", "u", "y")], FEEDS)
    with pytest.raises(UnsupportedError, match="Unheard"):
        open_session(net)
    assert_same(run(net, kernels={"Unheard": lambda x, gain: x[:1] * gain}), -2 * X[:1])


def test_one_of_our_kernels_can_be_named_for_a_node():
    session = open_session(NET, kernels={"first": msd.ops.relu.reference})
    session.run(None, FEEDS)
    assert task_of(session, "first").place.target == "reference"
    (for_doubles, *_) = msd.lookup("Relu", "cpu", "float64", "contiguous")
    with pytest.raises(msd.DispatchError, match="float32, not float64"):
        run(NET, kernels={"first": for_doubles})


@pytest.mark.parametrize("has_rule", [True, False])
def test_a_custom_op_serves_its_domain(has_rule):
    def rule(x, *, copies):
        return [msd.Spec(x.dtype, (x.shape[0] * copies, x.shape[1])), msd.Spec("int64", ())]

    @msd.op(name="Stack", domain="test", shape=rule if has_rule else None)
    def stack(x, *, copies=2):
        return np.concatenate([x] * copies), np.int64(len(x))

    nodes = [node("test::Stack", "x", "s rows"), node("Neg", "s", "y")]
    session = open_session(model(nodes, {"x": (np.float32, ["n", 3])}, outputs="y rows"))
    for x in (X, X[:1], X):
        assert_same(session.run(None, {"x": x}), [-np.tile(x, (2, 1)), np.array(len(x))])


def test_a_rule_that_returns_its_input_does_not_make_the_result_constant():
    msd.op(name="Twice", domain="test", shape=lambda x: x)(lambda x: x * 2)
    net = model([node("test::Twice", "w", "t"), node("MatMul", "x t", "y")], FEEDS, {"w": W})
    assert_same(run(net), X @ W * 2)


def test_a_precision_holds_even_where_the_types_are_known_only_at_run_time():
    msd.op(name="Widen", domain="test")(lambda x: x.astype(np.float64))
    last = msd.op(name="Last", domain="test")(lambda x: x)
    last.register(precision="float64")(lambda x: x * 64)
    last.register(precision="float32")(lambda x: x * 32)
    net = model([node("test::Widen", "x", "d"), node("test::Last", "d", "y")], FEEDS)
    assert_same(run(net), X.astype(np.float64) * 64)


def test_a_class_kernel_is_made_once_for_each_node_and_prepared_for_each_shape():
    made = []

    class Product:
        def __init__(self):
            self.shapes = []
            made.append(self)

        def prepare(self, x, w):
            self.shapes.append(x.shape)
            self.weights = w.value.copy()

        def __call__(self, x, w):
            return x @ self.weights

    nodes = [node("MatMul", "x w", "a"), node("MatMul", "a v", "y")]
    net = model(nodes, {"x": (np.float32, None)}, {"w": W, "v": -W})
    session = open_session(net, kernels={"MatMul": Product})
    for x in (X, X, X[:1], X[0]):
        assert_same(session.run(None, {"x": x}), [x @ W @ -W])
    assert [each.shapes for each in made] == [[(2, 3), (1, 3), (3,)]] * 2


def test_when_gets_specs_and_steers_each_shape():
    with msd.ops.relu.register(when=lambda x: x.shape[0] > 1)(np.abs):
        session = open_session(NET)
    answers = [session.run(None, {"x": x})[0].any() for x in (X, X[:1], random(5, 3))]
    assert answers == [True, False, True]


def test_a_pin_steers_the_planner_for_its_shapes():
    op = msd.op(name="Tuned", domain="test", shape=lambda x: x)(lambda x: x + 0)
    ran = []
    first = op.register()(lambda x: ran.append("pinned") or x)
    with msd.use("cpu"):
        pin = msd.tune(op, (X,))
    op.register()(lambda x: ran.append("newest") or x)
    session = open_session(model([node("test::Tuned", "x", "y")], {"x": (np.float32, ["n", 3])}))
    ran.clear()
    for x in (X[:1], X):
        session.run(None, {"x": x})
    assert ran == ["newest", "pinned"] and pin.kernel is first


CUBE = {"x": random(2, 3, 4)}


@pytest.mark.parametrize(("opset", "is_picked"), [(11, True), (12, True), (13, False)])
def test_a_kernel_for_older_opsets_gets_those_nodes_as_the_model_wrote_them(opset, is_picked):
    seen, net = [], model([node("Softmax", "x", "y", axis=1)], CUBE, opset=opset)
    with msd.ops.softmax.register(opsets=(1, 12))(
        lambda x, axis: seen.append((x.shape, axis)) or x
    ):
        run(net, CUBE)
    assert seen == [((2, 3, 4), 1)] * is_picked


def test_a_kernel_for_the_newest_form_gets_older_nodes_restated():
    def softmax(x, *, axis=-1):
        seen.append(x.shape)
        return msd.ops.softmax.reference(x, axis=axis)

    seen, net = [], model([node("Softmax", "x", "y", axis=1)], CUBE, opset=11)
    assert_same(run(net, CUBE, kernels={"Softmax": softmax}), run_onnxruntime(net, CUBE)[0])
    assert len(seen) == 1
    with msd.ops.softmax.register(opsets=(13, None))(softmax):
        run(net, CUBE)
    assert len(seen) == 1


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, *, axes, keepdims: x.max(tuple(axes), keepdims=bool(keepdims)),
        lambda x, axes=None, *, keepdims=1: x.max(tuple(axes), keepdims=bool(keepdims)),
        lambda x, **attributes: x.max(tuple(attributes["axes"])),
    ],
)
def test_the_kernels_parameters_decide_between_attribute_and_input(kernel):
    net = model([node("ReduceSum", "x", "y", axes=[1], keepdims=0)], CUBE, opset=11)
    assert_same(run(net, CUBE, kernels={"ReduceSum": kernel}), CUBE["x"].max(1))


def test_an_override_runs_where_the_older_node_is_restated_as_other_ops():
    net = model([node("Upsample", "x", "y", scales=[1.0, 1.0, 1.0])], CUBE, opset=7)
    assert_same(run(net, CUBE, kernels={"Upsample": lambda x, **_: -x}), -CUBE["x"])


def test_a_number_from_an_op_with_no_rule_is_a_tensor():
    msd.op(name="Count", domain="test")(lambda x: x.size)
    assert_same(
        run(model([node("test::Count", "x", "n"), node("Neg", "n", "y")], FEEDS)), np.array(-6)
    )


def run_elsewhere(session):
    script = (
        "import pickle, sys; s, f = pickle.load(sys.stdin.buffer); print(s.run(None, f)[0].sum())"
    )
    payload = pickle.dumps((session, FEEDS))
    return subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True)


def test_a_pickled_session_keeps_the_kernels_that_it_was_made_with():
    plain = pickle.dumps(open_session(NET))
    with msd.ops.relu.register()(np.abs), msd.ops.tanh.register()(lambda x: x):
        session = open_session(NET)
        assert not pickle.loads(plain).run(None, FEEDS)[0].any()
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), [np.abs(X @ W)])
    assert float(run_elsewhere(session).stdout) == pytest.approx(np.abs(X @ W).sum(), rel=1e-5)


def test_a_lambda_kernel_survives_pickling_here_and_is_a_clear_error_elsewhere():
    with msd.ops.relu.register()(lambda x: abs(x)):
        session = open_session(NET)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), [np.abs(X @ W)])
    assert b"cannot be sent to another process" in run_elsewhere(session).stderr
