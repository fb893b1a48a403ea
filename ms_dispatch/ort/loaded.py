"""What a session holds. It stands where onnxruntime keeps its native session, in `_sess`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ms_dispatch import importer, plan
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import Error
from ms_dispatch.graph import Declaration, Value
from ms_dispatch.graph.dtypes import onnx_name
from ms_dispatch.ort import errors
from ms_dispatch.ort.options import RunOptions, SessionOptions
from ms_dispatch.ort.runners import Call, Feeds, Names, Runners, remember
from ms_dispatch.plan.collector import collector_paused
from ms_dispatch.records import record


@record(eq=False)
class NodeArg:
    """An input or an output of a model. A dim is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NodeArg):
            return NotImplemented
        return (self.name, self.type, self.shape) == (other.name, other.type, other.shape)

    def __hash__(self) -> int:
        return hash((self.name, self.type))


class LoadedModel:
    """A model with its plans. It pickles without them, so the receiver plans for its own CPU."""

    def __init__(
        self, model: importer.Model, options: SessionOptions, snapshot: plan.Snapshot
    ) -> None:
        self.model, self.options, self.snapshot = model, options, snapshot
        with errors.translating(), collector_paused():
            self.runners = Runners(model, snapshot, options)
        self.call_all = self.runners.call_for(())
        self.calls: dict[Names, Call] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, (self.model, self.options, self.snapshot)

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
    def output_declarations(self) -> list[Declaration]:
        """What the model declares, and what can be inferred where it leaves out a type or rank."""
        graph = self.model.graph
        declared = [value.declared or Declaration() for value in graph.outputs]
        if all(x.type_name and (x.dtype is None or x.shape is not None) for x in declared):
            return declared
        from ms_dispatch.importer.inference import infer_outputs

        planned = self.runners.main.planner.output_dtypes
        inferred = [
            replace(found, type_name=f"tensor({onnx_name(planned[value])})", dtype=planned[value])
            if value in planned
            else found
            for value, found in zip(graph.outputs, infer_outputs(graph), strict=True)
        ]
        return list(map(_completed, declared, inferred))

    @property
    def inputs_meta(self) -> list[NodeArg]:
        return [_node_arg(value, value.declared) for value in self.model.graph.inputs]

    @property
    def outputs_meta(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.graph.outputs, self.output_declarations))

    @property
    def overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(value, value.declared) for value in self.model.defaults.values()]

    @property
    def model_meta(self) -> importer.Metadata:
        return copy.deepcopy(self.model.metadata)


def _completed(declared: Declaration, inferred: Declaration) -> Declaration:
    shape = inferred.shape if declared.shape is None else declared.shape
    return replace(declared if declared.type_name else inferred, shape=shape)


def _node_arg(value: Value, declared: Declaration | None) -> NodeArg:
    declared = declared or Declaration()
    return NodeArg(value.name, declared.type_name, list(declared.shape or ()))
