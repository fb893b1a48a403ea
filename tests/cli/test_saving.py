"""A command writes what the file's name says, and destroys nothing."""

import io
import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.folders import contents
from tests.support.models import model, model_proto, node

X = np.array([1.5, -2, np.inf], np.float32)


@pytest.fixture
def folder(folder):
    """net.onnx adds zeros, which lie in w.npy, to its input."""
    proto = model_proto([node("Add", "x w", "y")], {"x": X}, {"w": np.zeros_like(X)})
    onnx.save(proto, "net.onnx", save_as_external_data=True, location="w.npy", size_threshold=0)
    np.save("x.npy", X)
    return folder


READERS = {
    "y.npy": np.load,
    "Y.NPY": np.load,
    "y.npz": lambda path: np.load(path)["y"],
    "y": lambda path: np.load(path)["y"],
    "y.json": lambda path: np.array(json.loads(Path(path).read_text())["y"], np.float32),
    "y.pb": lambda path: numpy_helper.to_array(onnx.load_tensor(path)),
}


@pytest.mark.parametrize("name", READERS)
def test_the_suffix_names_the_format(command, name):
    Path(name).write_text("an earlier result")
    command(f"run net.onnx -i x.npy -o {name}")
    assert np.array_equal(READERS[name](name), X)
    command(f"run net.onnx -i x={name} -o again.npy")
    assert np.array_equal(np.load("again.npy"), X)


@pytest.mark.parametrize("option", ["run -o y.csv", "run -o y.npz.gz", "explain --html y.json"])
def test_other_formats_are_refused(command, folder, option):
    before = contents(folder)
    assert "y." in command(f"{option} net.onnx", status=1)
    assert contents(folder) == before


@pytest.mark.parametrize("victim", ["net.onnx", "w.npy", "x.npy"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("option", ["run -o a.npy", "explain --html a.html", "export -o a"])
def test_nothing_that_is_read_is_overwritten(command, folder, option, link, victim):
    link(victim, option.split()[-1])
    before = contents(folder)
    inputs = "" if option.startswith("export") else "-i x=x.npy"
    message = command(f"{option} net.onnx {inputs}", status=1)
    assert ("would destroy" if inputs else "cannot write") in message
    assert contents(folder) == before


@pytest.mark.parametrize("path", ["net.onnx", "./w.npy", "x.npy"])
def test_the_output_is_not_the_model_or_an_input(command, folder, path):
    before = contents(folder)
    assert "would destroy" in command(f"run net.onnx -i x.npy -o {path}", status=1)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "option",
    [*(f"run -o y.{suffix}" for suffix in ("npy", "npz", "json", "pb")), "explain --html y.html"],
)
def test_a_full_disk_spares_the_earlier_result(command, folder, option):
    Path(option.split()[-1]).write_text("an earlier result")
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        message = command(f"{option} net.onnx", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and option.split()[-1] in message
    assert contents(folder) == before


def test_names_are_safe_and_distinct_in_an_archive(command, folder):
    kept = ["dense/BiasAdd:0", "y:0", "a", "file", "%2Fa", "é"]
    names = [*kept, "/a", "../a", "b/../../a", "..\\a", "C:a", "./a", "a.npy", "a.npy/b", "a\0b"]
    nodes = [
        helper.make_node("Constant", [], [name], value_int=at) for at, name in enumerate(names)
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.INT64, []) for name in names]
    onnx.save(helper.make_model(helper.make_graph(nodes, "names", [], outputs)), "names.onnx")

    assert "output '../a' is saved as '%2E%2E%2Fa'" in command("run names.onnx -o out.npz")
    with np.load("out.npz") as saved:
        assert saved.files[: len(kept)] == kept
        assert [saved[key] for key in saved.files] == list(range(len(names)))
    with zipfile.ZipFile("out.npz") as archive:
        # Python alters a member's path if that is unsafe.
        for member in archive.namelist():
            assert archive.extract(member, folder / "out") == f"{folder}/out/{member}"


def test_types_that_numpy_lacks_are_saved_as_numbers(command):
    cast = node("Cast", "x", "y", to=TensorProto.BFLOAT16)
    Path("cast.onnx").write_bytes(model([cast], {"x": X}))
    command("run cast.onnx -i x.npy -o y.npy")
    assert np.array_equal(np.load("y.npy"), X)


def test_a_sequence_needs_json(command):
    Path("pair.onnx").write_bytes(model([node("SequenceConstruct", "x x", "y")], {"x": X[:1]}))
    assert ".json" in command("run pair.onnx -o y.npz", status=1)
    command("run pair.onnx -i [2] -o y.json")
    assert json.loads(Path("y.json").read_text()) == {"y": [[2], [2]]}


def test_outputs_can_be_piped_or_thrown_away(command):
    line = [sys.executable, "-m", "ms_dispatch", "run", "net.onnx", "-i", "/dev/stdin"]
    piped = subprocess.check_output([*line, "-o", "/dev/stdout"], input=Path("x.npy").read_bytes())
    assert np.array_equal(np.load(io.BytesIO(piped))["y"], X) and b"not finite" not in piped
    assert "not finite" in command("run net.onnx -o /dev/null")
