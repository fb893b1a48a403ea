"""Whatever could change a plan is part of its key."""

import os
import shutil
import sys
import time

import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch import cache_folder as folder_module
from ms_dispatch import lazy, ort
from ms_dispatch.runtime.cache import key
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
from tests.support.processes import FAILING_COMPILER, run_script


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
        assert "test_misses.py" in note(path) and "has no version" in note(path)
    with msd.ops.softmax.pin(msd.lookup("Softmax", "reference")[0], when=lambda x, **_: False):
        assert "test_misses.py" in note(path) and "has no version" in note(path)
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
            patch.setenv("CC", FAILING_COMPILER)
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
    os.utime(code, ns=(0, lazy.IMPORTED_AT_NS + 100))  # Windows counts in these steps.
    with pytest.raises(folder_module.Unusable, match="changed on disk"):
        key._digest_of_code()


def test_a_plan_is_not_kept_once_a_module_that_made_it_has_changed(path, tmp_path, monkeypatch):
    key.surroundings()
    (newer := tmp_path / "planner.py").touch()
    monkeypatch.setattr(sys.modules["ms_dispatch.lazy"], "__file__", str(newer))
    assert note(path).endswith("ms_dispatch has changed on disk since it was imported")


def test_a_session_from_the_cache_keeps_the_registries_that_it_was_made_with(path):
    fresh, session = uncached(path), warm(path)
    fed = {**X, "b": random(8, seed=1)}
    want = fresh.explain(fed)
    wrong = msd.ops.softmax.register(priority=99)(lambda x, **_: x)
    with wrong, msd.use("reference"), msd.storage.formats.clear(), msd.fusion.rewrites.clear():
        assert session.explain(fed).tasks == want.tasks
