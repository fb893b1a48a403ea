"""The plan cache: what a hit offers, what must miss, and what never reaches the disk."""

import gc
import os
import pickle
import re
import shutil
import stat
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch import cache_folder as folder_module
from ms_dispatch import lazy, ort, plan
from ms_dispatch.dispatch import departures
from ms_dispatch.runtime.cache import key
from tests.plan.test_control_flow import body, branch, if_model, loop_model
from tests.support.models import assert_same, model, model_proto, node, random
from tests.support.needs import require
from tests.support.processes import needs_posix, run_script

X = {"x": random(3, 8)}
FOUND = "the plan came from the cache"


@pytest.fixture(autouse=True)
def as_shipped():
    """Hides what the modules of other tests have registered for good."""
    hidden = [
        (each, dict(each._handles), each._departures()[0]) for each in departures.registries()
    ]
    for registry, handles, added in hidden:
        if added:
            registry._update(
                {k: [x for x in kept if x not in added] for k, kept in handles.items()}
            )
    yield
    for registry, handles, added in hidden:
        if added:
            registry._update({each.key: handles[each.key] for each in added})


@pytest.fixture
def plannings(monkeypatch):
    """Has an item for each Program that is planned."""
    made, plan_segment = [], plan.Planner.plan_segment
    monkeypatch.setattr(plan.Planner, "plan_segment", lambda *x: made.append(1) or plan_segment(*x))
    return made


def layer(seed=0, width=8):
    nodes = [node("MatMul", "x w", "m"), node("Add", "m b", "z"), node("Softmax", "z", "y")]
    constants = {"w": random(8, width, seed=seed), "b": random(width)}
    outputs = dict.fromkeys("yz", (np.float32, ["n", width]))
    inputs = {"x": (np.float32, ["n", 8]), "b": constants["b"]}
    net = model_proto(nodes, inputs, constants, outputs)
    onnx.helper.set_model_props(net, {"author": "someone"})
    return net


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def uncached(path):
    return msd.InferenceSession(onnx.load(path).SerializeToString())


def note(path, options=None, feed=X, **keywords):
    return msd.InferenceSession(path, options, **keywords).explain(feed).cache


def warm(path, *feeds):
    """A session that was found in the cache, after another has run on the feeds."""
    first = msd.InferenceSession(path)
    for feed in feeds or [X]:
        first.run(None, feed)
    session = msd.InferenceSession(path)
    assert session._sess.source.is_hit
    return session


def files_in(folder):
    return sorted(file for file in (folder / "plans").rglob("*") if file.is_file())


def assert_identical(got, want):
    assert_same(got, want, rtol=0, atol=0)


def test_a_new_process_plans_nothing_and_loads_nothing_that_does(path):
    assert note(path).endswith("it has been kept")
    *modules, answer = run_script(f"""
        import numpy as np
        import ms_dispatch.ort as ort
        session = ort.InferenceSession({str(path)!r})
        assert [x.name for x in session.get_inputs() + session.get_outputs()] == ["x", "y", "z"]
        y, _ = session.run(None, dict(x=np.ones((5, 8), "f4")))
        print(*sys.modules, y.tobytes().hex())
    """).split()
    assert answer == uncached(path).run(None, {"x": np.ones((5, 8), "f4")})[0].tobytes().hex()
    packages = {name.split(".")[1] for name in modules if name.startswith("ms_dispatch.")}
    assert not packages & {"graph", "program", "operators", "importer", "fusion", "plan"}
    assert not {"onnx", "dataclasses", "ms_dispatch.dispatch.registry"} & set(modules)


def test_a_classifiers_maps_load_no_op_either(tmp_path):
    nodes = [
        node("Softmax", "x", "p"),
        node("ai.onnx.ml::ZipMap", "p", "y", classlabels_int64s=[3, 5]),
    ]
    (path := tmp_path / "net.onnx").write_bytes(model(nodes, {"x": random(1, 2)}))
    note(path, feed={"x": random(1, 2)})
    assert run_script(f"""
        import numpy as np, ms_dispatch as msd
        print(msd.InferenceSession({str(path)!r}).run(None, dict(x=np.ones((1, 2), "f4"))))
        print("ms_dispatch.graph" in sys.modules)
    """).splitlines() == ["[[{3: 0.5, 5: 0.5}]]", "False"]


