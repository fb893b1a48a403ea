"""A session from the plan cache offers all that a planned one does."""

import importlib.util
import os
import pickle
import shutil
import sys

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch import cache_folder as folder_module
from ms_dispatch import ort, plan
from ms_dispatch.runtime.cache import files
from tests.plan.test_control_flow import body, branch, if_model, loop_model
from tests.support.caching import (
    FOUND,
    X,
    assert_identical,
    files_in,
    layer,
    note,
    revealed_then_deferred,
    uncached,
    warm,
)
from tests.support.models import model, node, random
from tests.support.needs import require
from tests.support.processes import run_script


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
    require(importlib.util.find_spec("re2"), "google-re2, which needs a GIL")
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


@pytest.mark.parametrize("can_gather", [True, False])
def test_a_file_is_whole_however_little_each_call_writes(tmp_path, monkeypatch, can_gather):
    monkeypatch.setattr(files, "_MAX_PIECES", 3)
    monkeypatch.setattr(files, "_MAX_WRITTEN", 100)
    if not can_gather:
        monkeypatch.delattr(os, "writev", raising=False)
    contents = [random(size).tobytes() for size in (0, 1, 25, 16, 300, 2, 3)]
    blobs = {files.digest_of(each): memoryview(each) for each in contents}
    with files.writing(path := str(tmp_path / "blobs")) as writer:
        for digest, blob in blobs.items():
            writer.add(digest, blob)
        writer.finish("label", "record")
    assert files.read(path, "label") == ("record", blobs)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux copies the model by itself")
@pytest.mark.parametrize("is_external", [False, True])
def test_an_embedding_table_is_kept_once_and_damage_to_it_is_noticed(
    tmp_path, cache_folder, is_external
):
    table, feeds = random(4099, 67), {"ids": np.array([4098, 0, 7])}
    net = onnx.load_from_string(model([node("Gather", "table ids", "y")], feeds, {"table": table}))
    onnx.save(net, path := tmp_path / "net.onnx", save_as_external_data=is_external)
    session = warm(path, feeds)
    assert_identical(session.run(None, feeds), [table[feeds["ids"]]])
    (blob,) = session._sess.source.entry.weights.values()
    assert np.frombuffer(blob, np.uint8).ctypes.data % 64 == 0
    kept = files_in(cache_folder)
    assert sum(map(os.path.getsize, kept)) < 1.1 * table.nbytes

    copy = max(kept, key=os.path.getsize)
    content = copy.read_bytes()
    copy.unlink()
    copy.write_bytes(content.replace(table[7].tobytes(), bytes(table[7].nbytes)))
    for expected in ("planned here, as its entry was damaged", FOUND):
        session = msd.InferenceSession(path)
        assert session.explain(feeds).cache.startswith(expected)
        assert_identical(session.run(None, feeds), [table[feeds["ids"]]])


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
