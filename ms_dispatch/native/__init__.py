"""The compiled kernels: which ISA levels run here, where each kernel is, and plugins."""

from typing import TYPE_CHECKING

from ms_dispatch.lazy import lazy_exports
from ms_dispatch.native.abi import call, param_bits, type_code, workspace_bytes
from ms_dispatch.native.tables import (
    builtin_address,
    builtin_kernel,
    cpu_features,
    csrc_folder,
    has_extension,
    kernel_address,
    kernel_names,
    kernel_source,
    levels,
)

if TYPE_CHECKING:
    from ms_dispatch.native.plugins import load_library

__getattr__ = lazy_exports(__name__, load_library="plugins")

__all__ = [
    "builtin_address",
    "builtin_kernel",
    "call",
    "cpu_features",
    "csrc_folder",
    "has_extension",
    "kernel_address",
    "kernel_names",
    "kernel_source",
    "levels",
    "load_library",
    "param_bits",
    "type_code",
    "workspace_bytes",
]
