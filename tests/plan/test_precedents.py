"""Nodes that are alike share what the planner decides, and those that only seem so do not."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.graph import Assumptions, Node, Spec, Value, constant_spec
from ms_dispatch.opdef.kernels import NativeKernel
from ms_dispatch.plan.pick import Picker
from ms_dispatch.plan.precedents import Precedents
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

X = random(2, 3)
CHAIN = model(
    [node("Softmax", f"v{at}", f"v{at + 1}", f"layer{at}") for at in range(4)],
    {"v0": (np.float32, ["n", 3])},
    outputs="v4",
)


def constant(*items):
    return Value(spec=constant_spec(np.array(items)))


def variable(dtype, *shape):
    return Value(spec=Spec(dtype, shape))


def test_nodes_that_are_alike_are_picked_for_once(monkeypatch):
    asked, choose = [], Picker.choose

    def watched(picker, node, results):
        asked.append(node.name)
        return choose(picker, node, results)

    monkeypatch.setattr(Picker, "choose", watched)
    assert_matches_onnxruntime(CHAIN, {"v0": X})
    assert asked == ["layer0"]


def test_any_difference_that_a_rule_can_see_makes_another_kind():
    assumptions = Assumptions()
    precedents, n, m = Precedents(assumptions), assumptions.size("n", 2), assumptions.size("m", 2)

    def kinds():
        x = variable("f8", 2)
        seconds = [x, None, *(variable("f8", size) for size in (2, 3, n, m)), variable("f4", 2)]
        seconds += [constant(1.0, 2.0), constant(1, 2), constant(2, 1)]
        nodes = [Node("Op", [x, second], []) for second in seconds]
        nodes += [Node("Op", [x], [], {"a": a}) for a in (0, 0.0, -0.0, False, (0,), (0, 0), "0")]
        nodes += [Node("Op", [x], []), Node("Op", [x], [None]), Node("Op", [x], [], opset=9)]
        return [*map(precedents.of, nodes)]

    first = kinds()
    assert len(set(first)) == len(first) and kinds() == first
    assert len(assumptions.guards) == 4, "comparing kinds records none"
    assert n == m and set(kinds()).isdisjoint(first)


def test_a_rule_that_reads_floats_is_asked_for_each_node():
    nodes = [node("Resize", f"x _ by{scale}", f"y{scale}") for scale in (2, 3)]
    scales = {f"by{scale}": np.float32([1, scale]) for scale in (2, 3)}
    assert_matches_onnxruntime(model(nodes, {"x": X}, scales, "y2 y3"), {"x": X})


@pytest.mark.parametrize("hook", ["kernel", "pin", "format"])
def test_a_users_callback_is_asked_about_every_node(msd_registries, hook):
    def count_calls(source):
        calls.clear()
        open_session(source)
        return len(calls)

    def decline(*arguments, **attributes):
        calls.append(arguments)

    calls, softmax = [], msd.ops.softmax
    if hook == "kernel":
        softmax.register(precision="float32", when=decline)(lambda x, axis=-1: x)
    elif hook == "pin":
        softmax.pin(softmax.reference, when=decline)
    else:
        msd.storage.register("Softmax").set_index_format(0, decline)
    one = model([node("Softmax", "v0", "y")], {"v0": (np.float32, ["n", 3])})
    assert count_calls(CHAIN) == 4 * count_calls(one) > 0


def test_a_kernel_given_for_one_node_runs_that_node_alone():
    session = open_session(CHAIN, kernels={"layer2": lambda x, axis=-1: x})
    kernels = {task.nodes[0]: task.kernel for task in session.explain().tasks if task.nodes}
    assert kernels["layer0"] == kernels["layer1"] == kernels["layer3"] != kernels["layer2"]


def test_nodes_that_are_alike_are_lowered_once_and_keep_their_names(monkeypatch):
    lowered, lower = [], NativeKernel.lower

    def watched(kernel, ctx, *inputs, **attributes):
        lowered.append(ctx.node.name)
        return lower(kernel, ctx, *inputs, **attributes)

    monkeypatch.setattr(NativeKernel, "lower", watched)
    session = assert_matches_onnxruntime(CHAIN, {"v0": X}, {"v0": random(5, 3)})
    assert lowered == ["layer0", "layer1"], "the first reads an input, and the others the arena"
    assert [task.nodes[0] for task in session.explain().tasks] == [f"layer{n}" for n in range(4)]


@pytest.mark.parametrize("keeps_weights_as_given", [False, True])
def test_layers_that_are_alike_have_their_own_weights(msd_registries, keeps_weights_as_given):
    if keeps_weights_as_given:
        msd.storage.config("MatMul").remove()
    nodes, constants = [], {}
    for at in range(4):
        shapes = {f"w{at}": (8, 8), f"b{at}": (8,), f"limit{at}": ()}
        constants |= {name: random(*shape, seed=at) for name, shape in shapes.items()}
        nodes += [
            node("MatMul", f"v{at} w{at}", f"product{at}"),
            node("Add", f"product{at} b{at}", f"sum{at}"),
            node("Softmax", f"sum{at}", f"shares{at}"),
            node("Sub", f"shares{at} limit{at}", f"v{at + 1}"),
        ]
    feeds = {"v0": random(3, 8)}
    assert_matches_onnxruntime(model(nodes, feeds, constants, "v1 v2 v3 v4"), feeds)


def test_tasks_are_not_repeated_for_other_strides_or_offsets():
    nodes = [
        node("Softmax", "x", "whole"),
        node("Split", "whole", "top bottom", num_outputs=2),
        node("Transpose", "top", "turned"),
        *(node("Exp", name, f"y_{name}") for name in ("top", "bottom", "turned")),
    ]
    feeds = {"x": random(6, 3)}
    assert_matches_onnxruntime(model(nodes, feeds, {}, "y_top y_bottom y_turned"), feeds)
