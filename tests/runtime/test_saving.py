"""Programs are plain data: they can be written out, and linked where there is no planner."""

import dataclasses
import enum
import pickle
import shutil
import weakref

import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import importer, plan, runtime
from ms_dispatch.errors import KernelError, ShapeError, UnsupportedError
from ms_dispatch.graph import Expr, Symbol, constant_of
from ms_dispatch.program import Call, Deferred, KernelRef, NativeCall, Provider
from ms_dispatch.runtime.cache.function import FOUND
from tests.plan.test_control_flow import body, both_ways, branch, if_model, loop_model, trips
from tests.plan.test_parallel_streams import random_graph
from tests.runtime.test_runtime_kernels import accumulator
from tests.support.models import model, node, open_session, random
from tests.support.needs import require
from tests.support.processes import run_script
from tests.support.programs import build_probes, function_of, probes
from tests.support.quantized import Layer
from tests.support.saving import load, save


def function_for(net, kernels=None, **options):
    planner = plan.Planner(importer.load(net).graph, plan.Snapshot(kernels), **options)
    return runtime.Function(planner.plan, 2)


def drafted(net, kernels=None):
    """With the one Program that a session plans as it loads."""
    function = function_for(net, kernels)
    function.add(function.plan.__self__.draft())
    return function


def network():
    """Its convolutions are direct, Winograd's and depthwise, and its sizes are open."""
    nodes = [
        node("Conv", "x first bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b second", "c", pads=[1] * 4),
        node("Conv", "c depthwise", "d", group=32, strides=[2, 2]),
        node("GlobalAveragePool", "d", "e"),
        node("Flatten", "e", "f"),
        node("MatMul", "f dense", "g"),
        node("Softmax", "g", "y"),
    ]
    weights = {"first": (32, 3, 3, 3), "bias": (32,), "second": (32, 32, 3, 3)}
    weights |= {"depthwise": (32, 1, 3, 3), "dense": (32, 20)}
    constants = {name: random(*shape) / 8 for name, shape in weights.items()}
    return model(nodes, {"x": (np.float32, ("n", 3, "h", "w"))}, constants)


def cnn():
    return function_for(network()), [[random(1, 3, 24, 24)], [random(3, 3, 17, 9)]]


def int8():
    net = Layer(np.int8)
    y = net.add("Conv", net.input(1, 8, 9, 9), net.weights(24, 8, 3, 3, axis=0), net.bias(24))
    source, feeds = net.finish(y, 0.08)
    return function_for(source), [list(feeds.values())]


def guards():
    net = model([node("Add", "a b", "y")], {"a": (np.float32, ["n"]), "b": (np.float32, ["m"])})
    sizes = [(4, 4), (1, 5), (6, 1)]
    return function_for(net), [[random(n), random(m, seed=1)] for n, m in sizes]


def on_feeds(net, feeds):
    return function_for(net), [list(feed.values()) for feed in feeds]


def branches():
    net = if_model(branch(node("Neg", "e", "a")), branch(node("Add", "e x", "b")))
    return on_feeds(net, both_ways(5))


def deferred_branches():
    matrix = branch(node("Unsqueeze", "e axes", "a"), constants={"axes": [0]})
    return on_feeds(if_model(matrix, branch(node("Neg", "e", "b"))), both_ways(3))


def loop_with_an_exit():
    nodes = [node("Add", "v v", "w"), node("Less", "i limit", "again"), node("Neg", "w", "item")]
    step = body(nodes, {"v": (np.float32, None)}, "again w item", {"limit": np.array(2)})
    return on_feeds(loop_model(step, outputs="y items"), trips(1, 5))


def called_body():
    nodes = [node("Concat", "v v", "w", axis=0), node("ReduceSum", "w", "item")]
    step = body(nodes, {"v": (np.float32, None)}, "go w item")
    return on_feeds(loop_model(step, outputs="y items"), trips(0, 3))


def deferred():
    nodes = [node("NonZero", "x", "at"), node("Cast", "at", "real", to=1), node("Exp", "real", "y")]
    return function_for(model(nodes, {"x": (bool, ["n"])})), [[random(n) > 0] for n in (9, 30)]


def parallel_streams():
    return function_for(random_graph(1), streams=2), [[random(20, 20) / 20]]


def rare_types():
    nodes = [node("Concat", "x table", "y", axis=0), node("Pad", "real pads nan", "z")]
    table, nan = random(3).astype(ml_dtypes.bfloat16), np.uint32(0xFFC00123).view(np.float32)
    feeds = {"x": table[:2], "real": random(2)}
    net = model(nodes, feeds, {"table": table, "pads": [1, 1], "nan": nan}, "y z")
    return on_feeds(net, [feeds])


