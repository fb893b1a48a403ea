"""What `export_c` writes, and what it refuses."""

import re
import shutil

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import ExportError
from tests.support.exported import (
    STRICT,
    run_exported,
    run_program,
    run_selftest,
    shell,
)
from tests.support.folders import contents
from tests.support.models import assert_same, model, node, random
from tests.support.needs import require
from tests.support.quantized import layer_model

FEED = {"x": random(1, 3, 8, 8)}
WEIGHTS = {"w": random(4, 3, 3, 3), "m": random(144, 5) / 20}


def network(first="conv", inputs=FEED):
    nodes = [
        node("Conv", "x w", "c", first),
        node("Relu", "c", "r", "relu"),
        node("Flatten", "r", "f", "flatten"),
        node("MatMul", "f m", "y", "dense"),
    ]
    return model(nodes, inputs, WEIGHTS)


def test_the_output_is_deterministic_and_has_only_the_kernels_in_use(tmp_path):
    for folder in ("a", "b"):
        msd.export_c(network(), tmp_path / folder)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    kernels = {path.stem.removeprefix("net_embedded_") for path in tmp_path.glob("a/*embedded*")}
    assert kernels == {"conv_f32", "dot_f32", "runs", "window"}
    source = (tmp_path / "a" / "net.c").read_text()
    assert all(f"({name})" in source for name in ("conv", "relu", "flatten", "dense"))


def test_no_heap_no_stdio_and_no_mutable_statics(tmp_path):
    msd.export_c(network(), tmp_path)
    shell("cc", *STRICT, "-O2", "-fno-pic", "-c", tmp_path / "net.c", "-o", tmp_path / "net.o")
    symbols = re.findall(r" ([A-Za-z]) (\S+)", shell("nm", tmp_path / "net.o").stdout)
    assert not [name for kind, name in symbols if kind in "bBdDC"]
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}
    exported = {name for kind, name in symbols if kind == "T"}
    assert exported == {"net_input", "net_output", "net_run", "net_reset"}


def test_two_models_share_a_folder_and_a_program(tmp_path):
    msd.export_c(network(), tmp_path, name="first")
    msd.export_c(layer_model("dense", np.int8)[0], tmp_path, name="second")
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "static float a[FIRST_ARENA_BYTES / 4], b[SECOND_ARENA_BYTES / 4 + 1];\n"
        "static const int shape[SECOND_INPUT_0_RANK] = SECOND_INPUT_0_SHAPE;\n"
        "int main(void) {\n"
        "  const int described = SECOND_INPUT_0_SCALE == 0.05f && SECOND_INPUT_0_ZERO_POINT == -7\n"
        "      && SECOND_OUTPUT_0_ZERO_POINT == 5 && shape[2] == 37 && FIRST_INPUT_COUNT == 1;\n"
        "  return first_run(a) || second_run(b) || !described || first_input(a, 1);\n"
        "}\n"
    )
    run_program(tmp_path, tmp_path.glob("*.c"))


def test_names_from_the_model_stay_comments(tmp_path):
    name = '*/ #error escaped\n#error "again" ??/\n\\\n/* \u202e\u540d %s {0} $1'
    source = model(
        [node("Relu", [name], [f"{name}!"], name)], {name: FEED["x"]}, None, [f"{name}!"]
    )
    msd.export_c(source, tmp_path)
    assert "passed" in run_selftest(tmp_path).stdout


def test_the_report_counts_memory_and_work(tmp_path):
    report = msd.export_c(network(), tmp_path)
    assert report.macs == 144 * 27 + 144 * 5
    assert report.flash_bytes == sum(w.nbytes for w in WEIGHTS.values())
    assert f"#define NET_ARENA_BYTES {report.ram_bytes}\n" in (tmp_path / "net.h").read_text()
    (relu,) = (layer for layer in report.layers if layer.nodes == ("relu",))
    assert relu.ram_bytes == 144 * 4, "it works in place"
    assert report.ram_bytes == max(layer.ram_bytes for layer in report.layers)
    assert str(report) in (tmp_path / "net_report.txt").read_text()


