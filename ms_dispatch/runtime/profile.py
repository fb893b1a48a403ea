"""Where the time of a run went."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ms_dispatch.files import replacing
from ms_dispatch.program import Task
from ms_dispatch.text import printable


class Span(NamedTuple):
    """One execution of a task. Times are nanoseconds on the monotonic clock."""

    task: Task
    stream: int
    begin: int
    end: int
    macs: int
    #: The size of its inputs and outputs.
    traffic: int


@dataclass(frozen=True, slots=True)
class TaskProfile:
    """All executions of one task."""

    kernel: str
    op: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    traffic: int

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return self.traffic / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """The time of each task, in the order in which they first ran. It prints as a table."""

    def __init__(self, spans: Iterable[Span], /) -> None:
        self._spans = sorted(spans, key=lambda span: span.begin)
        by_task: dict[Task, list[Span]] = {}
        for span in self._spans:
            by_task.setdefault(span.task, []).append(span)
        self.tasks = tuple(_summary(task, own) for task, own in by_task.items())

    @property
    def seconds(self) -> float:
        """The sum over all tasks."""
        return sum(task.seconds for task in self.tasks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace, with a track for each stream, that Perfetto and chrome://tracing open."""
        start = self._spans[0].begin if self._spans else 0
        with replacing(path) as file:
            file.write(json.dumps([trace_event(span, start) for span in self._spans]).encode())

    def __str__(self) -> str:
        total = self.seconds
        rows = [["op", "kernel", "calls", "us", "share", "GFLOP/s", "GB/s", "nodes"]]
        rows += [_row(task, total) for task in self.tasks]
        rows.append(["total", "", "", f"{total * 1e6:,.1f}", "", "", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = zip("<<>>>>><", widths, strict=True)
        template = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in cells)
        return "\n".join(template.format(*row).rstrip() for row in rows)

    __repr__ = __str__


def _summary(task: Task, spans: Sequence[Span]) -> TaskProfile:
    origin = task.provenance
    return TaskProfile(
        origin.kernel,
        origin.op,
        origin.nodes,
        calls=len(spans),
        seconds=sum(span.end - span.begin for span in spans) / 1e9,
        flops=2 * sum(span.macs for span in spans),
        traffic=sum(span.traffic for span in spans),
    )


def _row(task: TaskProfile, total: float) -> list[str]:
    more = f" and {len(task.nodes) - 1} more" if len(task.nodes) > 1 else ""
    return [
        printable(task.op),
        printable(task.kernel),
        str(task.calls),
        f"{task.seconds * 1e6:,.1f}",
        f"{task.seconds / total:.1%}" if total else "",
        f"{task.gflops_per_second:.1f}" if task.flops else "",
        f"{task.gigabytes_per_second:.1f}",
        printable("".join(task.nodes[:1])) + more,
    ]


def trace_event(span: Span, start: int) -> dict[str, Any]:
    """A span as an event of a Chrome trace whose time begins at `start`."""
    origin = span.task.provenance
    return {
        "name": ", ".join(filter(None, origin.nodes)) or origin.op,
        "cat": "Node",
        "ph": "X",
        "ts": (span.begin - start) / 1e3,
        "dur": (span.end - span.begin) / 1e3,
        "pid": os.getpid(),
        "tid": span.stream,
        "args": {"op_name": origin.op, "kernel": origin.kernel, "nodes": list(origin.nodes)},
    }
