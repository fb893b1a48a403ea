"""Which files a model may read its weights from."""

import os
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ms_dispatch as msd
from ms_dispatch import ort
from tests.support.models import assert_same, graph, model_proto, node, random

X, W = random(4), random(4, seed=1)
FEED = {"x": X}


def external(location, **entries):
    tensor = onnx.TensorProto(name="w", dims=W.shape, data_type=1, data_location="EXTERNAL")
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


def adder(tensor, kind="initializer"):
    """Adds W to x, and keeps `tensor` in the place that `kind` names."""
    add, constant = node("Add", "x w", "y"), node("Constant", "", "w", value=tensor)
    if kind == "attribute":
        return model_proto([constant, add], FEED, outputs={"y": X})
    if kind == "function":
        opsets = [helper.make_opsetid("", 21)]
        function = helper.make_function("local", "Shift", ["x"], ["y"], [constant, add], opsets)
        return model_proto([node("local::Shift", "x", "y")], FEED, functions=[function])
    if kind == "subgraph":
        branch = graph([node("Add", "x w", "t")], outputs="t")
        branch.initializer.append(tensor)
        choice = node("If", "yes", "y", then_branch=branch, else_branch=branch)
        return model_proto([choice], FEED, {"yes": np.array(True)})
    proto = model_proto([add], FEED, outputs={"y": X})
    if kind == "sparse":
        indices = numpy_helper.from_array(np.arange(4))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, [4]))
    else:
        proto.graph.initializer.append(tensor)
    return proto


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_array = isinstance(content, np.ndarray)
    path.write_bytes(content.tobytes() if is_array else content.SerializeToString())
    return path


def assert_adds(source, options=None):
    assert_same(msd.InferenceSession(source, options).run(None, FEED), [X + W])


def assert_outside(source, options=None):
    with pytest.raises(msd.Error, match="outside the model's folder"):
        msd.InferenceSession(source, options)


@pytest.mark.parametrize("kind", ["initializer", "attribute", "function", "subgraph", "sparse"])
def test_a_link_may_lead_down_but_not_out(tmp_path, kind):
    path = put(tmp_path / "net" / "net.onnx", adder(external("w.bin"), kind))
    (path.parent / "w.bin").symlink_to(put(path.parent / "data" / "w.bin", W))
    assert_adds(path)
    (path.parent / "w.bin").unlink()
    (path.parent / "w.bin").symlink_to(put(tmp_path / "net-private" / "w.bin", W))
    assert_outside(path)


@pytest.mark.parametrize("location", ["up/private", "up/net/../private", "up/absent"])
def test_a_linked_folder_does_not_lead_out(tmp_path, location):
    put(tmp_path / "private", W)
    path = put(tmp_path / "net" / "net.onnx", adder(external(location)))
    (path.parent / "up").symlink_to("..")
    assert_outside(path)


def test_a_loop_of_links_hides_no_other_link(tmp_path):
    path = put(tmp_path / "net" / "net.onnx", adder(external("loop/../w.bin")))
    (path.parent / "loop").symlink_to("loop")
    (path.parent / "w.bin").symlink_to(put(tmp_path / "private", W))
    with pytest.raises(msd.Error, match=r"cannot be read|outside"):
        msd.InferenceSession(path)


def test_a_cache_of_links_loads_and_its_session_pickles(tmp_path):
    folder = tmp_path / "snapshots" / "main" / "onnx"
    folder.mkdir(parents=True)
    (folder / "net.onnx").symlink_to(put(tmp_path / "blobs" / "1", adder(external("w.bin"))))
    (folder / "w.bin").symlink_to(put(tmp_path / "blobs" / "2", W))
    pickled = pickle.dumps(msd.InferenceSession(folder / "net.onnx"))
    (folder / "w.bin").unlink()
    assert_same(pickle.loads(pickled).run(None, FEED), [X + W])
    (folder / "w.bin").symlink_to(put(tmp_path / "token", W))
    assert_outside(folder / "net.onnx")


def test_dots_after_a_link_lead_where_the_system_says(tmp_path):
    put(tmp_path / "release" / "net.onnx", adder(external("current/../w.bin")))
    put(tmp_path / "release" / "w.bin", -W)
    put(tmp_path / "release" / "v2" / "w.bin", W)
    (tmp_path / "release" / "v2" / "bin").mkdir()
    (tmp_path / "release" / "current").symlink_to("v2/bin")
    (tmp_path / "latest").symlink_to("release/v2")
    assert_adds(tmp_path / "latest" / ".." / "net.onnx")


def test_a_named_folder_bounds_the_data_too(tmp_path):
    content, options = adder(external("w.bin")).SerializeToString(), ort.SessionOptions()
    (tmp_path / "alias").symlink_to(put(tmp_path / "data" / "w.bin", W).parent)
    entry = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(entry, str(tmp_path / "alias"))
    assert_adds(content, options)
    (tmp_path / "data" / "w.bin").unlink()
    (tmp_path / "data" / "w.bin").symlink_to(put(tmp_path / "private", W))
    assert_outside(content, options)


def test_export_and_compare_keep_the_rule(tmp_path):
    path = put(tmp_path / "net" / "net.onnx", adder(external("w.bin")))
    (path.parent / "w.bin").symlink_to(put(tmp_path / "private", W))
    with pytest.raises(msd.Error, match="outside"):
        msd.export_c(path, tmp_path / "out")
    with pytest.raises(msd.Error, match="outside"):
        msd.compare(path, FEED)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_regular_file_is_opened(tmp_path, make):
    make(tmp_path / "w.bin")
    with pytest.raises(ort.errors.Fail, match="not a regular file"):
        msd.InferenceSession(put(tmp_path / "net.onnx", adder(external("w.bin"))))


def test_data_location_decides_where_the_data_is(tmp_path):
    put(tmp_path / "w.bin", W)
    put(tmp_path / "stale.bin", -W)
    outer, inner = external("w.bin", length="0"), external("stale.bin")
    outer.raw_data = (-W).tobytes()
    inner.data_location = onnx.TensorProto.DEFAULT
    inner.float_data.extend(W)
    for tensor in (outer, inner):
        assert_adds(put(tmp_path / "net.onnx", adder(tensor)))


def test_missing_data_is_a_fail(tmp_path):
    with pytest.raises(ort.errors.Fail, match="missing"):
        msd.InferenceSession(put(tmp_path / "net.onnx", adder(external("w.bin"))))
