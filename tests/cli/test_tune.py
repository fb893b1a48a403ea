"""`ms-dispatch tune`, and the commands that take `--tuning`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native
from ms_dispatch.plan import Planner, autotune
from tests.support.models import assert_same, model, node, random

pytestmark = pytest.mark.usefixtures("msd_registries")

SLOWEST = f"conv_direct[{native.levels()[0]}]"
APP = """
import multiprocessing, onnxruntime

def kernels():
    return [task.kernel for task in onnxruntime.InferenceSession("net.onnx").explain().tasks]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(kernels(), pool.apply(kernels))
"""


@pytest.fixture
def folder(folder, monkeypatch):
    """With net.onnx in it, and a clock by which SLOWEST is the fastest."""

    def seconds(variant):
        return 1 + all(nodes.kernel.name != SLOWEST for nodes in variant.planner.sites.values())

    monkeypatch.setattr(autotune, "_node_seconds", lambda x: [{("c",): seconds(v)} for v in x])
    monkeypatch.setattr(autotune, "_run_seconds", lambda variants: [*map(seconds, variants)])
    nodes = [node("Conv", "x w b", "c", name="c", pads=[1] * 4), node("Relu", "c", "y")]
    weights = {"w": random(8, 8, 3, 3) / 8, "b": random(8)}
    (folder / "net.onnx").write_bytes(model(nodes, {"x": random(1, 8, 9, 9)}, weights))
    return folder


def kernels(command, options=""):
    return [task["kernel"] for task in command(f"explain net.onnx {options} --json")["tasks"]]


def test_tune_saves_the_fastest_kernels_for_the_other_commands(command):
    assert SLOWEST not in kernels(command)
    report = command("tune net.onnx -o tuning.json --json")
    assert [row["kernel"] for row in report["nodes"]] == [SLOWEST] and report["speedup"] == 2
    assert SLOWEST in kernels(command, "--tuning tuning.json")
    assert SLOWEST not in kernels(command)
    command("run net.onnx -o usual.npy")
    command("run net.onnx --tuning tuning.json -o tuned.npy")
    assert_same(np.load("tuned.npy"), np.load("usual.npy"))
    assert "note" not in command("bench net.onnx --seconds 0 --tuning tuning.json")


def test_a_tuning_file_changes_the_kernel_of_a_cached_session(command, monkeypatch):
    def is_pinned():
        session = msd.InferenceSession("net.onnx")
        session.run(None, {"x": random(1, 8, 9, 9)})
        return SLOWEST in [task.kernel for task in session.explain().tasks]

    command("tune net.onnx -o tuning.json")
    assert not is_pinned()
    with msd.tuning("tuning.json"):
        assert is_pinned()
    monkeypatch.setattr(Planner, "plan_segment", None)  # From here on, only the cache can serve.
    assert not is_pinned()
    with msd.tuning("tuning.json"):
        assert is_pinned()


def test_exec_takes_the_pins_to_spawned_workers(command, folder):
    assert "2.00 times as fast" in command("tune net.onnx -o tuning.json")
    (folder / "app.py").write_text(APP)
    line = [sys.executable, "-m", "ms_dispatch", "exec", "--tuning", "tuning.json", "app.py"]
    assert subprocess.check_output(line, text=True).count(SLOWEST) == 2


def test_a_wrong_kernel_is_not_tried(command, folder):
    net = model([node("Softmax", "x", "y", name="c")], {"x": random(3, 8)})
    (folder / "net.onnx").write_bytes(net)
    msd.ops.softmax.register(name="wrong", priority=-999)(lambda x, **_: x)
    msd.ops.softmax.register(name="right", priority=-999)(msd.ops.softmax.reference)
    command("tune net.onnx -o tuning.json")
    (entry,) = json.loads((folder / "tuning.json").read_text())["entries"]
    assert "right" in entry["seconds"] and "wrong" not in entry["seconds"]


def test_a_file_that_is_missing_damaged_or_foreign_is_reported(command, folder):
    assert "does not exist" in command("run net.onnx --tuning none.json", status=2)
    assert "would destroy the model" in command("tune net.onnx -o net.onnx", status=1)
    file = folder / "tuning.json"
    file.write_text("{")
    for line in ("tune net.onnx -o {}", "run net.onnx --tuning {}", "exec --tuning {} net.onnx"):
        assert "as a tuning file" in command(line.format(file.name), status=1)
    assert file.read_text() == "{"
    file.write_text('{"format": "ms_dispatch tuning", "version": 1, "entries": []}')
    assert "nothing for this CPU" in command("run net.onnx --tuning tuning.json")