def test_state_stays_in_the_arena(tmp_path):
    nodes = [node("Add", "x total", "sum"), node("Mul", "sum total", "y"), node("Neg", "x", "z")]
    inputs = {"total": (np.float32, ["n"]), "x": (np.float32, ["n"])}
    source, shapes = model(nodes, inputs, None, "y sum z"), {"x": (3,), "total": [3]}
    msd.export_c(source, tmp_path, shapes=shapes, state={"sum": "total"})
    xs = random(4, 3)
    got = run_exported(tmp_path, [{"x": x} for x in xs], [xs[0], xs[0]])
    totals = xs.cumsum(0)
    assert_same(got, [[total * (total - x), -x] for total, x in zip(totals, xs, strict=True)])


def test_state_is_kept_by_the_assign_runtime_kernel(tmp_path):
    class Forgetful(msd.runtime.RuntimeKernel):
        def tasks(self):
            return []

    class InPython(msd.runtime.RuntimeKernel):
        def tasks(self):
            return [self.task(np.copy, self.node.inputs, self.node.outputs)]

    x = random(3)
    nodes = [node("Add", "x total", "sum"), node("Neg", "sum", "y")]
    source, state = model(nodes, {"x": x, "total": x}, None, "y sum"), {"sum": "total"}
    with msd.runtime.kernels.add("assign", Forgetful):
        msd.export_c(source, tmp_path, state=state)
    assert_same(run_exported(tmp_path, [{"x": x}] * 2, [x]), [[-x], [-x]])
    with msd.runtime.kernels.add("assign", InPython), pytest.raises(ExportError, match="Python"):
        msd.export_c(source, tmp_path, state=state)


def test_states_may_trade_places(tmp_path):
    nodes = [node("Identity", "b", "a2"), node("Add", "a x", "b2"), node("Sub", "a b", "y")]
    x = random(3)
    source = model(nodes, {"x": x, "a": x, "b": x}, None, "y a2 b2")
    msd.export_c(source, tmp_path, state={"a2": "a", "b2": "b"})
    assert_same(run_exported(tmp_path, [{"x": x}] * 4, [x]), [[0 * x], [-x], [0 * x], [-x]])


def test_the_selftest_names_the_first_layer_that_differs(tmp_path):
    msd.export_c(network(), tmp_path)
    kernel = tmp_path / "net_embedded_conv_f32.h"
    kernel.write_text(kernel.read_text().replace(" : sums[i];", " : sums[i] + 1;"))
    done = run_selftest(tmp_path, check=False)
    assert done.returncode == 1 and re.match(r"FAILED at layer \d+: Conv \(conv\)", done.stdout)


def test_the_selftest_looks_at_every_channel_of_a_long_layer(tmp_path):
    nodes = [node("Mul", "x gains", "m", "scale"), node("ReduceSum", "m", "y")]
    msd.export_c(model(nodes, {"x": random(256, 3)}, {"gains": np.float32([1, 2, 3])}), tmp_path)
    weights = tmp_path / "net_weights.h"
    weights.write_text(weights.read_text().replace("2.0f", "2.5f"))
    assert "Mul (scale)" in run_selftest(tmp_path, check=False).stdout


def test_the_selftest_passes_where_tokens_are_normalised_along_their_sequence(tmp_path):
    nodes = [
        node("Gather", "table ids", "rows", axis=1),
        node("LayerNormalization", "rows gains", "y", epsilon=1e-12),
    ]
    constants = {"table": random(8, 4), "gains": random(500)}
    msd.export_c(model(nodes, {"ids": np.zeros(500, np.int32)}, constants), tmp_path)
    assert "passed" in run_selftest(tmp_path).stdout


def test_the_cmake_example_builds_and_passes(tmp_path):
    require(shutil.which("cmake"), "no cmake")
    msd.export_c(network(), tmp_path)
    shell("cmake", "-S", tmp_path / "net_example", "-B", tmp_path / "build")
    shell("cmake", "--build", tmp_path / "build")
    assert len(shell(tmp_path / "build" / "net_example").stdout.split()) == 5
    assert "passed" in shell(tmp_path / "build" / "net_selftest").stdout


