"""The `ms-dispatch` command."""

import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, random

X, W = random(3, 8), random(8, 8)
HOSTILE = '<script>alert("[bold red]")</script>\x1b[2J'


@pytest.fixture
def folder(folder):
    """The working directory, with net.onnx in it."""
    nodes = [
        node("MatMul", "x w", "m", name=HOSTILE),
        node("Softmax", "m", "s", name="softmax"),
        node("Mul", "s gain", "y", name="scale"),
    ]
    inputs = {"x": (np.float32, ["batch", 8]), "gain": (np.float32, [])}
    (folder / "net.onnx").write_bytes(model(nodes, inputs, {"w": W}))
    return folder


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_kernels_lists_ops_and_the_kernels_of_one(command):
    ops = {row["op"]: row for row in command("kernels --json")}
    assert "float32" in ops["Conv"]["precisions"] and ops["SequenceErase"]["runs_as"] == "reference"
    rows = command("kernels Relu --json")
    assert rows[0]["native"] and rows[-1]["target"] == "reference"
    assert rows[0]["kernel"] in command("kernels Relu")


def test_check_passes_sound_kernels_and_names_a_wrong_one(command):
    (row,) = command("check Relu --json")
    assert row["passed"] > 0 and row["problem"] is None
    with msd.ops.relu.register("cpu", "float32", name="unbent")(np.copy):
        assert "unbent" in command("check Relu Neg", status=1)


@pytest.mark.parametrize(
    "inputs", ["-i x.npy -i gain=2", "-i gain=2 -i x=x.npy", "-i all.npz", "-i unnamed.npz"]
)
def test_run_takes_files_and_saves_outputs(command, inputs):
    np.save("x.npy", X)
    np.savez("all.npz", x=X, gain=np.float32(2))
    np.savez("unnamed.npz", X, np.float32(2))
    (row,) = command(f"run net.onnx {inputs} -o out.npz --json")
    want = 2 * msd.ops.softmax(X @ W)
    assert_same(np.load("out.npz")["y"], want)
    assert (row["output"], row["shape"]) == ("y", [3, 8]) and row["max"] == pytest.approx(
        want.max(), 1e-4
    )


def test_a_lone_output_can_be_saved_as_an_array(command):
    command("run net.onnx -i gain=1 -o out.npy")
    assert np.load("out.npy").sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "line", ["bench net.onnx --seconds inf", "compare net.onnx --tolerance nan"]
)
def test_amounts_must_be_finite(command, line):
    assert "not a finite number" in command(line, status=2)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [("", 1), ("--shape x=5,8", 5), ("--shape x=[4,8]", 4), ("--shape batch=7", 7)],
)
def test_generated_inputs_have_the_shape_asked_for(command, shape, rows):
    assert f"[{rows}, 8]" in command(f"run net.onnx {shape}")


def test_a_size_of_one_that_is_too_small_points_to_the_option(command, folder):
    pool = node("MaxPool", "x", "y", kernel_shape=[3])
    (folder / "pool.onnx").write_bytes(model([pool], {"x": (np.float32, [1, 1, "length"])}))
    assert "--shape" in command("run pool.onnx", status=1)
    assert "[1, 1, 3]" in command("run pool.onnx --shape 1,1,5")


def test_json_stays_valid_where_outputs_are_not_finite(command):
    (row,) = command("run net.onnx -i gain=NaN --json")
    assert (row["not_finite"], row["max"]) == (8, None)


def test_explain_shows_names_as_text(command):
    table = command("explain net.onnx")
    assert "<script>alert" in table and "\x1b" not in table and "softmax" in table
    tasks = command("explain net.onnx --json")["tasks"]
    assert tasks[0]["nodes"] == [HOSTILE] and all(task["us"] > 0 for task in tasks)