def test_kernels_on_strings_load_their_ops_only_for_what_they_do_not_know(tmp_path):
    grams = {"max_gram_length": 2, "min_gram_length": 1, "max_skip_count": 0, "mode": "TF"}
    grams |= {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2]}
    split = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "[a-z\u00e9]+"}
    categories = {"cats_strings": ["a", "b"], "cats_int64s": [7, 8]}
    nodes = [
        node("StringNormalizer", "x", "low", case_change_action="LOWER", stopwords=["no"]),
        node("com.microsoft::Tokenizer", "low", "words", **split),
        node("TfIdfVectorizer", "words", "y", pool_strings=["a", "\u00e9", "a", "b"], **grams),
        node("ai.onnx.ml::CategoryMapper", "words", "z", **categories),
        node("ai.onnx.ml::CategoryMapper", "z", "back", **categories),
    ]
    net = model(nodes, {"x": (object, ["n"])}, outputs="y z back")
    (path := tmp_path / "net.onnx").write_bytes(net)
    texts = [["A b-a", "No", "c"], ["a \u00c9 \u00fcb", "no", "c"]]
    feeds = [{"x": np.array(each, object)} for each in texts]
    note(path, feed=feeds[0])
    want = [ascii(msd.InferenceSession(net).run(None, feed)) for feed in feeds]
    assert (
        run_script(f"""
        import numpy as np, ms_dispatch as msd
        session = msd.InferenceSession({str(path)!r})
        for text in {texts!a}:
            answer = ascii(session.run(None, dict(x=np.array(text, object))))
            print(*answer.split(), "ms_dispatch.graph" in sys.modules)
    """).split()
        == f"{want[0]} False {want[1]} True".split()
    )


@pytest.mark.parametrize("can_send", [True, False])
def test_a_large_model_is_copied_while_it_is_planned(tmp_path, monkeypatch, plannings, can_send):
    if not can_send:
        monkeypatch.delattr(os, "sendfile", raising=False)
    onnx.save(layer(width=2**17), path := tmp_path / "net.onnx")
    want, session = uncached(path).run(["z"], X), warm(path)
    path.unlink()
    plannings.clear()
    assert_identical(session.run(["z"], X), want)
    assert plannings


def test_a_copy_that_no_plan_follows_is_removed(tmp_path, monkeypatch):
    onnx.save(layer(width=2**17), path := tmp_path / "net.onnx")
    monkeypatch.setattr(plan.Planner, "draft", lambda _: None)
    session = msd.InferenceSession(path)
    assert not os.listdir(folder_module.subfolder("plans"))
    session.run(None, X)
    assert msd.InferenceSession(path).explain(X).cache == FOUND


def test_a_hit_offers_all_that_a_session_does_without_planning(path, plannings):
    fresh, session = uncached(path), warm(path)
    want, step = fresh.run(None, X), fresh.stream({"y": "x"}, X)
    steps, plannings[:] = [step({}), step({})], []
    for ask in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(session, ask)() == getattr(fresh, ask)()
    assert_identical(session.run(None, X), want)
    assert_identical(session.run(["z", "y"], {"x": X["x"].tolist()}), want[::-1])
    assert session.explain().tasks == fresh.explain().tasks
    assert session.explain().cache == FOUND and f"Plan cache: {FOUND}" in str(session.explain())
    assert "MatMul" in str(session.profile(X))
    step = session.stream({"y": "x"}, X)
    assert_identical([step({}), step({})], steps)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    for name in "yz":
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    assert_identical(binding.copy_outputs_to_cpu(), want)
    with pytest.raises(ort.errors.InvalidArgument, match="size 7 on axis 1"):
        session.run(None, {"x": random(3, 7)})
    assert not plannings


@pytest.mark.parametrize("is_external", [False, True])
def test_later_plans_need_neither_the_model_nor_the_cache(path, cache_folder, is_external):
    onnx.save(layer(), path, save_as_external_data=is_external, size_threshold=0, location="data")
    fresh, session = uncached(path), warm(path)
    shutil.rmtree(cache_folder)
    for file in path.parent.iterdir():
        file.write_bytes(b"something else")
    fed = {**X, "b": random(8, seed=1)}
    assert_identical(session.run(["z"], X), fresh.run(["z"], X))
    assert_identical(session.run(None, fed), fresh.run(None, fed))
    assert_identical(pickle.loads(pickle.dumps(session)).run(None, X), fresh.run(None, X))


