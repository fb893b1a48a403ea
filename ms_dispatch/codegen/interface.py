"""The inputs, outputs and state of an exported model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ms_dispatch.codegen.labels import Labels
from ms_dispatch.codegen.sources import Source
from ms_dispatch.codegen.spelling import has_c_type
from ms_dispatch.errors import ExportError
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Array, Declaration, Graph, Value
from ms_dispatch.program import Operand, Program, Tensor

_VIEWS = (*RESHAPES, "Transpose", "Identity")
#: The ops whose first input is followed by its scale and zero point.
_READERS = ("DequantizeLinear", "QLinearConv", "QLinearMatMul")
#: Where the scale and zero point of an op's result are among its inputs.
_WRITERS = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}


@dataclass(frozen=True, slots=True)
class Port:
    name: str
    tensor: Tensor
    #: The scale and the zero point, where the model quantises it per tensor.
    quantization: tuple[float, int] | None = None
    #: What state is reset to, or an example of another input.
    content: Array | None = None
    #: What an output's scores are for, or what its indices stand for.
    labels: Labels = ()


@dataclass(frozen=True, slots=True)
class Interface:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    #: Each input that is state, and the output that it takes its next value from.
    states: Sequence[tuple[Port, Port]]


def stand_ins(graph: Graph, shapes: Mapping[str, object]) -> tuple[list[Array], dict[str, str]]:
    """An array of each input's type and fixed shape, and why the other inputs have none."""
    _require_names("shapes", shapes, "input", graph.inputs)
    arrays, unfit = [], {}
    for value in graph.inputs:
        declared, subject = value.declared, f"input {value.name!r}"
        if declared is None or declared.dtype is None or not has_c_type(declared.dtype):
            unfit[subject] = "it is no tensor of a type that C has"
            continue
        shape: Sequence[object] | None = declared.shape
        if value.name in shapes:
            shape = _given_shape(value.name, shapes[value.name], declared)
        sizes = [dim for dim in shape or () if isinstance(dim, int)]
        if shape is None or len(sizes) < len(shape):
            known = "unknown" if shape is None else list(shape)
            unfit[subject] = f"its shape is {known}; fix it with shapes="
        else:
            arrays.append(np.broadcast_to(np.zeros((), declared.dtype), sizes))
    return arrays, unfit


def _given_shape(name: str, given: object, declared: Declaration) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, (list, tuple, np.ndarray)) else [None]
    shape = tuple(int(n) for n in sizes if isinstance(n, (int, np.integer)) and 0 <= n < 2**31)
    if len(shape) < len(sizes):
        raise ExportError(f"shapes[{name!r}] must be a sequence of sizes, not {given!r}")
    if not declared.admits(shape):
        dims = list(declared.shape or ())
        raise ExportError(f"shapes[{name!r}] is {shape}, but the model declares {dims}")
    return shape


def check_state(graph: Graph, state: Mapping[str, str]) -> None:
    _require_names("state", state, "output", graph.outputs)
    _require_names("state", state.values(), "input", graph.inputs)
    if len(set(state.values())) < len(state):
        raise ExportError("state= feeds one input from two outputs")


def _require_names(argument: str, names: Iterable[str], role: str, values: Sequence[Value]) -> None:
    known = [value.name for value in values]
    for name in names:
        if name not in known:
            raise ExportError(f"{argument}= names the {role} {name!r}; the model has {known}")


def interface_of(source: Source, program: Program) -> Interface:
    graph, state = source.graph, source.state
    inputs = [*map(_port, graph.inputs, program.inputs, (_read_as(graph, x) for x in graph.inputs))]
    quantizations = (_written_as(graph, y) for y in graph.outputs)
    outputs = [*map(_port, graph.outputs, program.outputs, quantizations)]
    inputs = [replace(x, content=source.contents.get(x.name)) for x in inputs]
    outputs = [replace(y, labels=source.labels.get(y.name, ())) for y in outputs]
    states = []
    for output_name, input_name in state.items():
        x = next(port for port in inputs if port.name == input_name)
        y = next(port for port in outputs if port.name == output_name)
        if (x.tensor.dtype, x.tensor.shape) != (y.tensor.dtype, y.tensor.shape):
            raise ExportError(
                f"the state {input_name!r} is {x.tensor.dtype}{list(x.tensor.shape)}, but "
                f"{output_name!r} is {y.tensor.dtype}{list(y.tensor.shape)}"
            )
        states.append((x, y))
    return Interface(
        [port for port in inputs if port.name not in state.values()],
        [port for port in outputs if port.name not in state],
        states,
    )


def _port(value: Value, tensor: Operand, quantization: tuple[float, int] | None) -> Port:
    if not isinstance(tensor, Tensor) or not has_c_type(tensor.dtype):
        raise ExportError(f"the output {value.name!r} is no tensor of a type that C has")
    return Port(value.name, tensor, quantization)


def _read_as(graph: Graph, value: Value) -> tuple[float, int] | None:
    views = {value}
    for node in graph.nodes:
        if node.inputs and node.inputs[0] in views:
            if node.op in _VIEWS:
                views.update(node.writes())
            elif node.op in _READERS:
                return _parameters(node.inputs[1:3])
    return None


def _written_as(graph: Graph, value: Value | None) -> tuple[float, int] | None:
    for node in reversed(graph.nodes):
        if value in node.outputs:
            if node.op not in _VIEWS:
                at = _WRITERS.get(node.op)
                return _parameters(node.inputs[at : at + 2]) if at else None
            value = node.inputs[0]
    return None


def _parameters(values: Sequence[Value | None]) -> tuple[float, int] | None:
    arrays = [value.spec.value if value.spec else None for value in values if value]
    numbers = [array.item() for array in arrays if array is not None and array.size == 1]
    if len(numbers) < len(arrays):
        return None
    scale, zero, *_ = (*numbers, 0)
    return float(scale), int(zero)
