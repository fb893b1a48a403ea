"""The examples of a C++ plugin and of a target with its own arrays."""

import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import KernelError, RegistrationError
from tests.support.models import assert_same, model, node, open_session, random
from tests.support.needs import require

EXAMPLES = Path(__file__).parents[1] / "examples"
SOURCE = EXAMPLES / "cpp_plugin" / "leaky_scale.cpp"
X = random(3, 5)


def load_example(path):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / path)))


@pytest.fixture(scope="module")
def example():
    return load_example("cpp_plugin/run.py")


@pytest.fixture(scope="module")
def library(example, tmp_path_factory):
    return example.build(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def plugin(library):
    with msd.load_plugin(library) as plugin:
        yield plugin


def test_a_plugins_kernels_run_eagerly(example, plugin):
    op = example.leaky_scale
    assert msd.ops.relu.resolve(X).name == "relu_cpp" and op.resolve(X).native
    assert_same(msd.ops.relu(X, out=np.empty_like(X)), np.maximum(X, 0))
    assert_same(op(X, gain=3), op.reference(X, gain=3))
    assert plugin[0] in msd.check("Relu")
    with pytest.raises(KernelError, match="must not be negative"):
        op(X, slope=-1.0)


def test_they_run_inside_a_program_with_no_python(example, plugin):
    nodes = [node("Transpose", "x", "t"), node("example::LeakyScale", "t", "s", gain=-2.0)]
    session = open_session(model([*nodes, node("Relu", "s", "y")], {"x": X}))
    assert_same(session.run(None, {"x": X}), [np.maximum(-0.5 * X.T, 0)])
    assert {"leaky_scale_cpp", "relu_cpp"} <= {task.kernel for task in session.explain().tasks}
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    session.run(None, {"x": X})
    sys.setprofile(None)
    assert all(file == __file__ or "/ort/" in file for file in files)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= MSD_ABI_VERSION", "= MSD_ABI_VERSION + 1", "ABI"),
        ("example::LeakyScale", "example::Unknown", "example::Unknown.*msd.op"),
    ],
)
def test_a_plugin_that_does_not_fit_registers_nothing(example, tmp_path, old, new, message):
    source = tmp_path / "edited.cpp"
    source.write_text(SOURCE.read_text().replace(old, new))
    with pytest.raises(RegistrationError, match=message):
        msd.load_plugin(example.build(tmp_path, source))
    assert msd.ops.relu.resolve(X).priority < 0


def test_a_file_that_is_no_library_is_a_clear_error():
    with pytest.raises(RegistrationError, match=r"leaky_scale.cpp"):
        msd.load_plugin(SOURCE)


def test_a_model_runs_partly_on_torch():
    require(importlib.util.find_spec("torch"), "needs PyTorch")
    example = load_example("torch_target.py")
    torch, feeds = example.torch, {"x": random(2, 16)}
    expected = open_session(example.make_model()).run(None, feeds)
    with example.register(), msd.use("torch", "cpu"):
        session = open_session(example.make_model())
        assert isinstance(msd.ops.gelu(torch.ones(2)), torch.Tensor)
        assert isinstance(msd.ops.gelu(X), np.ndarray)
        assert isinstance(msd.ops.relu(torch.ones(2)), np.ndarray)
    assert_same(session.run(None, {"x": torch.from_numpy(feeds["x"])}), expected)
    kernels = [task.kernel for task in session.explain().tasks]
    assert kernels[1:-1] == ["to_torch", "matmul", "gelu", "matmul", "from_torch"]
