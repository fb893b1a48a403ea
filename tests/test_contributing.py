"""Follows CONTRIBUTING.md in a copy of the checkout."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.needs import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = re.compile(r"^ +```(?:python|c)\n +(?:# |/\* )(\S+).*?\n(.*?)^ +```", re.M | re.S)
OBJECTS = "build/editable"
#: The steps that the page gives in words: a file, a text in it, and what goes after that.
LISTINGS = [
    ("ms_dispatch/operators/elementwise/__init__.py", "OPS = {", '"amplify": "Amplify",'),
    ("ms_dispatch/operators/elementwise/__init__.py", " Relu", " TanhShrink"),
    (
        "tests/support/formulas.py",
        "CASES = [",
        'Case("TanhShrink", oracle=lambda x: x - np.tanh(x)),',
    ),
]


def test_the_examples_add_two_ops_and_an_algorithm(tmp_path):
    for name in ("ms_dispatch", "csrc", "tests", "tools", OBJECTS):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy2(ROOT / name, tmp_path)
    for name, code in EXAMPLE.findall((ROOT / "CONTRIBUTING.md").read_text()):
        with open(tmp_path / name, "a") as file:
            file.write(f"\n{textwrap.dedent(code)}")
    for name, anchor, addition in LISTINGS:
        text = (tmp_path / name).read_text()
        assert anchor in text
        (tmp_path / name).write_text(text.replace(anchor, anchor + addition, 1))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    python("setup.py", "build_ext", "--inplace", "--build-temp", OBJECTS)
    python("-m", "pytest", "tests/operators/elementwise", "-k", "TanhShrink")
    python(
        *("-m", "pytest", "tests/operators/test_loading.py"),
        "tests/operators/elementwise/test_amplify.py::test_amplify",
        "tests/operators/conv/test_conv.py::test_mix",
    )
