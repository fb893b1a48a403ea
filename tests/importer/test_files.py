"""Model files as people have them, and the files that they mistake for models."""

import gzip
import io
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

import ms_dispatch as msd
from ms_dispatch import importer
from tests.support.models import graph, model, model_proto, node, random
from tests.support.processes import run_script

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12345\n"
WEIGHT = random(300, 200)


def adder(weight=WEIGHT):
    return model_proto([node("Add", "x w", "y")], {"x": weight}, {"w": weight}, {"y": weight})


def weight_of(source, data_folder=None):
    with importer.open_model(source, data_folder) as file:
        return importer.read(file).graph.nodes[0].inputs[1].spec.value


def zip_archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data.pkl", "weights")
    return content.getvalue()


def with_external_data(path, **entries):
    """Saves `adder` at `path`, with its weight said to be where `entries` tell."""
    proto = adder()
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize(
    ("content", "diagnosis"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n\n  <!DOCTYPE html>\n<html></html>", "HTML page"),
        (zip_archive(), "zip archive"),
        (gzip.compress(b"model"), "gzip"),
        (b"\x14\0\0\0ORTM\0\0", r"\.ort format"),
        (b"Entry not found", "not an ONNX model"),
        (adder().SerializeToString()[:5000], "truncated"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_called_what_it_is(tmp_path, content, diagnosis, as_file):
    path = tmp_path / "net.onnx"
    path.write_bytes(content)
    with pytest.raises(msd.Error, match=diagnosis) as caught:
        importer.load(path if as_file else content)
    assert ("net.onnx" in str(caught.value)) == as_file


def test_a_model_cut_anywhere_is_called_truncated():
    content = adder(random(2)).SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(msd.errors.UnreadableModelError, match="truncated"):
            importer.load(content[:length])


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(msd.errors.MissingFileError, match="does not exist"):
        importer.load(tmp_path / "nothing.onnx")
    with pytest.raises(msd.Error, match="directory"):
        importer.load(tmp_path)


def test_large_weights_are_read_wherever_they_stand(tmp_path):
    branch = graph([node("Constant", "", "c", value=2 * WEIGHT)], outputs="c")
    other = graph([], constants={"k": 3 * WEIGHT}, outputs="k")
    nodes = [node("If", "flag", "y", then_branch=branch, else_branch=other)]
    path = tmp_path / "модель 网.onnx"
    path.write_bytes(model(nodes, {"flag": np.array(True)}, {"w": WEIGHT}, "y w"))
    for source in (path, str(path), path.read_bytes()):
        main = importer.load(source).graph
        branches = main.nodes[0].attributes
        found = [main.outputs[1], *(branches[f"{x}_branch"].outputs[0] for x in ("then", "else"))]
        for factor, value in enumerate(found, 1):
            np.testing.assert_array_equal(value.spec.value, factor * WEIGHT)


def test_weights_are_not_held_twice(tmp_path):
    weight, path = random(1024, 1024), tmp_path / "net.onnx"
    onnx.save(adder(weight), path)
    importer.load(path)
    tracemalloc.start()
    loaded = importer.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert weight.nbytes <= peak < 1.2 * weight.nbytes
    assert loaded.graph.nodes


def test_loading_imports_neither_onnx_nor_protobuf(tmp_path):
    path = str(tmp_path / "net.onnx")
    onnx.save(adder(), path)
    run_script(f"""
        from ms_dispatch import importer
        importer.load({path!r})
        assert "onnx" not in sys.modules and "google.protobuf" not in sys.modules
    """)


def test_external_data_is_found_beside_the_model(tmp_path):
    path = with_external_data(tmp_path / "snapshot" / "net.onnx", location="重み.data", offset=3)
    (path.parent / "重み.data").write_bytes(b"abc" + WEIGHT.tobytes())
    np.testing.assert_array_equal(weight_of(path), WEIGHT)
    from_bytes = weight_of(path.read_bytes(), data_folder=str(path.parent))
    np.testing.assert_array_equal(from_bytes, WEIGHT)
    with pytest.raises(msd.Error, match="from its path"):
        importer.load(path.read_bytes())


def test_external_data_may_lie_beyond_four_gigabytes(tmp_path):
    offset = 2**32 + 5
    with open(tmp_path / "net.data", "wb") as file:
        file.seek(offset)
        file.write(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "net.onnx", location="net.data", offset=offset)
    np.testing.assert_array_equal(weight_of(path), WEIGHT)


@pytest.mark.parametrize(
    ("content", "entries", "diagnosis"),
    [
        (None, {}, "missing"),
        (WEIGHT.tobytes()[:-1], {}, "too short"),
        (WEIGHT.tobytes(), {"offset": 2**62}, "too short"),
        (WEIGHT.tobytes(), {"offset": -1}, "offset"),
        (WEIGHT.tobytes(), {"length": 12}, "12 bytes"),
        (LFS_POINTER, {}, "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_bad_external_data_is_called_what_it_is(tmp_path, content, entries, diagnosis):
    if content is not None:
        (tmp_path / "net.data").write_bytes(content)
    with pytest.raises(msd.Error, match=f"tensor 'w'.*{diagnosis}"):
        importer.load(with_external_data(tmp_path / "net.onnx", location="net.data", **entries))


@pytest.mark.parametrize("location", ["../private", "a/../../private", "..\\private", "{}/private"])
def test_external_data_cannot_climb_out_of_the_folder(tmp_path, location):
    (tmp_path / "private").write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model" / "net.onnx", location=location.format(tmp_path))
    with pytest.raises(msd.Error, match="outside the model's folder"):
        importer.load(path)


def test_a_group_of_unknown_fields_is_skipped():
    # Field 100 opens, and holds a varint, two bytes that look like its end, a float and a group.
    group = bytes.fromhex("a306 0801 1202a406 1d00000000 2b2c a406")
    content = adder().SerializeToString()
    np.testing.assert_array_equal(weight_of(content + group), WEIGHT)
    for spoiled in (group[:-2], group[:-2] + b"\x2c", group[-2:]):
        with pytest.raises(msd.errors.UnreadableModelError):
            importer.load(content + spoiled)


def test_a_file_optimized_for_one_machine_is_refused_with_advice():
    content = model([node("com.microsoft.nchwc::ReorderInput", "x", "y")], {"x": WEIGHT})
    with pytest.raises(msd.Error, match=r"ReorderInput.*load the original"):
        importer.load(content)
