"""Whole models beside onnxruntime, and beside OpenVINO where that is installed."""

import contextlib
import importlib.util
from functools import partial

import onnxruntime
import pytest

import ms_dispatch.ort
from bench.corpus import MODELS, OTHER_KINDS

LARGE = ["Magika", "MiniLM, 128 tokens", "OCR detection", "OCR recognition", "ResNet-18"]
BATCHED = ["Policy network", "Silero VAD", "MiniLM, 16 tokens", "OCR classifier", "ResNet-18"]


def session_call(engine, path, feed, threads):
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return partial(engine.InferenceSession(str(path), options).run, None, feed)


def openvino_call(path, feed, threads, precision="f32"):
    """OpenVINO at its best: shapes fixed in advance, and by default in true float32."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feed.items() if x.ndim})
    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return partial(request.infer, feed, share_inputs=True)


def contenders(name, batch=1, threads=1):
    model = (MODELS | OTHER_KINDS)[name]
    return calls_of(model.path(), model.feed(batch), threads)


def calls_of(path, feed, threads=1):
    calls = {
        "ours": session_call(ms_dispatch.ort, path, feed, threads),
        "onnxruntime": session_call(onnxruntime, path, feed, threads),
    }
    if importlib.util.find_spec("openvino"):
        # It does not load every model.
        with contextlib.suppress(RuntimeError):
            calls["OpenVINO"] = openvino_call(path, feed, threads)
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_one_thread(race, name):
    race("Models, one thread", name, **contenders(name))


@pytest.mark.parametrize("name", LARGE)
def test_two_threads(race, name):
    race("Models, two threads", name, pause=0.15, **contenders(name, threads=2))


@pytest.mark.parametrize("name", BATCHED)
def test_batch_of_32(race, name):
    race("Models, batch of 32", name, **contenders(name, batch=32))


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_other_kinds(race, name):
    race("Models of other kinds, one thread", name, **contenders(name))
