"""Our decoder against protobuf's own."""

import struct

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from ms_dispatch.importer import messages, wire
from ms_dispatch.importer.wire import Kind
from tests.support.models import graph, model_proto, node, random

EDGES = [0, 1, 127, 128, 300, 2**31, 2**63 - 1, -1, -128, -(2**63)]


def assert_same(ours, theirs):
    """Every field that we declare has protobuf's number, and reads as protobuf reads it."""
    for field in filter(None, ours.fields):
        name, kind = field.name, field.kind
        assert theirs.DESCRIPTOR.fields_by_name[name].number == field.number
        found, expected = getattr(ours, name), getattr(theirs, name)
        if kind is Kind.INTEGERS:
            width = {"int32_data": np.int32, "uint64_data": np.uint64}.get(name, np.int64)
            assert wire.integer_array(found).astype(width).tolist() == list(expected)
            assert wire.integers(found) == tuple(wire.integer_array(found))
        elif kind in (Kind.FLOATS, Kind.DOUBLES):
            numbers = np.frombuffer(found, "f4" if kind is Kind.FLOATS else "f8")
            np.testing.assert_array_equal(numbers, list(expected))
        elif field.is_repeated:
            for each, other in zip(found, expected, strict=True):
                assert_same_value(each, other)
        elif theirs.HasField(name):
            assert_same_value(found, expected)


def assert_same_value(found, expected):
    if isinstance(found, wire.Message):
        assert_same(found, expected)
    elif isinstance(found, wire.Span):
        assert not isinstance(expected, bytes) or found.copy() == expected
    elif isinstance(expected, bytes):
        assert found == expected.decode(errors="backslashreplace")
    elif isinstance(found, int):
        assert found == expected or (found - expected) % 2**32 == 0  # Some fields have 32 bits.
    else:
        np.testing.assert_equal(found, expected)


def every_kind_of_field(repeats):
    make, types = onnx.helper.make_tensor, onnx.TensorProto
    numbers, floats = EDGES * repeats, [0.5, -np.inf, 1e-40] * repeats
    tensors = [
        make("a", types.INT64, [len(numbers)], numbers),
        make("b", types.INT8, [3 * repeats], [-128, 0, 127] * repeats),
        make("c", types.UINT64, [2 * repeats], [2**64 - 1, 5] * repeats),
        make("d", types.FLOAT, [len(floats)], floats),
        make("é", types.DOUBLE, [len(floats)], floats),
        make("f", types.STRING, [2], [b"one", b""]),
    ]
    sparse = onnx.helper.make_sparse_tensor(tensors[3], tensors[0], [4, 500])
    inner = graph([node("Relu", "x", "z")], outputs="z")
    attributes = {"i": -3, "f": 0.1, "s": b"\xff", "ints": numbers, "floats": floats, "g": inner}
    attributes |= {"strings": ["a", ""], "tensors": tensors, "sparse": sparse}
    proto = model_proto([node("Op", "x w", "y", **attributes)], {"x": ("f4", ["n", 2, None])})
    proto.graph.initializer.append(onnx.numpy_helper.from_array(random(2, 3), "w"))
    nested = proto.graph.input.add(name="m").type.optional_type.elem_type.sequence_type.elem_type
    nested.map_type.key_type = types.INT64
    nested.map_type.value_type.tensor_type.elem_type = types.FLOAT
    proto.functions.add(name="F", domain="d", overload="o", input=["a"], node=inner.node)
    proto.metadata_props.add(key="k", value="v" * 200)
    proto.model_version = 7
    return proto


@pytest.mark.parametrize("repeats", [1, 200])
def test_short_and_long_fields_of_every_kind(repeats):
    proto = every_kind_of_field(repeats)
    assert_same(wire.decode(messages.ModelProto, proto.SerializeToString()), proto)


def test_lists_may_be_packed_or_not_and_come_in_pieces():
    one_float, packed_floats = (
        b"\x3d" + struct.pack("<f", 1),
        b"\x3a\x08" + struct.pack("<2f", 2, 3),
    )
    content = (one_float + b"\x40\x05" + packed_floats + b"\x42\x03\x80\x01\x07") * 100
    assert_same(
        wire.decode(messages.AttributeProto, content), onnx.AttributeProto.FromString(content)
    )


def test_a_message_that_comes_twice_is_merged():
    content = every_kind_of_field(1).SerializeToString() * 2
    assert_same(wire.decode(messages.ModelProto, content), onnx.ModelProto.FromString(content))


def test_damaged_content_is_refused_or_read_as_protobuf_reads_it():
    rng, whole = np.random.default_rng(0), every_kind_of_field(1).SerializeToString()
    compared = 0
    for _ in range(300):
        content = bytearray(whole)
        content[rng.integers(len(whole))] = rng.integers(256)
        try:
            ours = wire.decode(messages.ModelProto, bytes(content))
            theirs = onnx.ModelProto.FromString(bytes(content))
        except (EOFError, ValueError, DecodeError):
            continue
        assert_same(ours, theirs)
        compared += 1
    assert compared > 100