def test_a_refusal_names_every_node_and_writes_nothing(tmp_path):
    @msd.op(name="InPython", domain="export.test", shape=lambda x: x)
    def in_python(x):
        return x

    nodes = [
        node("export.test::InPython", "x", "a", "custom"),
        node("NonZero", "a", "b", "first search"),
        node("Unique", "b", "y", "second search"),
        node("RandomNormalLike", "x", "d", "noise"),
        node("Reshape", "x shape", "r", "reshape"),
        node("Relu", "r", "z", "innocent"),
    ]
    source = model(nodes, {"x": random(2, 2), "shape": np.array([4])}, None, "y d z")
    with pytest.raises(ExportError) as refusal:
        msd.export_c(source, tmp_path / "out")
    named = set(re.findall(r"node '(.*?)'", str(refusal.value)))
    assert named == {"custom", "first search", "second search", "noise", "reshape"}
    assert contents(tmp_path) == {}


def test_a_shape_that_depends_on_data_is_named_as_the_cause(tmp_path):
    with pytest.raises(ExportError, match=r"'search'.*shape that is known before the run"):
        msd.export_c(model([node("NonZero", "x", "y", "search")], FEED), tmp_path)


def test_an_open_dim_does_not_hide_the_other_obstacles(tmp_path):
    source = model([node("Unique", "x", "y", "search")], {"x": (np.float32, ["n"])})
    with pytest.raises(ExportError, match=r"input 'x'.*\n.*'search'"):
        msd.export_c(source, tmp_path)


@pytest.mark.parametrize("target", ["portable", "host"])
def test_users_kernels_and_the_scope_play_no_part(tmp_path, target):
    msd.export_c(network(), tmp_path / "plain", target=target)
    with msd.ops.relu.register()(np.abs), msd.use("reference"):
        msd.export_c(network(), tmp_path / "changed", target=target)
    assert contents(tmp_path / "changed") == contents(tmp_path / "plain")


@pytest.mark.parametrize("target", ["portable", "host"])
def test_a_reduction_with_no_coder_is_named(tmp_path, target):
    scatter = node("ScatterElements", "x at x", "y", "mixer", reduction="mean")
    source = model([scatter], {"x": random(2)}, {"at": np.array([0, 0])})
    with pytest.raises(ExportError, match=r"'mixer'.*reduction='mean'"):
        msd.export_c(source, tmp_path, target=target)


def test_threads_for_a_target_that_has_none_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="ignore threads=4"):
        msd.export_c(model([node("Relu", "x", "y")], FEED), tmp_path, threads=4)


def test_random_numbers_are_refused_even_for_the_host(tmp_path):
    source = model([node("RandomNormalLike", "x", "y", "noise")], FEED)
    with pytest.raises(ExportError, match="'noise'"):
        msd.export_c(source, tmp_path, target="host")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shapes": None}, r"input 'x': its shape is \['batch', 3, 8, 8\]; fix it with shapes="),
        ({"shapes": {"x": (1, 3, 8)}}, "the model declares"),
        ({"shapes": {"x": (1.5, 3, 8, 8)}}, "a sequence of sizes"),
        ({"shapes": {"z": (1,)}}, "names the input 'z'"),
        ({"state": {"y": "x"}}, r"the state 'x' is float32\[1, 3, 8, 8\]"),
        ({"state": {"x": "y"}}, "names the output 'x'"),
        ({"name": "../net"}, "C identifier"),
        ({"name": "math"}, "header of the C library"),
        ({"target": "m4"}, "the targets are cortex-m, host, portable"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    source = network(inputs={"x": (np.float32, ["batch", 3, 8, 8])})
    with pytest.raises(ExportError, match=message):
        msd.export_c(source, tmp_path, **{"shapes": {"x": (1, 3, 8, 8)}} | arguments)
    assert contents(tmp_path) == {}


def test_exporting_again_replaces_its_own_files_alone(tmp_path):
    for folder in ("fresh", "used"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "net_mine.c").write_text("int mine;")
    msd.export_c(network(), tmp_path / "used")
    for folder in ("fresh", "used"):
        msd.export_c(layer_model("dense", np.int8)[0], tmp_path / folder)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("kind", ["foreign", "edited", "link", "file for a folder"])
def test_a_file_that_it_did_not_write_is_left(tmp_path, kind):
    header = tmp_path / "net.h"
    if kind == "edited":
        msd.export_c(network("other"), tmp_path)
        header.write_text(header.read_text() + "#define MINE\n")
    elif kind == "link":
        header.symlink_to(tmp_path / "elsewhere.h")
    else:
        (header if kind == "foreign" else tmp_path / "net_selftest").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ExportError, match=r"net\.h|net_selftest"):
        msd.export_c(network(), tmp_path)
    assert contents(tmp_path) == before
