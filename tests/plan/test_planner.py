"""Plans serve every size that they can, and never one that they cannot."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import importer, runtime
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program import BufferKind, Deferred
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    random,
    run_onnxruntime,
)


class Counted:
    """A model's Function, which checks each run against onnxruntime and counts its plans."""

    def __init__(self, source):
        self.source, self.graph = source, importer.load(source).graph
        self.planner, self.plans = Planner(self.graph, Snapshot()), 0
        plan_segment = self.planner.plan_segment

        def counting(*arguments):
            self.plans += 1
            return plan_segment(*arguments)

        self.planner.plan_segment = counting
        self.function = runtime.Function(self.planner.plan, guard_bytes=True)

    def run(self, *arrays):
        feeds = {value.name: x for value, x in zip(self.graph.inputs, arrays, strict=True)}
        assert_same(self.function(*arrays), run_onnxruntime(self.source, feeds))
        return self.function.programs[0]


def floats(*dims):
    return np.float32, list(dims)


@pytest.mark.parametrize(("name", "plans"), [("?", 1), ("side", 2)])
def test_a_placeholder_for_a_name_ties_no_axes_together(name, plans):
    counted = Counted(model([node("Relu", "x", "y")], {"x": floats(name, name)}))
    counted.run(random(4, 4))
    counted.run(random(4, 6))
    assert counted.plans == plans


def test_shape_arithmetic_leaves_no_task_and_one_plan_serves_all_sizes():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "length"),
        node("Div", "length two", "half"),
        node("Concat", "minus_one half two", "target", axis=0),
        node("Reshape", "x target", "pairs"),
        node("Neg", "pairs", "y"),
    ]
    constants = {"one": [1], "two": [2], "minus_one": [-1]}
    net = Counted(model(nodes, {"x": floats("n", "t")}, constants))
    for shape in [(1, 8), (3, 6), (2, 100)]:
        assert len(net.run(random(*shape)).tasks) == 1
    assert net.plans == 1


def test_sizes_can_become_data():
    nodes = [node("Shape", "x", "y"), node("Size", "x", "n"), node("Cast", "n", "z", to=1)]
    net = Counted(model(nodes, {"x": floats("a", "b")}, outputs="y z"))
    for shape in [(2, 3), (5, 1)]:
        net.run(random(*shape))
    assert net.plans == 1


def test_a_float_range_up_to_a_size_has_one_plan():
    nodes = [
        node("Size", "x", "n"),
        node("Cast", "n", "length", to=1),
        node("Range", "one length two", "y"),
    ]
    net = Counted(model(nodes, {"x": floats("n")}, {"one": np.float32(1), "two": np.float32(2)}))
    for size in (4, 9, 2, 50):
        net.run(random(size))
    assert net.plans == 1


def resizer(opset=21, **attributes):
    inputs = {"x": floats(1, 2, "h", "w"), "s": floats(4)}
    resize = node("Resize", "x s" if opset < 11 else "x _ s", "r", **attributes)
    return Counted(model([resize, node("Sin", "r", "y")], inputs, opset=opset))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_new_resize_scales_need_no_new_plan(mode):
    counted = resizer(mode=mode)
    for at, scale in enumerate(np.linspace(0.63, 3.3, 9)):
        counted.run(random(1, 2, 9 + at, 11), np.float32([1, 1, scale, 4.1 - scale]))
    assert counted.plans == 1


def test_new_scales_of_the_first_resize_need_no_new_plan():
    counted = resizer(opset=10)
    for scale in np.linspace(0.41, 0.93, 6):
        counted.run(random(1, 2, 19, 11), np.float32([1, 1, scale, 1 + scale]))
    assert counted.plans == 2, "one for each side of the deferred task"


@pytest.mark.parametrize("bad", [0, -2, np.nan, -np.nan, np.inf])
def test_a_plan_for_any_scale_still_refuses_a_bad_one(bad):
    counted = resizer()
    counted.run(random(1, 2, 5, 5), np.float32([1, 1, 1.7, 1.7]))
    with pytest.raises(msd.Error, match="scales must be positive"):
        counted.function(random(1, 2, 5, 5), np.float32([1, 1, bad, 1.7]))


