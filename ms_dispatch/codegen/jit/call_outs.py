"""Nodes that machine code hands back to the process, as they have no C or a user's kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
    #: Those that are given with their axes reversed, as they then need no copy.
    reversed: frozenset[Value]


def spell_vector(dims: Sequence[Dim]) -> str:
    return f"(const int64_t[]){{{', '.join(map(spell_dim, dims)) or 0}}}"


class CallOuts:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.sites: list[CallSite] = []

    def print(self, node: Node, given: Mapping[Value, Array], types: Sequence[Spec]) -> list[View]:
        """The node's results, with the sizes that they turn out to have."""
        source, site = self._memory.source, len(self.sites)
        stored = {value: self._memory.stored(array) for value, array in given.items()}
        turned = {value: _reversed(view) for value, view in stored.items() if not view.is_dense}
        turned = {value: view for value, view in turned.items() if view.is_dense}
        self.sites.append(CallSite(node, tuple(given), frozenset(turned)))
        views = (stored | turned).values()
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


def _reversed(view: View) -> View:
    return replace(view, dims=view.dims[::-1], strides=view.strides[::-1])


def _described(view: View) -> str:
    strides = spell_vector([stride * view.dtype.itemsize for stride in view.strides])
    return f"    {{(void *)({view.pointer()}), {spell_vector(view.dims)}, {strides}}},"
