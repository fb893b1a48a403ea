"""Padded batches of texts, beside onnxruntime, which computes every position."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import ms_dispatch.ort
from bench.corpus import MODELS
from bench.test_models import session_call

MIXED = (12, 96, 31, 18, 47, 9, 26, 44)
#: The real tokens of each text, and the length that they are padded to.
BATCHES = {
    "8 texts, 37% real": (MIXED, 96),
    "1 text of 20 tokens, padded to 256": ((20,), 256),
    "4 texts with no padding": ((64,) * 4, 64),
}
GROUP = "Padded batches on MiniLM, one thread"


def feed_of(lengths, width):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


@pytest.fixture(scope="module")
def encoder():
    return MODELS["MiniLM, 128 tokens"].path()


@pytest.fixture(scope="module")
def pooled(encoder, tmp_path_factory):
    """The encoder with its first token as the only output, as a reranker reads it."""
    model, path = onnx.load(encoder), tmp_path_factory.mktemp("padding") / "pooled.onnx"
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "first"))
    graph.node.append(
        onnx.helper.make_node("Gather", [graph.output[0].name, "first"], ["y"], axis=1)
    )
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", BATCHES)
def test_by_default(race, pooled, name):
    feed = feed_of(*BATCHES[name])
    ours, theirs = (session_call(each, pooled, feed, 1) for each in (ms_dispatch.ort, onnxruntime))
    race(GROUP, f"First token, by default: {name}", ours=ours, onnxruntime=theirs)


@pytest.mark.parametrize("name", BATCHES)
def test_on_request(race, encoder, name):
    feed, options = feed_of(*BATCHES[name]), ms_dispatch.ort.SessionOptions(intra_op_num_threads=1)
    options.add_session_config_entry("ms_dispatch.skip_padding", "1")
    ours = partial(ms_dispatch.ort.InferenceSession(encoder, options).run, None, feed)
    theirs = session_call(onnxruntime, encoder, feed, 1)
    race(GROUP, f"All tokens, with skip_padding: {name}", ours=ours, onnxruntime=theirs)
