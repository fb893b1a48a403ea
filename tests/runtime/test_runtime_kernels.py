"""The registry of runtime kernels, and the features that are built from it."""

import contextlib
import copy
import json
import sysconfig
import weakref

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import runtime
from ms_dispatch.program import BufferKind
from tests.plan.test_control_flow import FLOATS, body, branch, function_for, if_model, loop_model
from tests.plan.test_parallel_streams import parallel_session, random_graph
from tests.runtime.test_threads import counting_loop
from tests.support import decoders
from tests.support.calls import python_calls
from tests.support.models import assert_same, graph, model, node, open_session, random
from tests.support.programs import Sketch


@contextlib.contextmanager
def registered(name, kernel_class):
    assert runtime.register(name)(kernel_class) is kernel_class
    with runtime.kernels.handles(name)[0]:
        yield


def accumulator():
    nodes = [node("Add", "total x", "sum", name="add"), node("Neg", "sum", "y")]
    return model(nodes, {"x": (np.float32, (2,)), "total": (np.float32, (2,))}, outputs="sum y")


def chooser():
    branches = {
        "then_branch": graph([node("Neg", "x", "a")], outputs="a"),
        "else_branch": graph([node("Abs", "x", "b")], outputs="b"),
    }
    return model([node("If", "flag", "y", **branches)], {"flag": (bool, ()), "x": random(2)})


def finding():
    nodes = [node("NonZero", "x", "found"), node("Neg", "found", "y")]
    return open_session(model(nodes, {"x": random(2)})).run(None, ONES)


def scanning_a_called_body():
    nodes = [node("Concat", "v v", "w", axis=0), node("ReduceSum", "w", "item")]
    net = loop_model(body(nodes, {"v": FLOATS}, "go w item"), outputs="y items")
    return open_session(net).run(None, {"count": 2, **ONES})


def skipping_an_ill_formed_branch():
    misfit = branch(node("Reshape", "e shape", "a"), constants={"shape": [7]})
    net = if_model(misfit, branch(node("Neg", "e", "b")))
    return function_for(net, lazy_branches=False)(np.array(False), random(2))


def decoding():
    form = decoders.FORMS[0]
    step = open_session(decoders.decoder(form)).stream(decoders.STATE, decoders.caches())
    return step(decoders.step_feeds(form, 1, 1))


ONES = {"x": np.ones(2, np.float32)}
FEATURES = {
    "memcpy label_switch": lambda: open_session(chooser()).run(None, {"flag": True, **ONES}),
    "assign label_set label_goto next_trip": lambda: open_session(counting_loop()).run(
        None, {"trips": 2}
    ),
    "call scan_list": scanning_a_called_body,
    "deferred": finding,
    "fail": skipping_an_ill_formed_branch,
    "stream_active stream_switch stream_send stream_recv": lambda: parallel_session(
        random_graph(1)
    ).run(None, {"x": random(3, 3)}),
    "assign": lambda: open_session(accumulator()).stream(state={"sum": "total"})(ONES),
    "cache_append cache_commit": decoding,
    "profiling": lambda: open_session(chooser()).profile({"flag": True, **ONES}),
}


USES = [(name, use) for names, use in FEATURES.items() for name in names.split()]


def test_every_runtime_kernel_has_a_feature():
    assert {name for name, _ in USES} == {name for (name,) in runtime.kernels}


@pytest.mark.parametrize(("name", "feature"), USES)
def test_no_feature_is_built_without_its_entry(name, feature):
    others = {key: runtime.kernels.need(key) for key, _ in USES if key != name}
    with runtime.kernels.clear(), contextlib.ExitStack() as stack:
        for key, kernel_class in others.items():
            stack.enter_context(registered(key, kernel_class))
        with pytest.raises(msd.Error, match=f"nothing for name='{name}'"):
            feature()


