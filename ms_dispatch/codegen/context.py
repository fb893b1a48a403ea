"""What coders print with."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.rows.turns import BandTask
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Array
from ms_dispatch.program import Buffer, BufferKind, Task, Tensor


@dataclass(eq=False, slots=True)
class Block:
    """A task, and what its coder has printed and asked for."""

    task: Task
    #: What is printed in its place, where it takes turns with its neighbours.
    band: BandTask | None = None
    lines: list[str] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)
    flash_bytes: int = 0


class CodedTensor:
    """A tensor as a coder sees it. `strides` count elements."""

    __slots__ = ("_tensor", "dtype", "ndim", "shape", "size", "strides")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.dtype, self.ndim, self.size = tensor.dtype, tensor.ndim, int(tensor.size)
        self.shape, self.strides = tuple(map(int, tensor.shape)), tuple(map(int, tensor.strides))

    @property
    def value(self) -> Array | None:
        """The elements, where they are constant."""
        return self._tensor.value

    def __repr__(self) -> str:
        return f"<tensor {self.dtype}{list(self.shape)}>"


class Context:
    """One coder's view of the export. Its statements run in a block of their own."""

    def __init__(self, writer: CWriter, block: Block) -> None:
        self._writer, self._block = writer, block
        self.name, self.target, self.threads = writer.name, writer.target.name, writer.threads
        self._parameter_count = 0

    def emit(self, *lines: str) -> None:
        """Appends statements. `return 1;` makes the run fail."""
        self._block.lines += (line for text in lines for line in text.split("\n"))

    def include(self, header: str) -> None:
        """Includes a header, such as "<math.h>" or "vendor.h"."""
        self._writer.includes[header if header.startswith(("<", '"')) else f'"{header}"'] = None

    def include_source(self, path: str) -> None:
        """Copies a header from the target's sources into the export, and includes it."""
        if not path.endswith(".h"):
            raise ExportError(f"a header's name ends in .h, and {path!r} does not")
        self.include(self._writer.copy(path))

    def declare(self, text: str) -> None:
        """Adds text at file scope, once: a static function, say."""
        self._writer.declarations[text.strip()] = None

    def workspace(self, size: int) -> CodedTensor:
        """Scratch bytes in the arena, aligned to 64. Only `prepare` may ask for them."""
        if self._writer.is_laid_out:
            raise ExportError("workspace must be asked for in prepare, not in emit")
        if not isinstance(size, (int, np.integer)) or size < 0:
            raise ExportError(f"workspace is a number of bytes, not {size!r}")
        scratch = Tensor(
            Buffer(BufferKind.ARENA, int(size)), np.dtype(np.uint8), (int(size),), (1,)
        )
        self._block.scratch.append(scratch)
        return CodedTensor(scratch)

    def constant(self, content: ArrayLike) -> str:
        """The name of a const array with these elements, flattened. Equal ones are shared."""
        array, names = np.ascontiguousarray(content), self._writer.constant_names
        if not spelling.has_c_type(array.dtype):
            raise ExportError(f"C has no type for a constant of {array.dtype}")
        key = (array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in names:
            names[key] = f"constant_{len(names)}"
            alignment = self._writer.target.alignment
            self._writer.constants += spelling.array_definition(names[key], array, alignment)
            self._block.flash_bytes += array.nbytes
        return names[key]

    def parameters(self, struct: str, fields: spelling.Fields) -> str:
        """The name of a const struct with these initial values.

        A value is a number, C text, a sequence for an array, or a mapping for a struct.
        """
        name = f"parameters_{self._parameter_count}" if self._parameter_count else "parameters"
        self._parameter_count += 1
        self.emit(f"static const {struct} {name} = {{", *spelling.initializer(fields), "};")
        return name

    def literal(self, value: float, dtype: DTypeLike = np.float32) -> str:
        """A number as a C constant that has exactly its value in that type."""
        return spelling.operand(np.array(value, dtype))

    def c_type(self, tensor: CodedTensor | Tensor) -> str:
        if not spelling.has_c_type(tensor.dtype):
            raise ExportError(f"C has no type for {tensor.dtype}")
        return spelling.c_type(tensor.dtype)

    def pointer(self, tensor: CodedTensor | Tensor | None) -> str:
        """A typed pointer to a tensor's first element, or NULL for None. Only `emit` may ask."""
        if tensor is None:
            return "NULL"
        if isinstance(tensor, CodedTensor):
            tensor = tensor._tensor
        move = self._block.band and self._block.band.moves.get(tensor)
        return f"({self._address(tensor)} + {move})" if move else self._address(tensor)

    def _address(self, tensor: Tensor) -> str:
        offset, constant = int(tensor.offset), tensor.buffer.constant
        if constant is not None:
            name = self.constant(constant.array.reshape(-1).view(tensor.dtype))
            return f"({name} + {offset})" if offset else name
        if not self._writer.is_laid_out:
            raise ExportError("tensors have addresses in emit, not in prepare")
        start = self._writer.offsets[tensor.buffer] + offset * tensor.dtype.itemsize
        return f"AT({self.c_type(tensor)}, {start})"