def test_scales_worked_out_from_sizes_need_no_new_plan():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "sizes", to=1),
        node("Div", "wanted sizes", "s"),
        node("Resize", "x _ s", "y", mode="linear"),
    ]
    wanted = {"wanted": np.float32([1, 2, 16.5, 16.5])}
    counted = Counted(model(nodes, {"x": floats(1, 2, "h", "w")}, wanted))
    for size in range(5, 14):
        counted.run(random(1, 2, size, size + 2))
    assert counted.plans == 2


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio_needs_no_new_plan(policy):
    resize = node("Resize", "x _ _ n", "y", axes=[2, 3], keep_aspect_ratio_policy=policy)
    counted = Counted(model([resize], {"x": floats(1, 2, "h", "w")}, {"n": np.int64([32, 32])}))
    for height, width in [(7, 9), (13, 5), (11, 11), (50, 41), (23, 29)]:
        counted.run(random(1, 2, height, width))
    assert counted.plans == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_range_has_one_plan_for_all_its_terms(dtype):
    terms = dict.fromkeys(["start", "limit", "delta"], (dtype, []))
    counted = Counted(model([node("Range", "start limit delta", "y")], terms))
    for values in [(0, 7.5, 1), (0.25, 9, 0.5), (3, -4, -0.75), (-2, 0.3, 0.1), (1, 5, 2)]:
        counted.run(*(np.array(value, dtype) for value in values))
    assert counted.plans == 1
    counted.run(*(np.array(value, dtype) for value in (5, 1, 1)))
    for values in [(0, 1, 0), (0, np.nan, 1), (0, -np.inf, 1), (1, 1, 0)]:
        with pytest.raises(msd.Error, match="no range"):
            counted.function(*(np.array(value, dtype) for value in values))


def test_a_float_depth_needs_no_new_plan():
    inputs = {"x": (np.int64, [3]), "depth": floats()}
    counted = Counted(model([node("OneHot", "x depth v", "y")], inputs, {"v": np.float32([0, 1])}))
    for depth in (3, 4.5, 9):
        counted.run(np.int64([0, 2, 1]), np.array(depth, np.float32))
    assert counted.plans == 1


def test_each_way_of_broadcasting_gets_one_plan():
    net = Counted(model([node("Sub", "a b", "y")], {"a": floats(None), "b": floats(None)}))
    for sizes in [(3, 3), (4, 1), (1, 5), (7, 7), (9, 1), (1, 2), (1, 1)]:
        net.run(*map(random, sizes))
    assert net.plans == 3
    with pytest.raises(msd.Error, match=r"Sub.*\(3,\) and \(4,\)"):
        net.function(random(3), random(4))


def test_a_slice_is_clamped_at_every_size():
    constants = {"start": [2], "end": [5]}
    net = Counted(model([node("Slice", "x start end", "y")], {"x": floats("n")}, constants))
    for size in [9, 5, 4, 3, 2, 1, 0, 30]:
        net.run(random(size))


def test_a_shape_fed_as_an_input_is_read_natively():
    net = Counted(model([node("Reshape", "x to", "y")], {"x": floats(24), "to": (np.int64, [2])}))
    for shape in [(2, 12), (4, 6), (24, 1)]:
        net.run(random(24), np.array(shape))
    assert net.plans == 1
    for shape in [(-1, 3), (0, 1)]:
        net.run(random(24), np.array(shape))


def test_a_data_dependent_shape_defers_the_rest_once():
    nodes = [
        node("ArgMax", "x", "best"),
        node("Slice", "x zero best", "head"),
        node("Exp", "head", "y"),
        node("Neg", "x", "z"),
    ]
    net = Counted(model(nodes, {"x": floats(6)}, {"zero": [0]}, outputs="y z"))
    for best in (3, 5, 1):
        program = net.run(np.eye(6, dtype=np.float32)[best])
    assert isinstance(program.tasks[-1].action, Deferred)
    assert net.plans == 2


def test_all_plans_share_one_packed_copy_of_folded_weights():
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x t", "m"), node("Mul", "m s", "y")]
    inputs = {"x": floats("n", 40), "s": floats(None, 1)}
    net = Counted(model(nodes, inputs, {"w": random(48, 40)}))

    def weights(program):
        buffers = (x.buffer for task in program.tasks for x in task.inputs if x)
        return {
            b.weight for b in buffers if b.kind is BufferKind.CONSTANT and b.size >= 48 * 40 * 4
        }

    first, second = net.run(random(3, 40), random(3, 1)), net.run(random(3, 40), random(1, 1))
    assert first is not second
    assert weights(first) == weights(second) != set()


def test_a_huge_constant_is_not_folded():
    nodes = [node("ConstantOfShape", "size", "zeros"), node("Slice", "zeros a b", "y")]
    source = model(nodes, {}, {"size": [2**30], "a": [5], "b": [8]})
    (y,) = msd.InferenceSession(source).run(None, {})
    np.testing.assert_array_equal(y, np.zeros(3, np.float32), strict=True)


def test_transposes_that_cancel_cost_nothing():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Tanh", "t", "h"),
        node("Transpose", "h", "y", perm=[0, 2, 3, 1]),
    ]
    net = Counted(model(nodes, {"x": floats("n", "h", "w", 3)}))
    assert len(net.run(random(2, 4, 5, 3)).tasks) == 1


