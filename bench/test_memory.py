"""The peak memory of a session, from loading the model to its third run, beside onnxruntime's."""

import pickle
import subprocess
import sys

import pytest

from bench.corpus import MODELS

#: Prints how far the process's peak resident size rises above that of Python with NumPy, in KiB.
SCRIPT = """
import importlib, pickle, sys, numpy

def status(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

feed = pickle.load(sys.stdin.buffer)
before = status("VmRSS")
engine = importlib.import_module(sys.argv[1])
options = engine.SessionOptions()
options.intra_op_num_threads = 1
session = engine.InferenceSession(sys.argv[2], options)
for _ in range(3):
    session.run(None, feed)
print(status("VmHWM") - before)
"""
TITLES = [
    "Silero VAD",
    "Magika",
    "MiniLM, 128 tokens",
    "OCR classifier",
    "OCR detection",
    "OCR recognition",
    "ResNet-18",
]


def peak_mebibytes(engine, path, feed):
    command = [sys.executable, "-c", SCRIPT, engine, str(path)]
    done = subprocess.run(command, input=pickle.dumps(feed), capture_output=True, check=True)
    return int(done.stdout) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("title", TITLES)
def test_peak_memory(benchmark, title):
    path, feed = MODELS[title].path(), MODELS[title].feed(1)
    benchmark.group = "Peak memory"
    ours = benchmark.pedantic(peak_mebibytes, ("ms_dispatch.ort", path, feed))
    theirs = peak_mebibytes("onnxruntime", path, feed)
    columns = {"ms_dispatch": f"{ours:.0f} MiB", "onnxruntime": f"{theirs:.0f} MiB"}
    benchmark.extra_info.update(title=title, columns=columns)
    assert ours <= theirs
