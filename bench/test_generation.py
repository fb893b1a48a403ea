"""Decoding and prefill beside onnxruntime, and beside llama.cpp where `llama-bench` is on the path.

Build that for the machine: a packaged one may have no AVX2. Each engine runs its fastest loop.
"""

import copy
import functools
import json
import shutil
import statistics
import subprocess
import timeit

import numpy as np
import onnxruntime
import pytest

import ms_dispatch.ort
from bench.language_models import KV_HEADS, STATE, WIDTH, gguf_model, onnx_model

#: The tokens in the cache, and those that a step adds.
PHASES = {"decoding at 32": (32, 1), "decoding at 1,024": (1024, 1), "prefill of 128": (0, 128)}
LLAMA_STEPS = 8


@functools.lru_cache(maxsize=2)
def session_of(engine, is_packed, threads):
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return engine.InferenceSession(str(onnx_model(is_packed)), options)


def feeds(past, count):
    ids = np.arange(past, past + count)[None]
    return {"input_ids": ids, "attention_mask": np.ones((1, past + count), np.int64)}


def cache(length):
    noise = np.random.default_rng(0).standard_normal((1, KV_HEADS, length, WIDTH), np.float32)
    return {name: noise.copy() for name in STATE.values()}


def streaming(session, past, count):
    """Each timed step is that of a fresh branch, so the context stays as long."""
    trunk, feed = session.stream(STATE, cache(max(past - 1, 0))), feeds(past, count)
    if past:
        trunk(feeds(past - 1, 1))
    names = {"copy": copy, "trunk": trunk, "feed": feed}
    return timeit.Timer("step(feed)", "step = copy.copy(trunk)", globals=names)


def bound(session, past, count):
    """One buffer is both past and present, as in onnxruntime-genai."""
    binding, feed = session.io_binding(), feeds(past, count)
    for (present, name), x in zip(STATE.items(), cache(past + count).values(), strict=True):
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
        value.update_inplace(x)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(present, value)

    def step():
        for name, x in feed.items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)

    return step


class LlamaBench(timeit.Timer):
    """llama.cpp as it times itself. Its prefill gives the logits of the last token alone."""

    def __init__(self, past, count, threads):
        self.steps = LLAMA_STEPS if past else 1
        work = ["-p", 0, "-n", self.steps, "-d", past] if past else ["-p", count, "-n", 0]
        self.command = ["llama-bench", "-m", gguf_model(), "-t", threads, "-r", 1, *work]

    def timeit(self, number=1):
        command = [*map(str, self.command), "-o", "json"]
        (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return number * result["avg_ns"] / 1e9 / self.steps


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("is_packed", [True, False], ids=["int4", "fp32"])
def test_generation(race, benchmark, is_packed, threads, phase):
    past, count = PHASES[phase]
    contenders = {
        "ours": streaming(session_of(ms_dispatch.ort, is_packed, threads), past, count),
        "onnxruntime": bound(session_of(onnxruntime, is_packed, threads), past, count),
    }
    if is_packed and shutil.which("llama-bench"):
        contenders["llama.cpp"] = LlamaBench(past, count, threads)
    group = f"Token generation, {'one thread' if threads == 1 else 'two threads'}"
    title = f"135M, {'4 bits' if is_packed else 'float32'}, {phase}"
    times = race(group, title, pause=0.15 * (threads > 1), rounds=5, **contenders)
    benchmark.extra_info["tokens_per_second"] = count / statistics.median(times["ours"])