CASES = [cnn, int8, guards, branches, deferred_branches, loop_with_an_exit, called_body, deferred]
CASES += [parallel_streams, rare_types]

LINK_AND_RUN = """
    import pathlib, pickle
    from ms_dispatch import runtime
    from tests.support.saving import load

    folder = pathlib.Path({folder!r})
    calls = pickle.loads((folder / "calls").read_bytes())
    results = {{}}
    for name in calls:
        function = load(name, threads=2)
        if name == "stream":
            state = dict(total=calls[name][0][0] * 0)
            step = runtime.NamedCall(function, ["x", "total"], None, state)
            function = lambda x: step(dict(x=x))
        results[name] = [function(*arguments) for arguments in calls[name]]
    (folder / "results").write_bytes(pickle.dumps(results))
    print(*sys.modules)
"""


def bits(results):
    return [[(y.dtype, y.shape, y.tobytes()) for y in outputs] for outputs in results]


def run_elsewhere(folder, calls):
    """What the saved Functions give in a process that has nothing to plan with."""
    (folder / "calls").write_bytes(pickle.dumps(calls))
    modules = run_script(LINK_AND_RUN.format(folder=str(folder))).split()
    packages = {name.split(".")[1] for name in modules if name.startswith("ms_dispatch.")}
    assert "runtime" in packages and "onnx" not in modules
    assert not packages & {"operators", "ops", "importer", "fusion", "plan", "ort", "codegen"}
    return pickle.loads((folder / "results").read_bytes())


def test_a_new_process_links_saved_programs_and_gets_the_same_bits(tmp_path):
    calls, want = {}, {}
    for case in CASES:
        function, calls[case.__name__] = case()
        want[case.__name__] = [function(*arguments) for arguments in calls[case.__name__]]
        save(function, case.__name__)
    step = open_session(accumulator()).stream({"sum": "total"})
    calls["stream"] = [[random(2, seed=seed)] for seed in range(4)]
    want["stream"] = [step({"x": x}) for (x,) in calls["stream"]]
    save(step._function, "stream")

    got = run_elsewhere(tmp_path, calls)
    for name in calls:
        assert bits(got[name]) == bits(want[name]), name


def saved(case):
    function, calls = case()
    results = [function(*arguments) for arguments in calls]
    save(function, "saved")
    return "saved", calls, results


@pytest.mark.parametrize(("case", "action"), [(deferred, Deferred), (called_body, Call)])
def test_programs_lie_under_a_tasks_index(case, action):
    name, calls, _ = saved(case)
    function = load(name)
    function(*calls[-1])
    (program, _), continuations = function.linked[0]
    (index, *_) = [x.action.continuation for x in program.tasks if isinstance(x.action, action)]
    assert continuations[index].notes() == [FOUND]


def test_guards_pick_among_saved_programs_and_refuse_the_rest():
    function = load(saved(guards)[0])
    assert len(function.programs) > 1
    for a, b in ((random(9), random(9, seed=1)), (random(1), random(70)), (random(3), random(1))):
        np.testing.assert_array_equal(function(a, b)[0], a + b)
    for a, b in ((random(2), random(3)), (random(2, 2), random(2))):
        with pytest.raises(msd.DispatchError, match="serves these inputs"):
            function(a, b)


def leaves(item, seen):
    if isinstance(item, Expr | Symbol | enum.Enum) or id(item) in seen:
        return
    if dataclasses.is_dataclass(item):
        seen.add(id(item))
        parts = [getattr(item, field.name) for field in dataclasses.fields(item)]
    elif isinstance(item, tuple | list | dict):
        parts = item.values() if isinstance(item, dict) else item
    else:
        yield item
        return
    for part in parts:
        yield from leaves(part, seen)


def test_a_program_holds_nothing_alive_even_where_its_plan_does():
    nodes = [
        node("MatMul", "x w", "a"),
        node("Neg", "a", "b", name="own"),
        node("NonZero", "b", "c"),
    ]
    nodes += [node("Abs", "c", "y"), node("Identity", "words", "z")]
    constants = {"w": random(8, 8), "words": np.array(["a"], object)}
    function = function_for(
        model(nodes, {"x": random(2, 8)}, constants, "y z"), kernels={"own": abs}
    )
    function(random(2, 8))
    (((first, externals), (rest,)),) = function.linked
    assert externals.weights and externals.functions and rest.linked[0][0].externals.objects
    for leaf in leaves([first, *rest.programs], set()):
        assert isinstance(leaf, int | float | str | np.dtype | None), leaf


