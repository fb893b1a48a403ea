"""ONNX's tensors as arrays, and its types as Declarations."""

from __future__ import annotations

import sys
from functools import cache
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ModelError, UnsupportedError
from ms_dispatch.graph import Declaration
from ms_dispatch.graph.dtypes import dtype_of, onnx_name
from ms_dispatch.graph.limits import MAX_RANK
from ms_dispatch.importer.bits import bits_of, stored_size, unpack_bits
from ms_dispatch.importer.files import ModelFile
from ms_dispatch.importer.limits import MAX_SPARSE_BYTES
from ms_dispatch.importer.messages import DimensionProto, SparseTensorProto, TensorProto, TypeProto
from ms_dispatch.importer.wire import integer_array, integers

Array = np.ndarray[Any, Any]

#: TensorProto's `data_location` for data in another file. Without it, `external_data` is void.
_EXTERNAL = 1


@cache
def _element_name(number: int) -> str:
    return onnx_name(dtype_of(number))


def read_tensor(tensor: TensorProto, file: ModelFile) -> Array:
    """The elements of a TensorProto, in memory of their own."""
    try:
        return _elements(tensor, file)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"tensor {tensor.name!r}: {error}") from None


def _elements(tensor: TensorProto, file: ModelFile) -> Array:
    if not tensor.data_type:
        raise ModelError("it has no element type")
    if tensor.segment is not None:
        raise UnsupportedError("tensors in segments are not supported")
    name, shape = _element_name(tensor.data_type), _checked_shape(tensor.dims)
    dtype, count = dtype_of(tensor.data_type), prod(shape)
    if name == "string":
        if tensor.data_location == _EXTERNAL:
            raise ModelError("strings cannot be kept in external data")
        _require_length(len(tensor.string_data), count, "strings", shape)
        return np.array(tensor.string_data, object).reshape(shape)

    bits, size = bits_of(dtype), stored_size(dtype, count)
    if tensor.data_location == _EXTERNAL:
        data = file.external.read({entry.key: entry.value for entry in tensor.external_data}, size)
    elif tensor.raw_data is not None:
        data = file.read_embedded(tensor.raw_data)
    else:
        data = _typed_bytes(tensor, name, dtype.itemsize)
        if bits == 6:  # Here these come one to an entry, where 2 and 4 bits are packed in bytes.
            data, bits, size = data & 0x3F, 8, count
    _require_length(data.size, size, "bytes", shape)
    if bits < 8:
        data = unpack_bits(data, dtype, count)
    if name == "bool":
        data = data != 0
    return data.view(dtype).reshape(shape)


def _checked_shape(dims: bytes) -> tuple[int, ...]:
    shape = integers(dims)
    if len(shape) > MAX_RANK:
        raise ModelError(f"its rank of {len(shape)} is beyond the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise ModelError(f"its shape {shape} has a negative size")
    if prod(size for size in shape if size) > sys.maxsize // 16:
        raise ModelError(f"its shape {shape} overflows")
    return shape


def _require_length(found: int, needed: int, unit: str, shape: tuple[int, ...]) -> None:
    if found != needed:
        raise ModelError(f"it holds {found:,} {unit}, and its shape {shape} needs {needed:,}")


def _typed_bytes(tensor: TensorProto, name: str, width: int) -> Array:
    """The elements from their type's own field. Types without one have their bits in int32s."""
    if name in ("float", "complex64"):
        return np.frombuffer(tensor.float_data, np.uint8)
    if name in ("double", "complex128"):
        return np.frombuffer(tensor.double_data, np.uint8)
    if name in ("uint32", "uint64"):
        packed = tensor.uint64_data
    else:
        packed = tensor.int64_data if name == "int64" else tensor.int32_data
    return integer_array(packed).astype(f"u{width}").view(np.uint8)


def read_sparse_tensor(sparse: SparseTensorProto, file: ModelFile) -> Array:
    """The dense form of a SparseTensorProto."""
    values, indices = read_tensor(sparse.values, file), read_tensor(sparse.indices, file)
    label = f"sparse tensor {sparse.values.name!r}"
    shape = _checked_shape(sparse.dims)
    if prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
        raise ModelError(
            f"{label} of shape {shape} is over the limit of {MAX_SPARSE_BYTES:,} bytes"
        )
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    target = dense if indices.ndim == 2 else dense.reshape(-1)
    positions = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    fits = indices.dtype.kind in "iu" and positions.shape == (values.size, target.ndim)
    if not fits or np.any((positions < 0) | (positions >= target.shape)):
        raise ModelError(f"the indices of {label} do not fit its values and its shape {shape}")
    target[tuple(positions.T)] = values.ravel()
    return dense


def read_type(kind: TypeProto) -> Declaration:
    """What a TypeProto declares. An optional tensor keeps its shape, but has no dtype."""
    if tensor := kind.tensor_type:
        shape = None if tensor.shape is None else tuple(map(_read_dim, tensor.shape.dim))
        if shape and len(shape) > MAX_RANK:
            raise ModelError(f"a declared rank of {len(shape)} is beyond the limit of {MAX_RANK}")
        if not tensor.elem_type:
            return Declaration(shape=shape)
        name = _element_name(tensor.elem_type)
        return Declaration(f"tensor({name})", dtype_of(tensor.elem_type), shape)
    if kind.sequence_type:
        return Declaration(f"seq({read_type(kind.sequence_type.elem_type).type_name})")
    if kind.optional_type:
        inner = read_type(kind.optional_type.elem_type)
        return Declaration(f"optional({inner.type_name})", None, inner.shape)
    if kind.map_type:
        key, value = _element_name(kind.map_type.key_type), read_type(kind.map_type.value_type)
        return Declaration(f"map({key},{value.type_name})")
    if kind.sparse_tensor_type or kind.opaque_type:
        case = "sparse tensor" if kind.sparse_tensor_type else "opaque"
        raise UnsupportedError(f"inputs and outputs of {case} type are not supported")
    return Declaration()


def _read_dim(dim: DimensionProto) -> int | str | None:
    if dim.dim_value is None:
        return dim.dim_param or None
    return dim.dim_value if dim.dim_value >= 0 else None