def test_a_users_trip_counter_decides_how_long_a_loop_runs():
    class Thrice(runtime.RuntimeKernel):
        def tasks(self):
            return [self.task(lambda at, *_: (at + 1, at < 2), self.node.inputs, self.node.outputs)]

    with registered("next_trip", Thrice):
        assert open_session(counting_loop()).run(None, {"trips": 9})[0].item() == 3


@pytest.mark.parametrize("name", ["memcpy", "assign"])
@pytest.mark.parametrize(
    ("side", "change", "message"),
    [
        ("input_sizes", lambda sizes: [size + 4 for size in sizes], "bytes for input 0"),
        ("input_sizes", lambda sizes: [-1 for _ in sizes], "-1 bytes for input 0"),
        ("input_sizes", lambda sizes: [*sizes, 4], "input sizes for"),
        ("output_sizes", lambda sizes: [size - 4 for size in sizes], "bytes for output 0"),
        ("output_sizes", lambda sizes: [size * 2 for size in sizes], "bytes for output 0"),
        ("input_sizes", lambda sizes: [size // 2 for size in sizes], None),
    ],
)
def test_declared_sizes_are_held_against_the_buffers(name, side, change, message):
    class Missized(type(runtime.create(name))):
        def init(self, node):
            super().init(node)
            setattr(self, side, change(getattr(self, side)))

    step = body([node("Neg", "v", "w")], {"v": FLOATS}, "go w v")
    refusal = pytest.raises(msd.Error, match=f"runtime kernel {name} .*{message}")
    with registered(name, Missized), refusal if message else contextlib.nullcontext():
        open_session(loop_model(step, outputs="y items")).run(None, {"count": 2, **ONES})


def test_a_fixed_size_is_refused_at_the_first_shape_that_it_does_not_fit():
    class EightBytes(type(runtime.create("memcpy"))):
        def init(self, node):
            super().init(node)
            self.output_sizes = [8]

    net = if_model(branch(node("Neg", "e", "a")), branch(node("Abs", "e", "b")))
    with registered("memcpy", EightBytes):
        function = function_for(net)
    function(np.array(True), random(2))
    with pytest.raises(msd.Error, match="declares 8 bytes for output 0"):
        function(np.array(True), random(3))


@pytest.mark.parametrize(("name", "feature"), USES)
def test_each_feature_is_built_from_the_registry(name, feature):
    nodes = []

    class Watched(type(runtime.create(name))):
        def init(self, node):
            super().init(node)
            nodes.append(node)

    with registered(name, Watched):
        feature()
    assert nodes
    assert not isinstance(runtime.create(name), Watched)


def test_a_users_kernel_runs_in_the_sessions_made_while_it_was_registered():
    class Doubling(runtime.RuntimeKernel):
        def tasks(self):
            return [self.task(lambda x: 2 * x, self.node.inputs, self.node.outputs)]

    with registered("memcpy", Doubling):
        session = open_session(chooser())
    feed = {"flag": True, **ONES}
    assert session.run(None, feed)[0].tolist() == [-2, -2]
    assert open_session(chooser()).run(None, feed)[0].tolist() == [-1, -1]


def test_sizes_are_bytes_and_may_be_symbolic():
    sketch = Sketch([np.ones((3, 5), np.float32)])
    (x,) = sketch.inputs.operands
    y, kernel = sketch.temporary(x.dtype, x.shape), runtime.create("assign")
    kernel.init(runtime.RuntimeNode((x, y), (y, x)))
    assert kernel.input_sizes == kernel.output_sizes == kernel.workspace_sizes == [x.size * 4] * 2
    assert not isinstance(kernel.input_sizes[0], int)


def test_wrong_names_and_classes_are_errors():
    with pytest.raises(msd.DispatchError, match="memcpy"):
        runtime.create("memcopy")
    with pytest.raises(msd.Error, match="RuntimeKernel"):
        runtime.register("memcpy")(dict)
    with pytest.raises(msd.Error, match="needs a name"):
        runtime.register(runtime.RuntimeKernel)


def test_streams_keep_their_own_state_until_reset():
    session, start = open_session(accumulator()), np.full(2, 10, np.float32)
    first = session.stream(state={"sum": "total"})
    second = session.stream(state={"sum": "total"}, initial={"total": start})
    start[:] = 0
    assert [step(ONES)[0][0] for step in (first, second, first, second)] == [-1, -11, -2, -12]
    second.reset()
    assert [step(ONES)[0][0] for step in (first, second)] == [-3, -11]
    assert first.state["total"].tolist() == [3, 3]
    assert python_calls(first, ONES) <= 2


def several_states(**arguments):
    nodes = [
        node("Add", "total x", "sum"),
        node("Concat", "past x", "present", axis=0),
        node("Add", "steps one", "count"),
        node("Neg", "total", "y", name="reader"),
    ]
    inputs = {"x": random(2), "total": random(2), "past": (np.float32, ["t"]), "steps": np.array(0)}
    net = model(nodes, inputs, {"one": np.array(1)}, "y sum present count")
    state = {"sum": "total", "present": "past", "count": "steps"}
    return open_session(net, **arguments).stream(state, {"past": np.zeros(0, np.float32)})


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="with no GIL, the test's weak references make an array count as shared",
)
def test_state_of_a_steady_shape_has_two_copies_and_a_growing_one_has_one():
    step, seen = several_states(), []
    for _ in range(7):
        step(ONES)
        seen.append({name: weakref.ref(array) for name, array in step._state.items()})
    for name, copies in (("total", 2), ("steps", 2), ("past", 1)):
        assert all(each[name]() is not None for each in seen) == (copies == 2)
        assert len({id(each[name]()) for each in seen if each[name]() is not None}) == copies
    assert (step.state["total"].tolist(), step.state["steps"]) == ([7, 7], 7)
    buffers = {x.buffer for task in step._function.programs[0].tasks for x in task.outputs}
    assert sum(buffer.kind is BufferKind.STATE for buffer in buffers) == 3


def test_a_copy_of_the_state_that_is_still_held_is_not_written():
    kept = []
    step = several_states(kernels={"reader": lambda total: kept.append(total) or -total})
    for _ in range(5):
        step(ONES)
    assert [total[0] for total in kept] == [0, 1, 2, 3, 4]

    step = several_states()
    twins = [step(ONES) and copy.copy(step) for _ in range(5)]
    step.reset()
    assert [step(ONES)[0][0] for _ in range(4)] == [0, -1, -2, -3]
    assert [twin(ONES)[0][0] for twin in twins] == [-1, -2, -3, -4, -5]


def test_a_step_that_fails_after_writing_the_other_copy_changes_nothing():
    def fussy(total):
        if total[0] > 50:
            raise ValueError("too much")
        return -total

    step = open_session(accumulator(), kernels={"Neg": fussy}).stream({"sum": "total"})
    for count in range(1, 6):
        assert step(ONES)[0][0] == -count
        with pytest.raises(ValueError, match="too much"):
            step({"x": 99 * ONES["x"]})
        assert step.state["total"].tolist() == [count, count]


def test_a_streams_cache_may_grow_through_a_deferred_task():
    nodes = [
        node("NonZero", "x", "found"),
        node("Concat", "past found", "present", axis=1),
        node("ReduceSum", "present", "y", keepdims=0),
    ]
    net = model(nodes, {"x": (bool, (4,)), "past": (np.int64, (1, "t"))}, outputs="y present")
    step = open_session(net).stream({"present": "past"}, {"past": np.zeros((1, 0), np.int64)})
    rows = random(30, 4) > 0
    sums = [step({"x": row})[0].item() for row in rows]
    assert sums == np.cumsum(rows @ np.arange(4)).tolist()
    assert step.state["past"].tolist() == [np.nonzero(rows)[1].tolist()]


def test_a_failed_step_leaves_the_state():
    def fussy(x):
        if x[0] > 5:
            raise ValueError("too much")
        return -x

    step = open_session(accumulator(), kernels={"Neg": fussy}).stream({"sum": "total"})
    step(ONES)
    with pytest.raises(ValueError, match="too much"):
        step({"x": 9 * ONES["x"]})
    for wrong in ({"x": np.ones(3, np.float32)}, {}, {**ONES, "total": ONES["x"]}):
        with pytest.raises(msd.Error, match=r"'x'|'total'"):
            step(wrong)
    assert step({"x": [1, 1]})[0].tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("state", "initial", "message"),
    [
        ({"total": "sum"}, None, "'total', which is not an output"),
        ({"sum": "totl"}, None, "'totl', which is not an input"),
        ({"sum": "total"}, ONES, "'x'"),
        ({"sum": "total", "y": "total"}, None, "two outputs"),
    ],
)
def test_a_wrong_state_map_is_refused(state, initial, message):
    with pytest.raises(msd.Error, match=message):
        open_session(accumulator()).stream(state, initial)


