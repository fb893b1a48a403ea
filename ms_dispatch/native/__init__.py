"""The compiled kernels: which ISA levels run here, where each kernel is, and plugins."""

from ms_dispatch.native.abi import call, param_bits, type_code, workspace_bytes
from ms_dispatch.native.plugins import PluginKernel, load_library
from ms_dispatch.native.tables import (
    csrc_folder,
    kernel_address,
    kernel_names,
    kernel_source,
    levels,
    sums_byte_products,
)

__all__ = [
    "PluginKernel",
    "call",
    "csrc_folder",
    "kernel_address",
    "kernel_names",
    "kernel_source",
    "levels",
    "load_library",
    "param_bits",
    "sums_byte_products",
    "type_code",
    "workspace_bytes",
]
