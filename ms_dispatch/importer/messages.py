"""The messages of onnx.proto, with those of their fields that a session reads."""

from __future__ import annotations

from collections.abc import Sequence

from ms_dispatch.importer.wire import Kind, Message, Span, many, one


class EntryProto(Message):
    key: str = one(1, Kind.TEXT, "")
    value: str = one(2, Kind.TEXT, "")


class TensorProto(Message):
    dims: bytes = many(1, Kind.INTEGERS)
    data_type: int = one(2, Kind.INTEGER, 0)
    segment: Span | None = one(3, Kind.BYTES)
    float_data: bytes = many(4, Kind.FLOATS)
    int32_data: bytes = many(5, Kind.INTEGERS)
    string_data: Sequence[str] = many(6, Kind.TEXT)
    int64_data: bytes = many(7, Kind.INTEGERS)
    name: str = one(8, Kind.TEXT, "")
    raw_data: Span | None = one(9, Kind.BYTES)
    double_data: bytes = many(10, Kind.DOUBLES)
    uint64_data: bytes = many(11, Kind.INTEGERS)
    external_data: Sequence[EntryProto] = many(13, "EntryProto")
    data_location: int = one(14, Kind.INTEGER, 0)


class SparseTensorProto(Message):
    values: TensorProto = one(1, "TensorProto", TensorProto())
    indices: TensorProto = one(2, "TensorProto", TensorProto())
    dims: bytes = many(3, Kind.INTEGERS)


class DimensionProto(Message):
    dim_value: int | None = one(1, Kind.INTEGER)
    dim_param: str = one(2, Kind.TEXT, "")
    denotation: str = one(3, Kind.TEXT, "")


class ShapeProto(Message):
    dim: Sequence[DimensionProto] = many(1, "DimensionProto")


class TensorTypeProto(Message):
    elem_type: int = one(1, Kind.INTEGER, 0)
    shape: ShapeProto | None = one(2, "ShapeProto")


class TypeProto(Message):
    """At most one of the fields is there."""

    tensor_type: TensorTypeProto | None = one(1, "TensorTypeProto")
    sequence_type: ContainerTypeProto | None = one(4, "ContainerTypeProto")
    map_type: MapTypeProto | None = one(5, "MapTypeProto")
    opaque_type: Span | None = one(7, Kind.BYTES)
    sparse_tensor_type: Span | None = one(8, Kind.BYTES)
    optional_type: ContainerTypeProto | None = one(9, "ContainerTypeProto")


class ContainerTypeProto(Message):
    elem_type: TypeProto = one(1, "TypeProto", TypeProto())


class MapTypeProto(Message):
    key_type: int = one(1, Kind.INTEGER, 0)
    value_type: TypeProto = one(2, "TypeProto", TypeProto())


class ValueInfoProto(Message):
    name: str = one(1, Kind.TEXT, "")
    type: TypeProto = one(2, "TypeProto", TypeProto())


class GraphProto(Message):
    node: Sequence[NodeProto] = many(1, "NodeProto")
    name: str = one(2, Kind.TEXT, "")
    initializer: Sequence[TensorProto] = many(5, "TensorProto")
    doc_string: str = one(10, Kind.TEXT, "")
    input: Sequence[ValueInfoProto] = many(11, "ValueInfoProto")
    output: Sequence[ValueInfoProto] = many(12, "ValueInfoProto")
    sparse_initializer: Sequence[SparseTensorProto] = many(15, "SparseTensorProto")


class AttributeProto(Message):
    name: str = one(1, Kind.TEXT, "")
    f: float = one(2, Kind.FLOAT, 0.0)
    i: int = one(3, Kind.INTEGER, 0)
    s: str = one(4, Kind.TEXT, "")
    t: TensorProto = one(5, "TensorProto", TensorProto())
    g: GraphProto = one(6, "GraphProto", GraphProto())
    floats: bytes = many(7, Kind.FLOATS)
    ints: bytes = many(8, Kind.INTEGERS)
    strings: Sequence[str] = many(9, Kind.TEXT)
    tensors: Sequence[TensorProto] = many(10, "TensorProto")
    tp: TypeProto = one(14, "TypeProto", TypeProto())
    type: int = one(20, Kind.INTEGER, 0)
    ref_attr_name: str = one(21, Kind.TEXT, "")
    sparse_tensor: SparseTensorProto = one(22, "SparseTensorProto", SparseTensorProto())


class NodeProto(Message):
    input: Sequence[str] = many(1, Kind.TEXT)
    output: Sequence[str] = many(2, Kind.TEXT)
    name: str = one(3, Kind.TEXT, "")
    op_type: str = one(4, Kind.TEXT, "")
    attribute: Sequence[AttributeProto] = many(5, "AttributeProto")
    domain: str = one(7, Kind.TEXT, "")
    overload: str = one(8, Kind.TEXT, "")


class OpsetProto(Message):
    domain: str = one(1, Kind.TEXT, "")
    version: int = one(2, Kind.INTEGER, 0)


class FunctionProto(Message):
    name: str = one(1, Kind.TEXT, "")
    input: Sequence[str] = many(4, Kind.TEXT)
    output: Sequence[str] = many(5, Kind.TEXT)
    node: Sequence[NodeProto] = many(7, "NodeProto")
    opset_import: Sequence[OpsetProto] = many(9, "OpsetProto")
    domain: str = one(10, Kind.TEXT, "")
    attribute_proto: Sequence[AttributeProto] = many(11, "AttributeProto")
    overload: str = one(13, Kind.TEXT, "")


NO_GRAPH = GraphProto()


class ModelProto(Message):
    ir_version: int = one(1, Kind.INTEGER, 0)
    producer_name: str = one(2, Kind.TEXT, "")
    domain: str = one(4, Kind.TEXT, "")
    model_version: int | None = one(5, Kind.INTEGER)
    doc_string: str = one(6, Kind.TEXT, "")
    graph: GraphProto = one(7, "GraphProto", NO_GRAPH)
    opset_import: Sequence[OpsetProto] = many(8, "OpsetProto")
    metadata_props: Sequence[EntryProto] = many(14, "EntryProto")
    functions: Sequence[FunctionProto] = many(25, "FunctionProto")


def domain_of(proto: NodeProto | FunctionProto | OpsetProto) -> str:
    """ONNX's own domain has two spellings."""
    return "" if proto.domain == "ai.onnx" else proto.domain
