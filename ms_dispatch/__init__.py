"""A kernel dispatcher, and the inference runtime built on it.

Each name loads its package on first use, so that a model whose plan is cached starts at once.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from ms_dispatch import _providers, dispatch
from ms_dispatch.errors import DispatchError, Error

if _typing.TYPE_CHECKING:
    from ms_dispatch import codegen, fusion, ops, ort, runtime, storage
    from ms_dispatch.codegen import export_c
    from ms_dispatch.dispatch import (
        Kernel,
        Op,
        Place,
        Registry,
        lookup,
        op,
        register_target,
        set_default_places,
        use,
    )
    from ms_dispatch.dispatch.checking import check
    from ms_dispatch.dispatch.tuning import tune
    from ms_dispatch.dispatch.tuning_file import tuning
    from ms_dispatch.foreign import from_pointer
    from ms_dispatch.graph import Spec
    from ms_dispatch.ort import InferenceSession, compare, install
    from ms_dispatch.plan import conversions
    from ms_dispatch.plugins import get_include, load_plugin
    from ms_dispatch.storage import Packed, pack
    from ms_dispatch.tracing import capture

__version__ = "0.1.0"

dispatch.providers.installed = _providers

__all__ = [
    "DispatchError",
    "Error",
    "InferenceSession",
    "Kernel",
    "Op",
    "Packed",
    "Place",
    "Registry",
    "Spec",
    "capture",
    "check",
    "codegen",
    "compare",
    "conversions",
    "export_c",
    "from_pointer",
    "fusion",
    "get_include",
    "install",
    "load_plugin",
    "lookup",
    "op",
    "ops",
    "ort",
    "pack",
    "register_target",
    "runtime",
    "set_default_places",
    "storage",
    "tune",
    "tuning",
    "use",
]

_PACKAGES = ("codegen", "fusion", "ops", "ort", "runtime", "storage")
_HOMES = {
    "InferenceSession": "ort",
    "Kernel": "dispatch",
    "Op": "dispatch",
    "Packed": "storage",
    "Place": "dispatch",
    "Registry": "dispatch",
    "Spec": "graph",
    "capture": "tracing",
    "check": "dispatch.checking",
    "compare": "ort",
    "conversions": "plan",
    "export_c": "codegen",
    "from_pointer": "foreign",
    "get_include": "plugins",
    "install": "ort",
    "load_plugin": "plugins",
    "lookup": "dispatch",
    "op": "dispatch",
    "pack": "storage",
    "register_target": "dispatch",
    "set_default_places": "dispatch",
    "tune": "dispatch.tuning",
    "use": "dispatch",
    "tuning": "dispatch.tuning_file",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _PACKAGES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
