"""The variables where paths of control meet: what a loop carries, and what a branch gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ms_dispatch.codegen.jit.arrays import Array, Buffer, DType, Reader, Storage, View, scalar
from ms_dispatch.codegen.jit.memory import Memory
from ms_dispatch.codegen.jit.source import Source, spell_dim
from ms_dispatch.graph import Dim
from ms_dispatch.graph.formulas_c import c_type


@dataclass(frozen=True)
class ScalarVariable:
    dtype: DType
    name: str

    def current(self, source: Source) -> Array:
        return scalar(self.dtype, source.let(c_type(self.dtype), self.name))


@dataclass(frozen=True, eq=False)
class ArrayVariable:
    """A dense array at the start of a buffer."""

    buffer: Buffer
    #: A size that differs between the paths is the name of a C variable.
    dims: tuple[Dim | str, ...]

    @property
    def varies(self) -> bool:
        return any(isinstance(dim, str) for dim in self.dims)

    def current(self, source: Source) -> Array:
        dims = [source.let_size(dim) if isinstance(dim, str) else dim for dim in self.dims]
        return View.of(self.buffer, dims)

    def holds(self, array: Array) -> bool:
        return isinstance(array, View) and array.buffer is self.buffer and array.is_whole


Variable = ScalarVariable | ArrayVariable


def new_variable(
    memory: Memory, dtype: DType, dims: Sequence[Dim | None], buffer: Buffer | None = None
) -> Variable:
    """A dim of None varies. The `buffer`, if it can, serves in place of a new one."""
    source = memory.source
    if not dims:
        return ScalarVariable(dtype, source.declare(c_type(dtype), "{0}"))
    fixed = [dim for dim in dims if dim is not None]
    size = prod(fixed) if len(fixed) == len(dims) else None
    if buffer is None or (size is None and buffer.storage is not Storage.HEAP):
        buffer = memory.buffer_for(dtype, size)
    sizes = (source.declare("int64_t", "0") if dim is None else dim for dim in dims)
    return ArrayVariable(buffer, tuple(sizes))


def assign(
    memory: Memory, variables: Sequence[Variable], arrays: Sequence[Array], is_last: bool = False
) -> None:
    """Sets all the variables at once. If this `is_last`, nothing after it can fail."""
    source = memory.source
    memory.pin(arrays)
    moves: list[tuple[ArrayVariable, Array]] = []
    for variable, array in zip(variables, arrays, strict=True):
        if isinstance(variable, ScalarVariable):
            source.emit(f"{variable.name} = {Reader(source).read(array)};")
            continue
        for dim, size in zip(variable.dims, array.dims, strict=True):
            if isinstance(dim, str):
                source.emit(f"{dim} = {spell_dim(size)};")
            else:
                source.require_equal(dim, size)
        if not variable.holds(array):
            moves.append((variable, array))
    overwritten = {variable.buffer for variable, _ in moves}
    for at, (variable, array) in enumerate(moves):
        threatened = overwritten if variable.varies else overwritten - {variable.buffer}
        if array.buffers & threatened:
            moves[at] = (variable, memory.copy(array))
    held = {each.buffer for each in variables if isinstance(each, ArrayVariable)}
    for at, (variable, array) in enumerate(moves):
        needed = held.union(*(later.buffers for _, later in moves[at + 1 :]))
        if _can_swap(memory, variable, array) and array.buffers.isdisjoint(needed):
            memory.swap(variable.buffer, *array.buffers)
        else:
            # A buffer that the array reads has its memory, which any other may have swapped away.
            is_read = variable.buffer in array.buffers
            place = View.of if is_read else memory.reserve
            memory.refilled.add(variable.buffer)
            can_fail_later = not is_last or at + 1 < len(moves)
            memory.write(place(variable.buffer, array.dims), array, can_fail_later)


def _can_swap(memory: Memory, variable: ArrayVariable, array: Array) -> bool:
    if not isinstance(array, View) or not array.is_whole:
        return False
    are_on_heap = array.buffer.storage is variable.buffer.storage is Storage.HEAP
    return are_on_heap and memory.is_free_to_overwrite(array.buffer)
