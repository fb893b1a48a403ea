"""What coders print with."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.registry import HOST
from ms_dispatch.codegen.sources import Sources
from ms_dispatch.errors import ExportError
from ms_dispatch.program import Buffer, Home, Tensor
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

    def label(self, label: Label) -> str:
        return self.labels.setdefault(label, f"{label.name or 'label'}_{len(self.labels)}")


class Context:
    """One coder's view of the export. Its statements run in a block of their own."""

    def __init__(self, printout: Printout) -> None:
        self.printout = printout
        self.name, self.target, self.threads = printout.name, printout.target, printout.threads
        self.lines: list[str] = []
        self.scratch: list[Tensor] = []
        self.flash_bytes = 0
        self._parameter_count = 0

    def emit(self, *lines: str) -> None:
        """Appends statements. `return 1;` makes the run fail."""
        self.lines += (line for text in lines for line in text.split("\n"))

    def include(self, header: str) -> None:
        """Includes a header, such as "<math.h>" or "vendor.h"."""
        self.printout.includes[header if header.startswith(("<", '"')) else f'"{header}"'] = None

    def declare(self, text: str) -> None:
        """Adds text at file scope, once: a static function, say."""
        self.printout.declarations[text.strip()] = None

    def workspace(self, size: int) -> Tensor:
        """Scratch bytes in the arena, aligned to 64. Only `prepare` may ask for them."""
        if self.printout.offsets is not None:
            raise ExportError("workspace must be asked for in prepare, not in emit")
        buffer = Buffer(Home.ARENA, int(size))
        self.scratch.append(Tensor(buffer, np.dtype(np.uint8), (int(size),), (1,)))
        return self.scratch[-1]

    def constant(self, content: ArrayLike) -> str:
        """The name of a const array with these elements, flattened. Equal ones are shared."""
        array, names = np.ascontiguousarray(content), self.printout.constant_names
        if not spelling.has_c_type(array.dtype):
            raise ExportError(f"C has no type for a constant of {array.dtype}")
        key = (array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in names:
            names[key] = f"constant_{len(names)}"
            qualifier = " __attribute__((aligned(64)))" if self.target == HOST else ""
            self.printout.constants += spelling.array_definition(names[key], array, qualifier)
            self.flash_bytes += array.nbytes
        return names[key]

    def parameters(self, struct: str, fields: Mapping[str, Any]) -> str:
        """The name of a const struct with these initial values: numbers, C text or mappings."""
        name = f"parameters_{self._parameter_count}" if self._parameter_count else "parameters"
        self._parameter_count += 1
        self.emit(f"static const {struct} {name} = {{", *spelling.initializer(fields), "};")
        return name

    def literal(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        """A number as a C constant that has exactly its value in that type."""
        return spelling.literal(np.dtype(dtype).type(value))

    def c_type(self, tensor: Tensor) -> str:
        if not spelling.has_c_type(tensor.dtype):
            raise ExportError(f"C has no type for {tensor.dtype}")
        return spelling.c_type(tensor.dtype)

    def pointer(self, tensor: Tensor | None) -> str:
        """A typed pointer to a tensor's first element, or NULL for None. Only `emit` may ask."""
        if tensor is None:
            return "NULL"
        offset, constant = int(tensor.offset), tensor.buffer.constant
        if constant is not None:
            name = self.constant(constant.array.reshape(-1).view(tensor.dtype))
            return f"({name} + {offset})" if offset else name
        if self.printout.offsets is None:
            raise ExportError("tensors have addresses in emit, not in prepare")
        start = self.printout.offsets[tensor.buffer] + offset * tensor.dtype.itemsize
        return f"AT({self.c_type(tensor)}, {start})"
