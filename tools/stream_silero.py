"""Streams sound through Silero VAD on AVX2 with two threads, and compares with onnxruntime."""

from __future__ import annotations

import importlib.metadata

import numpy as np
import onnxruntime

from ms_dispatch import ort

MODEL = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
STREAMS, STEPS = 16, 30


def stream(engine):
    """The session, and the chances of speech that it gave."""
    options = engine.SessionOptions()
    options.intra_op_num_threads = 2
    session = engine.InferenceSession(str(MODEL), options)
    sound = np.random.default_rng(0).standard_normal((STEPS, STREAMS, 576), np.float32) / 10
    state, chances = np.zeros((2, STREAMS, 128), np.float32), []
    for samples in sound:
        chance, state = session.run(None, {"input": samples, "state": state, "sr": np.array(16000)})
        chances.append(chance)
    return session, np.array(chances)


if __name__ == "__main__":
    session, ours = stream(ort)
    _, theirs = stream(onnxruntime)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert "avx" in str(session.explain()), "no kernel for AVX2 or above has run"
    print(f"Silero VAD differs from onnxruntime by at most {np.abs(ours - theirs).max():.1e}")
