"""Why a part of a function is not compiled, and where that part is."""

from __future__ import annotations

import ast
import linecache
import os
from typing import NamedTuple

from ms_dispatch.text import printable


class Location(NamedTuple):
    """A line of the user's, and the expression or statement of the captured function behind it."""

    file: str
    line: int
    node: ast.AST | None = None
    #: Whether the line belongs to a function that `node` calls.
    is_in_callee: bool = False

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class PythonLine(NamedTuple):
    """A line that runs as Python, and why."""

    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        text = printable(linecache.getline(self.file, self.line).strip())
        head = printable(f"{self.file}:{self.line}: {self.reason}")
        return f"{head}\n    {text}" if text else head


class Refusal(Exception):
    """The code is valid, for all we know, but cannot be compiled."""

    def __init__(self, reason: str, location: Location) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, location

    @property
    def python_line(self) -> PythonLine:
        return PythonLine(self.location.file, self.location.line, self.reason)


class Raises(Exception):
    """The path that is being interpreted ends in a `raise`."""
