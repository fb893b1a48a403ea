"""Seeded runs of the fuzzer. `python -m tests.fuzz.fuzzer NUMBER 1 --show` repeats one case."""

import re
import subprocess
import sys

import pytest

from tests.fuzz import seeds
from tests.support.models import assert_matches_onnxruntime
from tests.support.needs import ROOT


@pytest.mark.parametrize(("proto", "feeds"), seeds.built())
def test_the_unspoiled_models_are_right(proto, feeds):
    assert_matches_onnxruntime(proto.SerializeToString(), feeds, atol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        "0 400",
        pytest.param("400 10000", marks=pytest.mark.slow),
        pytest.param("0 20000 --node-tests", marks=pytest.mark.slow),
    ],
)
def test_a_spoiled_model_gives_outputs_or_our_error(arguments):
    command = [sys.executable, "-m", "tests.fuzz.fuzzer", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran, refused, _ = map(int, re.findall(r"\d+", done.stdout))
    assert ran > refused / 10, "nearly every case was refused, so the kernels were hardly tried"
