"""The plugin, in a run of pytest of its own, so that built-in ops load in the middle of a test."""

import json
import subprocess
import sys

from tests.support.needs import ROOT
from tests.support.processes import run_script

TESTS = """
import numpy as np
import pytest
import ms_dispatch as msd
from pytest_ms_dispatch import each_kernel

X = np.float32([-1, 2])
double = msd.op(name="Double", domain="demo")(lambda x: 2 * x)
added = double.register(name="added")(lambda x: x + x)
double.register(name="for_ints", precision="int8")(lambda x: x << 1)
own_abs = msd.op(name="Abs", domain="")(lambda x: x)
mine = msd.Registry("mine", ("key",))
first = mine.add("key", 1)
made = []

def test_changes_everything(msd_registries):
    msd.ops.relu.resolve(X).remove()
    msd.ops.relu.register(name="wrong")(np.negative)
    msd.ops.neg.pin(msd.ops.neg.reference)
    msd.ops.abs(X)
    added.remove()
    made.append(msd.op(name="demo::Double")(lambda x: 3 * x))
    msd.register_target("device", list)
    msd.storage.register("Relu").set_index_format(0, lambda node, spec: "nhwc")
    msd.codegen.register("portable", "float32", "Relu")(msd.codegen.OperatorCoder)
    msd.fusion.use_compiler()
    msd.runtime.kernels.clear()
    mine.add("key", 2), mine.clear()
    assert msd.ops.relu(X).tolist() == [1, -2]

def test_finds_nothing_changed():
    from ms_dispatch import native
    from ms_dispatch.dispatch.registry import is_ours
    from ms_dispatch.dispatch.traits import targets

    assert msd.ops.relu(X).tolist() == [0, 2] and not msd.ops.neg.pins
    assert msd.ops.relu.resolve(X).name == f"relu[{native.levels()[-1]}]"
    assert msd.lookup("demo::Double") == (added,) and made[0](X)[1] == 6
    assert msd.lookup("Abs", "reference") == (own_abs.reference,)
    registries = msd.storage.formats, msd.codegen.coders, msd.fusion.builders, msd.runtime.kernels
    for registry in registries:
        assert registry.handles() and all(map(is_ours, registry.handles()))
    assert not len(targets) and mine.handles() == (first,)
    first.remove()
    assert not len(mine)

@pytest.mark.parametrize("size", [1, 2])
@each_kernel(double, (X,))
def test_speed(benchmark, kernel, size):
    benchmark.pedantic(kernel, (X[:size],))
"""


def test_registrations_are_undone_and_kernels_are_grouped_by_op(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which turns benchmarks off
    (tmp_path / "test_user.py").write_text(TESTS)
    plugins = ["--disable-plugin-autoload", "-p", "pytest_ms_dispatch", "-p", "benchmark"]
    options = ["-o", f"pythonpath={ROOT}", "--strict-markers", "--benchmark-json", "out.json"]
    line = [sys.executable, "-m", "pytest", *plugins, *options]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert "6 passed" in done.stdout, done.stdout + done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert {(row["group"], row["name"]) for row in rows} == {
        (f"demo::Double size={size}", f"test_speed[{name}-{size}]")
        for name in ("added", "reference")
        for size in (1, 2)
    }


def test_loading_the_plugin_loads_neither_the_package_nor_numpy():
    loaded = run_script("import pytest_ms_dispatch; print(*sys.modules)").split()
    assert not {"ms_dispatch", "numpy"} & set(loaded)
