"""onnxruntime's Python API, on ms_dispatch."""

from __future__ import annotations

import typing as _typing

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
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from ms_dispatch.ort.loaded import NodeArg
from ms_dispatch.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ms_dispatch.ort.session import InferenceSession

if _typing.TYPE_CHECKING:
    from ms_dispatch.ort.binding import IOBinding
    from ms_dispatch.ort.comparison import compare
    from ms_dispatch.ort.installation import install
    from ms_dispatch.ort.memory import (
        OrtAllocatorType,
        OrtArenaCfg,
        OrtDevice,
        OrtMemoryInfo,
        OrtMemType,
        create_and_register_allocator,
    )
    from ms_dispatch.ort.metadata import ModelMetadata
    from ms_dispatch.ort.values import OrtValue, copy_tensors

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "compare",
    "copy_tensors",
    "create_and_register_allocator",
    "cuda_version",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "package_name",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "version",
]
__version__ = version = API_VERSION
package_name = "onnxruntime"
cuda_version = ""
__getattr__ = _lazy_exports(
    __name__,
    IOBinding="binding",
    compare="comparison",
    install="installation",
    ModelMetadata="metadata",
    OrtValue="values",
    copy_tensors="values",
    OrtAllocatorType="memory",
    OrtArenaCfg="memory",
    OrtDevice="memory",
    OrtMemType="memory",
    OrtMemoryInfo="memory",
    create_and_register_allocator="memory",
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
