"""What `explain()` gives for a session or a captured function."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ms_dispatch import runtime
from ms_dispatch.program import Deferred, Provenance
from ms_dispatch.program.tasks import Call

_MOST_NODES_SHOWN = 3


@dataclass(frozen=True)
class Report:
    """The tasks of a plan, in order. It prints as a table."""

    #: Each has `.kernel`, `.place`, `.op`, `.nodes`, `.reason` and `.source`.
    tasks: tuple[Provenance, ...]

    @classmethod
    def of(cls, function: runtime.Function) -> Report:
        """The Program that ran last, and those that its deferred tasks and calls went on to."""
        return cls(tuple(_provenances(function)))

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The nodes that run on their NumPy reference."""
        slow = (task for task in self.tasks if task.place.target == "reference")
        return tuple(dict.fromkeys(name for task in slow for name in task.nodes))

    def __str__(self) -> str:
        rows = [("#", "op", "kernel", "place", "nodes", "reason")]
        for index, task in enumerate(self.tasks):
            nodes = ", ".join(task.nodes[:_MOST_NODES_SHOWN])
            if len(task.nodes) > _MOST_NODES_SHOWN:
                nodes += f" and {len(task.nodes) - _MOST_NODES_SHOWN} more"
            reason = f"{task.reason} ({task.source})" if task.source else task.reason
            rows.append((str(index), task.op, task.kernel, str(task.place), nodes, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(f"Nodes that fell back to NumPy: {', '.join(self.fallbacks) or 'none'}")
        return "\n".join(lines)

    __repr__ = __str__


def _provenances(function: runtime.Function | None) -> Iterator[Provenance]:
    if function is None:
        return
    for program in function.programs[:1]:
        for task in program.tasks:
            yield task.provenance
            if isinstance(task.action, Deferred | Call):
                yield from _provenances(function.continuation(task.action))
