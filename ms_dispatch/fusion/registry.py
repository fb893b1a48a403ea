"""The registry of graph-kernel builders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ms_dispatch.dispatch import Registry
from ms_dispatch.errors import RegistrationError
from ms_dispatch.fusion.subgraph import Subgraph

builders = Registry("graph builders", ("device", "dynamic"))
#: In place of a device: its builders get whole captured functions that have a loop.
CAPTURE = "capture"


class GraphKernelBuilder:
    """Turns subgraphs into kernels. An instance is made for each graph that is planned."""

    def build(self, subgraph: Subgraph) -> Any:
        """A function from the subgraph's input arrays to its outputs, or None to pass."""
        raise NotImplementedError(f"{type(self).__name__} defines no build")

    def finish(self) -> None:
        """Called once after the last `build`, for work that is best done for all kernels."""


BuilderClass = TypeVar("BuilderClass", bound=type[GraphKernelBuilder])


def register(device: str = "cpu", dynamic: bool = True) -> Callable[[BuilderClass], BuilderClass]:
    """Registers a builder for subgraphs whose sizes vary (`dynamic`), or are all fixed."""
    if not isinstance(device, str):
        raise RegistrationError(f'a device is a name, as in @register("cpu"), not {device!r}')

    def add(builder_class: BuilderClass) -> BuilderClass:
        if not (isinstance(builder_class, type) and hasattr(builder_class, "build")):
            raise RegistrationError(f"{builder_class!r} is not a GraphKernelBuilder subclass")
        builders.add((device, bool(dynamic)), builder_class)
        return builder_class

    return add


def builder(device: str = "cpu", dynamic: bool = True) -> GraphKernelBuilder | None:
    """An instance of the newest builder under that key, or None if there is none."""
    found = builders.lookup(device, bool(dynamic))
    return found[0]() if found else None
