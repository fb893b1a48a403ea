"""An sdist, a wheel built from it and a git URL each install, and work, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from tests.support.models import model, node, random
from tests.support.needs import ROOT, require

pytestmark = pytest.mark.slow

USE_IT = """
import subprocess, sys
from pathlib import Path
import numpy as np
import ms_dispatch as msd

assert sys.prefix in msd.__file__
assert Path(msd.__file__).with_suffix(".pxd").exists()
x = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
(y,) = msd.InferenceSession("net.onnx").run(None, {"x": x})
np.testing.assert_allclose(y, np.tanh(x @ np.load("w.npy")), atol=1e-5)
for target in ("portable", "host"):
    msd.export_c("net.onnx", target, target=target)
    subprocess.run(["cc", "-c", *Path(target).resolve().glob("*.c")], cwd=target, check=True)

def decay(x):
    level = 0.0
    for sample in x:
        level = 0.5 * level + sample
    return level

fast = msd.capture(decay, strict=True)
for size in (5, 6):
    fast(np.ones(size))
fast._latest.runner.wait()
assert fast(np.ones(7)) == decay(np.ones(7))
assert fast.explain().tasks[0].kernel == "machine code"
subprocess.run([Path(sys.prefix, "bin", "ms-dispatch"), "run", "net.onnx"], check=True)
"""
USE_THE_PLUGIN = """
import ms_dispatch as msd

def test_registers(msd_registries):
    msd.ops.relu.register(name="mine")(abs)

def test_finds_it_gone():
    assert "mine" not in [kernel.name for kernel in msd.ops.relu.kernels]
"""
#: With the same compiler on every Python, ccache has the kernels after the first build.
COMPILERS = {name: sysconfig.get_config_var(name) for name in ("CC", "CXX")}


def run(*command, cwd, **settings):
    environment = COMPILERS | os.environ | settings
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def newest_python():
    """MSD_TEST_PYTHON, or else the newest `python3.N` on the path that starts."""
    names = [os.environ.get("MSD_TEST_PYTHON"), *(f"python3.{n}" for n in range(20, 11, -1))]
    for path in filter(None, (name and shutil.which(name) for name in names)):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    return sys.executable


def venv(python, folder):
    run(python, "-m", "venv", "venv", cwd=folder)
    return folder / "venv/bin/python"


def install_and_use(python, requirement, folder):
    # The wheel is optimised, as users get it. The other builds take half as long without that.
    run(python, "-m", "pip", "install", "-q", requirement, cwd=folder, CXXFLAGS="-O0")
    weights = random(4, 3)
    nodes = [node("MatMul", "x w", "m"), node("Tanh", "m", "y")]
    (folder / "net.onnx").write_bytes(model(nodes, {"x": random(2, 4)}, {"w": weights}))
    np.save(folder / "w.npy", weights)
    (folder / "use_it.py").write_text(USE_IT)
    run(python, "use_it.py", cwd=folder)
    shutil.copytree(ROOT / "examples/cpp_plugin", folder / "plugin")
    run(python, "plugin/run.py", cwd=folder)
    run(python, "-m", "pip", "install", "-q", "pytest", "cython", "setuptools", cwd=folder)
    shutil.copytree(ROOT / "examples/cython_kernel", folder / "cimports")
    run(python, "setup.py", "build_ext", "--inplace", cwd=folder / "cimports")
    run(python, "run.py", cwd=folder / "cimports")
    (folder / "test_user.py").write_text(USE_THE_PLUGIN)
    run(python, "-m", "pytest", "test_user.py", cwd=folder)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The folder with the sdist of the last commit, and the wheel that is made from it."""
    require((ROOT / ".git").exists(), "a git checkout")
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "-q", ROOT, "source", cwd=folder)
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=folder / "source")
    return folder / "source/dist"


def test_wheel(dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    assert "manylinux" in wheel.name
    install_and_use(venv(sys.executable, tmp_path), wheel, tmp_path)


def test_sdist_on_the_newest_python(dist, tmp_path):
    install_and_use(venv(newest_python(), tmp_path), *dist.glob("*.tar.gz"), tmp_path)


def test_git_url(dist, tmp_path):
    install_and_use(venv(sys.executable, tmp_path), f"git+{dist.parent.as_uri()}", tmp_path)


def test_a_missing_compiler_gets_a_message_that_says_what_to_install(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in COMPILERS}
    command = ["setup.py", "build_ext", f"--build-temp={tmp_path}", f"--build-lib={tmp_path}"]
    done = subprocess.run(
        [sys.executable, *command],
        cwd=ROOT,
        env=environment | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "sudo apt install build-essential" in done.stderr
    assert "Traceback" not in done.stderr
