"""What ONNX's standard says of an op, for checking what a kernel declares."""

from __future__ import annotations

import functools
from typing import Any


def operand_names(key: str, which: str) -> list[str]:
    """The names of the op's "inputs" or "outputs"; none for an op outside the standard."""
    return [operand.name for operand in getattr(_schema(key), which, ())]


def newest_version(key: str) -> int | None:
    """The opset in which the op last changed."""
    return getattr(_schema(key), "since_version", None)


@functools.cache
def _schema(key: str) -> Any:
    import onnx.defs

    domain, _, name = key.rpartition("::")
    return onnx.defs.get_schema(name, domain) if onnx.defs.has(name, domain) else None