def test_later_plans_are_kept_and_share_their_weights(tmp_path, cache_folder, plannings):
    onnx.save(layer(width=4096), path := tmp_path / "wide.onnx")
    calls = [(["z"], X), (None, {**X, "b": random(4096, seed=1)})]
    session = warm(path)
    want, plannings[:] = [session.run(*call) for call in calls], []
    session = msd.InferenceSession(path)
    assert_identical([session.run(*call) for call in calls], want)
    assert not plannings
    assert sum(file.stat().st_size for file in files_in(cache_folder)) < 2.5 * path.stat().st_size


def deferred_branches():
    matrix = branch(node("Unsqueeze", "e axes", "a"), constants={"axes": [0]})
    net = if_model(matrix, branch(node("Neg", "e", "b")))
    return net, lambda turn: [np.array(turn % 2 == 0), random(3)]


def called_body():
    nodes = [node("Concat", "v v", "w", axis=0), node("ReduceSum", "w", "item")]
    step = body(nodes, {"v": (np.float32, None)}, "go w item")
    return loop_model(step, outputs="y items"), lambda turn: [np.array(turn * 2), random(3)]


def revealed_then_deferred():
    nodes = [node("Reshape", "x to", "r"), node("NonZero", "r", "at"), node("Neg", "at", "y")]
    net = model(nodes, {"x": (bool, [6]), "to": (np.int64, [2])})
    return net, lambda turn: [np.arange(6) < turn * 3, np.array([2, 3])]


def strings():
    encode = {"keys_int64s": [0, 1], "values_strings": ["no", "yes"], "default_string": "?"}
    nodes = [
        node("ai.onnx.ml::LabelEncoder", "x", "word", **encode),
        node("StringConcat", "word mark", "y"),
        node("ai.onnx.ml::ZipMap", "scores", "z", classlabels_strings=["a", "b"]),
        node("Optional", [], "none", type=onnx.helper.make_tensor_type_proto(1, [2])),
    ]
    inputs = {"x": (np.int64, ["n"]), "scores": (np.float32, ["n", 2])}
    net = model(nodes, inputs, {"mark": np.array(["!"], object)}, "y z none")
    return net, lambda turn: [np.arange(turn + 2), random(turn + 2, 2)]


@pytest.mark.parametrize("case", [deferred_branches, called_body, revealed_then_deferred, strings])
def test_a_part_that_no_run_has_reached_is_planned_after_a_hit_and_kept(case, tmp_path, plannings):
    net, arguments = case()
    (path := tmp_path / "net.onnx").write_bytes(net)
    fresh = msd.InferenceSession(net)
    names = [each.name for each in fresh.get_inputs()]
    feeds = [dict(zip(names, arguments(turn), strict=True)) for turn in range(3)]
    want = [fresh.run(None, feed) for feed in feeds]
    session = warm(path, feeds[0])
    assert_identical([session.run(None, feed) for feed in feeds], want)
    assert session.get_outputs() == fresh.get_outputs()
    plannings.clear()
    session = msd.InferenceSession(path)
    assert_identical([session.run(None, feed) for feed in feeds], want)
    assert not plannings and session.explain().cache == FOUND


def test_a_failing_kernel_is_named_after_a_hit(tmp_path):
    net = model([node("Gather", "w x", "y", name="pick")], {"x": np.array([0])}, {"w": random(4)})
    (path := tmp_path / "net.onnx").write_bytes(net)
    with pytest.raises(msd.errors.KernelError, match="'pick'"):
        warm(path, {"x": np.array([0])}).run(None, {"x": np.array([9])})


@pytest.mark.parametrize("is_external", [False, True])
def test_other_weights_of_the_same_size_and_date_miss(path, is_external):
    data = path.with_name("data") if is_external else path
    for seed in (0, 1, 0):
        data.unlink(missing_ok=True)
        how = {"save_as_external_data": is_external, "size_threshold": 0, "location": "data"}
        onnx.save(layer(seed), path, **how)
        os.utime(data, ns=(0, 0))
        for _ in range(2):
            assert_identical(msd.InferenceSession(path).run(None, X), uncached(path).run(None, X))
        assert note(path) == FOUND


def test_a_copy_of_the_model_hits(path):
    note(path)
    assert note(shutil.copy(path, path.with_name("copy.onnx"))) == FOUND


