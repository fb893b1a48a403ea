"""What `explain()` gives for a session or a captured function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ms_dispatch import runtime
from ms_dispatch.program import Call, Deferred, Program, Provenance, Task, Tensor
from ms_dispatch.text import printable

_MAX_NODES_SHOWN, _LONGEST_NAME = 3, 32


@dataclass(frozen=True, slots=True)
class Report:
    """The tasks of a plan, in order. It prints as a table."""

    #: Each has `.kernel`, `.place`, `.op`, `.nodes`, `.reason` and `.source`.
    tasks: tuple[Provenance, ...]
    #: For a session: whether the plan came from the plan cache, and if not, why.
    cache: str = ""
    #: For a session: why `skip_padding` has no effect, if it was asked for and has none.
    padding: str = ""

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The nodes that run on their NumPy reference."""
        slow = (task for task in self.tasks if task.place and task.place.target == "reference")
        return tuple(dict.fromkeys(name for task in slow for name in task.nodes))

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("#", "op", "kernel", "place", "nodes", "reason")]
        for index, task in enumerate(self.tasks):
            nodes = abridged(task.nodes)
            reason = f"{task.reason} ({task.source})" if task.source else task.reason
            cells = (str(index), task.op, task.kernel, str(task.place), nodes, reason)
            rows.append(tuple(map(printable, cells)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.padding:
            lines.append(printable(self.padding))
        if self.cache:
            lines.append(printable(f"Plan cache: {self.cache}"))
        fallbacks = printable(", ".join(self.fallbacks))
        lines.append(f"Nodes that fell back to NumPy: {fallbacks or 'none'}")
        return "\n".join(lines)

    __repr__ = __str__


def report_of(function: runtime.Function, cache: str = "", padding: str = "") -> Report:
    return Report(tuple(explained(task) for _, task in latest_tasks(function)), cache, padding)


def explained(task: Task) -> Provenance:
    """Why a task exists, and the layouts of the weights that it reads."""
    keys = [operand.buffer.weight for operand in task.inputs if isinstance(operand, Tensor)]
    layouts = dict.fromkeys(key.stored_as for key in keys if key and key.stored_as)
    notes = (f"a weight is kept as {layout}" for layout in layouts)
    return task.provenance._replace(reason="; ".join((task.provenance.reason, *notes)))


def abridged(names: Sequence[str]) -> str:
    """Node names, short enough for a table's cell."""
    half = _LONGEST_NAME // 2 - 1
    shown = [
        name if len(name) <= _LONGEST_NAME else f"{name[:half]}..{name[-half:]}"
        for name in names[:_MAX_NODES_SHOWN]
    ]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + more


def latest_tasks(function: runtime.Function) -> Iterator[tuple[Program, Task]]:
    """The tasks of the Program that ran last, and of those that it went on to, in order."""
    # Deferred tasks may lead to one another more deeply than Python recurses.
    waiting = _own_tasks(function)
    while waiting:
        continuations, program, task = waiting.pop()
        yield program, task
        if isinstance(task.action, Deferred | Call):
            waiting += _own_tasks(continuations[task.action.continuation])


def _own_tasks(
    function: runtime.Function,
) -> list[tuple[Sequence[runtime.Function], Program, Task]]:
    """Those of the Program that ran last, from its end to its start."""
    return [
        (continuations, program, task)
        for (program, _), continuations in function.linked[:1]
        for task in program.tasks[::-1]
    ]
