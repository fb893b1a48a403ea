import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

import ms_dispatch as msd
from ms_dispatch import importer, plan, runtime
from ms_dispatch.program import Deferred, NativeCall
from ms_dispatch.program.tasks import Call, Control
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    graph,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)

FLAG, COUNT, VECTOR = (bool, ()), (np.int64, ()), (np.float32, ("n",))
FLOATS = (np.float32, None)


def function_for(net, **options):
    planner = plan.Planner(importer.load(net).graph, plan.Snapshot(), **options)
    return runtime.Function(planner.plan, 1, guard_bytes=True)


def check(net, *feeds, oracle=None):
    """Runs with guard bytes against onnxruntime, and gives the types of the last plan's actions."""
    function = function_for(net)
    for feed in feeds:
        want = oracle(**feed) if oracle else run_onnxruntime(net, feed)
        assert_same(function(*feed.values()), want)
    return {type(task.action) for task in function.programs[0].tasks}


def is_native(actions):
    return all(issubclass(action, NativeCall | Control) for action in actions)


def branch(*nodes, constants=None):
    return graph(list(nodes), constants=constants, outputs=list(nodes[-1].output))


def if_model(then_branch, else_branch, *after):
    choice = node(
        "If", "flag", "r", name="choice", then_branch=then_branch, else_branch=else_branch
    )
    nodes = [node("Exp", "x", "e"), choice, *(after or [node("Mul", "r r", "y")])]
    return model(nodes, {"flag": FLAG, "x": VECTOR})


def both_ways(*sizes):
    return [{"flag": np.array(flag), "x": random(n)} for n in sizes for flag in (True, False)]


def body(nodes, carried, outputs, constants=None):
    inputs = {"i": COUNT, "go": FLAG, **carried}
    return graph(nodes, inputs, constants, outputs)


def trips(*counts, n=3):
    return [{"count": np.array(count), "x": random(n, seed=abs(count))} for count in counts]


def loop_model(loop_body, inputs="count _ x", outputs="y", before=(), after=(), results=None):
    nodes = [*before, node("Loop", inputs, outputs, name="cycle", body=loop_body), *after]
    return model(nodes, {"count": COUNT, "x": VECTOR}, outputs=results or outputs)


def test_branches_that_agree_are_native_tasks():
    net = if_model(branch(node("Neg", "e", "a")), branch(node("Add", "e x", "b")))
    assert is_native(check(net, *both_ways(1, 5, 70)))


def test_a_branch_may_hand_on_a_constant_or_a_view():
    constants = {"start": [-1], "end": [-9], "axis": [0], "step": [-1]}
    backwards = branch(node("Slice", "e start end axis step", "a"), constants=constants)
    fixed = branch(node("Identity", "c", "b"), constants={"c": random(4)})
    assert is_native(check(if_model(backwards, fixed), *both_ways(3, 4)))


def test_branches_of_different_ranks_are_planned_with_what_follows():
    matrix = branch(node("Unsqueeze", "e axes", "a"), constants={"axes": [0]})
    net = if_model(matrix, branch(node("Neg", "e", "b")))
    assert Deferred in check(net, *both_ways(2, 3))


def test_an_ill_formed_branch_fails_only_when_it_is_taken():
    pairs = branch(node("Reshape", "e shape", "a", name="pairs"), constants={"shape": [-1, 2]})
    session = open_session(if_model(pairs, branch(node("Neg", "e", "b"))))
    x = random(3)
    assert_same(session.run(None, {"flag": np.array(False), "x": x}), [np.exp(2 * x)])
    with pytest.raises(msd.Error, match="pairs"):
        session.run(None, {"flag": np.array(True), "x": x})
    assert session.run(None, {"flag": np.array(True), "x": random(4)})[0].shape == (2, 2)


def test_a_branch_that_cannot_be_lowered_fails_only_when_it_is_taken():
    class Broken:
        def __init__(self):
            raise OSError("no such device")

        def __call__(self, x):
            return x

    net = if_model(branch(node("Sin", "e", "a", name="broken")), branch(node("Neg", "e", "b")))
    session, (taken, skipped) = open_session(net, kernels={"broken": Broken}), both_ways(3)
    assert_same(session.run(None, skipped), run_onnxruntime(net, skipped))
    with pytest.raises(msd.Error, match=r"broken.*no such device"):
        session.run(None, taken)


