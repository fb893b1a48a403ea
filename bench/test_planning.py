"""Loading without the plan cache, and how planning grows with the size of a graph."""

import statistics
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest

import ms_dispatch.ort
from bench.corpus import MODELS
from tests.support.models import model, node, random

LOAD = """
import sys, time
import numpy as np
import ms_dispatch.ort

def peak_kilobytes():
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

before, start = peak_kilobytes(), time.perf_counter()
ms_dispatch.ort.InferenceSession(sys.argv[1]).run(None, {"v0": np.ones((2, 8), "f4")})
print(time.perf_counter() - start, peak_kilobytes() - before)
"""


def in_new_process(script, path):
    done = subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True)
    return [float(word) for word in done.stdout.split()]


def test_a_session_is_ready(benchmark):
    entry = MODELS["MiniLM, 16 tokens"]
    path, feed = str(entry.path()), entry.feed(1)
    times = {ms_dispatch.ort: [], onnxruntime: []}

    def take_turns():
        for engine, each in times.items():
            start = time.perf_counter()
            engine.InferenceSession(path).run(None, feed)
            each.append(time.perf_counter() - start)

    benchmark.group = "Loading without the plan cache"
    benchmark.pedantic(take_turns, rounds=5)
    ours, theirs = (f"{statistics.median(each) * 1e3:.0f} ms" for each in times.values())
    columns = {"ms_dispatch": ours, "onnxruntime": theirs}
    benchmark.extra_info.update(title="MiniLM, load to first answer", columns=columns)


@pytest.mark.parametrize("count", [1_000, 10_000, 100_000])
def test_planning_grows_linearly(benchmark, tmp_path, count):
    steps = [("MatMul", "w"), ("Add", "b"), ("Tanh", ""), ("Add", "v0"), ("Softmax", "")]
    nodes = [
        node(op, f"v{at} {other}", f"v{at + 1}")
        for at in range(count)
        for op, other in [steps[at % len(steps)]]
    ]
    constants = {"w": random(8, 8), "b": random(8)}
    time_planning(benchmark, tmp_path, f"{count:,} nodes", nodes, constants, f"v{count}")


@pytest.mark.parametrize("count", [100, 1_000])
def test_chained_shapes_from_data_grow_linearly(benchmark, tmp_path, count):
    nodes = []
    for at in range(count):
        nodes += [
            node("NonZero", f"v{at}", f"found{at}"),
            node("Cast", f"found{at}", f"cast{at}", to=1),
            node("Exp", f"cast{at}", f"grown{at}"),
            node("Slice", f"grown{at} starts ends", f"v{at + 1}"),
        ]
    constants = {"starts": np.array([0, 0]), "ends": np.array([2, 2])}
    title = f"{count:,} chained data-dependent shapes"
    time_planning(benchmark, tmp_path, title, nodes, constants, f"v{count}")


def time_planning(benchmark, tmp_path, title, nodes, constants, output):
    path = tmp_path / "chain.onnx"
    path.write_bytes(model(nodes, {"v0": (np.float32, ["n", 8])}, constants, output))
    benchmark.group = "Planning"
    seconds, kilobytes = benchmark.pedantic(in_new_process, (LOAD, path))
    columns = {"Load to first answer": f"{seconds:.2f} s", "Memory": f"{kilobytes / 1024:.0f} MB"}
    benchmark.extra_info.update(title=title, columns=columns)
