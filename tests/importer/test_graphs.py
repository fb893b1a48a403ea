"""Names, order, scopes and functions."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import ms_dispatch as msd
from ms_dispatch import importer
from ms_dispatch.dispatch import find_op
from ms_dispatch.importer.limits import MAX_NESTING
from tests.support.models import (
    assert_matches_onnxruntime,
    declare,
    graph,
    model,
    model_proto,
    node,
    open_session,
    random,
)

X = {"x": random(2, 3)}
FLAG_AND_X = {"flag": np.array(True), **X}


def function(name, inputs, outputs, nodes, **more):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, inputs.split(), outputs.split(), nodes, opsets, **more
    )


def referring(proto, name, to, kind):
    proto.attribute.add(name=name, ref_attr_name=to, type=kind)
    return proto


def branching(output, then_nodes, then_output):
    branches = graph(then_nodes, outputs=then_output), graph([], outputs="x")
    return node("If", "flag", output, then_branch=branches[0], else_branch=branches[1])


def test_nodes_are_sorted_named_and_given_plain_attributes():
    nodes = [
        node("Transpose", "e", "y", perm=[1, 0]),
        node("Gelu", "x", "e", name="Transpose_0", approximate="tanh"),
    ]
    first, second = importer.load(model(nodes, X, opset=20)).graph.nodes
    assert (first.name, first.attributes, first.opset) == (
        "Transpose_0",
        {"approximate": "tanh"},
        20,
    )
    assert (second.name, second.attributes) == ("Transpose_0_", {"perm": (1, 0)})
    assert second.inputs == first.outputs


def test_a_long_chain_in_reverse_needs_no_recursion():
    nodes = [node("Neg", f"t{at}", f"t{at + 1}") for at in range(5000)]
    loaded = importer.load(model(nodes[::-1], {"t0": X["x"]}, outputs="t5000")).graph
    assert [each.inputs[0].name for each in loaded.nodes] == [f"t{at}" for at in range(5000)]


def test_captures_reach_through_every_level_and_leave_constants_out():
    inner = branching("chosen", [node("Add", "late k", "sum")], "sum")
    nodes = [branching("y", [inner], "chosen"), node("Exp", "x", "late")]
    exp, outer = importer.load(model(nodes, FLAG_AND_X, {"k": random(3)})).graph.nodes
    assert exp.op == "Exp"
    assert {v.name for v in outer.attributes["then_branch"].captures} == {"flag", "late", "x"}


@pytest.mark.parametrize(("ir_version", "defaults"), [(3, []), (4, ["w"])])
def test_an_initializer_among_the_inputs_is_a_default_from_ir_4(ir_version, defaults):
    proto = model_proto([node("Add", "x w", "y")], {**X, "w": random(3)}, {"w": random(3)})
    proto.ir_version = ir_version
    loaded = importer.load(proto.SerializeToString())
    assert ([v.name for v in loaded.graph.inputs], list(loaded.defaults)) == (["x"], defaults)


def test_an_overridden_default_is_captured_by_the_subgraphs_that_read_it():
    nodes = [branching("y", [node("Neg", "w", "n")], "n")]
    loaded = importer.load(model(nodes, {**FLAG_AND_X, "w": random(3)}, {"w": random(3)}))
    overriding = loaded.overriding(["w"])
    assert overriding.nodes[0].attributes["then_branch"].captures == overriding.inputs[-1:]
    assert loaded.graph.nodes[0].attributes["then_branch"].captures == []


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ([node("Add", "x z", "y", name="a"), node("Neg", "y", "z")], "cycle.*'a'"),
        ([branching("y", [node("Neg", "y", "n")], "n")], "cycle"),
        ([node("Neg", "ghost", "y", name="a")], "'a'.*'ghost'"),
        ([node("Neg", "x", "z")], "output reads 'y'"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "'y' is defined twice"),
        ([node("Constant", "", "y")], "one attribute"),
        ([node("Gemm", "x x", "y", alpha=[1, 2])], r"'alpha' must be a number, not \(1, 2\)"),
        ([node("Softmax", "x", "y", axis=0.5)], "'axis' must be an integer"),
        ([node("Transpose", "x", "y", perm=1)], "'perm' must be a list of integers"),
        ([node("Transpose", "x", "y", perm=[1.0, 0.0])], "'perm' must be a list of integers"),
        ([node("Gelu", "x", "y", approximate=1)], "'approximate' must be a string"),
    ],
    ids=range(11),
)
def test_a_malformed_graph_is_refused(nodes, problem):
    with pytest.raises(msd.Error, match=problem):
        importer.load(model(nodes, FLAG_AND_X))


def test_an_attribute_given_twice_is_refused():
    twice = node("Softmax", "x", "y", axis=0)
    twice.attribute.append(helper.make_attribute("axis", 1))
    with pytest.raises(msd.Error, match="'axis' twice"):
        importer.load(model([twice], X))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(msd.Error, match="opset 99"):
        importer.load(model([node("Neg", "x", "y")], X, opset=99))


@pytest.mark.parametrize("depth", [MAX_NESTING, MAX_NESTING + 1, 40, 300])
def test_subgraphs_nest_up_to_the_limit(depth):
    proto = model_proto([], FLAG_AND_X, outputs="y0")
    inner = proto.graph
    for level in range(depth):
        branch = inner.node.add(op_type="If", input=["flag"], output=[f"y{level}"])
        branch.attribute.append(helper.make_attribute("else_branch", graph([], outputs="x")))
        inner = branch.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.output.add(name=f"y{level + 1}")
    inner.node.append(node("Neg", "x", f"y{depth}"))
    # Where protobuf is pure Python, it recurses several times for each level.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10 * depth)
    try:
        content = proto.SerializeToString()
    finally:
        sys.setrecursionlimit(limit)
    if depth <= MAX_NESTING:
        (y,) = open_session(content).run(None, FLAG_AND_X)
        np.testing.assert_array_equal(y, -X["x"])
    else:
        with pytest.raises(msd.Error, match=f"limit of {MAX_NESTING}"):
            importer.load(content)


def test_functions_pass_attributes_defaults_and_missing_inputs():
    real = onnx.AttributeProto.FLOAT
    body = [
        referring(node("LeakyRelu", "a", "l"), "alpha", "slope", real),
        node("Clip", "l _ top", "b"),
    ]
    default = [helper.make_attribute("slope", 0.25)]
    leaky = function("Leaky", "a top", "b", body, attribute_protos=default)
    call = referring(node("local::Leaky", "a", "b", name="inner"), "slope", "amount", real)
    outer = function("Outer", "a", "b", [call], attributes=["amount"])
    nodes = [
        node("local::Outer", "x", "y", name="outer", amount=0.5),
        node("local::Leaky", "x limit", "z"),
    ]
    content = model(nodes, X, {"limit": np.float32(0.1)}, "y z", functions=[leaky, outer])
    assert importer.load(content).graph.nodes[0].name.startswith("outer/inner/LeakyRelu")
    assert_matches_onnxruntime(content, X)


def test_a_function_may_return_its_input_and_a_constant():
    both = function("Both", "a", "a k", [node("Constant", "", "k", value_int=7)])
    content = model([node("local::Both", "x", "y z")], X, outputs="y z", functions=[both])
    y, z = open_session(content).run(None, X)
    assert (y.tolist(), z.tolist()) == (X["x"].tolist(), 7)


def test_a_registered_op_wins_over_the_models_function():
    @msd.op(name="Twice", domain="local")
    def twice(x):
        return x + x

    wrong = function("Twice", "a", "b", [node("Neg", "a", "b")])
    (y,) = open_session(model([node("local::Twice", "x", "y")], X, functions=[wrong])).run(None, X)
    np.testing.assert_array_equal(y, 2 * X["x"])


def test_an_op_without_a_definition_comes_from_the_body_in_its_schema(monkeypatch):
    monkeypatch.setattr(
        "ms_dispatch.importer.graphs.find_op",
        lambda op: None if op in ("Elu", "Gelu") else find_op(op),
    )
    nodes = [node("Elu", "x", "e", name="plain"), node("Gelu", "e", "y", name="typed")]
    content = model(nodes, X)
    expanded = importer.load(content).graph.nodes
    assert {each.name for each in expanded} == {"plain", "typed"}
    assert not {each.op for each in expanded} & {"Elu", "Gelu"}
    assert importer.load(content, keep=["typed"]).graph.nodes[-1].op == "Gelu"
    assert_matches_onnxruntime(content, X)


def test_functions_that_call_themselves_are_refused():
    ping = function("Ping", "a", "b", [node("local::Pong", "a", "b")])
    pong = function("Pong", "x", "b", [branching("b", [node("local::Ping", "x", "c")], "c")])
    with pytest.raises(msd.Error, match="calls itself: Ping -> Pong -> Ping"):
        importer.load(model([node("local::Ping", "x", "y")], X, functions=[ping, pong]))


@pytest.mark.parametrize(
    ("levels", "calls", "problem"), [(25, 2, "expand to"), (2000, 1, "nested")]
)
def test_functions_cannot_explode(levels, calls, problem):
    functions = [function("F0", "t0", "t1", [node("Neg", "t0", "t1")])]
    for level in range(1, levels + 1):
        body = [node(f"local::F{level - 1}", f"t{at}", f"t{at + 1}") for at in range(calls)]
        functions.append(function(f"F{level}", "t0", f"t{calls}", body))
    with pytest.raises(msd.Error, match=problem):
        importer.load(model([node(f"local::F{levels}", "x", "y")], X, functions=functions))


def test_an_output_keeps_its_declaration_where_a_branch_returns_it_too():
    nodes = [node("Neg", "x", "n"), branching("y", [], "n")]
    loaded = importer.load(model(nodes, FLAG_AND_X, outputs={"n": X["x"], "y": None}))
    assert loaded.graph.outputs[0].declared.shape == (2, 3)


def test_false_annotations_change_nothing():
    proto = model_proto(
        [node("Relu", "x", "r"), node("Shape", "r", "y")], X, outputs={"y": (np.int64, [9])}
    )
    proto.graph.value_info.append(declare("r", (np.int8, [5])))
    assert open_session(proto.SerializeToString()).run(None, X)[0].tolist() == [2, 3]