def test_a_model_that_changes_before_it_is_copied_is_not_kept(tmp_path, cache_folder):
    net, arguments = revealed_then_deferred()
    (path := tmp_path / "net.onnx").write_bytes(net)
    session = msd.InferenceSession(path)
    onnx.save(layer(), path)
    feed = dict(zip(("x", "to"), arguments(1), strict=True))
    assert "has changed since it was loaded" in session.explain(feed).cache
    assert not files_in(cache_folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda options: setattr(options, "graph_optimization_level", 0),
        lambda options: setattr(options, "execution_mode", ort.ExecutionMode.ORT_PARALLEL),
        lambda options: options.add_session_config_entry("any.entry", "1"),
        lambda options: options.add_free_dimension_override_by_name("n", 3),
    ],
)
def test_other_options_miss(path, change):
    note(path)
    change(options := ort.SessionOptions())
    assert note(path, options).startswith("planned here")
    assert note(path, options) == note(path, ort.SessionOptions(intra_op_num_threads=2)) == FOUND


def unused_kernel(version):
    return msd.ops.softmax.register(precision="float64", version=version)(lambda x, **_: x)


@pytest.mark.parametrize(
    "change",
    [
        lambda: msd.use("reference"),
        lambda: msd.storage.formats.clear(),
        lambda: msd.fusion.builders.clear(),
        lambda: msd.fusion.rewrites.clear(),
        lambda: msd.lookup("Softmax", "cpu", "float32") and entry_of("Softmax").registry.clear(),
        lambda: msd.tune(msd.ops.softmax, [random(3, 8)]),
        lambda: unused_kernel("1"),
    ],
)
def test_other_registries_pins_and_scopes_miss(path, change):
    note(path)
    with change():
        if entry_of("Softmax").kernels:
            assert note(path) != FOUND
        else:
            with pytest.raises(msd.Error, match="Softmax"):
                note(path)
    assert note(path) == FOUND


def test_loading_every_part_of_the_package_changes_no_key():
    assert run_script("""
        import importlib, pkgutil
        import ms_dispatch as msd
        from ms_dispatch import operators
        from ms_dispatch.runtime.cache import key

        for module in pkgutil.walk_packages(msd.__path__, "ms_dispatch."):
            if module.name.split(".")[1] not in ("__main__", "cli", "testing"):
                importlib.import_module(module.name)
        operators.load_all()
        print(key.departures())
    """).split() == ["[]"]


def entry_of(name):
    return msd.dispatch.find_op(name)


def test_a_callback_needs_a_version(path):
    for version, expected in (("1", "planned here"), ("1", FOUND), ("2", "planned here")):
        with unused_kernel(version):
            assert note(path).startswith(expected)
    with unused_kernel(None):
        assert "test_cache.py" in note(path) and "has no version" in note(path)
    with msd.ops.softmax.pin(msd.lookup("Softmax", "reference")[0], when=lambda x, **_: False):
        assert "test_cache.py" in note(path) and "has no version" in note(path)
    assert "kernels of its own" in note(path, kernels={"Softmax": lambda x, **_: x})


def test_a_python_kernel_that_runs_is_never_kept(path, cache_folder):
    with msd.ops.softmax.register(priority=99, version="1")(lambda x, **_: x):
        assert "Python function" in note(path)
    assert not files_in(cache_folder)


@pytest.fixture
def chain(tmp_path):
    nodes = [node("Tanh", "x", "t"), node("Mul", "t x", "u"), node("Sin", "u", "y")]
    (tmp_path / "chain.onnx").write_bytes(model(nodes, X))
    return tmp_path / "chain.onnx"


def test_compiled_kernels_are_kept_once_the_compiler_works(chain, cache_folder, monkeypatch):
    require(shutil.which("cc"), "a C compiler")
    with msd.fusion.use_compiler():
        with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="unfused"):
            patch.setenv("CC", "false")
            assert "builder has failed" in note(chain)
        assert "has been kept" in note(chain)
        report = msd.InferenceSession(chain).explain(X)
    assert report.cache == FOUND and "CompilingBuilder" in report.tasks[0].reason
    assert "CompilingBuilder" not in str(msd.InferenceSession(chain).explain(X))


def test_a_tuning_file_counts_by_its_pins(path, tmp_path):
    notes = []
    for rows in (3, 4):
        with msd.tuning(tmp_path / "tuning.json"):
            msd.tune(msd.ops.softmax, [random(rows, 8)]).remove()
        with msd.tuning(tmp_path / "tuning.json"):
            notes += [note(path) == FOUND, note(path) == FOUND]
    assert notes == [False, True, False, True]


def test_another_cpu_or_build_misses(path, monkeypatch):
    note(path)
    for name, other in (("cpu_features", frozenset), ("_build", tuple)):
        with monkeypatch.context() as patch:
            patch.setattr(key, name, other)
            assert note(path).startswith("planned here")


