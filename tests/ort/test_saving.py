"""`optimized_model_filepath`: the file is valid ONNX, stands alone, and gives the same answers."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import ms_dispatch as msd
from ms_dispatch import ort
from ms_dispatch.ort.saving import destination
from tests.support.folders import contents
from tests.support.models import assert_same, graph, model_proto, node, random

X, W = random(2, 32), random(32, 32)
FEED = {"x": X}
ROWS = (np.float32, ["rows", 32])
DATA_NAME = "session.optimized_model_external_initializers_file_name"
MIN_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"


def layer():
    return model_proto([node("MatMul", "x w", "y")], {"x": ROWS}, {"w": W}, {"y": ROWS})


def save_with_data(proto, path):
    path.parent.mkdir(exist_ok=True)
    settings = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, path, save_as_external_data=True, **settings)
    return path


def saving_to(path, entries=None):
    options = ort.SessionOptions()
    options.optimized_model_filepath = path
    for key, value in (entries or {}).items():
        options.add_session_config_entry(key, value)
    return options


def assert_answers(path, expected, feed=FEED):
    onnx.checker.check_model(path, full_check=True)
    for engine in (ort, onnxruntime):
        assert_same(engine.InferenceSession(path).run(None, feed), [expected])


def test_a_model_from_bytes_keeps_its_metadata(tmp_path):
    proto = layer()
    onnx.helper.set_model_props(proto, {"labels": "a b"})
    ort.InferenceSession(proto.SerializeToString(), saving_to(tmp_path / "out.onnx"))
    assert_answers(tmp_path / "out.onnx", X @ W)
    assert onnx.load(tmp_path / "out.onnx").metadata_props == proto.metadata_props


def test_external_data_of_every_kind_travels_to_another_folder(tmp_path):
    body = [node("Constant", "", "k", value=3 * W), node("MatMul", "a k", "b")]
    opsets = [onnx.helper.make_opsetid("", 21)]
    function = onnx.helper.make_function("local", "Mix", ["a"], ["b"], body, opsets)
    branch = graph([node("MatMul", "m v", "t")], constants={"v": 2 * W}, outputs={"t": ROWS})
    other = graph([node("Neg", "m", "e")], outputs={"e": ROWS})
    nodes = [
        node("MatMul", "x w", "m"),
        node("If", "flag", "i", then_branch=branch, else_branch=other),
        node("local::Mix", "i", "y"),
    ]
    feed = {"x": X / 1000, "flag": np.array(True)}
    proto = model_proto(nodes, feed, {"w": W}, {"y": X}, functions=[function])
    source = save_with_data(proto, tmp_path / "in" / "net.onnx")
    (expected,) = ort.InferenceSession(source, saving_to(tmp_path / "out.onnx")).run(None, feed)
    (source.parent / "w.bin").unlink()
    assert_answers(tmp_path / "out.onnx", expected, feed)


def test_given_weights_and_sizes_are_saved(tmp_path):
    source = save_with_data(layer(), tmp_path / "net.onnx")
    (tmp_path / "w.bin").unlink()
    options = saving_to(tmp_path / "out.onnx")
    options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(2 * W)])
    options.add_free_dimension_override_by_name("rows", 2)
    ort.InferenceSession(source.read_bytes(), options)
    assert_answers(tmp_path / "out.onnx", X @ (2 * W))
    saved = ort.InferenceSession(tmp_path / "out.onnx")
    assert saved.get_inputs()[0].shape == saved.get_outputs()[0].shape == [2, 32]


def test_nodes_are_put_in_order_and_outputs_get_types(tmp_path):
    proto = model_proto([node("Relu", "m", "y"), node("MatMul", "x w", "m")], FEED, {"w": W})
    ort.InferenceSession(proto.SerializeToString(), saving_to(tmp_path / "out.onnx"))
    assert_answers(tmp_path / "out.onnx", np.maximum(X @ W, 0))


@pytest.mark.parametrize(
    ("level", "is_input", "ops"),
    [
        ("ORT_ENABLE_BASIC", False, ["MatMul", "Add"]),
        ("ORT_ENABLE_BASIC", True, ["Identity", "Transpose", "MatMul", "Add"]),
        ("ORT_DISABLE_ALL", False, ["Constant", "Identity", "Transpose", "MatMul", "Add"]),
    ],
)
def test_rearranged_weights_become_initializers(tmp_path, level, is_input, ops):
    nodes = [
        node("Constant", "", "b", value=W[0]),
        node("Identity", "w", "tied"),
        node("Transpose", "tied", "t", perm=[1, 0]),
        node("MatMul", "x t", "m"),
        node("Add", "m b", "y"),
    ]
    proto = model_proto(nodes, {**FEED, "w": W} if is_input else FEED, {"w": W})
    options = saving_to(tmp_path / "out.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel[level]
    ort.InferenceSession(proto.SerializeToString(), options)
    assert_answers(tmp_path / "out.onnx", X @ W.T + W[0])
    saved = onnx.load(tmp_path / "out.onnx").graph
    assert [each.op_type for each in saved.node] == ops
    assert sum(list(tensor.dims) == [32, 32] for tensor in saved.initializer) == 1


@pytest.mark.parametrize(("least", "size"), [("1024", W.nbytes), ("5000", 0)])
def test_initializers_go_to_the_data_file_that_is_named(tmp_path, least, size):
    options = saving_to(tmp_path / "out.onnx", {DATA_NAME: "out.bin", MIN_BYTES: least})
    ort.InferenceSession(layer().SerializeToString(), options)
    assert (tmp_path / "out.bin").stat().st_size == size
    assert_answers(tmp_path / "out.onnx", X @ W)


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "MAX_EMBEDDED_BYTES", 100)
    ort.InferenceSession(layer().SerializeToString(), saving_to(tmp_path / "out.onnx"))
    assert (tmp_path / "out.onnx.data").read_bytes() == W.tobytes()
    assert_answers(tmp_path / "out.onnx", X @ W)


@pytest.mark.parametrize("entries", [{}, {DATA_NAME: "w.bin"}])
def test_a_model_may_be_saved_over_itself(tmp_path, entries):
    path = save_with_data(layer(), tmp_path / "net.onnx")
    session = ort.InferenceSession(path, saving_to(path, entries))
    assert_same(session.run(None, FEED), [X @ W])
    assert_answers(path, X @ W)


@pytest.mark.parametrize(
    ("name", "entries", "reason"),
    [
        ("out.ORT", {}, r"not \.ort"),
        ("out.onnx", {"session.save_model_format": "ORT"}, r"not \.ort"),
        ("w.bin", {}, "part of the original"),
        ("out.onnx", {DATA_NAME: "w.bin"}, "part of the original"),
        ("out.onnx", {DATA_NAME: "net.onnx"}, "part of the original"),
        ("out.onnx", {DATA_NAME: "out.onnx"}, "same file"),
        ("out.onnx", {DATA_NAME: "../out.bin"}, "outside"),
        ("out.onnx", {DATA_NAME: "nowhere/out.bin"}, "No such file"),
        ("out.onnx", {MIN_BYTES: "many"}, "a number"),
        ("nowhere/out.onnx", {}, "No such file"),
    ],
    ids=range(10),
)
def test_what_cannot_be_saved_is_refused_and_changes_no_file(tmp_path, name, entries, reason):
    path = save_with_data(layer(), tmp_path / "in" / "net.onnx")
    before = contents(tmp_path)
    with pytest.raises(msd.Error, match=reason):
        ort.InferenceSession(path, saving_to(path.parent / name, entries))
    assert contents(tmp_path) == before


def test_a_failed_write_spares_both_files(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = save_with_data(layer(), tmp_path / "net.onnx")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(msd.Error, match="No space"):
        ort.InferenceSession(path, saving_to(path, {DATA_NAME: "w.bin"}))
    assert contents(tmp_path) == before


def test_leaving_out_the_sessions_kernels_is_told(tmp_path):
    with pytest.warns(UserWarning, match="kernels"):
        options = saving_to(tmp_path / "out.onnx")
        ort.InferenceSession(layer().SerializeToString(), options, kernels={"MatMul": np.matmul})
