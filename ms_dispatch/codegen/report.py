"""What an exported model needs of a device."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ms_dispatch.text import printable

_WIDEST_NAME = 40


@dataclass(frozen=True, slots=True)
class LayerFigures:
    """One task of the exported program."""

    op: str
    #: The model's names for the nodes that it computes.
    nodes: tuple[str, ...]
    coder: str
    #: The bytes of the arena that are live while it runs, scratch included.
    ram_bytes: int
    #: The bytes of the constants that it is the first to use.
    flash_bytes: int
    macs: int
    #: Whether the model quantises it, and it computes or keeps its weights in float all the same.
    fell_back: bool = False


@dataclass(frozen=True, slots=True)
class Report:
    """What `export_c` wrote. It prints as a table."""

    name: str
    target: str
    #: The size of the arena.
    ram_bytes: int
    layers: tuple[LayerFigures, ...]
    files: tuple[Path, ...] = ()

    @property
    def flash_bytes(self) -> int:
        """The weights and tables; code comes on top."""
        return sum(layer.flash_bytes for layer in self.layers)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    def __str__(self) -> str:
        rows = [("layer", "op", "node", "RAM bytes", "flash bytes", "MACs")]
        for index, layer in enumerate(self.layers):
            op = printable(layer.op)
            rows.append((str(index), op, _shortened(layer.nodes), *_figures(layer)))
        rows.append(("total", "", "", *_figures(self)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if at < 3 else cell.rjust(width)
                for at, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        lines += [
            printable(f"Layer {index} fell back to float: {layer.op} ({', '.join(layer.nodes)})")
            for index, layer in enumerate(self.layers)
            if layer.fell_back
        ]
        return "\n".join([f"{self.name} for {self.target}", *lines])


def _figures(part: LayerFigures | Report) -> tuple[str, str, str]:
    return f"{part.ram_bytes:,}", f"{part.flash_bytes:,}", f"{part.macs:,}"


def _shortened(nodes: tuple[str, ...]) -> str:
    name = ascii(nodes[-1])[1:-1] if nodes else ""
    return name if len(name) <= _WIDEST_NAME else f"...{name[3 - _WIDEST_NAME :]}"
