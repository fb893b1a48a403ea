"""Makes `import onnxruntime` give this package."""

from __future__ import annotations

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAME = "onnxruntime"


def install() -> None:
    """From here on, `import onnxruntime` gives ms_dispatch.ort, whether or not it is installed.

    Modules that have already imported the real one keep it, and a warning says so.
    """
    import ms_dispatch.ort as ort
    from ms_dispatch.ort import errors

    if sys.modules.get(_NAME) is ort:
        return
    if sys.modules.get(_NAME) is not None:
        warnings.warn(
            "onnxruntime was imported before ms_dispatch.install(): "
            "the modules that imported it go on using it",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]

    public = {name: getattr(ort, name) for name in ort.__all__}
    exceptions = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
    parts = {
        "onnxruntime_pybind11_state": public | exceptions,
        "_pybind_state": public | exceptions,
        "onnxruntime_inference_collection": public,
    }
    submodules = {name: _module(f"{_NAME}.capi.{name}", part) for name, part in parts.items()}
    vars(ort)["capi"] = _module(f"{_NAME}.capi", {"__path__": [], **submodules})
    sys.modules[_NAME] = ort


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None))
    return module