@pytest.mark.parametrize("declared", [floats("n", 2, 2), floats("a", "b"), (np.float32, None)])
def test_the_cpu_scope_refuses_by_name_what_numpy_would_run(declared):
    source = model([node("Det", "x", "y", name="volume")], {"x": declared})
    with msd.use("cpu"), pytest.raises(msd.Error, match=r"Det \('volume'\)"):
        msd.InferenceSession(source)


def test_every_unknown_op_is_listed():
    nodes = [node("acme::Foo", "x", "a", name="first"), node("acme::Bar", "a", "y", name="second")]
    with pytest.raises(msd.Error, match=r"acme::Foo \('first'\); acme::Bar \('second'\)"):
        msd.InferenceSession(model(nodes, {"x": floats(1)}))


STEPS = [
    ("Transpose", [], {"perm": [1, 0, 2]}),
    ("Transpose", [], {"perm": [0, 2, 1]}),
    ("Slice", [[1], [2**62], [0]], {}),
    ("Slice", [[-1], [-99], [2], [-2]], {}),
    ("Slice", [[0], [3], [1]], {}),
    ("Reshape", [[0, -1, 1]], {}),
    ("Reshape", [[1, -1, 0]], {}),
    ("Tile", [[1, 2, 1]], {}),
    ("Pad", [[0, 1, 0, 1, 0, 2]], {}),
    ("Concat", None, {"axis": 1}),
    ("Add", None, {}),
    ("Tanh", [], {}),
    ("Softmax", [], {"axis": 1}),
    ("ReduceSum", [[1]], {}),
    ("Gather", [[0, -1]], {"axis": 2}),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_at_changing_sizes(seed):
    rng, nodes, constants = np.random.default_rng(seed), [], {}
    for at in range(7):
        op, operands, attributes = STEPS[rng.integers(len(STEPS))]
        named = {f"c{at}_{i}": operand for i, operand in enumerate(operands or [])}
        constants |= named
        inputs = [f"v{at}", *(named if operands is not None else [f"v{at}"])]
        nodes.append(node(op, inputs, f"v{at + 1}", **attributes))
    net = Counted(model(nodes, {"v0": floats("a", "b", "c")}, constants, outputs="v7 v3"))
    for shape in [(5, 1, 1), *rng.integers([5, 1, 1], 9, (4, 3))]:
        net.run(random(*shape))


def test_a_rewrite_that_asks_for_a_fed_value_does_not_apply():
    feed = {"x": random(3, 2), "axes": np.zeros(0, np.int64)}
    nodes = [node("Abs", "x", "a"), node("ReduceSum", "a axes", "y")]
    assert_matches_onnxruntime(model(nodes, feed), feed)


def test_chained_shapes_from_data_take_visits_in_proportion_to_their_nodes(monkeypatch):
    nodes, links = [node("Neg", "one", "minus_one"), node("Abs", "x0", "early")], 40
    for at in range(links):
        nodes += [
            node("NonZero", f"x{at}", f"found{at}"),
            node("Reshape", f"found{at} minus_one", f"flat{at}"),
            node("Gather", f"early flat{at}", f"x{at + 1}"),
        ]
    feed, outputs = {"x0": (np.float32, ["n"])}, f"x{links} found3 early"
    net = Counted(model(nodes, feed, {"one": np.array([1])}, outputs))
    visits, visit = [], Specializer.visit
    monkeypatch.setattr(Specializer, "visit", lambda *x: visits.append(1) or visit(*x))
    net.run(np.float32([1, 2, -3, 4, 0]))
    # In the first plan, once its inputs exist, and again if it then needed their values.
    assert net.plans > links and len(visits) <= 3 * len(nodes)


@pytest.mark.parametrize(
    ("wrong", "opset", "message"),
    [
        (node("Scatter", "x at x", "y", reduction="mean"), 10, "attribute 'reduction' is not"),
        (node("ScatterElements", "x at x", "y", reduction="sum"), 21, "reduction is one of"),
        (node("Add", "x x", "y", broadcast=1), 6, "attribute 'broadcast' is not"),
        (node("Concat", "x x", "y"), 21, "needs a value for 'axis'"),
        (node("Add", "x", "y"), 21, "needs an input for 'b'"),
        (node("Relu", "x x", "y"), 21, "has 2 inputs, but takes 1"),
    ],
)
def test_a_malformed_node_is_described_in_the_models_terms(wrong, opset, message):
    feeds = {"x": random(2)}
    source = model([wrong], feeds, {"at": np.array([0, 0])}, opset=opset)
    with pytest.raises(msd.Error, match=message):
        msd.InferenceSession(source).run(None, feeds)