def test_a_profile_counts_calls_arithmetic_and_traffic(tmp_path):
    feed = {"x": random(6, 32)}
    nodes = [node("MatMul", "x w", "a", name="product"), node("Softmax", "a", "y", name="soft")]
    session = open_session(model(nodes, {"x": (np.float32, ("n", 32))}, {"w": random(32, 16)}))
    before = session.run(None, feed)
    profile = session.profile(feed)
    product, soft = profile.tasks
    assert (product.nodes, product.calls, product.flops) == (("product",), 1, 2 * 6 * 32 * 16)
    assert soft.traffic == 2 * 6 * 16 * 4
    assert product.gflops_per_second > 0 and soft.gigabytes_per_second > 0
    assert all(word in str(profile) for word in ("GFLOP/s", "GB/s", "product", "total"))

    profile.save(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())
    assert (first["name"], first["ph"], second["args"]["op_name"]) == ("product", "X", "Softmax")
    assert 0 < first["ts"] + first["dur"] <= second["ts"]
    assert_same(session.run(None, feed), before)
    assert "profiling" not in {task.kernel for task in session.explain().tasks}


@pytest.mark.parametrize("grows", [False, True])
def test_a_profile_reaches_into_loops(grows):
    profile = open_session(counting_loop(grows)).profile({"trips": 7})
    assert sum(task.calls for task in profile.tasks if "top" in task.nodes) == 7


