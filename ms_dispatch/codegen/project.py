"""Assembles the header and the source of an exported model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.backend import Step
from ms_dispatch.codegen.interface import Interface, Port
from ms_dispatch.codegen.layers import Layer
from ms_dispatch.codegen.spelling import comment, indented
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.graph import Graph
from ms_dispatch.program.tasks import Label

_HEADER = """\
/* The model {name}, exported for the target {target}. It keeps nothing outside its arena, so any
 * number of threads may run it, each on an arena of its own. */
#ifndef {NAME}_H
#define {NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* All the RAM, inputs and outputs included. The caller owns it, and aligns it to 64 bytes. */
#define {NAME}_ARENA_BYTES {arena_bytes}

{macros}

/* Where an input is written before each run, in row-major order; NULL for a wrong index. */
void *{name}_input(void *arena, int index);

/* Where an output lies after a run. Outputs may share memory with inputs. */
const void *{name}_output(void *arena, int index);

/* Returns 0 on success. It may overwrite the inputs. */
int {name}_run(void *arena);

/* Zeroes the state of a model that has any; call it before the first run. */
void {name}_reset(void *arena);

#ifdef __cplusplus
}}
#endif

#endif
"""

_PREAMBLE = """\
/* The self-test defines this, to look at what each layer has written. */
#ifndef {NAME}_AFTER_LAYER
#define {NAME}_AFTER_LAYER(arena, layer) ((void)0)
#endif

#define AT(type, offset) ((type *)(void *)((unsigned char *)arena + (offset)))"""


@dataclass(frozen=True, slots=True)
class Project:
    """An exported model, printed but not yet put together."""

    graph: Graph
    steps: Sequence[Step]
    writer: CWriter
    interface: Interface
    layers: Sequence[Layer]
    arena_bytes: int

    def files(self) -> dict[str, str]:
        """Every .c and .h file of the model itself."""
        writer = self.writer
        files = {f"{writer.name}.h": self._header(), f"{writer.name}.c": self._source()}
        if writer.constants:
            files[f"{writer.name}_weights.h"] = "\n".join(writer.constants) + "\n"
        return files | writer.files

    def _header(self) -> str:
        name, macros = self.writer.name, []
        for role, ports in (("INPUT", self.interface.inputs), ("OUTPUT", self.interface.outputs)):
            macros += [f"#define {name.upper()}_{role}_COUNT {len(ports)}", ""]
            for index, port in enumerate(ports):
                macros += [*_macros(f"{name.upper()}_{role}_{index}", port), ""]
        return _HEADER.format(
            name=name,
            NAME=name.upper(),
            target=spelling.harmless(self.writer.target.name),
            arena_bytes=self.arena_bytes,
            macros="\n".join(macros).strip(),
        )

    def _source(self) -> str:
        writer, name = self.writer, self.writer.name
        parts = [
            f'#include "{name}.h"',
            "#include <math.h>\n#include <stddef.h>\n#include <string.h>",
        ]
        includes = [*writer.includes, *([f'"{name}_weights.h"'] if writer.constants else [])]
        parts += ["\n".join(f"#include {each}" for each in includes)]
        parts += [_PREAMBLE.format(NAME=name.upper()), *writer.declarations]
        parts += [
            writer.run_function.format(name=name, body="\n".join(self._layers())),
            self._locator(f"void *{name}_input", self.interface.inputs),
            self._locator(f"const void *{name}_output", self.interface.outputs),
            self._reset(),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _layers(self) -> list[str]:
        views: dict[int, list[str]] = defaultdict(list)
        for step in self.steps:
            if not step.tasks:
                text = f"{step.node.op} ({', '.join(step.node.names)}) moves no data."
                views[step.position] += comment(text)
        lines = ["(void)arena;"]
        for index, layer in enumerate(self.layers):
            lines += ["", *views.pop(index, ()), *self._layer(index, layer)]
        lines += [line for rest in views.values() for line in rest]
        named = {name for step in self.steps for name in step.node.names}
        named.update(name for layer in self.layers for name in layer.task.provenance.nodes)
        names = (node.name for node in self.graph.walk() if node.name)
        if folded := [name for name in names if name not in named]:
            lines += ["", *comment(f"Computed at export, or not needed: {', '.join(folded)}")]
        return indented([*lines, "return 0;"])

    def _layer(self, index: int, layer: Layer) -> list[str]:
        action = layer.task.action
        if isinstance(action, Label):
            return [f"{self.writer.labels[action]}:;"] if action in self.writer.labels else []
        # A copy that prepares an input does not make the node's result.
        result = next(layer.node.writes(), None) if layer.op != "Copy" else None
        spec = result and result.spec
        shape = f" -> {spec.dtype}{list(spec.shape)}" if spec else ""
        lines = comment(f"Layer {index}: {layer.title}{shape}")
        lines += ["{", *indented(layer.block.lines), "}"]
        if layer.task.outputs:
            lines.append(f"{self.writer.name.upper()}_AFTER_LAYER(arena, {index});")
        return lines

    def _locator(self, head: str, ports: Sequence[Port]) -> str:
        cases = [
            f"  if (index == {index}) return AT(void, {self.writer.offsets[port.tensor.buffer]});"
            for index, port in enumerate(ports)
        ]
        body = "\n".join(cases or ["  (void)arena;", "  (void)index;"])
        return f"{head}(void *arena, int index) {{\n{body}\n  return NULL;\n}}"

    def _reset(self) -> str:
        lines = []
        for port, _ in self.interface.states:
            buffer = port.tensor.buffer
            lines += comment(port.name)
            lines += [f"memset(AT(void, {self.writer.offsets[buffer]}), 0, {buffer.size});"]
        body = "\n".join(indented(lines or ["(void)arena;"]))
        return f"void {self.writer.name}_reset(void *arena) {{\n{body}\n}}"


def _macros(prefix: str, port: Port) -> list[str]:
    tensor = port.tensor
    values = {
        "TYPE": spelling.c_type(tensor.dtype),
        "RANK": tensor.ndim,
        "SHAPE": f"{{{', '.join(map(str, tensor.shape)) or 1}}}",
        "SIZE": tensor.size,
        "BYTES": tensor.size * tensor.dtype.itemsize,
    }
    if port.quantization is not None:
        scale, zero = port.quantization
        values |= {"SCALE": spelling.literal(np.float32(scale)), "ZERO_POINT": f"({zero})"}
    lines = [f"#define {prefix}_{suffix} {value}" for suffix, value in values.items()]
    return [*comment(f"{port.name}: {tensor.dtype}"), *lines]
