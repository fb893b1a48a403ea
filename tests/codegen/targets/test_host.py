"""The host target calls the kernels that a session runs."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import importer, native
from ms_dispatch.codegen import public  # noqa: F401 (it registers the targets)
from ms_dispatch.codegen.backend import CoderBackend
from ms_dispatch.codegen.export import plan_program
from ms_dispatch.codegen.registry import find_target
from ms_dispatch.errors import ExportError
from tests.support.convolutions import float_network
from tests.support.exported import SANITIZED, WARNINGS, run_exported, shell, side_by_side
from tests.support.models import assert_same, model, node, random, run_onnxruntime
from tests.support.needs import ROOT, require, shared
from tests.support.quantized import BYTES, LAYERS, codes, layer_model


def integer_layers():
    cases = {
        f"{name}_{kind.__name__}": layer_model(name, kind) for name in LAYERS for kind in BYTES
    }
    return side_by_side(cases)[0]


@pytest.mark.parametrize("family", sorted({c.parent.name for c in ROOT.glob("csrc/kernels/*/*.c")}))
def test_every_kernel_source_stands_alone(family):
    """An export includes the tiles that the library only links, and their names might clash."""
    flags = ["-fsyntax-only", "-Wall", "-Werror", "-Wno-unused", f"-I{ROOT}/csrc/include"]
    shell("cc", *flags, f"-I{ROOT}/csrc", *ROOT.glob(f"csrc/kernels/{family}/*.c"))


def test_the_host_target_runs_the_simd_kernels_on_threads(tmp_path):
    feed = {"x": codes(64, 200)}
    source = model([node("MatMulInteger", "x w", "y")], feed, {"w": codes(200, 90)})
    msd.export_c(source, tmp_path, target="host", threads=2)
    want, flags = [feed["x"].astype(np.int32) @ codes(200, 90)], [*WARNINGS, *SANITIZED]
    assert_same(run_exported(tmp_path, [feed, feed], want, flags=flags), [want, want])


def test_image_layers_with_and_without_a_native_kernel(tmp_path):
    nodes = [
        node("MaxPool", "x", "peaks places", kernel_shape=[2, 2], strides=[2, 2]),
        node("MaxUnpool", "peaks places", "sparse", kernel_shape=[2, 2], strides=[2, 2]),
        node("Col2Im", "blocks image block", "folded"),
        node("Resize", "doubles _ growth", "wide", mode="linear"),
    ]
    feed = {
        "x": random(1, 3, 6, 8),
        "blocks": random(1, 8, 6),
        "doubles": random(3, 4, dtype=float),
    }
    constants = {"image": [3, 4], "block": [2, 2], "growth": np.float32([1, 2])}
    source = model(nodes, feed, constants, "sparse folded wide")
    msd.export_c(source, tmp_path, target="host")
    want = msd.InferenceSession(source).run(None, feed)
    assert_same(run_exported(tmp_path, [feed], want, flags=[*WARNINGS, "-O0"]), [want])


def assert_same_scratch_on_every_level(source):
    """The C may be compiled for a level that the exporting machine does not have."""
    graph = importer.load(source).graph
    program, _ = plan_program(graph, CoderBackend(graph, find_target("host", ExportError)), {})
    for task in program.tasks:
        kernels = [native.builtin_kernel(task.action.name, each) for each in native.levels()]
        tasks = [replace(task, action=replace(task.action, kernel=each)) for each in kernels]
        assert len({native.workspace_bytes(each, 2) for each in tasks}) == 1, task.action.name


def test_kernels_need_the_same_scratch_on_every_level():
    assert_same_scratch_on_every_level(float_network()[0])
    names = ("conv", "conv_first", "conv_pointwise", "depthwise", "dense", "residual", "softmax")
    for name in names:
        assert_same_scratch_on_every_level(layer_model(name, np.int8)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kws_f32", "resnet8_f32", "kws_int8", "resnet8_int8", "mnist8"])
def test_so_do_those_of_real_models(name):
    assert_same_scratch_on_every_level(shared("models", f"{name}.onnx"))


@pytest.mark.slow
def test_the_host_target_on_a_float_network(tmp_path):
    source, feed = float_network()
    msd.export_c(source, tmp_path, target="host")
    want, flags = run_onnxruntime(source, feed), [*WARNINGS, "-O3", "-march=native"]
    assert_same(run_exported(tmp_path, [feed], want, flags=flags), [want])


def test_the_host_target_keeps_tiny_weights_and_outliers_in_their_place(tmp_path):
    w, ordinary, outlying = random(16, 32, 3, 3), random(1, 32, 16, 16), random(1, 32, 16, 16)
    w[0] *= 1e-33
    ordinary[0, 0, 5, 5], outlying[0, 0, 5, 5] = 1e10, 1e30
    feeds = [{"x": ordinary}, {"x": outlying}]
    source = model([node("Conv", "x w", "y")], feeds[0], {"w": w})
    msd.export_c(source, tmp_path, target="host")
    assert "winograd_f32" in (tmp_path / "net.c").read_text()
    wants = [[msd.ops.conv(feed["x"], w)] for feed in feeds]
    results = run_exported(tmp_path, feeds, wants[0], flags=[*WARNINGS, "-O0"])
    sizes = np.abs(w).max((1, 2, 3))[:, None, None]
    for (got,), (want,) in zip(results, wants, strict=True):
        assert_same([got / sizes], [want / sizes], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_the_host_kernels_on_aarch64(tmp_path, architecture):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    require(shutil.which(compiler) and shutil.which(emulator), "no aarch64 GCC or QEMU")
    msd.export_c(integer_layers(), tmp_path, target="host")
    sources = [tmp_path / "net_selftest" / "selftest.c", *tmp_path.glob("net_kernels_*.c")]
    program = tmp_path / "selftest"
    shell(compiler, f"-march={architecture}", "-O2", "-static", "-o", program, *sources, "-lm")
    assert "passed" in shell(emulator, program).stdout
