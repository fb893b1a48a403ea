"""The builder that has the system's C compiler make machine code of a captured loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ms_dispatch import native
from ms_dispatch.fusion.registry import CAPTURE, GraphKernelBuilder, register

if TYPE_CHECKING:
    from ms_dispatch.fusion.background import Job


class CapturedLoop(Protocol):
    """A captured function with a loop, as the builders under "capture" get it."""

    def c_source(self) -> str:
        """A plugin with one kernel, printed by the coders of the target "capture"."""

    def linked(self, address: int) -> Callable[..., list[Any]]:
        """The function that runs that kernel."""


@register(CAPTURE)
class LoopCompiler(GraphKernelBuilder):
    """Compiles in the background, unless the cache has the result."""

    def build(self, subgraph: CapturedLoop) -> Callable[..., list[Any]] | Job:  # type: ignore[override]
        from ms_dispatch.fusion.background import Job
        from ms_dispatch.fusion.compiler import Compilation, find_compiler

        find_compiler()
        compilation = Compilation(subgraph.c_source(), native.levels()[-1])

        def finish() -> Callable[..., list[Any]]:
            return subgraph.linked(compilation.kernels()[0].address)

        return finish() if compilation.is_cached else Job(finish, compilation.stop)
