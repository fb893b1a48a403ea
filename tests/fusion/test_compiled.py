"""The builder that runs `cc`, and its cache."""

import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random
from tests.support.needs import require

ODD_NAME = 'x */ "; #error $(name)'
NODES = [
    node("Greater", [ODD_NAME, "w"], "above", ODD_NAME),
    node("Tanh", [ODD_NAME], "t"),
    node("Where", "above t w", "chosen"),
    node("Softmax", "chosen", "s", axis=0),
    node("Cast", "s", "wide", to=11),
    node("Log", "wide", "y"),
]
NET = model(NODES, {ODD_NAME: (np.float32, ["n", 7])}, {"w": random(7)})
FEEDS = [{ODD_NAME: random(rows, 7)} for rows in (3, 500)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The cache's folder. CC is a script that keeps the arguments and source of each run."""
    require(shutil.which("cc"), "a C compiler")
    script = tmp_path / "counting-cc"
    script.write_text(f'#!/bin/sh\necho RUN "$@" | cat - fused.c >> {tmp_path}/log\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("MS_DISPATCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def log(cache):
    return (cache.parents[1] / "log").read_text()


def run_compiled():
    with msd.fusion.use_compiler():
        session = assert_matches_onnxruntime(NET, *FEEDS)
    return sum("fused by CompilingBuilder" in task.reason for task in session.explain().tasks)


def test_it_is_opt_in(cache):
    msd.fusion.use_compiler().remove()
    open_session(NET).run(None, FEEDS[0])
    assert not cache.exists()


def test_one_run_builds_a_model_and_sees_none_of_its_names(cache):
    assert run_compiled() == run_compiled() == 2
    assert log(cache).count("RUN") == 1
    assert "#error" not in log(cache) and "chosen" not in log(cache)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_a_damaged_entry_and_other_flags_are_built_again(cache, monkeypatch):
    run_compiled()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:3000])
    assert run_compiled() == 2 and log(cache).count("RUN") == 2
    monkeypatch.setenv("CC", f"{cache.parents[1]}/counting-cc -DOTHER")
    assert run_compiled() == 2 and len(list(cache.iterdir())) == 2


def test_processes_share_the_cache(cache, tmp_path):
    (tmp_path / "net.onnx").write_bytes(NET)
    code = "import sys, ms_dispatch as m; m.fusion.use_compiler(); m.InferenceSession(sys.argv[1])"
    command = [sys.executable, "-Werror::RuntimeWarning", "-c", code, tmp_path / "net.onnx"]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    runs = log(cache).count("RUN")
    assert run_compiled() == 2 and log(cache).count("RUN") == runs
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("compiler", "why"), [("false", "ended with 1"), ("none", "no C compiler")]
)
def test_without_a_working_compiler_the_model_still_runs(cache, monkeypatch, compiler, why):
    monkeypatch.setenv("CC", compiler)
    with pytest.warns(RuntimeWarning, match=why):
        assert run_compiled() == 0


def test_a_cache_that_others_can_write_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert run_compiled() == 0
