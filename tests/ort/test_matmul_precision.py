"""What `matmul_precision` makes a session pick, and say."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native, ort
from ms_dispatch.cli import main
from ms_dispatch.dispatch import entry_of
from ms_dispatch.ort import entries
from tests.support import amx as tiles
from tests.support.cases import removed
from tests.support.models import model, node, random
from tests.support.processes import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="AMX is used on Linux alone")

KEY = "ms_dispatch.matmul_precision"
MOVES = ("Copy", "Identity")
W, FEED = random(256, 128, seed=1), {"x": random(40, 256)}
LAYER = model([node("MatMul", "x w", "y")], {"x": (np.float32, ["rows", 256])}, {"w": W})


def opened(precision, source=LAYER):
    options = ort.SessionOptions(intra_op_num_threads=1)
    if precision:
        options.add_session_config_entry(KEY, precision)
    return ort.InferenceSession(source, options)


def product(precision, source=LAYER, feed=FEED):
    (task,) = (t for t in opened(precision, source).explain(feed).tasks if t.op not in MOVES)
    return task


def error_of(y):
    want = FEED["x"].astype(np.float64) @ W
    return np.sqrt(np.mean((y - want) ** 2) / np.mean(want**2))


@pytest.mark.parametrize(
    ("precision", "kernel", "least", "most"),
    [
        (None, "matmul[", 0, 1e-6),
        ("highest", "matmul[", 0, 1e-6),
        ("high", "matmul_split_bfloat16[", 1e-6, 6e-6),
        ("medium", "matmul_bfloat16[", 1e-3, 3e-3),
    ],
)
def test_each_precision_has_its_kernel_and_its_error(amx, precision, kernel, least, most):
    assert product(precision).kernel.startswith(kernel)
    assert least < error_of(opened(precision).run(None, FEED)[0]) < most
    assert not amx or amx.requests == (least > 0)


def test_convolutions_and_attention_follow_it(amx):
    images = {"x": random(1, 64, 14, 14)}
    conv = [node("Conv", "x w", "c", strides=(2, 2)), node("Relu", "c", "y")]
    convolving = model(conv, images, {"w": random(64, 64, 3, 3)})
    heads = {"q": random(1, 2, 128, 64), "k": random(1, 2, 64, 128), "v": random(1, 2, 128, 64)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    for precision, name in (("high", "split_bfloat16"), ("medium", "bfloat16")):
        task = product(precision, convolving, images)
        assert task.kernel.startswith(f"conv_{name}[") and f"is {precision}" in task.reason
        task = product(precision, model(nodes, heads), heads)
        assert task.kernel.startswith(f"fused_attention_{name}[")


def test_float32_stays_where_it_is_faster(amx):
    session = opened("high")
    for rows, is_split in ((40, True), (1, False), (9, True)):
        (task,) = session.explain({"x": random(rows, 256)}).tasks
        assert ("bfloat16" in task.kernel) == is_split
        assert ("would be no faster" in task.reason) != is_split
    feed = {"x": random(500, 32)}
    shallow = model([node("MatMul", "x w", "y")], feed, {"w": random(32, 32)})
    assert product("high", shallow, feed).kernel.startswith("matmul[")


def test_the_registries_decide(amx, msd_registries):
    with removed(msd.ops.mat_mul, lambda name: name.startswith("matmul_bfloat16")):
        assert product("medium").kernel.startswith("matmul_split_bfloat16[")
    with removed(msd.ops.mat_mul, lambda name: "bfloat16" in name):
        assert "were removed" in product("medium").reason
    msd.storage.register("MatMul").set_index_format(1, lambda node, spec: "panels")
    assert product("medium").kernel.startswith("matmul[")


def test_a_pin_holds(amx):
    best = f"matmul[{native.levels()[-1]}]"
    kernels = entry_of(msd.ops.mat_mul).kernels
    kernel = next(k for k in kernels if k.name == best and k.place.precision == "float32")
    with msd.ops.mat_mul.pin(kernel.public):
        assert product("medium").kernel == best


def test_eager_calls_stay_in_float32(amx):
    assert error_of(msd.ops.mat_mul(FEED["x"], W)) < 1e-6
    assert not amx or not amx.requests


def test_a_bad_value_is_an_error():
    with pytest.raises(msd.Error, match=r"matmul_precision.*highest.*'low'"):
        opened("low")
    with pytest.raises(msd.Error, match=r"matmul_precision.*highest.*'low'"):
        msd.install(matmul_precision="low")


def test_an_entry_overrules_the_default_from_install(amx, monkeypatch):
    monkeypatch.setattr(entries, "defaults", {})
    entries.set_defaults(matmul_precision="medium")
    assert product(None).kernel.startswith("matmul_bfloat16[")
    assert product("highest").kernel.startswith("matmul[")


def test_the_commands_take_it(amx, tmp_path, capsys):
    (tmp_path / "net.onnx").write_bytes(LAYER)
    np.save(tmp_path / "x.npy", FEED["x"])
    words = [str(tmp_path / "net.onnx"), "-i", str(tmp_path / "x.npy"), "--matmul-precision"]
    assert main(["run", *words, "medium", "-o", str(tmp_path / "y.npy")]) == 0
    assert error_of(np.load(tmp_path / "y.npy")) > 1e-3
    assert main(["compare", *words, "high"]) == 0
    capsys.readouterr()
    assert main(["compare", *words, "medium", "--tolerance", "1e-4", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["kernel"].startswith("matmul_bfloat16[")


def test_tuning_picks_float32_and_holds_nothing_back(amx, tmp_path):
    net, file = tmp_path / "net.onnx", tmp_path / "tuning.json"
    net.write_bytes(LAYER)
    assert main(["tune", str(net), "--shape", "rows=40", "-o", str(file)]) == 0
    with msd.tuning(file):
        assert "bfloat16" not in product(None).kernel and "tun" in product(None).reason
        assert product("medium").kernel.startswith("matmul_bfloat16[")


def test_exec_gives_it_to_an_unchanged_program(tmp_path):
    (tmp_path / "net.onnx").write_bytes(LAYER)
    (tmp_path / "app.py").write_text(
        "import onnxruntime\nprint(onnxruntime.InferenceSession('net.onnx').explain().tasks)"
    )
    command = [sys.executable, "-m", "ms_dispatch", "exec", "--matmul-precision", "high", "app.py"]
    assert "matmul_precision is high" in subprocess.check_output(command, cwd=tmp_path, text=True)


if not tiles.IS_REAL:

    def test_without_amx_it_changes_nothing_and_says_so():
        assert "AMX is not available" in product("medium").reason
        assert (opened("medium").run(None, FEED)[0] == opened(None).run(None, FEED)[0]).all()

    def test_a_refusal_of_the_tiles_leaves_float32():
        with tiles.modelled(grants=False):
            assert "the system refuses" in product("high").reason

    def test_a_cached_plan_is_for_one_precision_and_asks_for_the_tiles(tmp_path):
        path = tmp_path / "net.onnx"
        path.write_bytes(LAYER)

        def started(*precisions, grants=True):
            return run_script(f"""
                from tests.support import amx
                machine = amx.install({grants})
                from tests.ort.test_matmul_precision import FEED, opened
                for precision in {precisions}:
                    report = opened(precision, {str(path)!r}).explain(FEED)
                    stem = report.tasks[0].kernel.partition("[")[0]
                    print(stem, "came from" in report.cache, machine.requests)
            """).splitlines()

        assert started("high") == ["matmul_split_bfloat16 False 1"]
        assert started(None, "high") == ["matmul False 0", "matmul_split_bfloat16 True 1"]
        assert started("high", grants=False) == ["matmul False 1"]
