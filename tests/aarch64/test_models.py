"""Whole models on the aarch64 kernels. `make test-aarch64` runs every op's cases there too."""

import subprocess

import numpy as np
import pytest

from ms_dispatch import importer, runtime
from ms_dispatch.plan import Planner, Snapshot
from tests.aarch64 import emulator
from tests.support.cases import assert_close
from tests.support.convolutions import float_network
from tests.support.needs import ROOT, shared


def assert_same_answers_there(source):
    graph = importer.load(source).graph
    declared = graph.inputs[0].declared
    shape = [dim if isinstance(dim, int) else 1 for dim in declared.shape]
    x = np.random.default_rng(0).uniform(-20, 20, shape).astype(declared.dtype)
    plan = Planner(graph, Snapshot()).plan([x])
    (want,) = runtime.Function(lambda _: plan)(x)
    assert emulator.levels_for(plan.program)
    for level in emulator.levels_for(plan.program):
        (got,) = emulator.run(plan, [x], level)
        assert_close(got, want, rtol=1e-3, atol=1e-5 * np.abs(want).max())


def test_a_model_gives_this_machines_answers():
    assert_same_answers_there(float_network()[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist8", "kws_f32", "resnet8_f32", "ad_f32", "kws_int8"])
def test_so_does_a_real_model(name):
    assert_same_answers_there(shared("models", f"{name}.onnx"))


@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/runtime/*.cpp")), ids=lambda p: p.name)
def test_the_executor_compiles(source, tmp_path):
    emulator.require_tools()
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'csrc/include'}"]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, "-c", source], cwd=tmp_path, check=True)
