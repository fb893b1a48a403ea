"""What a session plans from. After a hit in the plan cache, that is loaded only if it is needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ms_dispatch.dispatch.locks import cached_property

if TYPE_CHECKING:
    from ms_dispatch.dispatch import Registry
    from ms_dispatch.graph import Value
    from ms_dispatch.importer import Model
    from ms_dispatch.ort.options import SessionOptions
    from ms_dispatch.plan import Snapshot
    from ms_dispatch.runtime.cache.entry import Entry

#: The name of an input or an output, and what is declared of it: its type, dtype and shape.
Port: TypeAlias = tuple[str, str, str | None, tuple[int | str | None, ...] | None]


class Source:
    """A model, with the options and the registries of its session."""

    #: Where its plans are kept, or else why they are not.
    entry: Entry | None = None
    why_uncached = "the model was not loaded from a path"
    #: Whether plans were found there.
    is_hit = False

    def __init__(self, model: Model, snapshot: Snapshot, options: SessionOptions) -> None:
        self._model, self._snapshot, self.options = model, snapshot, options
        graph = model.graph
        #: All that a session tells of its model, as plain values.
        self.about: dict[str, Any] = {
            "inputs": [*map(_port, graph.inputs)],
            "outputs": [*map(_port, graph.outputs)],
            "defaults": [*map(_port, model.defaults.values())],
            "metadata": model.metadata,
            "node_count": len(graph.nodes),
        }

    @property
    def model(self) -> Model:
        return self._model

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    @property
    def runtime_kernels(self) -> Registry:
        return self.snapshot.runtime_kernels

    def ports(self, kind: str) -> list[Port]:
        """Its "inputs", its "outputs", or the "defaults" that may be fed too."""
        return list(self.about[kind])

    def names(self, kind: str) -> tuple[str, ...]:
        return tuple(name for name, *_ in self.about[kind])

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.model, self.snapshot, self.options)


class Ports:
    """Ports as a graph has them. Most feeds match a plan as they are, and so need none of this."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self.names = [name for name, *_ in ports]
        self._ports = ports
        #: The declared shapes of the tensors of strings.
        self.texts = {
            name: None if shape is None else tuple(shape)
            for name, type_name, _, shape in ports
            if type_name == "tensor(string)"
        }
        #: What converts the usual feeds for each map.
        self.maps = {
            name: _map_converter(type_name)
            for name, type_name, *_ in ports
            if type_name.startswith("map(")
        }

    @cached_property
    def values(self) -> list[Value]:
        from ms_dispatch.dispatch.places import dtype_of
        from ms_dispatch.graph import Declaration, Value

        return [
            Value(name, None, Declaration(type_name, dtype_of(dtype) if dtype else None, shape))
            for name, type_name, dtype, shape in self._ports
        ]

    def prepare(self, feed: Any) -> list[Any]:
        return self._prepare(self.values, feed)

    @cached_property
    def _prepare(self) -> Any:
        from ms_dispatch.ort.feeds import prepare

        return prepare


def _map_converter(type_name: str) -> Callable[[object], object]:
    from ms_dispatch.native.objects import convert_map

    key, _, value = type_name.removeprefix("map(").removesuffix(")").partition(",")
    return partial(convert_map, key, value)


def _port(value: Value) -> Port:
    declared = value.declared
    if declared is None:
        return value.name, "", None, None
    dtype = None if declared.dtype is None else str(declared.dtype)
    return value.name, declared.type_name, dtype, declared.shape
