"""Tables, JSON and progress bars. Names from a model are only ever shown as text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from ms_dispatch.text import printable

Item = TypeVar("Item")
Row = Mapping[str, Any]

#: A pipe or a file has no width to fit.
_UNBOUNDED_WIDTH = 10_000
_LONGEST_UNWRAPPED = 24


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(rows: Sequence[Row]) -> None:
    """The first row's keys are the columns. Only those with long cells are wrapped."""
    if not rows:
        return
    columns = []
    for key in rows[0]:
        values = [row[key] for row in rows]
        is_number = any(isinstance(value, float) or type(value) is int for value in values)
        column = Column(key.replace("_", " "), justify="right" if is_number else "left")
        column.no_wrap = max(len(_spell(value)) for value in values) <= _LONGEST_UNWRAPPED
        column.overflow = "fold"
        columns.append(column)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(_spell(row[key]))) for key in rows[0]))
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(table)
        return
    console.width = _UNBOUNDED_WIDTH
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    """Shows a bar on stderr, where that is a terminal. It is drawn only between items."""
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return track(items, description, console=console, transient=True, auto_refresh=False)


def _spell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, list) and value and isinstance(value[0], str):
        return ", ".join(value)
    return "" if value is None else str(value)
