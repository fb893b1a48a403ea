"""What a session holds. It stands where onnxruntime keeps its native session, in `_sess`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import Error
from ms_dispatch.ort import errors
from ms_dispatch.ort.options import RunOptions
from ms_dispatch.ort.runners import Call, Feeds, Names, Runners, remember
from ms_dispatch.ort.source import Port, Source

if TYPE_CHECKING:
    from ms_dispatch.ort.metadata import ModelMetadata


class NodeArg:
    """An input or an output of a model. A dim is a size, a name or None."""

    __slots__ = ("name", "shape", "type")

    def __init__(self, name: str, type: str, shape: list[int | str | None]) -> None:
        self.name, self.type, self.shape = name, type, shape

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NodeArg):
            return NotImplemented
        return (self.name, self.type, self.shape) == (other.name, other.type, other.shape)

    def __hash__(self) -> int:
        return hash((self.name, self.type))


class LoadedModel:
    """A model with its plans. It pickles without them, so the receiver plans for its own CPU."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with errors.translating():
            self.runners = Runners(source)
        self.call_all = self.runners.call_for(())
        self.calls: dict[Names, Call] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # The snapshot takes along the kernels of the ops that planning has asked for.
        self._ensure_planned()
        return LoadedModel, (self.source,)

    def _ensure_planned(self) -> None:
        """After a hit, has the planner learn what it does when a model is loaded."""
        if self.source.is_hit:
            self.runners.main.planner.draft()

    def new_call(self, names: Names) -> Call:
        call = self.runners.call_for(names)
        remember(self.calls, names, call)
        return call

    def run(
        self, output_names: Sequence[str] | None, feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        if isinstance(output_names, str) and output_names:
            raise errors.WrongType(f"output_names is a list, such as [{output_names!r}], or None")
        names = () if output_names is None else tuple(output_names)
        try:
            return (self.calls.get(names) or self.new_call(names))(feed, run_options)
        except Error as error:
            errors.translate(error)
            raise

    @cached_property
    def output_ports(self) -> list[Port]:
        """What the model declares, and what can be inferred where it leaves out a type or rank."""
        declared = self.source.ports("outputs")
        if all(kind and (dtype is None or shape is not None) for _, kind, dtype, shape in declared):
            return declared
        from ms_dispatch.graph.dtypes import onnx_name
        from ms_dispatch.importer.inference import infer_outputs

        self._ensure_planned()
        graph, planned = self.source.model.graph, self.runners.main.planner.output_dtypes
        ports: list[Port] = []
        for port, value, found in zip(declared, graph.outputs, infer_outputs(graph), strict=True):
            name, kind, dtype, shape = port
            if not kind and value in planned:
                kind, dtype = f"tensor({onnx_name(planned[value])})", str(planned[value])
            elif not kind:
                kind, dtype = found.type_name, None if found.dtype is None else str(found.dtype)
            ports.append((name, kind, dtype, found.shape if shape is None else shape))
        return ports

    @property
    def inputs_meta(self) -> list[NodeArg]:
        return _node_args(self.source.ports("inputs"))

    @property
    def outputs_meta(self) -> list[NodeArg]:
        return _node_args(self.output_ports)

    @property
    def overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self.source.ports("defaults"))

    @property
    def model_meta(self) -> ModelMetadata:
        from copy import deepcopy

        from ms_dispatch.ort.metadata import ModelMetadata

        return ModelMetadata(**deepcopy(self.source.about["metadata"]))


def _node_args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(name, kind, list(shape or ())) for name, kind, _, shape in ports]