def test_the_build_goes_by_the_content_of_the_code(tmp_path, monkeypatch):
    (code := tmp_path / "package" / "kernel.py").parent.mkdir()
    monkeypatch.setattr(key, "_PACKAGE", str(code.parent))
    monkeypatch.setattr(key, "_SETTLED_NS", 0)
    digests = []
    for text in ("one", "two", "one"):
        code.write_text(text)
        os.utime(code, ns=(0, 0))
        digests.append(key._digest_of_code())
        assert key._digest_of_code() == digests[-1]
        time.sleep(0.02)  # A file's times are coarse.
    assert digests[0] == digests[2] != digests[1]
    os.utime(code, ns=(0, lazy.IMPORTED_AT_NS + 1))
    with pytest.raises(folder_module.Unusable, match="changed on disk"):
        key._digest_of_code()


def test_a_session_from_the_cache_keeps_the_registries_that_it_was_made_with(path):
    fresh, session = uncached(path), warm(path)
    fed = {**X, "b": random(8, seed=1)}
    want = fresh.explain(fed)
    wrong = msd.ops.softmax.register(priority=99)(lambda x, **_: x)
    with wrong, msd.use("reference"), msd.storage.formats.clear(), msd.fusion.rewrites.clear():
        assert session.explain(fed).tasks == want.tasks


def test_spoiled_entries_are_rebuilt(tmp_path, cache_folder):
    paths = [tmp_path / f"{seed}.onnx" for seed in range(2)]
    for seed, path in enumerate(paths):
        # One has files that are mapped, and the other files that are read.
        onnx.save(layer(seed, width=8 + 9000 * seed), path)
    asked = (None, ["z"])
    want = {path: [uncached(path).run(names, X) for names in asked] for path in paths}
    rng, outcomes = np.random.default_rng(0), defaultdict(int)
    for _ in range(40):
        for path in paths:
            session = msd.InferenceSession(path)
            assert_identical([session.run(names, X) for names in asked], want[path])
            outcomes[session.explain().cache.partition(";")[0]] += 1
        file, other = rng.choice(files_in(cache_folder), 2, replace=False)
        whole = file.read_bytes()
        near_end = rng.integers(len(whole) - min(len(whole), 300), len(whole))
        at = rng.choice([rng.integers(len(whole)), near_end])
        spoiled = [
            whole[:at],
            whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :],
            whole[:at] + bytes(len(whole) - at),
            whole + rng.bytes(9),
            rng.bytes(len(whole)),
            other.read_bytes(),
            None,
        ][rng.integers(7)]
        file.unlink()
        if spoiled is not None:
            file.write_bytes(spoiled)
            file.chmod(0o600)
    assert outcomes[FOUND] > 20 and outcomes["planned here, as its entry was damaged"] > 5
    for path in paths:
        note(path)
        assert note(path) == FOUND


def test_a_damaged_copy_of_the_model_is_passed_over(path, cache_folder):
    note(path)
    (copy,) = cache_folder.rglob("model")
    copy.write_bytes(b"\xff" + copy.read_bytes()[1:])
    assert_identical(msd.InferenceSession(path).run(["z"], X), uncached(path).run(["z"], X))
    assert not copy.exists()


def test_processes_may_race(path, cache_folder):
    code = "import sys, ms_dispatch; ms_dispatch.InferenceSession(sys.argv[1])"
    racers = [subprocess.Popen([sys.executable, "-c", code, path]) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(files_in(cache_folder)) == 2 and note(path) == FOUND


def test_nothing_that_was_given_from_memory_is_written(path, cache_folder):
    assert "not loaded from a path" in note(path.read_bytes())
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(random(8, 8, seed=1)))
    assert "given from memory" in note(path, options)
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("decrypted"), "wb", buffering=0) as file:
            file.write(path.read_bytes())
            assert "not a file on a disk" in note(f"/proc/self/fd/{file.fileno()}")
    assert not cache_folder.exists()


def test_a_fed_initializer_that_a_plan_has_read_is_not_written(tmp_path):
    inputs = {"x": random(6), "to": np.array([2, 3])}
    net = model([node("Reshape", "x to", "y")], inputs, {"to": inputs["to"]})
    (path := tmp_path / "net.onnx").write_bytes(net)
    assert "initializer that was fed" in note(path, feed=inputs)


