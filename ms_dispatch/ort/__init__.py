"""onnxruntime's Python API, on ms_dispatch."""

from __future__ import annotations

import typing as _typing

from ms_dispatch.graph.seeds import set_seed
from ms_dispatch.importer import Metadata as ModelMetadata
from ms_dispatch.lazy import lazy_exports as _lazy_exports
from ms_dispatch.ort.environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ms_dispatch.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ms_dispatch.ort.session import InferenceSession, NodeArg
from ms_dispatch.ort.values import OrtValue

if _typing.TYPE_CHECKING:
    from ms_dispatch.ort.binding import IOBinding
    from ms_dispatch.ort.comparison import compare
    from ms_dispatch.ort.installation import install

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "compare",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__version__ = API_VERSION
__getattr__ = _lazy_exports(
    __name__, IOBinding="binding", compare="comparison", install="installation"
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
