"""The examples in Cython and pybind11, built against the package as a user builds them."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native
from ms_dispatch.errors import DispatchError, KernelError
from ms_dispatch.foreign import extension
from tests.support.calls import python_calls
from tests.support.models import assert_same, model, node, open_session, random
from tests.support.needs import ROOT

X = random(5, 7)


def run(*arguments, cwd):
    environment = {**os.environ, "CFLAGS": "-O0 -g0", "CXXFLAGS": "-O0 -g0"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(example, folder):
    shutil.copytree(ROOT / "examples" / example, folder, dirs_exist_ok=True)
    run("setup.py", "build_ext", "--inplace", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build("cython_kernel", tmp_path_factory.mktemp("cython"))


@pytest.fixture(scope="module")
def rows(folder):
    spec = importlib.util.spec_from_file_location("rows", *folder.glob("rows*.so"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_pybind11_example(tmp_path):
    assert "scale_pybind11" in run("run.py", cwd=build("pybind11_kernel", tmp_path))


def test_the_cython_example(folder):
    assert "relu_cython" in run("run.py", cwd=folder)


def test_a_cython_kernel_gets_dense_data_and_runs_no_python(rows):
    source = model([node("Transpose", "x", "t"), node("Abs", "t", "y")], {"x": X})
    with msd.ops.abs.register(precision="float32")(rows.relu):
        assert_same(msd.ops.abs(X.T), np.maximum(X.T, 0))
        assert python_calls(msd.ops.abs, X.T) == 0
        assert_same(open_session(source).run(None, {"x": X})[0], np.maximum(X.T, 0))


def test_a_resolved_kernel_is_the_one_that_dispatch_picks(rows):
    assert_same(rows.apply_to_rows(msd.ops.abs, X), np.abs(X))
    assert_same(rows.apply_to_rows(msd.ops.reduce_sum, X, axes=[0]), X.sum(1, keepdims=True))
    assert_same(rows.apply_to_rows(msd.ops.leaky_relu, X, alpha=0.5), np.where(X < 0, X / 2, X))
    with msd.ops.abs.register(precision="float32")(rows.relu) as kernel:
        assert_same(rows.apply_to_rows(msd.ops.abs, X), np.maximum(X, 0))
    assert_same(rows.apply_to_rows(kernel, X), np.maximum(X, 0))
    with msd.use("reference"), pytest.raises(DispatchError, match="written in Python"):
        rows.apply_to_rows(msd.ops.abs, X)


def test_a_resolved_kernel_reports_its_failure(rows):
    with pytest.raises(KernelError, match=r"(?i)index|indices"):
        rows.apply_to_rows(msd.ops.gather, X, indices=np.int64([1, 70] * 100))


def test_an_input_that_decided_the_plan_must_keep_its_values():
    axes, out = np.int64([1]), np.empty((5, 1), np.float32)
    capsule = extension.resolve(msd.ops.reduce_sum, (X, axes), None)
    find = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    kernel = find(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"ms_dispatch.MsdResolved")
    enter = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(kernel[0])
    inputs, outputs = np.uintp([X.ctypes.data, axes.ctypes.data]), np.uintp([out.ctypes.data])
    assert enter(kernel, inputs.ctypes.data, outputs.ctypes.data) == 0
    assert_same(out, X.sum(1, keepdims=True))
    axes[0] = 0
    assert enter(kernel, inputs.ctypes.data, outputs.ctypes.data) == 1


@pytest.mark.parametrize("is_marked", [False, True], ids=["by the .pxd", "by the header"])
def test_a_module_for_another_abi_version_fails_at_import(is_marked, folder):
    script = f"""
from ms_dispatch import native
from ms_dispatch.foreign import extension
native.ABI_VERSION += 1
if not {is_marked}:
    del extension.AbiVersion{native.ABI_VERSION}
try:
    import rows
except ImportError as error:
    print(error)
"""
    assert f"built for ABI version {native.ABI_VERSION} of" in run("-c", script, cwd=folder)
