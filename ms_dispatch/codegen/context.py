"""What coders print with."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.sources import Sources
from ms_dispatch.codegen.targets import HOST
from ms_dispatch.errors import ExportError
from ms_dispatch.program import Buffer, Home, Task, Tensor
from ms_dispatch.program.tasks import Label


class Printout:
    """The parts of the C files that all coders add to."""

    def __init__(self, name: str, target: str, threads: int) -> None:
        self.name, self.target, self.threads = name, target, threads
        self.sources = Sources(name)
        self.includes: dict[str, None] = {}
        self.declarations: dict[str, None] = {}
        self.constants: list[str] = []
        self.constant_names: dict[object, str] = {}
        #: The host's kernels that are called.
        self.kernels: dict[str, None] = {}
        #: Where each buffer starts in the arena; known once every coder is prepared.
        self.offsets: Mapping[Buffer, int] | None = None
        self.labels: dict[Label, str] = {}


@dataclass(eq=False, slots=True)
class Block:
    """A task, and what its coder has printed and asked for."""

    task: Task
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
    def value(self) -> np.ndarray[Any, Any] | None:
        """The elements, where they are constant."""
        return self._tensor.value

    def __repr__(self) -> str:
        return f"<tensor {self.dtype}{list(self.shape)}>"


class Context:
    """One coder's view of the export. Its statements run in a block of their own."""

    def __init__(self, printout: Printout, block: Block) -> None:
        self._printout, self._block = printout, block
        self.name, self.target, self.threads = printout.name, printout.target, printout.threads
        self._parameter_count = 0

    def emit(self, *lines: str) -> None:
        """Appends statements. `return 1;` makes the run fail."""
        self._block.lines += (line for text in lines for line in text.split("\n"))

    def include(self, header: str) -> None:
        """Includes a header, such as "<math.h>" or "vendor.h"."""
        self._printout.includes[header if header.startswith(("<", '"')) else f'"{header}"'] = None

    def declare(self, text: str) -> None:
        """Adds text at file scope, once: a static function, say."""
        self._printout.declarations[text.strip()] = None

    def workspace(self, size: int) -> CodedTensor:
        """Scratch bytes in the arena, aligned to 64. Only `prepare` may ask for them."""
        if self._printout.offsets is not None:
            raise ExportError("workspace must be asked for in prepare, not in emit")
        if not isinstance(size, (int, np.integer)) or size < 0:
            raise ExportError(f"workspace is a number of bytes, not {size!r}")
        scratch = Tensor(Buffer(Home.ARENA, int(size)), np.dtype(np.uint8), (int(size),), (1,))
        self._block.scratch.append(scratch)
        return CodedTensor(scratch)

    def constant(self, content: ArrayLike) -> str:
        """The name of a const array with these elements, flattened. Equal ones are shared."""
        array, names = np.ascontiguousarray(content), self._printout.constant_names
        if not spelling.has_c_type(array.dtype):
            raise ExportError(f"C has no type for a constant of {array.dtype}")
        key = (array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in names:
            names[key] = f"constant_{len(names)}"
            qualifier = " __attribute__((aligned(64)))" if self.target == HOST else ""
            self._printout.constants += spelling.array_definition(names[key], array, qualifier)
            self._block.flash_bytes += array.nbytes
        return names[key]

    def parameters(self, struct: str, fields: Mapping[str, Any]) -> str:
        """The name of a const struct with these initial values.

        A value is a number, C text, a sequence for an array, or a mapping for a struct.
        """
        name = f"parameters_{self._parameter_count}" if self._parameter_count else "parameters"
        self._parameter_count += 1
        self.emit(f"static const {struct} {name} = {{", *spelling.initializer(fields), "};")
        return name

    def literal(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        """A number as a C constant that has exactly its value in that type."""
        return spelling.operand(np.dtype(dtype).type(value))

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
        offset, constant = int(tensor.offset), tensor.buffer.constant
        if constant is not None:
            name = self.constant(constant.array.reshape(-1).view(tensor.dtype))
            return f"({name} + {offset})" if offset else name
        if self._printout.offsets is None:
            raise ExportError("tensors have addresses in emit, not in prepare")
        start = self._printout.offsets[tensor.buffer] + offset * tensor.dtype.itemsize
        return f"AT({self.c_type(tensor)}, {start})"


class TaskContext(Context):
    """What the built-in coders need besides: the task, our own C sources, and labels."""

    def __init__(self, printout: Printout, block: Block) -> None:
        super().__init__(printout, block)
        self.action: Any = block.task.action
        self.task = block.task
        self.inputs: tuple[Any, ...] = block.task.inputs
        self.outputs: tuple[Any, ...] = block.task.outputs

    def include_source(self, path: str) -> None:
        """Includes a copy of a header of csrc."""
        self.include(self._printout.sources.header(path))

    def label(self, label: Label) -> str:
        labels = self._printout.labels
        return labels.setdefault(label, f"{label.name or 'label'}_{len(labels)}")

    def kernel(self, name: str) -> str:
        """The C function that calls one of the host's kernels."""
        self._printout.kernels[name] = None
        return f"{self.name}_kernel_{name}"
