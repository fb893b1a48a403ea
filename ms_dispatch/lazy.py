"""Names that a package exports, but loads only when they are first asked for."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

#: When the package was imported. A module that is loaded later may be of a newer build.
IMPORTED_AT_NS = time.time_ns()


def lazy_exports(package: str, **homes: str) -> Callable[[str], Any]:
    """The `__getattr__` of a package, given the submodule that defines each name."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, value)
        return value

    return load
