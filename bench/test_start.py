"""From `import` to the first answer in a new process, with an empty plan cache and a warm one."""

import os
import shutil
import statistics
import subprocess
import sys

import numpy as np
import pytest

from bench.corpus import MODELS
from tests.support.models import forest_lists, model, node, random

ROUNDS = 5
NAMES = (
    *("Keyword spotting int8", "Silero VAD", "Magika", "OCR classifier", "OCR recognition"),
    *("ResNet-18", "MiniLM, 16 tokens"),
)
FIRST_ANSWER = """
import importlib, sys, time
import numpy as np
engine, model, feed, setting = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3])), sys.argv[4]
start = time.perf_counter()
ort = importlib.import_module(engine)
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
exec(setting)
ort.InferenceSession(model, options).run(None, feed)
print(time.perf_counter() - start)
"""
AS_SAVED = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"


@pytest.mark.parametrize("name", NAMES)
def test_first_answer_in_a_new_process(benchmark, tmp_path, name):
    time_starts(benchmark, tmp_path, name, MODELS[name].path(), MODELS[name].feed(1))


def test_first_answer_of_a_forest(benchmark, tmp_path):
    trees = node(
        "ai.onnx.ml::TreeEnsembleRegressor", "x", "y", n_targets=1, **forest_lists(110, 10, 30)
    )
    feed, path = {"x": random(10, 30)}, tmp_path / "forest.onnx"
    size = path.write_bytes(model([trees], feed))
    time_starts(benchmark, tmp_path, f"A forest of {size / 1e6:.0f} MB", path, feed)


def time_starts(benchmark, tmp_path, name, path, arrays):
    cache, saved = tmp_path / "cache", tmp_path / "optimised.onnx"
    np.savez(feed := tmp_path / "feed.npz", **arrays)
    # An installed package has its bytecode.
    environment = {**os.environ, "MS_DISPATCH_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}

    def start(engine, model=path, setting=""):
        command = [sys.executable, "-c", FIRST_ANSWER, engine, model, feed, setting]
        return float(subprocess.check_output(command, env=environment))

    def cold():
        shutil.rmtree(cache)
        return start("ms_dispatch.ort")

    start("ms_dispatch.ort")
    start("onnxruntime", setting=f"options.optimized_model_filepath = {str(saved)!r}")
    contenders = {
        "Cold": cold,
        "Warm": lambda: start("ms_dispatch.ort"),
        "onnxruntime": lambda: start("onnxruntime"),
        "onnxruntime, from its saved model": lambda: start("onnxruntime", saved, AS_SAVED),
    }
    rounds = []
    benchmark.group = "Start-up, from import to first answer"
    benchmark.pedantic(lambda: rounds.append([*(x() for x in contenders.values())]), rounds=ROUNDS)
    medians = map(statistics.median, zip(*rounds, strict=True))
    columns = {each: f"{x * 1e3:.0f} ms" for each, x in zip(contenders, medians, strict=True)}
    benchmark.extra_info.update(title=name, columns=columns)