def test_a_copy_of_a_stream_goes_its_own_way():
    step = open_session(accumulator()).stream(state={"sum": "total"})
    step(ONES)
    twin = copy.copy(step)
    assert [each(ONES)[0][0] for each in (twin, twin, step)] == [-2, -3, -2]
    twin.reset()
    assert (twin.state["total"][0], step.state["total"][0]) == (0, 2)


def test_a_users_init_need_not_call_ours():
    class Copying(runtime.RuntimeKernel):
        def init(self, node):
            self.operands = node.inputs, node.outputs

        def tasks(self):
            return [self.task(np.copy, *self.operands)]

    with registered("memcpy", Copying):
        assert open_session(chooser()).run(None, {"flag": True, **ONES})[0].tolist() == [-1, -1]


@pytest.mark.parametrize("give", [lambda _: None, lambda _: [abs], lambda kernel: [kernel.task(3)]])
def test_what_is_no_list_of_tasks_is_refused(give):
    wrong = type("Wrong", (runtime.RuntimeKernel,), {"tasks": give})
    with registered("memcpy", wrong), pytest.raises(msd.Error, match="runtime kernel memcpy"):
        open_session(chooser()).run(None, {"flag": True, **ONES})


def test_a_profile_counts_no_more_of_a_table_than_is_looked_up():
    feeds = {"table": random(1000, 8), "rows": np.array([3, 5])}
    (task,) = open_session(model([node("Gather", "table rows", "y")], feeds)).profile(feeds).tasks
    assert task.traffic == 2 * (2 * 8 * 4) + feeds["rows"].nbytes
