"""Assembles the header and the source of an exported model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.backend import Step
from ms_dispatch.codegen.interface import Interface, Port
from ms_dispatch.codegen.layers import Layer
from ms_dispatch.codegen.rows.turns import BandTask, on_its_turn
from ms_dispatch.codegen.spelling import comment, indented
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.graph import Graph
from ms_dispatch.program.tasks import Label


@dataclass(frozen=True, slots=True)
class Project:
    """An exported model, printed but not yet put together."""

    graph: Graph
    steps: Sequence[Step]
    writer: CWriter
    interface: Interface
    layers: Sequence[Layer]
    arena_bytes: int
    #: The constant that each piece of state is reset to, unless that is zeros.
    starts: Mapping[str, str]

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
        target, text = spelling.harmless(self.writer.target.name), "\n".join(macros).strip()
        return self.writer.fill("model.h", target=target, arena_bytes=self.arena_bytes, macros=text)

    def _source(self) -> str:
        writer = self.writer
        includes = [*writer.includes, *([f'"{writer.name}_weights.h"'] if writer.constants else [])]
        run = writer.run_function.format(name=writer.name, body="\n".join(self._layers()))
        return writer.fill(
            "model.c",
            includes="\n".join(f"#include {each}" for each in includes),
            functions="\n\n".join([*writer.declarations, run]),
            inputs=self._locator(self.interface.inputs),
            outputs=self._locator(self.interface.outputs),
            reset=self._reset(),
        )

    def _layers(self) -> list[str]:
        views: dict[int, list[str]] = defaultdict(list)
        for step in self.steps:
            if not step.tasks:
                text = f"{step.node.op} ({', '.join(step.node.names)}) moves no data."
                views[step.position] += comment(text)
        lines = ["(void)arena;"]
        for index, layer in enumerate(self.layers):
            own = [*views.pop(index, ()), *self._layer(index, layer)]
            lines += [
                "",
                *(self._in_stage(index, band, own) if (band := layer.block.band) else own),
            ]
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
        if band := layer.block.band:
            hook = f"{self.writer.name.upper()}_AFTER_BAND(arena, {index}"
            return lines + on_its_turn(band, layer.block.lines, self.writer.offsets, hook)
        lines += ["{", *indented(layer.block.lines), "}"]
        return [*lines, self._after(index)] if layer.task.outputs else lines

    def _after(self, index: int) -> str:
        return f"{self.writer.name.upper()}_AFTER_LAYER(arena, {index});"

    def _in_stage(self, index: int, band: BandTask, own: list[str]) -> list[str]:
        """A layer's lines within the loop of its stage, which the first opens and the last ends."""
        turns, lines = band.stage.turns, indented(own)
        if band.turn is turns[0]:
            text = f"Layers {index} to {index + len(turns) - 1} take turns, a band of rows each."
            head = f"for (int32_t trip = 0; trip < {band.stage.trips}; trip++) {{"
            lines = [*(comment(text) if len(turns) > 1 else ()), head, *lines]
        if band.turn is turns[-1]:
            lines += ["}", *map(self._after, range(index + 1 - len(turns), index + 1))]
        return lines

    def _address(self, port: Port) -> str:
        return f"AT(void, {self.writer.offsets[port.tensor.buffer]})"

    def _locator(self, ports: Sequence[Port]) -> str:
        cases = [f"if (index == {at}) return {self._address(x)};" for at, x in enumerate(ports)]
        return "\n".join(indented(cases or ["(void)arena;", "(void)index;"]))

    def _reset(self) -> str:
        lines = []
        for x, _ in self.interface.states:
            address, size = self._address(x), x.tensor.buffer.size
            lines += comment(x.name)
            if x.name in self.starts:
                lines.append(f"memcpy({address}, {self.starts[x.name]}, {size});")
            else:
                lines.append(f"memset({address}, 0, {size});")
        return "\n".join(indented(lines or ["(void)arena;"]))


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
    if port.labels:
        is_text = isinstance(port.labels[0], str)
        items = [
            spelling.string(x) if isinstance(x, str) else spelling.literal(np.int64(x))
            for x in port.labels
        ]
        values["LABEL_TYPE"] = "const char *" if is_text else "int64_t"
        values["LABEL_COUNT"] = len(items)
        values["LABELS"] = " \\\n".join(["{", *spelling.wrapped(items), "}"])
    lines = [f"#define {prefix}_{suffix} {value}" for suffix, value in values.items()]
    return [*comment(f"{port.name}: {tensor.dtype}"), *lines]