@pytest.mark.parametrize(("option", "name"), [("--html", "net.html"), ("--html a.html", "a.html")])
def test_the_page_is_self_contained_and_shows_names_as_text(command, folder, option, name):
    assert name in command(f"explain {option} net.onnx --shape batch=64")
    page = Page((folder / name).read_text("utf-8"))
    assert "script" not in page.tags and HOSTILE.partition("\x1b")[0] in page.text
    assert "rect" in page.tags and "2.0 KiB" in page.text
    assert all(link.startswith("#") for link in page.links)


def test_bench_reports_percentiles_beside_onnxruntime(command):
    report = command("bench net.onnx --seconds 0.02 -i gain=2 --json")
    assert [row["engine"] for row in report["engines"]] == ["ms_dispatch", "onnxruntime"]
    assert all(0 < row["p50_us"] <= row["p99_us"] for row in report["engines"])


def test_bench_works_without_onnxruntime(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "not installed" in command("bench net.onnx --seconds 0.02")


def test_compare_fails_where_results_part(command):
    assert command("compare net.onnx --json") == {"agree": True}
    with msd.ops.softmax.register("cpu", "float32")(np.exp):
        assert command("compare net.onnx --json", status=1)["node"] == "softmax"


def test_export_writes_c(command, folder):
    report = command("export net.onnx -o out --name tiny --shape batch=2 --json")
    assert f"TINY_ARENA_BYTES {report['ram_bytes']}" in (folder / "out" / "tiny.h").read_text()


def test_export_fixes_an_input(command, folder):
    inputs = {"x": (np.float32, [2]), "gain": (np.float32, [])}
    (folder / "gain.onnx").write_bytes(model([node("Mul", "x gain", "y")], inputs))
    command("export gain.onnx -o out --constant gain=2.5")
    assert "NET_INPUT_COUNT 1" in (folder / "out" / "net.h").read_text()
    assert "2.5f" in (folder / "out" / "net.c").read_text()
    assert "--constant 'gian=2'" in command("export gain.onnx -o out --constant gian=2", status=1)


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        ("run nothing.onnx", 1, "does not exist"),
        ("run net.onnx -i nothing.npy", 1, "does not exist"),
        ("run net.onnx -i net.onnx", 1, "not a .npy"),
        ("run net.onnx -i z=1", 1, "no input 'z'"),
        ("run net.onnx --shape x=2,9", 1, "size 9 on axis 1"),
        ("run net.onnx --shape bach=2", 1, "'batch'"),
        ("run net.onnx --shape batch=99999999999999", 1, "allocate"),
        ("run net.onnx -o nowhere/out.npz", 1, "nowhere"),
        ("kernels Reluu", 1, "Relu"),
        ("run net.onnx --shape x=a", 2, "--shape"),
        ("export net.onnx", 2, "-o"),
        ("exec nothing.py", 2, "does not exist"),
        ("", 2, "COMMAND"),
    ],
)
def test_a_failure_is_one_line(command, line, status, problem):
    (message,) = command(line, status).splitlines()
    assert message.startswith("ms-dispatch: error: ") and problem in message


def test_exec_runs_a_program_with_its_arguments_its_modules_and_its_status(tmp_path):
    (tmp_path / "beside.py").write_text("import onnxruntime")
    (tmp_path / "app.py").write_text(
        "import sys, beside\n"
        "print(__name__, beside.onnxruntime.__name__, *sys.argv[1:])\n"
        "sys.exit(7)"
    )
    line = [sys.executable, "-m", "ms_dispatch", "exec", tmp_path / "app.py", "--json", "-h"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "__main__ ms_dispatch.ort --json -h\n")


def test_exec_leaves_the_program_as_main_until_the_process_ends(tmp_path):
    (tmp_path / "app.py").write_text(
        "import atexit, pickle\n"
        "class Result: ...\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(Result)).__name__, __file__))"
    )
    line = [sys.executable, "-m", "ms_dispatch", "exec", "app.py"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"Result {tmp_path / 'app.py'}\n"
