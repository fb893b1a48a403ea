"""The opt-in builder that compiles fused kernels with the system's C compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ms_dispatch import native
from ms_dispatch.fusion import c_source, compiler
from ms_dispatch.fusion.interpreted import LoopKernel
from ms_dispatch.fusion.registry import GraphKernelBuilder, builders
from ms_dispatch.fusion.subgraph import Subgraph
from ms_dispatch.lowering.bytecode import header
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.interpreter import Loop, overwritable
from ms_dispatch.program import KernelRef, NativeCall, Task


class CompilingBuilder(GraphKernelBuilder):
    """Keeps intermediate results in registers. All kernels of a graph take one run of `cc`.

    It passes on row reductions and integer divisions and powers, which it would not speed up.
    """

    def __init__(self) -> None:
        #: Each distinct kernel's C, and its position in the library.
        self._bodies: dict[str, int] = {}
        self._kernels: Sequence[KernelRef] = ()
        self._level = ""

    def build(self, subgraph: Subgraph) -> LoopKernel | None:
        kernel = LoopKernel(subgraph, lambda task, loop: self._emit(index, task, loop))
        expression = kernel.traced.expression
        if kernel.level not in native.levels() or not c_source.can_spell(expression):
            return None
        index = self._bodies.setdefault(c_source.body(expression), len(self._bodies))
        self._level = kernel.level
        return kernel

    def finish(self) -> None:
        self._kernels = compiler.load(c_source.library(list(self._bodies)), self._level)

    def _emit(self, index: int, ctx: LoweringContext, loop: Loop) -> None:
        tensors = (*loop.inputs, *loop.outputs)
        cost = 2 * len(tensors) + 2 * len(loop.expression.terms())
        params = header(len(tensors), max(x.dtype.itemsize for x in tensors), cost)
        per_row = [0] * len(tensors)
        action = NativeCall(self._kernels[index], (*params, *per_row))
        in_place = overwritable(loop, range(len(loop.inputs)))
        ctx.emit(Task(action, loop.inputs, loop.outputs, ctx.provenance, in_place))


class _CompilerUse(contextlib.ExitStack):
    def remove(self) -> None:
        self.close()


def use_compiler() -> _CompilerUse:
    """Registers CompilingBuilder for static and dynamic shapes, for sessions made from here on.

    The result's `remove()` undoes that, as does leaving it as a context manager.
    """
    registrations = _CompilerUse()
    for dynamic in (True, False):
        registrations.enter_context(builders.add(("cpu", dynamic), CompilingBuilder))
    return registrations
