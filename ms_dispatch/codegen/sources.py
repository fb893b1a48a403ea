"""What is exported: a model or a captured function, as a graph and what is known of its ends."""

from __future__ import annotations

import types
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ms_dispatch import importer
from ms_dispatch.codegen.labels import Labels, without_labels
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Array, Declaration, Graph, Value, constant_spec
from ms_dispatch.graph.traced import Freezable


@dataclass(frozen=True, slots=True)
class Source:
    graph: Graph
    #: The outputs that become inputs of the next run, by name.
    state: Mapping[str, str]
    #: By the names of inputs: what state is reset to, and what the self-test feeds the others.
    contents: Mapping[str, Array] = field(default_factory=dict)
    #: By the names of outputs.
    labels: Mapping[str, Labels] = field(default_factory=dict)


def is_captured(model: object) -> bool:
    return isinstance(_unbound(model), Freezable)


def _unbound(model: object) -> object:
    return model.__func__ if isinstance(model, types.MethodType) else model


def function_source(function: object, example: object) -> Source:
    if not isinstance(example, tuple):
        given = type(example).__name__
        raise ExportError(f"a function needs example=, a tuple of its arguments, not a {given}")
    captured = _unbound(function)
    assert isinstance(captured, Freezable) and callable(function)
    return Source(*captured._freeze(function, example))


def model_source(
    model: object, state: Mapping[str, str], constants: Mapping[str, object]
) -> Source:
    if callable(model):
        raise ExportError("a function must be wrapped by msd.capture to be exported")
    serialize = getattr(model, "SerializeToString", None)
    loaded = importer.load(serialize() if serialize else model)  # type: ignore[arg-type]
    graph = loaded.overriding([name for name in loaded.defaults if name in constants])
    graph, labels = without_labels(_with_constants(graph, constants))
    return Source(graph, state, labels=labels)


def _with_constants(graph: Graph, constants: Mapping[str, object]) -> Graph:
    inputs = {value.name: value for value in graph.inputs}
    fixed = {}
    for name, content in constants.items():
        if name not in inputs:
            raise ExportError(f"constants= names the input {name!r}; the model has {[*inputs]}")
        array = _as_declared(name, content, inputs[name].declared or Declaration())
        fixed[inputs[name]] = Value(name, constant_spec(array))
    free = [value for value in graph.inputs if value not in fixed]
    return replace(graph.substituted(fixed), inputs=free) if fixed else graph


def _as_declared(name: str, content: object, declared: Declaration) -> Array:
    """A float may be rounded to the input's type. Any other number must keep its value."""
    try:
        given = np.asarray(content)
    except ValueError:
        given = np.asarray(None)
    dtype, shape = declared.dtype, declared.shape
    if dtype is None or dtype.hasobject or given.dtype.kind not in "biuf":
        raise ExportError(f"constants[{name!r}] must be numbers, for an input that takes numbers")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    is_kept = np.isfinite(array) == np.isfinite(given) if dtype.kind == "f" else array == given
    if not is_kept.all():
        raise ExportError(f"constants[{name!r}] has values that {dtype} cannot hold")
    if shape is not None and not array.ndim and all(dim == 1 for dim in shape):
        array = array.reshape([1] * len(shape))
    if shape is not None and not declared.admits(array.shape):
        problem = f"has the shape {list(array.shape)}, but the model declares {list(shape)}"
        raise ExportError(f"constants[{name!r}] {problem}")
    return array
