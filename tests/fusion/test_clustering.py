"""Which nodes become one task, and which must not."""

import numpy as np
import pytest

from tests.support.fusing import assert_routes_agree, kernels, model_of
from tests.support.models import assert_same, model, node, open_session, random

LAST_AXIS = {"last": [-1]}


def fused_kernels(nodes, feeds, constants=None, outputs="y"):
    return kernels(assert_routes_agree(model(nodes, feeds, constants, outputs), feeds))


def test_a_chain_is_one_task_that_keeps_what_is_used_outside():
    nodes = [node("Exp", "x", "e"), node("Neg", "e", "n"), node("Add", "n x", "y")]
    assert fused_kernels(nodes, {"x": random(700)}, outputs="y e n") == ["fused"]


def test_a_path_through_another_op_splits_the_cluster():
    nodes = [
        node("Abs", "x", "a"),
        node("Sqrt", "a", "r"),
        node("Softmax", "r", "s", axis=0),
        node("Sub", "s r", "d"),
        node("Neg", "d", "y"),
    ]
    assert fused_kernels(nodes, {"x": random(4, 5)}) == ["fused", "softmax", "fused"]


def test_two_chains_that_cross_make_no_cycle():
    nodes = [
        node("Exp", "x", "a"),
        node("Abs", "x", "b"),
        node("Transpose", "a", "at"),
        node("Transpose", "b", "bt"),
        node("Add", "a bt", "y"),
        node("Add", "b at", "z"),
    ]
    assert fused_kernels(nodes, {"x": random(4, 4)}, outputs="y z") == ["exp", "abs", "add", "add"]


def test_a_small_operand_is_computed_at_its_own_size():
    nodes = [node("Tanh", "s", "t"), node("Mul", "x t", "m"), node("Abs", "m", "y")]
    assert fused_kernels(nodes, {"x": random(50, 8), "s": random(8)}) == ["tanh", "fused"]


def normalised_by_sum(keepdims):
    return [
        node("Abs", "x", "a"),
        node("ReduceSum", "a last", "total", keepdims=keepdims),
        node("Sqrt", "total", "root"),
        node("Div", "x root", "y"),
    ]


def test_row_reductions_join_and_serve_rows_of_any_length():
    shapes = [(3, 5), (300, 7), (2, 600), (3, 70001), (4, 1), (4, 0)]
    net = model(normalised_by_sum(1), {"x": (np.float32, ["n", "m"])}, LAST_AXIS, "y root")
    session = assert_routes_agree(net, *({"x": random(*shape)} for shape in shapes), threads=2)
    assert kernels(session, {"x": random(3, 5)}) == ["fused"]


@pytest.mark.parametrize(
    ("text", "rows", "ran"),
    [
        ("Exp(-ReduceMax(x, last))", 9, ["fused"]),
        ("Exp(-ReduceMax(x, last))", 900, ["reduce_max", "fused"]),
        ("Exp(-ReduceMax(Abs(x), last))", 900, ["fused"]),
    ],
)
def test_a_large_reduction_joins_only_work_on_its_data(text, rows, ran):
    feeds = {"x": random(rows, 40)}
    assert kernels(assert_routes_agree(model_of(text, feeds, **LAST_AXIS), feeds)) == ran


def test_a_reduction_that_broadcasts_along_another_axis_stays_apart():
    assert fused_kernels(normalised_by_sum(0), {"x": random(6, 6)}, LAST_AXIS) == ["fused", "div"]


def test_axes_of_size_one_come_and_go_inside_a_cluster():
    nodes = [
        node("ReduceMax", "x last", "top", keepdims=0),
        node("Unsqueeze", "top last", "column"),
        node("Sub", "x column", "y"),
    ]
    assert fused_kernels(nodes, {"x": random(6, 6)}, LAST_AXIS) == ["fused"]


def test_an_lstm_cell_is_one_task():
    nodes = [
        node("Add", "a b", "gates"),
        node("Split", "gates", "i f g o", axis=1, num_outputs=4),
        *(node("Sigmoid", gate, f"s{gate}") for gate in "ifo"),
        node("Tanh", "g", "tg"),
        node("Mul", "sf c", "kept"),
        node("Mul", "si tg", "added"),
        node("Add", "kept added", "next"),
        node("Tanh", "next", "squashed"),
        node("Mul", "so squashed", "y"),
    ]
    feeds = {"a": random(3, 80), "b": random(80), "c": random(3, 20)}
    assert fused_kernels(nodes, feeds, outputs="y next") == ["fused"]


def test_overlapping_slices_do_not_repeat_work():
    nodes = [
        node("Exp", "x", "e"),
        node("Slice", "e zero end", "head"),
        node("Slice", "e one size", "tail"),
        node("Sub", "head tail", "y"),
    ]
    constants = {"zero": [0], "one": [1], "end": [-1], "size": [30]}
    assert fused_kernels(nodes, {"x": random(30)}, constants) == ["exp", "sub"]


def test_an_input_that_is_read_late_is_not_overwritten():
    nodes = [
        node("Softmax", "x", "s"),
        node("Exp", "s", "e"),
        node("Mul", "e s", "m"),
        node("Concat", "e m", "y", axis=0),
    ]
    assert "fused" in fused_kernels(nodes, {"x": random(2000)})


def test_an_overridden_node_is_never_fused():
    nodes = [node("Exp", "x", "e"), node("Neg", "e", "n", "mine"), node("Abs", "n", "y")]
    feeds = {"x": random(5)}
    session = open_session(model(nodes, feeds), kernels={"mine": lambda x: x + 1})
    assert_same(session.run(None, feeds), [np.exp(feeds["x"]) + 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_long_chain_is_cut_into_several_kernels(dtype):
    count = 300
    nodes = [node(("Add", "Sub")[i % 2], f"v{i} c{i}", f"v{i + 1}") for i in range(count)]
    constants = {f"c{i}": (random(9, seed=i) * 9).astype(dtype) for i in range(count)}
    feeds = {"v0": np.arange(9, dtype=dtype)}
    net = model(nodes, feeds, constants, f"v{count}")
    assert 1 < len(kernels(assert_routes_agree(net, feeds, rtol=0, atol=0))) <= 10


def test_a_value_cut_into_many_slices_is_left_whole():
    count = 40
    nodes = [
        node("Exp", "x", "e"),
        *(node("Slice", f"e at{i} at{i + 1}", f"s{i}") for i in range(count)),
    ]
    nodes.append(node("Max", [f"s{i}" for i in range(count)], "y"))
    constants = {f"at{i}": [2 * i] for i in range(count + 1)}
    assert fused_kernels(nodes, {"x": random(2 * count)}, constants)[0] == "exp"


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
def test_many_short_rows_are_reduced_column_by_column(op, keepdims):
    x = random(5, 30, 3)
    x[0, 0, 0] = x[1, 1, 2] = np.nan
    text = f"{op}((x * gain + bias) ** 2, axes, keepdims={keepdims})"
    net = model_of(text, {"x": x}, gain=random(30, 1), bias=random(3), axes=[-1])
    (task,) = assert_routes_agree(net, {"x": x}).explain().tasks
    assert task.kernel.startswith("fused") and "Reduce" not in task.reason


def test_no_axes_fed_as_an_input_reduce_everything():
    feeds = {"x": random(70, 2), "axes": np.zeros(0, np.int64)}
    assert_routes_agree(model_of("ReduceSum(x * x, axes)", feeds), feeds)
