"""What `session.explain()` gives."""

from __future__ import annotations

from dataclasses import dataclass

from ms_dispatch import runtime
from ms_dispatch.ort.errors import InvalidArgument
from ms_dispatch.program import Provenance


@dataclass(frozen=True)
class Report:
    """The tasks of a plan, in order."""

    tasks: tuple[Provenance, ...]

    @classmethod
    def of(cls, function: runtime.Function) -> Report:
        if not function.programs:
            raise InvalidArgument("this model's plan depends on its inputs: give explain a feed")
        return cls(tuple(task.provenance for task in function.programs[-1].tasks))
