"""What the swap's import hooks share."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

NAME = "onnxruntime"


def find_elsewhere(
    name: str, path: Sequence[str] | None, after: object = None
) -> ModuleSpec | None:
    """What the import system would find, or would go on to find once it had asked `after`."""
    start = sys.meta_path.index(after) + 1 if after else 0  # type: ignore[arg-type]
    for finder in sys.meta_path[start:]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None
