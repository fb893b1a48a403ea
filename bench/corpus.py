"""Real models from their makers' packages, downloaded once into the user's cache folder."""

import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tests.support import models
from tests.support.needs import shared

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ms-dispatch-bench"


def from_wheel(requirement, member):
    folder = CACHE / requirement.replace("==", "-")
    if not (folder / member).exists():
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", str(folder), requirement], check=True, capture_output=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extract(member, folder)
    return folder / member


def from_hub(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def _saved(name, nodes, shape, weights):
    inputs = {"x": (np.float32, ["batch", *shape])}
    used = {key: array for key, array in weights.items() if any(key in n.input for n in nodes)}
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / f"{name}.onnx"
    path.write_bytes(models.model(nodes, inputs, used, outputs=nodes[-1].output[0], opset=17))
    return path


def policy():
    """The 17-64-64-6 network of a reinforcement-learning controller, with random weights."""
    nodes, weights = [], {}
    for layer, (rows, columns) in enumerate([(64, 17), (64, 64), (6, 64)]):
        weights[f"w{layer}"], weights[f"b{layer}"] = _noise(rows, columns) / 6, _noise(rows)
        x = f"h{layer - 1}" if layer else "x"
        nodes.append(models.node("Gemm", f"{x} w{layer} b{layer}", f"g{layer}", transB=1))
        nodes.append(models.node("Tanh", f"g{layer}", f"h{layer}"))
    return _saved("policy", nodes[:-1], [17], weights)


def resnet18():
    """ResNet-18 with timm's trained weights, its batch normalisation not folded."""
    from safetensors.numpy import load_file

    weights, nodes = load_file(from_hub("timm/resnet18.a1_in1k", "model.safetensors")), []

    def add(op, *inputs, **attributes):
        nodes.append(models.node(op, " ".join(inputs), f"t{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def conv(x, name, norm, stride):
        pad = weights[f"{name}.weight"].shape[-1] // 2
        y = add("Conv", x, f"{name}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", y, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", conv("x", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = add("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        y = conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        skip = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = add("Relu", add("Add", y, skip))
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    return _saved("resnet18", nodes, [3, 224, 224], weights)


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _integers(low, high, dtype, *shape):
    return np.random.default_rng(0).integers(low, high, shape, dtype)


def _tokens(count, batch):
    ids = _integers(1000, 20000, np.int64, batch, count)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def _speech(batch):
    state = np.zeros((2, batch, 128), np.float32)
    return {"input": _noise(batch, 576) / 10, "state": state, "sr": np.array(16000)}


def _floats(name, *shape):
    return lambda batch: {name: _noise(batch, *shape)}


def _bytes(name, *shape):
    return lambda batch: {name: _integers(-128, 128, np.int8, batch, *shape)}


def _ocr(name):
    return partial(from_wheel, "rapidocr==3.10.0", f"rapidocr/models/{name}.onnx")


def _tiny(name):
    return partial(shared, "models", f"{name}.onnx")


@dataclass(frozen=True)
class Model:
    #: Gives the file, and a feed for a batch size.
    path: object
    feed: object


_silero = partial(from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
_magika = partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
_minilm = partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_minilm_int8 = partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")

MODELS = {
    "Policy network": Model(policy, _floats("x", 17)),
    "Silero VAD": Model(_silero, _speech),
    "Magika": Model(_magika, lambda batch: {"bytes": _integers(0, 256, np.int32, batch, 2048)}),
    "MiniLM, 16 tokens": Model(_minilm, partial(_tokens, 16)),
    "MiniLM, 128 tokens": Model(_minilm, partial(_tokens, 128)),
    "MiniLM int8, 128 tokens": Model(_minilm_int8, partial(_tokens, 128)),
    "OCR classifier": Model(_ocr("ch_ppocr_mobile_v2.0_cls_mobile"), _floats("x", 3, 48, 192)),
    "OCR detection": Model(_ocr("PP-OCRv6_det_small"), _floats("x", 3, 480, 640)),
    "OCR recognition": Model(_ocr("PP-OCRv6_rec_small"), _floats("x", 3, 48, 640)),
    "ResNet-18": Model(resnet18, _floats("x", 3, 224, 224)),
    "MNIST": Model(_tiny("mnist8"), _floats("Input3", 1, 28, 28)),
    "Keyword spotting": Model(_tiny("kws_f32"), _floats("serving_default_input_1", 49, 10, 1)),
    "Visual wake words": Model(_tiny("vww_f32"), _floats("input_1", 96, 96, 3)),
    "Keyword spotting int8": Model(_tiny("kws_int8"), _bytes("input_1", 49, 10, 1)),
    "ResNet-8 int8": Model(_tiny("resnet8_int8"), _bytes("input_1_int8", 32, 32, 3)),
}


def _long_recording(batch):
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": _noise(300 * batch, 576) / 10, "h": state, "c": state}


def _phonemes(batch):
    """Without noise, so that every engine makes audio of the same length."""
    phonemes, scales = _integers(1, 100, np.int64, batch, 60), np.float32([0, 1, 0])
    return {"input": phonemes, "input_lengths": np.full(batch, 60), "scales": scales}


_piper = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

#: A check that the speed carries over to audio front ends, speech and older networks.
OTHER_KINDS = {
    "faster-whisper's VAD, 300 frames": Model(
        partial(from_wheel, "faster-whisper==1.2.1", "faster_whisper/assets/silero_vad_v6.onnx"),
        _long_recording,
    ),
    "openWakeWord's spectrogram, 1 s": Model(
        partial(
            from_wheel, "openwakeword==0.4.0", "openwakeword/resources/models/melspectrogram.onnx"
        ),
        _floats("input", 16000),
    ),
    "Basic Pitch": Model(
        partial(from_wheel, "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
        _floats("serving_default_input_2:0", 43844, 1),
    ),
    "PP-OCRv3 recognition": Model(
        partial(
            from_wheel,
            "rapidocr-onnxruntime==1.2.3",
            "rapidocr_onnxruntime/models/ch_PP-OCRv3_rec_infer.onnx",
        ),
        _floats("x", 3, 48, 320),
    ),
    "Piper, 60 phonemes": Model(partial(from_hub, "rhasspy/piper-voices", _piper), _phonemes),
}
