"""Products in bfloat16 beside our own float32, and beside OpenVINO at the nearest precision."""

import importlib.util
from functools import partial

import pytest

import ms_dispatch.ort
from bench.corpus import MODELS
from bench.test_models import openvino_call, session_call
from ms_dispatch import native
from tests.support.models import model, node, random

pytestmark = pytest.mark.skipif("amx" not in native.cpu_features(), reason="it needs AMX")

#: What OpenVINO needs to be at least as accurate.
PRECISIONS = {"high": "f32", "medium": "bf16"}
PRODUCTS = [(8, 768, 768), (128, 384, 1536), (128, 1536, 384), (768, 768, 768), (3136, 64, 256)]


def contenders(path, feed, precision):
    options = ms_dispatch.ort.SessionOptions(intra_op_num_threads=1)
    options.add_session_config_entry("ms_dispatch.matmul_precision", precision)
    calls = {
        "ours": partial(ms_dispatch.ort.InferenceSession(path, options).run, None, feed),
        "highest": session_call(ms_dispatch.ort, path, feed, 1),
    }
    if importlib.util.find_spec("openvino"):
        calls["OpenVINO"] = openvino_call(path, feed, 1, PRECISIONS[precision])
    return calls


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["MiniLM, 128 tokens", "ResNet-18"])
def test_models(race, name, precision):
    calls = contenders(MODELS[name].path(), MODELS[name].feed(1), precision)
    race("bfloat16 on AMX, one thread", f"{name}, {precision}", **calls)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCTS)
def test_products(race, tmp_path, rows, depth, columns, precision):
    feed, path = {"x": random(rows, depth)}, tmp_path / "product.onnx"
    path.write_bytes(model([node("MatMul", "x w", "y")], feed, {"w": random(depth, columns)}))
    title, flops = f"{rows}x{depth} by {depth}x{columns}, {precision}", 2 * rows * depth * columns
    race("bfloat16 on AMX, one thread", title, flops=flops, **contenders(path, feed, precision))
