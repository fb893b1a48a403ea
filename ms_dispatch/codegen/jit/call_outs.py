"""Nodes that machine code hands back to the process, as they have no C or a user's kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ms_dispatch.codegen.jit.arrays import Array, Buffer, Storage, View
from ms_dispatch.codegen.jit.memory import Memory
from ms_dispatch.codegen.jit.source import spell_dim
from ms_dispatch.graph import Dim, Node, Spec, Value
from ms_dispatch.graph.formulas_c import c_type


@dataclass(frozen=True)
class CallSite:
    node: Node
    #: Its inputs that are not constants, each once.
    arguments: tuple[Value, ...]


def spell_vector(dims: Sequence[Dim]) -> str:
    return f"(const int64_t[]){{{', '.join(map(spell_dim, dims)) or 0}}}"


class CallOuts:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.sites: list[CallSite] = []

    def print(self, node: Node, given: Mapping[Value, Array], types: Sequence[Spec]) -> list[View]:
        """The node's results, with the sizes that they turn out to have."""
        source, site = self._memory.source, len(self.sites)
        self.sites.append(CallSite(node, tuple(given)))
        views = [self._memory.stored(array) for array in given.values()]
        results = source.name("r")
        source.emit(f"JitArray {results}[{len(types)}];")
        with source.block():
            source.emit("const JitArray arguments[] = {", *map(_described, views), "    {NULL}};")
            source.emit(f"TRY(run->call_out(run, {site}, arguments, {results}));")
        return [self._result(f"{results}[{at}]", spec) for at, spec in enumerate(types)]

    def _result(self, array: str, spec: Spec) -> View:
        source = self._memory.source
        name = source.let(f"{c_type(spec.dtype)} *const", f"{array}.data")
        dims = [source.let_size(f"{array}.shape[{axis}]") for axis in range(spec.ndim)]
        return View.of(Buffer(name, spec.dtype, Storage.BORROWED), dims)


def _described(view: View) -> str:
    strides = spell_vector([stride * view.dtype.itemsize for stride in view.strides])
    return f"    {{(void *)({view.pointer()}), {spell_vector(view.dims)}, {strides}}},"