def test_packed_weights_are_mapped_once_and_their_originals_released():
    graph = importer.load(network()).graph
    dense = constant_of(next(x for x in graph.nodes if x.op == "MatMul").inputs[1].spec)
    original = weakref.ref(dense.array)
    function = runtime.Function(plan.Planner(graph, plan.Snapshot()).plan)
    for side in (24, 9):
        function.add(function.plan([random(1, 3, side, side)]))
    assert original() is None
    save(function, "saved")

    first, second = (each.externals.weights for each, _ in load("saved").linked)
    addresses = [{x.array.ctypes.data for x in each.values()} for each in (first, second)]
    assert len(addresses[0] & addresses[1]) > 2
    assert {"panels", "filter_panels"} <= {key.layout.rpartition("/")[2] for key in first}
    arrays = [constant.array for constant in first.values()]
    assert all(x.ctypes.data % 64 == 0 and not x.flags.writeable for x in arrays)


def test_what_was_loaded_can_be_profiled():
    name, calls, want = saved(called_body)
    function = load(name)
    assert runtime.Profiler(function).measure(calls[-1])
    assert bits(function(*arguments) for arguments in calls) == bits(want)


def test_a_long_chain_of_buffers_and_sizes_takes_no_stack():
    def write(sketch, x):
        size = x.shape[0]
        for _ in range(1500):
            size = (size * 3 + 1) // 2 % 1000
        return [sketch.probe("echo", params=[size])]

    function = function_of(write)
    want = function(np.ones(7))
    save(function, "saved")
    assert bits([load("saved")(np.ones(7))]) == bits([want])


def test_plugins_and_compiled_kernels_are_found_again(tmp_path, cache_folder):
    require(shutil.which("cc"), "a C compiler")
    echo = KernelRef(Provider.PLUGIN, "echo", library=build_probes(tmp_path))
    functions = {
        "plugin": function_of(
            lambda sketch, x: [
                sketch.add(NativeCall(echo, x.shape), [], [sketch.output("i8", [1])])
            ]
        )
    }
    nodes = [node("Tanh", "x", "t"), node("Mul", "t x", "u"), node("Sin", "u", "y")]
    with msd.fusion.use_compiler():
        functions["compiled"] = function_for(model(nodes, {"x": random(50)}))
    want = {name: [function(random(50))] for name, function in functions.items()}
    assert functions["compiled"].programs[0].tasks[0].action.kernel.provider is Provider.COMPILED
    for name, function in functions.items():
        save(function, name)
    calls = dict.fromkeys(functions, ((random(50),),))
    got = run_elsewhere(tmp_path, calls)
    assert all(bits(got[name]) == bits(want[name]) for name in want)

    shutil.rmtree(cache_folder / "kernels")
    with pytest.raises(AssertionError, match="no Program of compiled serves"):
        run_elsewhere(tmp_path, calls)


def test_an_ill_formed_branch_still_fails_when_taken():
    class Broken:
        def __init__(self):
            raise OSError("no such device")

        def __call__(self, x):
            return x

    net = if_model(branch(node("Sin", "e", "a", name="broken")), branch(node("Neg", "e", "b")))
    save(drafted(net, kernels={"broken": Broken}), "saved")
    with pytest.raises(KernelError, match="no such device"):
        load("saved")(np.array(True), random(3))


def test_scanned_items_that_differ_still_fail():
    step = body([node("Concat", "v v", "w", axis=0)], {"v": (np.float32, None)}, "go w v")
    function = function_for(loop_model(step, outputs="y items"))
    for get in (lambda: function, lambda: save(function, "saved") or load("saved")):
        with pytest.raises(ShapeError, match="items of a scan output differ"):
            get()(np.array(2), random(3))


def calling_a_pointer():
    def write(sketch):
        kernel = sketch.externals.pointer("echo", probes()["echo"].address)
        return [sketch.add(NativeCall(kernel, (42,)), [], [sketch.output("i8", [1])])]

    function = function_of(write)
    assert function()[0] == 42
    return function


def calling_python():
    net = model([node("Neg", "x", "y", name="mine")], {"x": random(2)})
    return drafted(net, kernels={"mine": np.abs})


def drawing():
    net = model([node("RandomNormal", [], "y", name="draw", shape=[3], seed=1.0)])
    return drafted(net)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (calling_a_pointer, "'n0'.*function pointer"),
        (calling_python, "'mine'.*Python function"),
        (drawing, "'draw'.*memory that its runs share"),
    ],
)
def test_what_only_this_process_has_cannot_be_written(make, message, cache_folder):
    with pytest.raises(UnsupportedError, match=message):
        save(make(), "saved")
    assert not cache_folder.exists()
