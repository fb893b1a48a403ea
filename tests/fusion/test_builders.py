"""The registry of graph-kernel builders, users' builders, and the fallback when they fail."""

import warnings

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.fusing import kernels
from tests.support.models import assert_same, model, node, open_session, random, run_onnxruntime

NODES = [
    node("Mul", "x w", "m", "scale"),
    node("ReduceMax", "m last", "top", "peak", keepdims=0),
    node("Unsqueeze", "top last", "column", "lift"),
    node("Sub", "m column", "y", "shift"),
    node("Softmax", "y", "s", axis=0),
    node("Exp", "s", "e"),
    node("Add", "e w", "z"),
]
CONSTANTS = {"w": random(5), "last": [-1]}
FEEDS = {"x": random(3, 5)}
STATIC = model(NODES, FEEDS, CONSTANTS, "y top z")
DYNAMIC = model(NODES, {"x": (np.float32, ["n", 5])}, CONSTANTS, "y top z")


@pytest.fixture(autouse=True)
def restore_builders():
    before = msd.fusion.builders.handles()
    yield
    for handle in set(msd.fusion.builders.handles()) - set(before):
        handle.remove()


def checked(net, feeds=FEEDS):
    session = open_session(net)
    assert_same(session.run(None, feeds), run_onnxruntime(net, feeds))
    return session


def register(build, dynamic=False, **methods):
    members = {"build": lambda self, subgraph: build(subgraph), **methods}
    builder_class = type("Mine", (msd.fusion.GraphKernelBuilder,), members)
    assert msd.fusion.register("cpu", dynamic=dynamic)(builder_class) is builder_class
    return builder_class


def test_the_builder_depends_on_whether_shapes_are_static():
    assert "by SpecializingBuilder" in checked(STATIC).explain().tasks[0].reason
    assert "by InterpreterBuilder" in checked(DYNAMIC).explain().tasks[0].reason


def test_the_static_builder_leaves_no_tiles_to_work_out():
    def last_kernel(net):
        return checked(net)._sess.runners.main.function.programs[0].tasks[-1].action.name

    assert (last_kernel(STATIC), last_kernel(DYNAMIC)) == ("pointwise_flat", "pointwise")


def test_builder_gives_the_newest_or_nothing():
    mine = register(lambda subgraph: None, dynamic=True)
    assert isinstance(msd.fusion.builder("cpu", dynamic=True), mine)
    assert not isinstance(msd.fusion.builder("cpu", dynamic=False), mine)
    assert msd.fusion.builder("abacus", dynamic=True) is None


def test_only_a_builder_class_can_be_registered():
    with pytest.raises(msd.Error, match="not a GraphKernelBuilder"):
        msd.fusion.register("cpu", dynamic=True)(print)


@pytest.mark.parametrize(
    ("net", "dynamic"), [(STATIC, False), (DYNAMIC, True)], ids=["static", "dynamic"]
)
def test_a_plain_function_serves_as_a_kernel(net, dynamic):
    offered = {}

    def build(subgraph):
        offered[subgraph.ops] = [[x.name for x in xs] for xs in (subgraph.inputs, subgraph.outputs)]
        return subgraph.reference if "Mul" in subgraph.ops else None

    register(build, dynamic)
    session = checked(net)
    assert offered[("Mul", "ReduceMax", "Unsqueeze", "Sub")] == [["x"], ["top", "y"]]
    assert kernels(session) == ["reference", "softmax", "fused"]
    assert list(session.explain().tasks[0].nodes) == ["scale", "peak", "lift", "shift"]


def test_a_session_keeps_the_builders_that_it_began_with():
    session = open_session(DYNAMIC)
    register(lambda subgraph: 1 / 0, dynamic=True)
    register(lambda subgraph: 1 / 0, dynamic=False)
    assert "fused" in kernels(session, {"x": random(0, 5)})


def test_a_result_of_the_wrong_shape_is_an_error():
    register(lambda subgraph: (lambda x: x[:1]) if "Exp" in subgraph.ops else None)
    with pytest.raises(msd.Error, match="shape"):
        open_session(STATIC).run(None, FEEDS)


def assert_unfused_with_one_warning(why):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = checked(DYNAMIC)
        session.run(None, {"x": random(0, 5)})
    assert [why in str(each.message) for each in caught] == [True]
    assert "fused" not in kernels(session, FEEDS)
    assert why in session.explain(FEEDS).tasks[0].reason


