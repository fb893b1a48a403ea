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
#: Where the version of Python, NumPy or onnx can matter. The kernels are the same for all.
TESTS = [
    f"tests/{name}" for name in ("dispatch", "foreign", "importer", "ort", "runtime", "tracing")
]
TEST_PACKAGES = "pytest pytest-xdist onnxruntime cffi cloudpickle joblib pandas scipy"
#: numba would hold NumPy back from its newest release, and gevent needs a GIL.
SELECTION = ["-m", "not slow", "-k", "not numba and not gevent"]


@dataclass(frozen=True)
class Setup:
    version: str
    pins: tuple[str, ...] = ()


SETUPS = {
    "oldest": Setup("3.11", ("numpy==2.0.0", "onnx==1.19.0")),
    "3.12": Setup("3.12"),
    "3.13": Setup("3.13"),
    "3.14": Setup("3.14"),
    "3.14t": Setup("3.14t"),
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


def build(name: str) -> Path:
    """Gives the Python of an environment in which the checkout is installed."""
    setup, python = SETUPS[name], FOLDER / name / "bin" / "python"
    if not python.exists():
        subprocess.run([find_interpreter(setup.version), "-m", "venv", FOLDER / name], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    install += ["--prefer-binary", *setup.pins]
    needed = [*project["build-system"]["requires"], *TEST_PACKAGES.split()]
    subprocess.run([*install, *needed], check=True)
    # The same compiler as this Python's, so that the kernels are not compiled again.
    compilers = {each: sysconfig.get_config_var(each) for each in ("CC", "CXX")}
    editable = ["--no-build-isolation", "--editable", ROOT]
    subprocess.run([*install, *editable], env=compilers | os.environ, check=True)
    return python


def passes(name: str, arguments: list[str]) -> bool:
    print(f"Testing {name}", flush=True)
    pytest = ["-m", "pytest", "-q", "-n", "auto", *SELECTION, *(arguments or TESTS)]
    return subprocess.run([build(name), *pytest], cwd=ROOT).returncode == 0


def main(words: list[str]) -> None:
    end = words.index("--") if "--" in words else len(words)
    names, arguments = words[:end] or list(SETUPS), words[end + 1 :]
    if not set(names) <= SETUPS.keys():
        sys.exit(f"{__doc__}\nThe names are {', '.join(SETUPS)}.")
    if failed := [name for name in names if not passes(name, arguments)]:
        sys.exit(f"The tests failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
