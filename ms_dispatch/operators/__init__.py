"""The built-in ops. Each family is a module here, imported when one of its ops is first needed."""

from __future__ import annotations

import functools
import importlib
import os
import re

from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.operators.definition import DEFINED, Operator

_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "ms_dispatch")
#: A line such as `@operator("Relu", ...` or `relu = pointwise("Relu", ...`.
_DEFINITION = re.compile(rb'\n(?:@|\w+ = )?\w+\(\s*"([\w.:]+)"')
_lock = lock_held_across_forks()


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


def definitions() -> list[Operator]:
    """Every built-in op, sorted by name. This registers no kernel."""
    with _lock:
        for family in _families():
            importlib.import_module(f"{__name__}.{family}")
        return [DEFINED[key] for key in sorted(DEFINED)]


def load_all() -> list[Operator]:
    """Every built-in op, sorted by name, with its kernels registered."""
    return [operator for each in definitions() if (operator := load(each.key))]


@functools.cache
def _families() -> tuple[str, ...]:
    stems = (name.partition(".")[0] for name in os.listdir(__path__[0]))
    return tuple(sorted({stem for stem in stems if stem and not stem.startswith("_")}))


def _families_to_search(key: str) -> tuple[str, ...]:
    """Every family, starting with the one that seems to define the op."""
    if key.rpartition("::")[0] not in _DOMAINS:
        return ()
    likely = _homes().get(key)
    return (likely, *_families()) if likely else _families()


@functools.cache
def _homes() -> dict[str, str]:
    """The family whose source names each op at its top level. Reading is cheaper than importing."""
    homes: dict[str, str] = {}
    for family in _families():
        try:
            with open(os.path.join(__path__[0], f"{family}.py"), "rb") as file:
                homes |= {key.decode(): family for key in _DEFINITION.findall(file.read())}
        except OSError:
            continue
    return homes
