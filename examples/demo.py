"""Runs magika and Silero VAD on ms_dispatch and on onnxruntime, a NumPy loop, and one dispatch."""

from __future__ import annotations

import collections
import importlib
import importlib.metadata
import os
import statistics
import sys
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

# onnxruntime reports usage to its makers unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import ms_dispatch as msd
from ms_dispatch.fusion.background import wait_for_all

ROOT = Path(__file__).resolve().parent.parent
FILES = (
    "README.md",
    "Makefile",
    "setup.py",
    "pyproject.toml",
    "csrc/kernels/tensor/copy.c",
    ".ci/run",
)


def print_race(ours: Any, theirs: Any, peer: str, unit: str, number: int, **names: Any) -> None:
    """Times two calls in turns, and prints their medians."""
    timers = [timeit.Timer(call, globals=names) for call in (ours, theirs)]
    rounds = [[min(timer.repeat(5, number)) / number for timer in timers] for _ in range(7)]
    scale = {"ms": 1e3, "us": 1e6, "ns": 1e9}[unit]
    mine, other = (statistics.median(times) * scale for times in zip(*rounds, strict=True))
    print(f"  ms_dispatch {mine:.1f} {unit}, {peer} {other:.1f} {unit}: {other / mine:.1f}x\n")


def print_kernels(session: Any) -> None:
    counts = collections.Counter(task.kernel for task in session.explain().tasks)
    print("  kernels:", ", ".join(f"{name} x{count}" for name, count in counts.items()))


def fresh_magika() -> Any:
    """The client, imported anew so that it binds to whatever `onnxruntime` is by now."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "magika"]:
        del sys.modules[name]
    return importlib.import_module("magika").Magika()


def show_magika() -> None:
    print("magika, unchanged, on this repository's files")
    theirs = fresh_magika()
    # Having both engines in one process is the point here, and what install() warns of.
    with warnings.catch_warnings(action="ignore"):
        msd.install()
    ours = fresh_magika()
    paths = [ROOT / name for name in FILES]
    results = zip(FILES, ours.identify_paths(paths), theirs.identify_paths(paths), strict=True)
    for name, mine, other in results:
        answers = [f"{each.output.label} {each.score:.3f}" for each in (mine, other)]
        print(f"  {name:22} {answers[0]:16} onnxruntime: {answers[1]}")
    print_kernels(ours._onnx_session)
    print_race(
        lambda: ours.identify_paths(paths),
        lambda: theirs.identify_paths(paths),
        "onnxruntime",
        "ms",
        1,
    )


def vad_loop(session: Any, audio: np.ndarray[Any, Any]) -> Callable[[], list[float]]:
    """Silero's streaming loop: 512 new samples a step, after 64 of context."""

    def run() -> list[float]:
        state, rate, chances = np.zeros((2, 1, 128), np.float32), np.array(16000), []
        for start in range(0, len(audio) - 576, 512):
            feed = {"input": audio[None, start : start + 576], "state": state, "sr": rate}
            chance, state = session.run(None, feed)
            chances.append(chance.item())
        return chances

    return run


def show_silero() -> None:
    print("Silero VAD, streaming ten seconds of sound on one thread")
    model = importlib.metadata.distribution("silero-vad").locate_file(
        "silero_vad/data/silero_vad.onnx"
    )
    audio = np.random.default_rng(0).standard_normal(160_000, np.float32) / 10
    sessions = []
    for engine in (msd.ort, onnxruntime):
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        sessions.append(engine.InferenceSession(str(model), options))
    ours, theirs = (vad_loop(session, audio) for session in sessions)
    print(f"  the answers differ by at most {np.abs(np.subtract(ours(), theirs())).max():.1e}")
    print_kernels(sessions[0])
    print_race(ours, theirs, "onnxruntime", "ms", 1)


class Compressor:
    """Turns loud sound down, sample by sample, a little ahead of time. Plain NumPy."""

    def __init__(self) -> None:
        self.delayed, self.head, self.level = np.zeros(64), 0, 0.0

    def process(self, block: np.ndarray[Any, Any], threshold: float = 0.5) -> np.ndarray[Any, Any]:
        out = np.empty_like(block)
        for n, sample in enumerate(block):
            rate = 0.2 if abs(sample) > self.level else 0.001
            self.level += rate * (abs(sample) - self.level)
            out[n] = self.delayed[self.head] * threshold / max(self.level, threshold)
            self.delayed[self.head] = sample
            self.head = (self.head + 1) % len(self.delayed)
        return out


def show_capture() -> None:
    print("A stateful NumPy loop, unchanged, on blocks of 4,096 samples")
    plain, fast = Compressor().process, msd.capture(Compressor().process, strict=True)
    blocks = np.random.default_rng(0).standard_normal((8, 4096))
    difference = max(np.abs(fast(block) - plain(block)).max() for block in blocks)
    print(f"  the answers differ by at most {difference:.1e}")
    wait_for_all()  # The C compiler works in the background.
    fast(blocks[0])
    print_kernels(fast)
    print_race(lambda: fast(blocks[0]), lambda: plain(blocks[0]), "NumPy", "us", 3)


def show_dispatch() -> None:
    print("One dispatched call of a Python kernel")

    def first(x: Any, y: Any) -> Any:
        return x

    op = msd.op(first)
    op.register(precision="float32", layout="contiguous")(first)
    x = np.ones(16, np.float32)
    table = {("cpu", x.dtype, x.dtype, True, True): first}

    def by_dict(x: Any, y: Any) -> Any:
        return table["cpu", x.dtype, y.dtype, x.flags.c_contiguous, y.flags.c_contiguous](x, y)

    print_race(
        "op(x, x)", "by_dict(x, x)", "a tuple-keyed dict", "ns", 20_000, op=op, by_dict=by_dict, x=x
    )


if __name__ == "__main__":
    show_magika()
    show_silero()
    show_capture()
    show_dispatch()
