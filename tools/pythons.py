"""Builds the package for other Pythons, each in an environment of its own, and runs tests there.

    python tools/pythons.py [NAME ...] [-- PYTEST ARGUMENT ...]

An interpreter is taken from the path, as `python3.13` say, or else installed by micromamba.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "pythons"
#: This Python's, so that the kernels are not compiled again.
COMPILERS = {each: sysconfig.get_config_var(each) for each in ("CC", "CXX")}
#: What leans on the interpreter itself: its C API, syntax, imports and threads.
INTERPRETER_TESTS = tuple(
    f"tests/{name}" for name in ("dispatch", "foreign", "importer", "ort", "runtime", "tracing")
)
#: What no version can affect: compilers and emulators at work, and long runs of random graphs.
UNAFFECTED = (
    *("aarch64", "codegen/targets", "fuzz", "native/test_amx.py", "native/test_math.py"),
    "fusion/test_ill_conditioned_graphs.py",
)
NEARLY_ALL_TESTS = ("tests", *(f"--ignore=tests/{name}" for name in UNAFFECTED))
#: These follow the newest onnx's own cases and list of ops.
OF_THE_NEWEST_ONNX = ("conformance/test_node_tests.py", "conformance/test_operator_table.py")
OLDEST_TESTS = (*NEARLY_ALL_TESTS, *(f"--ignore=tests/{name}" for name in OF_THE_NEWEST_ONNX))
TEST_PACKAGES = """
    pytest pytest-benchmark pytest-xdist onnxruntime cffi cloudpickle dask[distributed] jinja2
    joblib ovld pandas psutil scikit-learn<1.10 scipy skl2onnx tokenizers
"""
#: numba would hold NumPy back from its newest release, gevent needs a GIL, and torch is huge.
SELECTION = ["-m", "not slow", "-k", "not numba and not gevent and not torch"]


@dataclass(frozen=True)
class Setup:
    version: str
    tests: tuple[str, ...]
    pins: tuple[str, ...] = ()


SETUPS = {
    "3.12-oldest": Setup("3.12", OLDEST_TESTS, ("numpy==2.0.0", "onnx==1.19.0")),
    "3.13": Setup("3.13", INTERPRETER_TESTS),
    "3.14": Setup("3.14", NEARLY_ALL_TESTS),
    "3.14t": Setup("3.14t", INTERPRETER_TESTS),
}


def find_interpreter(version: str) -> Path:
    found = shutil.which(f"python{version}")
    # pyenv puts a command on the path for each version, even where that is not selected.
    if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
        return Path(found)
    prefix = FOLDER / f"python{version}"
    if not (prefix / "bin" / "python").exists():
        if shutil.which("micromamba") is None:
            sys.exit(
                f"There is no python{version} on the path, and no micromamba to install it with. "
                "Install either one; see https://mamba.readthedocs.io for micromamba."
            )
        packages = [f"python={version.removesuffix('t')}"]
        packages.append("python-freethreading" if version.endswith("t") else "python-gil")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
        subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
    return prefix / "bin" / "python"


def pip_install(name: str, *arguments: str | Path) -> None:
    install = [FOLDER / name / "bin" / "python", "-m", "pip", "install", "--quiet"]
    install += ["--disable-pip-version-check", "--prefer-binary", *SETUPS[name].pins]
    subprocess.run([*install, *arguments], env=COMPILERS | os.environ, check=True)


def environment(name: str) -> Path:
    """Gives the Python of an environment in which the checkout is installed, with pytest."""
    python = FOLDER / name / "bin" / "python"
    if not python.exists():
        interpreter = find_interpreter(SETUPS[name].version)
        subprocess.run([interpreter, "-m", "venv", FOLDER / name], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    pip_install(name, *project["build-system"]["requires"], *TEST_PACKAGES.split())
    pip_install(name, "--no-build-isolation", "--editable", ROOT)
    return python


def passes(name: str, arguments: list[str]) -> bool:
    print(f"Testing {name}", flush=True)
    pytest = ["-m", "pytest", "-q", "-n", "auto", *SELECTION, *(arguments or SETUPS[name].tests)]
    return subprocess.run([environment(name), *pytest], cwd=ROOT).returncode == 0


def main(words: list[str]) -> None:
    end = words.index("--") if "--" in words else len(words)
    names, arguments = words[:end] or list(SETUPS), words[end + 1 :]
    if not set(names) <= SETUPS.keys():
        sys.exit(f"{__doc__}\nThe names are {', '.join(SETUPS)}.")
    if failed := [name for name in names if not passes(name, arguments)]:
        sys.exit(f"The tests failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
