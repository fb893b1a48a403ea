"""The steps by which each call finds what the function reads, and checks that it is as it was."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ms_dispatch.tracing._entry import Code
from ms_dispatch.tracing.objects import Source


class Guard(NamedTuple):
    """One step. `_guards.pxi` says what each code does with the other fields."""

    code: Code
    subject: int
    other: int
    operand: object
    numbers: Sequence[int]


class Guards:
    """The steps in order, and what the registers hold before the first."""

    ARGUMENTS, KEYWORDS = Source(0, "arguments"), Source(1, "keywords")

    def __init__(self) -> None:
        self.steps: list[Guard] = []
        self.registers: list[object] = [None, None]
        self._constants: dict[int, Source] = {}
        self._found: dict[Hashable, Source] = {}

    def constant(self, content: object) -> Source:
        if id(content) not in self._constants:
            self._constants[id(content)] = Source(len(self.registers), id(content))
            self.registers.append(content)
        return self._constants[id(content)]

    def find(self, code: Code, subject: Source, key: Hashable = None) -> Source:
        """Adds a step that looks something up."""
        if (code, subject, key) not in self._found:
            found = Source(len(self.registers), (subject.path, int(code), key))
            self._found[code, subject, key] = found
            self.registers.append(None)
            self.steps.append(Guard(code, subject.register, found.register, key, ()))
        return self._found[code, subject, key]

    def check(
        self,
        code: Code,
        subject: Source,
        operand: object = None,
        other: Source | None = None,
        numbers: Sequence[int] = (),
    ) -> None:
        """`numbers` is read only when the steps are finished, so a list may yet be changed."""
        is_constant = self._constants.get(id(self.registers[subject.register])) is subject
        if not (is_constant and code in (Code.IS, Code.TYPE, Code.EQUAL)):
            register = other.register if other else 0
            self.steps.append(Guard(code, subject.register, register, operand, numbers))