def test_without_lazy_branches_an_ill_formed_one_is_a_failing_task():
    pairs = branch(node("Reshape", "e shape", "a"), constants={"shape": [2]})
    function = function_for(if_model(pairs, branch(node("Neg", "e", "b"))), lazy_branches=False)
    assert function(np.array(False), np.zeros(3, "f4"))[0].tolist() == [1, 1, 1]
    with pytest.raises(msd.Error, match=r"choice.*does not fit"):
        function(np.array(True), np.zeros(3, "f4"))
    assert is_native({type(task.action) for task in function.programs[0].tasks})


def test_without_lazy_branches_two_ill_formed_ones_give_their_error():
    pairs = branch(node("Reshape", "e shape", "a"), constants={"shape": [2]})
    function = function_for(if_model(pairs, pairs), lazy_branches=False)
    with pytest.raises(msd.Error, match="Reshape"):
        function.plan([np.array(True), np.zeros(3, "f4")])


def test_of_two_large_branches_only_the_taken_one_is_planned():
    def chain(op):
        names = ["e", *(f"{op}{index}" for index in range(30))]
        return branch(*(node(op, [a], [b], name=b) for a, b in itertools.pairwise(names)))

    session = assert_matches_onnxruntime(if_model(chain("Sin"), chain("Cos")), both_ways(3)[0])
    planned = {name for task in session.explain().tasks for name in task.nodes}
    assert "Sin7" in planned and "Cos7" not in planned


def test_a_condition_on_shapes_leaves_no_jump():
    nodes = [
        node("Size", "x", "size"),
        node("Greater", "size two", "flag"),
        node(
            "If",
            "flag",
            "y",
            then_branch=branch(node("Neg", "x", "a")),
            else_branch=branch(node("Abs", "x", "b")),
        ),
    ]
    net = model(nodes, {"x": VECTOR}, {"two": np.array(2)})
    assert check(net, *({"x": random(n)} for n in (1, 5, 2))) == {NativeCall}


def test_a_condition_must_be_one_bool():
    net = model(
        [
            node(
                "If",
                "flag",
                "y",
                name="choice",
                then_branch=branch(node("Not", "flag", "a")),
                else_branch=branch(node("Not", "flag", "b")),
            )
        ],
        {"flag": (bool, ("n",))},
    )
    session = open_session(net)
    assert session.run(None, {"flag": np.array([True])})[0].tolist() == [False]
    for size in (0, 2):
        with pytest.raises(msd.Error, match=r"choice.*single bool"):
            session.run(None, {"flag": np.ones(size, bool)})


def test_a_counted_loop_with_scan_outputs_is_native_for_every_count():
    nodes = [
        node("Cast", "i", "f", to=TensorProto.FLOAT),
        node("Add", "s f", "next"),
        node("Mul", "next x", "item"),
    ]
    counted = body(nodes, {"s": FLOATS}, "go next item i")

    def oracle(count, x):
        steps = np.arange(max(count, 0))
        states = x + np.cumsum(steps, dtype=np.float32)[:, None]
        return [states[-1] if count > 0 else x, states * x, steps]

    net = loop_model(counted, outputs="y items steps")
    assert is_native(check(net, *trips(3, 0, -2, 1, 50), oracle=oracle))


def test_outer_values_survive_every_trip():
    nodes = [
        node("Softmax", "e", "a"),
        node("Add", "a s", "b"),
        node("Softmax", "b", "c"),
        node("Softmax", "c", "d"),
        node("Add", "d s", "next"),
    ]
    net = loop_model(body(nodes, {"s": FLOATS}, "go next"), before=[node("Exp", "x", "e")])
    assert is_native(check(net, *trips(1, 4)))


def test_carried_values_can_swap_and_view_each_other():
    constants = {"start": [-1], "end": [-99], "axis": [0], "step": [-1]}
    nodes = [
        node("Identity", "b", "next_a"),
        node("Identity", "a", "next_b"),
        node("Slice", "c start end axis step", "next_c"),
    ]
    swapping = body(nodes, dict.fromkeys("abc", FLOATS), "go next_a next_b next_c", constants)
    net = loop_model(swapping, "count _ x e x", "y z w", before=[node("Exp", "x", "e")])
    assert is_native(check(net, *trips(0, 1, 2, 3)))


def test_an_early_exit_sizes_the_scan_output_for_what_follows():
    nodes = [
        node("Add", "s one", "next"),
        node("ReduceMax", "next", "top", keepdims=0),
        node("Less", "top ten", "again"),
        node("Neg", "next", "item"),
    ]
    constants = {"one": np.float32(1), "ten": np.float32(10)}
    stopping = body(nodes, {"s": FLOATS}, "again next item", constants)
    true = node("Constant", "", "true", value=np.array(True))
    after = [node("Transpose", "items", "z")]
    net = loop_model(stopping, "count true x", "y items", [true], after, results="y z items")
    assert Call not in check(net, *trips(2**62, 3, 1, 40))