@pytest.mark.parametrize(
    ("build", "methods", "why"),
    [
        (lambda subgraph: 1 / 0, {}, "Mine failed (ZeroDivisionError"),
        (lambda subgraph: 7, {}, "which is no kernel"),
        (lambda subgraph: subgraph.reference, {"finish": lambda self: [][0]}, "IndexError"),
    ],
)
def test_a_failing_builder_leaves_the_nodes_unfused(build, methods, why):
    register(build, True, **methods)
    register(build, False, **methods)
    assert_unfused_with_one_warning(why)


def test_with_no_builder_the_nodes_run_unfused():
    with msd.fusion.builders.clear():
        assert_unfused_with_one_warning("no builder")


def test_register_without_its_parentheses_is_an_error():
    with pytest.raises(msd.Error, match="a device is a name"):
        msd.fusion.register(msd.fusion.GraphKernelBuilder)


class Remote:
    """An array of a device."""

    def __init__(self, content):
        self.content = content


@pytest.fixture
def device():
    """A target with kernels for Sin, Neg, Exp and ReduceSum."""
    host, io_copy = msd.Place("cpu"), msd.conversions.io_copy

    def total(x, axes=None, keepdims=1, **others):
        axes = axes.content if isinstance(axes, Remote) else axes
        return Remote(x.content.sum(tuple(axes), keepdims=bool(keepdims)))

    with (
        msd.register_target("device", Remote),
        io_copy.register("device", inputs={0: host}, name="upload")(lambda x: Remote(x)),
        io_copy.register("device", outputs={0: host}, name="download")(lambda x: x.content),
        msd.ops.sin.register("device", name="sin")(lambda x: Remote(np.sin(x.content))),
        msd.ops.neg.register("device", name="neg")(lambda x: Remote(-x.content)),
        msd.ops.exp.register("device", name="exp")(lambda x: Remote(np.exp(x.content))),
        msd.ops.reduce_sum.register("device", opsets=(1, 12))(total),
        msd.use("device", "cpu"),
    ):
        yield


def on_device(build, dynamic=False):
    members = {"build": lambda self, subgraph: build(subgraph)}
    msd.fusion.register("device", dynamic)(type("Its", (msd.fusion.GraphKernelBuilder,), members))


def remotely(subgraph):
    def whole(*arrays):
        return Remote(subgraph.reference(*(x.content for x in arrays)))

    return whole


def chain(*ops):
    names = ["x", *(f"v{at}" for at in range(len(ops) - 1)), "y"]
    return model([node(op, x, y) for op, x, y in zip(ops, names, names[1:], strict=False)], FEEDS)


def test_a_device_fuses_its_own_nodes_once_it_has_a_builder(device):
    net = chain("Abs", "Sqrt", "Sin", "Neg", "Exp", "Cos", "Tanh")
    apart = ["fused", "upload", "sin", "neg", "exp", "download", "fused"]
    assert kernels(checked(net)) == apart
    on_device(remotely)
    assert kernels(checked(net)) == ["fused", "upload", "whole", "download", "fused"]


def test_a_device_that_passes_runs_its_kernels_without_a_warning(device):
    on_device(lambda subgraph: None)
    on_device(remotely, dynamic=True)
    with warnings.catch_warnings(action="error"):
        session = checked(chain("Sin", "Neg"))
    assert kernels(session) == ["upload", "sin", "neg", "download"]
    assert "unfused" in session.explain().tasks[1].reason


def test_a_devices_cluster_does_not_enclose_another_devices_node(device):
    on_device(remotely)
    with msd.ops.add.register("device", name="add")(lambda a, b: Remote(a.content + b.content)):
        nodes = [node("Sin", "x", "s"), node("Cos", "s", "c"), node("Add", "s c", "y")]
        assert "whole" not in kernels(checked(model(nodes, FEEDS)))


def test_a_node_in_an_older_form_joins_no_cluster(device):
    on_device(remotely)
    nodes = [node("Sin", "x", "s"), node("ReduceSum", "s", "y", axes=[1])]
    assert "total" in kernels(checked(model(nodes, FEEDS, opset=11)))


def test_users_kernels_on_the_cpu_join_no_cluster():
    with msd.ops.sin.register(name="mine")(lambda x: np.sin(x)):
        assert "mine" in kernels(checked(chain("Sin", "Neg")))
