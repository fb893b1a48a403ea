"""`onnxruntime.capi`, from which libraries take exception classes and much else."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from ms_dispatch.ort import errors
from ms_dispatch.ort.installation.finders import NAME

_PACKAGE = f"{NAME}.capi"
EXTENSION = f"{_PACKAGE}.onnxruntime_pybind11_state"
#: The tools take their weight packers and op schemas from the extension. These run no session.
_BORROWED_PREFIXES = ("quantize_", "pack_", "get_all_op", "schemadef", "opkernel")

#: The stand-ins, by their names in `sys.modules`.
modules: dict[str, ModuleType] = {}


def stand_in(ort: ModuleType, real_folder: Path | None, extension: ModuleType | None) -> None:
    """Makes the modules. `extension` is onnxruntime's, if that has been imported."""
    path = [str(real_folder / "capi")] if real_folder else []
    real_extension = functools.cache(lambda: extension or _load_extension(path))

    def attribute(module_name: str, name: str) -> object:
        if name in ort.__all__:
            return getattr(ort, name)
        if path and name.startswith(_BORROWED_PREFIXES):
            return getattr(real_extension(), name)
        raise AttributeError(f"module {module_name!r} has no attribute {name!r} on ms_dispatch")

    capi = vars(ort)["capi"] = _module(_PACKAGE)
    capi.__path__ = capi.__spec__.submodule_search_locations = path  # type: ignore[union-attr]
    # It gets no `__file__`: one in the real folder is how programs tell that the real engine runs.
    exceptions = {
        name: value
        for name, value in vars(errors).items()
        if isinstance(value, type) and issubclass(value, Exception)
    }
    contents: dict[str, dict[str, object]] = {
        "onnxruntime_pybind11_state": {**exceptions},
        "_pybind_state": {**exceptions},
        "onnxruntime_inference_collection": {"Session": ort.InferenceSession},
    }
    for name, own in contents.items():
        module = vars(capi)[name] = _module(f"{_PACKAGE}.{name}")
        names = [*own, *ort.__all__]
        late: Callable[[str], object] = functools.partial(attribute, module.__name__)
        vars(module).update(own, __all__=names, __dir__=names.copy, __getattr__=late)
    capi.onnxruntime_inference_collection.C = capi._pybind_state


def _module(name: str) -> ModuleType:
    module = modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
    return module


def _load_extension(path: list[str]) -> ModuleType:
    spec = PathFinder.find_spec(EXTENSION, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"onnxruntime's extension module is missing from {path[0]!r}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    finally:
        # Loading an extension may enter it in sys.modules.
        sys.modules[EXTENSION] = modules[EXTENSION]
    return extension
