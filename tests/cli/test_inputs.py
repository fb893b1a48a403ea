"""Every input on the command line is used as it was meant, or refused."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.models import model, model_proto, node

TWOS, THREES = np.full(3, 2, np.float32), np.full(3, 3, np.float32)


@pytest.fixture
def difference(folder):
    """net.onnx gives a - b, beside files that hold twos and threes."""
    declared = (np.float32, ["n"])
    Path("net.onnx").write_bytes(model([node("Sub", "a b", "y")], {"a": declared, "b": declared}))
    np.save("twos.npy", TWOS)
    np.save("threes.npy", THREES)
    np.savez("both.npz", a=THREES, b=TWOS)
    np.savez("one.npz", THREES)
    np.savez("mixed.npz", TWOS, a=THREES)
    np.savez("three.npz", THREES, TWOS, TWOS)
    np.savez("extra.npz", a=THREES, b=TWOS, c=TWOS)
    np.savez("gap.npz", arr_1=TWOS)
    np.savez("empty.npz")
    onnx.save_tensor(numpy_helper.from_array(TWOS, "b"), "b.pb")
    onnx.save_tensor(numpy_helper.from_array(THREES.astype(np.int32)), "unnamed.pb")
    Path("both.json").write_text('{"b": [2, 2, 2], "a": [3, 3, 3.0]}', "utf-16")
    Path("threes.JSON").write_text("[3, 3, 3]\r\n", "utf-8-sig")
    Path("twice.json").write_text('{"a": [1], "a": [2]}')
    Path("broken.json").write_text("[1, 2,]")
    Path("broken.pb").write_text("[1, 2]")
    Path("two.npy").write_bytes(Path("twos.npy").read_bytes() * 2)


@pytest.mark.parametrize(
    "inputs",
    [
        "-i twos.npy -i a=threes.npy",
        "-i mixed.npz",
        "-i a=one.npz -i b=both.npz",
        "-i b.pb -i unnamed.pb",
        "-i both.json",
        "-i threes.JSON -i b=both.json",
        '-i {"a":[3,3,3]} -i [2,2,2]',
        "-i both.npz --shape a=3 --shape n=3",
    ],
)
def test_each_value_reaches_its_input(command, difference, inputs):
    command(f"run net.onnx {inputs} -o y.npy")
    assert np.load("y.npy").tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ("-i a=twos.npy -i a=threes.npy", "'a' is also given"),
        ("-i both.npz -i b=twos.npy", "'b' is also given"),
        ("-i twos.npy -i both.npz", "no input is left"),
        ("-i three.npz", "no input is left"),
        ("-i extra.npz", "no input 'c'"),
        ("-i a=both.npz", "also holds ['b']"),
        ("-i gap.npz", "gaps"),
        ("-i empty.npz", "holds no input"),
        ("-i twice.json", "'a' more than once"),
        ("-i two.npy", "more follows"),
        ("-i broken.json", "line 1 column"),
        ("-i broken.pb", "TensorProto"),
        ("-i a=twos.npy --shape a=4", "cannot be [4]"),
        ("-i both.npz --shape n=4", "cannot be 4"),
        ("--shape n=4 --shape n=5", "cannot be 5"),
        ("-i a=[[1],[2,3]]", "unequal length"),
        ("-i a=[1,null]", "null"),
        ('-i a=["1"]', "the string '1'"),
        ("-i a=[1e999]", "too large"),
    ],
)
@pytest.mark.parametrize("name", ["run", "explain", "bench", "compare"])
def test_what_cannot_be_used_is_refused(command, difference, name, inputs, problem):
    assert problem in command(f"{name} net.onnx {inputs}", status=1)


def give(command, content, dtype, status):
    """Passes an array or JSON through a model whose input has this type."""
    Path("net.onnx").write_bytes(model([node("Identity", "x", "y")], {"x": (dtype, None)}))
    if isinstance(content, np.ndarray):
        np.save("x.npy", content)
    source = "x.npy" if isinstance(content, np.ndarray) else content
    return command(f"run net.onnx -i {source} -o y.json", status)


@pytest.mark.parametrize(
    ("content", "dtype", "want"),
    [
        (np.array([0.1, 1e-300, -np.inf]), np.float32, [float(np.float32(0.1)), 0, "-Infinity"]),
        (np.array([[1, 2], [3, -4]], ">i4").T, np.int64, [[1, 3], [2, -4]]),
        (np.array([-(2.0**63), 5]), np.int64, [-(2**63), 5]),
        (np.array([255, 0], np.uint8), np.float16, [255, 0]),
        (np.array([True, False]), np.int64, [1, 0]),
        (np.array([True, False]), np.float32, [1, 0]),
        (np.array(1), bool, True),
        (np.array([1.001, -2]), ml_dtypes.bfloat16, [1, -2]),
        (np.array([-8, 7]), ml_dtypes.int4, [-8, 7]),
        (np.array(["a", "é"]), object, ["a", "é"]),
        ("16000.0", np.int64, 16000),
        ("[18446744073709551615,1.0]", np.uint64, [2**64 - 1, 1]),
        ('["NaN",1]', np.float64, ["NaN", 1]),
        ('["a=b"]', object, ["a=b"]),
    ],
)
def test_values_take_the_inputs_type(command, content, dtype, want):
    give(command, content, dtype, 0)
    assert json.loads(Path("y.json").read_text()) == {"y": want}


@pytest.mark.parametrize(
    ("content", "dtype", "problem"),
    [
        (np.array([1, 2.5]), np.int64, "2.5 at [1], which is no whole number"),
        (np.array([np.nan]), np.int32, "no whole number"),
        (np.array([2.0**63]), np.int64, "does not fit int64"),
        (np.array([2**31]), np.int32, "does not fit int32"),
        (np.array([-1], np.int8), np.uint8, "does not fit uint8"),
        (np.array(2), bool, "does not fit bool"),
        (np.array([2**24 + 1]), np.float32, "cannot hold exactly"),
        (np.array([1e39]), np.float32, "does not fit float32"),
        (np.array([1e3]), ml_dtypes.float8_e4m3fn, "does not fit"),
        (np.array([1j]), np.float32, "complex128"),
        (np.array(["1"]), np.float32, "strings"),
        ("70000", np.float16, "does not fit float16"),
        ("0.5", np.int64, "no whole number"),
    ],
)
def test_values_that_would_change_are_refused(command, content, dtype, problem):
    message = give(command, content, dtype, 1)
    assert problem in message and "input 'x'" in message


def test_a_sequence_comes_from_a_protobuf_file(command):
    proto = model_proto([node("ConcatFromSequence", "parts", "y", axis=0)])
    proto.graph.input.append(helper.make_tensor_sequence_value_info("parts", 1, None))
    onnx.save(proto, "net.onnx")
    Path("parts.pb").write_bytes(numpy_helper.from_list([TWOS, THREES]).SerializeToString())
    command("run net.onnx -i parts.pb -o y.npy")
    assert np.load("y.npy").tolist() == [2, 2, 2, 3, 3, 3]


def test_export_drops_no_state(command, difference):
    assert "two inputs" in command("export net.onnx -o out --state y=a --state y=b", status=1)


def test_an_object_is_one_value_where_the_input_is_a_map(command):
    vectorizer = node("ai.onnx.ml::DictVectorizer", "row", "y", string_vocabulary=["u", "v"])
    proto = model_proto([vectorizer])
    kind = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    proto.graph.input.append(helper.make_value_info("row", kind))
    onnx.save(proto, "net.onnx")
    for source in ('{"v":2}', 'row={"v":2}', '{"row":{"v":2}}'):
        command(f"run net.onnx -i {source} -o y.npy")
        assert np.load("y.npy").ravel().tolist() == [0, 2]
