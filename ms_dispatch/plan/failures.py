"""Restates what goes wrong in an op's own code as an error about the node."""

from __future__ import annotations

import re

from ms_dispatch.errors import Error, ShapeError
from ms_dispatch.opdef.rules import NeedsValue


def _in_a_models_terms(error: Exception) -> str:
    """A node is passed as a call, so it is Python that finds an operand too many or too few."""
    if isinstance(error, TypeError):
        if found := re.search(r"unexpected keyword argument ('.*?')", str(error)):
            return f"the attribute {found[1]} is not supported"
        if found := re.search(r"required keyword-only arguments?: (.*)", str(error)):
            return f"it needs a value for {found[1]}"
        if found := re.search(r"required positional arguments?: (.*)", str(error)):
            return f"it needs an input for {found[1]}"
        if found := re.search(r"takes (.*) positional arguments? but (\d+)", str(error)):
            return f"it has {found[2]} inputs, but takes {found[1]}"
    return f"{type(error).__name__}: {error}"


class errors_naming:
    """Makes a failure inside a rule, reference or lowering one of our errors, about `subject`."""

    __slots__ = ("subject",)

    def __init__(self, subject: object) -> None:
        self.subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, NeedsValue):
            return
        if hasattr(error, "_names_subject"):
            return
        if isinstance(error, Error):
            error.args = (f"{self.subject}: {error}",)
            error._names_subject = True  # type: ignore[attr-defined]
            return
        named = ShapeError(f"{self.subject}: {_in_a_models_terms(error)}")
        named._names_subject = True  # type: ignore[attr-defined]
        raise named from error