def test_a_carried_value_may_grow():
    nodes = [node("Concat", "s x", "next", axis=0), node("ReduceSum", "next", "item")]
    growing = body(nodes, {"s": FLOATS}, "go next item")
    net = loop_model(growing, outputs="y sums", after=[node("Neg", "y", "z")], results="z sums")
    assert Call in check(net, *trips(1, 3, 30))


def joined(inputs, output, axis=0):
    return node("Concat", inputs, output, axis=axis)


@pytest.mark.parametrize(
    "nodes",
    [
        [joined("s step", "next"), joined("t x step", "other")],
        [joined("step s", "next"), joined("t step", "other")],
        [joined("s step", "next"), joined("s x", "other")],
        [joined("t step", "next"), joined("s x", "other")],
        [joined("s step", "both"), node("Neg", "both", "next"), node("Add", "s s", "other")],
        [joined("s step", "next"), node("Slice", "s one two", "cut"), joined("cut x", "other")],
    ],
    ids=["appended", "prepended", "forked", "swapped", "changed", "cut"],
)
def test_values_that_grow_in_place_keep_apart(nodes):
    step = [node("Cast", "i", "number", to=TensorProto.FLOAT), node("Add", "x number", "step")]
    carried, constants = dict.fromkeys("st", FLOATS), {"one": [1], "two": [2]}
    growing = body([*step, *nodes], carried, "go next other", constants)
    check(loop_model(growing, "count _ x x", "y z"), *trips(0, 1, 2, 21))


def test_appending_does_not_move_what_a_loop_carries(msd_registries):
    seen = []

    @msd.ops.neg.register("cpu", "float32")
    def watch(x):
        seen.append(x)
        return -x

    nodes = [joined("s x", "next"), node("Neg", "s", "minus"), node("ReduceSum", "minus", "item")]
    session = open_session(loop_model(body(nodes, {"s": FLOATS}, "go next item"), outputs="y z"))
    feed = trips(100)[0]
    grown, _ = session.run(None, feed)
    assert len({x.ctypes.data for x in seen[-100:]}) <= 8
    assert all(np.array_equal(x, np.tile(feed["x"], at + 1)) for at, x in enumerate(seen[-100:]))
    assert grown.flags.owndata and grown.flags.writeable


def test_a_body_may_slice_by_the_trip_number():
    nodes = [
        node("Unsqueeze", "i zero", "end"),
        node("Slice", "x zero end", "head"),
        node("ReduceSum", "head", "item"),
    ]
    net = loop_model(body(nodes, {}, "go item", {"zero": [0]}), "count _")
    check(net, *trips(1, 5, n=6))


def test_scan_items_of_different_shapes_are_an_error():
    nodes = [node("Concat", "s x", "next", axis=0), node("Neg", "next", "item")]
    session = open_session(loop_model(body(nodes, {"s": FLOATS}, "go next item"), outputs="y z"))
    with pytest.raises(msd.Error, match=r"cycle.*differ"):
        session.run(None, trips(2)[0])


def test_an_ill_formed_body_fails_only_when_a_trip_is_made():
    nodes = [node("Reshape", "s shape", "next", name="seven")]
    session = open_session(loop_model(body(nodes, {"s": FLOATS}, "go next", {"shape": [7]})))
    (feed,) = trips(0)
    assert_same(session.run(None, feed), [feed["x"]])
    with pytest.raises(msd.Error, match="seven"):
        session.run(None, trips(1)[0])


def test_a_loop_carries_a_sequence():
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    nodes = [node("Add", "s s", "next"), node("SequenceInsert", "seen next", "more")]
    collecting = body(nodes, {"s": FLOATS, "seen": kind}, "go next more")
    before = [node("SequenceEmpty", "", "nothing")]
    check(loop_model(collecting, "count _ x nothing", "y all", before), *trips(0, 1, 4))


def test_loops_and_branches_nest():
    choose = node(
        "If",
        "odd",
        "u",
        then_branch=branch(node("Add", "t s", "p")),
        else_branch=branch(node("Sin", "t", "q")),
    )
    inner_nodes = [node("Mod", "j two", "m"), node("Cast", "m", "odd", to=TensorProto.BOOL), choose]
    inner_inputs = {"j": COUNT, "on": FLAG, "t": FLOATS}
    inner = graph(inner_nodes, inner_inputs, {"two": np.array(2)}, "on u")
    outer = body([node("Loop", "i _ s", "next", body=inner)], {"s": FLOATS}, "go next")
    assert is_native(check(loop_model(outer), *trips(0, 1, 5)))


