"""Names, node order and files."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from onnx import TensorProto

from tests.support.models import node
from tests.support.scenarios import both_ways, branch, check, f32, i64, randoms, runs, scenario


def test_odd_tensor_names():
    """Names are opaque: punctuation, case, keywords and other scripts all stay distinct."""
    names = ["in:0", "in_0", "in/0", "In:0", "0", "class", "a b", "größe", "出力", "{0}%s\"'\\"]
    nodes = [node("Add", [a, names[0]], [b]) for a, b in pairwise(names)]
    feeds = [{names[0]: f32([1, -2])}]

    def oracle(x):
        return tuple(x * count for count in range(2, len(names) + 1))

    check(nodes, feeds, oracle, outputs=names[1:])


def test_unsorted_nodes():
    """Graph editors leave nodes out of order, including producers of captured values."""
    first, second = (branch([node(op, "e", op)], op) for op in ("Neg", "Sqrt"))
    nodes = [
        node("Add", "picked x", "y"),
        node("If", "flag", "picked", then_branch=first, else_branch=second),
        node("Exp", "x", "e"),
    ]

    def oracle(flag, x):
        return x + (-np.exp(x) if flag else np.exp(x / 2))

    check(nodes, both_ways(), oracle)


def test_long_chain():
    """Graph depth is not limited by a recursion limit."""
    names = ["x", *(f"t{i}" for i in range(2999)), "y"]
    nodes = [node("Add", f"{a} one", b) for a, b in pairwise(names)]
    check(nodes, [{"x": f32([0, 1])}], lambda x: x + 3000, {"one": f32(1)})


def check_on_disk(folder, model_name, data_name, linked=False):
    """A model whose two weights sit at unaligned offsets of one external file."""
    w, b = randoms((4, 3), 3)
    nodes = [node("Gemm", "x w b", "y")]
    case, data = scenario(nodes, runs((2, 4)), lambda x: x @ w + b, {"w": w, "b": b}), bytes(3)
    for tensor in case.model.graph.initializer:
        place = {"location": data_name, "offset": len(data), "length": len(tensor.raw_data)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
    folder.mkdir(exist_ok=True)
    files = {model_name: case.model.SerializeToString(), data_name: data}
    for index, (name, content) in enumerate(files.items()):
        if linked:
            blob = folder.parent / "blobs" / str(index)
            blob.parent.mkdir(exist_ok=True)
            blob.write_bytes(content)
            (folder / name).symlink_to(Path("..", "blobs", blob.name))
        else:
            (folder / name).write_bytes(content)
    case.check(folder / model_name)


def test_external_data(tmp_path):
    """External weights are found beside the model, not in the working directory."""
    check_on_disk(tmp_path / "model", "net.onnx", "net.data")


def test_external_data_in_linked_cache(tmp_path):
    """A download cache may link both files to renamed blobs in a shared directory."""
    check_on_disk(tmp_path / "snapshot", "net.onnx", "net.data", linked=True)


def test_non_ascii_paths(tmp_path):
    """Directory, model and data file names may hold spaces and any script."""
    check_on_disk(tmp_path / "модели для нас", "réseau 网络.onnx", "重み.data")


def test_weights_in_a_subfolder(tmp_path):
    """A data file's name may have folders in it."""
    (tmp_path / "model" / "weights").mkdir(parents=True)
    check_on_disk(tmp_path / "model", "net.onnx", "weights/all.bin")


def test_nodes_that_share_a_name():
    """Node names are labels: they need not be unique, nor differ from those of values."""
    nodes = [node("Exp", "x", "e", name="x"), node("Neg", "e", "y", name="x")]
    check(nodes, runs(3), lambda x: -np.exp(x))


def test_unused_nodes_and_inputs():
    """What no output needs is not run, even if it would fail."""
    nodes = [node("Gather", "x beyond", "unused"), node("Neg", "x", "y")]
    feeds = [{"x": f32([1, 2]), "beyond": i64([9])}]
    check(nodes, feeds, lambda x, beyond: -x)
