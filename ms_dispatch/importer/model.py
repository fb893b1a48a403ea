"""A loaded model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ms_dispatch.errors import ModelError
from ms_dispatch.graph import Graph, Value
from ms_dispatch.importer.files import ModelFile, Source, open_model
from ms_dispatch.importer.graphs import GraphReader
from ms_dispatch.importer.ordering import arrange
from ms_dispatch.importer.tensors import Array

#: Before this IR version every initializer had to be listed as an input, so that means nothing.
_FIRST_IR_WITH_DEFAULTS = 4


class Model(NamedTuple):
    """Plain data that holds no protobuf and needs no file. It pickles, weights and all."""

    #: Its inputs are those that must be fed.
    graph: Graph
    #: The initializers that are also listed as inputs. In `graph` they are constants.
    defaults: dict[str, Value]
    #: What it says about itself, under the names of onnxruntime's ModelMetadata.
    metadata: dict[str, Any]
    #: For each input that is a tensor, what its axes stand for, such as "DATA_BATCH", or "".
    denotations: dict[str, tuple[str, ...]]
    #: The names of the initializers that were replaced by given weights.
    replaced: frozenset[str]

    def overriding(self, names: Collection[str]) -> Graph:
        """The graph with these defaults as further inputs. The weights are shared."""
        if not names:
            return self.graph
        defaults = (self.defaults[name] for name in names)
        inputs = {value: Value(value.name, None, value.declared) for value in defaults}
        graph = self.graph.substituted(inputs)
        graph.inputs += inputs.values()
        arrange(graph)
        return graph


def load(source: Source, *, keep: Collection[str] = ()) -> Model:
    """Reads a model from a path, or from its serialized bytes."""
    with open_model(source) as file:
        return read(file, keep=keep)


def read(
    file: ModelFile, *, keep: Collection[str] = (), weights: Mapping[str, Array] | None = None
) -> Model:
    """Reads an open model. `weights` replace the initializers of their names.

    A node whose op is not registered is replaced by the body of the model's function of that
    name, or of ONNX's, unless its op type or name is in `keep`.
    """
    try:
        proto = file.parse()
        reader = GraphReader(proto, file, keep, weights or {})
        graph = reader.read()
    except MemoryError:
        raise ModelError("there is not enough memory for the model's tensors") from None
    listed = {value.name: value for value in graph.inputs if value.spec is not None}
    graph.inputs = [value for value in graph.inputs if value.spec is None]
    metadata = {
        "producer_name": proto.producer_name,
        "graph_name": graph.name,
        "graph_description": proto.graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": 2**63 - 1 if proto.model_version is None else proto.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
    }
    defaults = listed if proto.ir_version >= _FIRST_IR_WITH_DEFAULTS else {}
    denotations = {
        info.name: tuple(dim.denotation for dim in tensor.shape.dim)
        for info in proto.graph.input
        if (tensor := info.type.tensor_type) and tensor.shape
    }
    return Model(graph, defaults, metadata, denotations, frozenset(reader.replaced))
