"""The built-in ops. Each family is a module here, imported when one of its ops is first needed."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Iterator

from ms_dispatch.operators.definition import DEFINED, Operator

#: Searched before the other families, as nearly every model needs them.
_COMMON_FAMILIES = ("pointwise", "activations", "views", "movement", "cast")
_lock = threading.RLock()


def load(key: str) -> Operator | None:
    """The built-in op of that name, with its kernels registered, or None."""
    with _lock:
        if key not in DEFINED:
            for family in _families_to_search(key):
                importlib.import_module(f"{__name__}.{family}")
                if key in DEFINED:
                    break
            else:
                return None
        DEFINED[key].publish()
        return DEFINED[key]


def load_all() -> list[Operator]:
    """Every built-in op, sorted by name."""
    with _lock:
        for family in _families():
            importlib.import_module(f"{__name__}.{family}")
        return [operator for key in sorted(DEFINED) if (operator := load(key))]


def _families() -> list[str]:
    stems = (name.partition(".")[0] for name in os.listdir(__path__[0]))
    families = {stem for stem in stems if stem and not stem.startswith("_")}
    return sorted(families, key=lambda family: (family not in _COMMON_FAMILIES, family))


def _families_to_search(key: str) -> Iterator[str]:
    """Families that spell out the name come first: reading a file is cheaper than importing it."""
    if key.rpartition("::")[0] not in ("", "ai.onnx.ml", "ai.onnx.preview", "ms_dispatch"):
        return
    families = _families()
    yield from (family for family in families if f'("{key}"'.encode() in _source(family))
    yield from families


def _source(family: str) -> bytes:
    try:
        with open(os.path.join(__path__[0], f"{family}.py"), "rb") as file:
            return file.read().replace(b"(\n    ", b"(")
    except OSError:
        return b""