def test_random_numbers_are_not_cached(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(model([node("RandomNormal", [], "y", shape=[3])]))
    assert "draws random numbers" in note(path, feed={})


@needs_posix
def test_only_its_owner_can_read_it(path, cache_folder):
    note(path)
    assert not any(each.stat().st_mode & 0o077 for each in (cache_folder, *cache_folder.rglob("*")))


@pytest.mark.parametrize("pattern", ["", "plans", "plans/*", "plans/*/model", "plans/*/*.plan"])
@needs_posix
def test_what_others_can_write_is_not_trusted(path, cache_folder, pattern):
    note(path)
    (each,) = cache_folder.glob(pattern) if pattern else [cache_folder]
    each.chmod(each.stat().st_mode | stat.S_IWOTH)
    assert note(path) != FOUND


@needs_posix
def test_another_users_folder_is_not_trusted(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    for owner in (0, 7):
        folder_module.require_trusted("it", os.stat_result((0o755, 0, 0, 0, owner, 0, 0, 0, 0, 0)))
    with pytest.raises(folder_module.Unusable, match="another user"):
        folder_module.require_trusted("it", os.stat_result((0o755, 0, 0, 0, 8, 0, 0, 0, 0, 0)))


def test_the_least_recently_used_are_dropped_but_nothing_foreign(
    tmp_path, cache_folder, monkeypatch
):
    paths = [tmp_path / f"{seed}.onnx" for seed in range(3)]
    for seed, path in enumerate(paths):
        onnx.save(layer(seed, width=2048), path)
    (cache_folder / "kernels").mkdir(0o700, parents=True)
    cache_folder.chmod(0o700)
    kernel, foreign = (cache_folder / "kernels" / name for name in ("a" * 64 + ".so", "notes.txt"))
    for file in (kernel, foreign):
        file.write_bytes(bytes(100_000))
        os.utime(file, (0, 0))
    monkeypatch.setenv("MS_DISPATCH_CACHE_SIZE", "400K")
    for age, path in enumerate(paths[:2], start=1):
        os.utime(warm(path)._sess.source.entry.folder, (age, age))
    assert note(paths[0]) == FOUND
    note(paths[2])
    assert sum(size for _, size, _ in folder_module.items()) <= 400 * 1024
    assert foreign.exists() and not kernel.exists()
    assert note(paths[0]) == note(paths[2]) == FOUND != note(paths[1])


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("MS_DISPATCH_CACHE", "off", "switches it off"),
        ("MS_DISPATCH_CACHE", f"{__file__}/below", "not kept"),
        ("MS_DISPATCH_CACHE_SIZE", "1 kB", "would exceed"),
    ],
)
def test_without_a_cache_it_only_plans(path, cache_folder, monkeypatch, name, value, why):
    monkeypatch.setenv(name, value)
    assert why in note(path) and not files_in(cache_folder)


@needs_posix
def test_a_full_disk_leaves_no_file(path, cache_folder):
    assert "File too large" in run_script(f"""
        import resource, signal
        import ms_dispatch as msd
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(msd.InferenceSession({str(path)!r}).explain().cache)
    """)
    assert not files_in(cache_folder)


def test_a_size_that_is_none_is_an_error(path, monkeypatch):
    monkeypatch.setenv("MS_DISPATCH_CACHE_SIZE", "plenty")
    with pytest.raises(msd.Error, match="MS_DISPATCH_CACHE_SIZE is 'plenty'"):
        note(path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_weights_are_mapped_for_as_long_as_their_session_lives(tmp_path, cache_folder):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return any(str(cache_folder) in line and ".plan" in line for line in maps)

    onnx.save(layer(width=9000), path := tmp_path / "wide.onnx")
    gc.disable()
    try:
        session = warm(path)
        session.run(None, X)
        assert is_mapped()
        del session
        assert not is_mapped()
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_table_is_checked_without_staying_in_memory(tmp_path, cache_folder):
    feed, table = {"x": np.array([1])}, np.ones((2**13, 2**10), np.float32)
    (path := tmp_path / "net.onnx").write_bytes(
        model([node("Gather", "w x", "y")], feed, {"w": table})
    )
    session = warm(path, feed)
    with open("/proc/self/smaps") as maps:
        resident = re.search(
            rf"{re.escape(str(cache_folder))}.*\.plan\n(?:.*\n)*?Rss: +(\d+)", maps.read()
        )
    assert int(resident[1]) * 1024 < table.nbytes / 4
    del session
    (file,) = cache_folder.rglob("*.plan")
    with open(file, "r+b") as spoiled:
        spoiled.seek(table.nbytes - 1)
        spoiled.write(b"x")
    assert "was damaged" in note(path, feed=feed)