def test_a_layout_copy_of_an_outer_value_is_made_once():
    nodes = [node("Reshape", "t flat", "r"), node("Add", "r s", "next")]
    before = [node("Reshape", "x square", "m"), node("Transpose", "m", "t")]
    loop = node("Loop", "count _ x", "y", body=body(nodes, {"s": FLOATS}, "go next"))
    net = model([*before, loop], trips(3, n=9)[0], {"flat": [9], "square": [3, 3]})
    profile = assert_matches_onnxruntime(net, *trips(3, n=9)).profile(trips(3, n=9)[0])
    assert [task.calls for task in profile.tasks if task.kernel.startswith("copy")] == [1]


def scan_body():
    nodes = [node("Add", "s a", "next"), node("Mul", "next b", "item")]
    return graph(nodes, dict.fromkeys("sab", FLOATS), outputs="next item")


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scan_input_directions": [1, 0], "scan_output_directions": [1]},
        {"scan_input_axes": [1, -1], "scan_output_axes": [-1], "scan_input_directions": [0, 1]},
    ],
)
def test_scan(attributes):
    scan = node("Scan", "h x z", "y items", body=scan_body(), num_scan_inputs=2, **attributes)
    inputs = {"h": VECTOR, "x": (np.float32, ("a", "b")), "z": (np.float32, ("c", "d"))}
    net = model([scan], inputs, outputs="y items")
    shapes = [(n, 3) if "scan_input_axes" not in attributes else (3, n) for n in (1, 4, 7)]
    feeds = [{"h": random(3), "x": random(*s), "z": random(*s, seed=1)} for s in shapes]
    assert is_native(check(net, *feeds))

    def step(s, a, b):
        return s + a, (s + a) * b

    eager = msd.ops.scan(*feeds[1].values(), body=step, num_scan_inputs=2, **attributes)
    assert_same(list(eager), run_onnxruntime(net, feeds[1]))
    with pytest.raises(msd.Error, match="differ in length"):
        open_session(net).run(None, {**feeds[1], "z": feeds[2]["z"]})


@pytest.mark.parametrize("lengths", [None, [4, 2], [1, 3]])
def test_scan_of_opset_8(lengths):
    feed = {"h": random(2, 3), "x": random(2, 4, 3), "z": random(2, 4, 3, seed=1)}
    feed |= {"lengths": np.array(lengths)} if lengths else {}
    inputs = f"{'lengths' if lengths else '_'} h x z"
    scan = node("Scan", inputs, "y items", body=scan_body(), num_scan_inputs=2, directions=[0, 1])
    check(model([scan], feed, outputs="y items", opset=8), feed)


def test_eager_if_and_loop_take_functions():
    assert msd.ops.if_(np.array(False), then_branch=lambda: 1, else_branch=lambda: 2) == 2
    final, items = msd.ops.loop(
        np.array(9), None, np.array(1), body=lambda i, go, x: (x < 4, 2 * x, x)
    )
    assert (final, items.tolist()) == (8, [1, 2, 4])


def test_strings_pass_through_branches_and_loops():
    def word(text):
        return branch(node("Identity", "c", "a"), constants={"c": np.array([text], object)})

    nodes = [
        node("If", "go", "w", then_branch=word("y"), else_branch=word("n")),
        node("If", "flag", "v", then_branch=word("a"), else_branch=word("b")),
        node("StringConcat", "s w", "t"),
        node("StringConcat", "t v", "next"),
        node("Identity", "next", "item"),
    ]
    loop = node("Loop", "count _ start", "y z", body=body(nodes, {"s": None}, "go next item"))
    net = model([loop], {"count": COUNT, "flag": FLAG}, {"start": np.array(["-"], object)}, "y z")
    final, items = open_session(net).run(None, {"count": 2, "flag": False})
    assert (final.tolist(), items.tolist()) == (["-ybyb"], [["-yb"], ["-ybyb"]])


@pytest.mark.parametrize("length", [0, 50])
def test_a_strict_scope_refuses_a_branch_that_needs_numpy(length):
    chain = [node("Sin", [f"s{at}"], [f"s{at + 1}"]) for at in range(length)]
    slow = branch(node("Det", "x", "s0", name="slow"), *chain)
    choice = node("If", "flag", "y", then_branch=slow, else_branch=slow)
    with msd.use("cpu"), pytest.raises(msd.Error, match="slow"):
        open_session(model([choice], {"flag": FLAG, "x": random(2, 2)}))
