"""What `explain()` gives for a captured function."""

from __future__ import annotations

from dataclasses import dataclass

from ms_dispatch.plan.report import Report
from ms_dispatch.tracing.refusals import PythonLine


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The compiled tasks in order, and then the lines that run as Python."""

    #: Each has `.file`, `.line` and `.reason`.
    python_lines: tuple[PythonLine, ...] = ()

    def __str__(self) -> str:
        table = [Report.__str__(self)] if self.tasks else []
        heading = "Lines that run as Python:" + ("" if self.python_lines else " none")
        return "\n".join([*table, heading, *map(str, self.python_lines)])

    __repr__ = __str__
