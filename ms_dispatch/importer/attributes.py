"""Checks a node's attributes against the annotations of its built-in op's reference."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence

from ms_dispatch.dispatch import OpEntry
from ms_dispatch.errors import ModelError
from ms_dispatch.graph import Node

#: For an annotation: what it is called, whether it is a list, and its elements' Python types.
_EXPECTED: dict[str, tuple[str, bool, tuple[type, ...]]] = {
    "int": ("an integer", False, (int,)),
    "float": ("a number", False, (int, float)),
    "str": ("a string", False, (str,)),
    "Ints": ("a list of integers", True, (int,)),
    "Sequence[int]": ("a list of integers", True, (int,)),
    "Sequence[float]": ("a list of numbers", True, (int, float)),
    "Sequence[str]": ("a list of strings", True, (str,)),
}


def check_attributes(node: Node, op: OpEntry | None) -> None:
    """Raises for a value of the wrong type, which NumPy might broadcast into a wrong answer."""
    if op is None or not op.builtin or not node.attributes:
        return
    annotations = op.reference.function.__annotations__
    for name, value in node.attributes.items():
        expected = _EXPECTED.get(str(annotations.get(name)).removesuffix(" | None"))
        if expected is None:
            continue
        description, is_list, types = expected
        has_items = isinstance(value, Sequence) and not isinstance(value, str)
        samples = value[:1] if has_items else (value,)
        if has_items != is_list or not all(isinstance(x, types) for x in samples):
            raise ModelError(
                f"{node}: attribute {name!r} must be {description}, not {reprlib.repr(value)}"
            )
