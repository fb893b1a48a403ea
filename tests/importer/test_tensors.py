"""Tensors in each of the encodings that ONNX has."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ms_dispatch as msd
from ms_dispatch import importer
from ms_dispatch.graph.dtypes import dtype_of
from tests.support.models import model, model_proto, node

NUMBER_TYPES = [n for n in onnx.TensorProto.DataType.values() if n not in (0, 8)]


def read(tensor):
    proto = model_proto([], outputs="t")
    if isinstance(tensor, onnx.SparseTensorProto):
        proto.graph.sparse_initializer.append(tensor)
    else:
        proto.graph.initializer.append(tensor)
    return importer.load(proto.SerializeToString()).graph.outputs[0].spec.value


def sparse(values, indices, shape):
    values = numpy_helper.from_array(np.array(values, np.float32), "t")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3)])
@pytest.mark.parametrize("number", NUMBER_TYPES, ids=onnx.TensorProto.DataType.Name)
def test_every_number_type_is_read_as_onnx_reads_it(number, shape, raw):
    array = np.resize([1, -2, 3, 1, 0, -1, 6], shape).astype(dtype_of(number))
    if raw:
        tensor = numpy_helper.from_array(array, "t")
    else:
        tensor = helper.make_tensor("t", number, shape, array.ravel())
    got, want = read(tensor), numpy_helper.to_array(tensor)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_array_equal(got.astype(complex), want.astype(complex))


def test_strings_are_decoded():
    strings = np.array([["größe", ""], ["a\0", "出力"]], object)
    assert read(numpy_helper.from_array(strings, "t")).tolist() == strings.tolist()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_becomes_dense(indices):
    assert read(sparse([7, 8], indices, (2, 3))).tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize(
    ("attribute", "value", "dtype"),
    [
        ("value_int", 3, np.int64),
        ("value_ints", [3, 4], np.int64),
        ("value_float", 0.5, np.float32),
        ("value_floats", [0.5], np.float32),
        ("value_string", "a", object),
        ("value_strings", ["a", "b"], object),
    ],
)
def test_each_form_of_constant_node_becomes_a_constant_value(attribute, value, dtype):
    graph = importer.load(model([node("Constant", "", "y", **{attribute: value})])).graph
    array = graph.outputs[0].spec.value
    assert (graph.nodes, array.dtype, array.tolist()) == ([], dtype, value)


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        (onnx.TensorProto(name="t", data_type=1, dims=[3], raw_data=bytes(8)), "8 bytes.*needs 12"),
        (onnx.TensorProto(name="t", data_type=1, dims=[2**40], float_data=[1]), "4 bytes"),
        (onnx.TensorProto(name="t", data_type=1, dims=[-1, -1], float_data=[1]), "negative"),
        (onnx.TensorProto(name="t", data_type=1, dims=[2**40, 2**40, 0]), "overflows"),
        (onnx.TensorProto(name="t", data_type=1, dims=[1] * 33, float_data=[1]), "rank of 33"),
        (onnx.TensorProto(name="t", data_type=99, dims=[0]), "99"),
        (sparse([1], [6], (2, 3)), "indices"),
        (sparse([1], [0], (2**20, 2**20)), "limit"),
    ],
    ids=range(8),
)
def test_a_malformed_tensor_is_refused_by_name(tensor, problem):
    with pytest.raises(msd.Error, match=problem) as caught:
        read(tensor)
    assert "'t'" in str(caught.value)
