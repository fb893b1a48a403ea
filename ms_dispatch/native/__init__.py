"""The compiled kernels: which ISA levels run here, where each kernel is, and plugins."""

from typing import TYPE_CHECKING

from ms_dispatch.lazy import lazy_exports

if TYPE_CHECKING:
    from ms_dispatch.native._native import ABI_VERSION, C_FUNCTION_KERNEL, UFUNC_KERNEL, ufunc_loop
    from ms_dispatch.native.abi import call, param_bits, type_code, workspace_bytes
    from ms_dispatch.native.plugins import load_library
    from ms_dispatch.native.tables import (
        builtin_address,
        builtin_kernel,
        cpu_features,
        csrc_folder,
        has_extension,
        has_separate_adders,
        is_permitted,
        kernel_address,
        kernel_names,
        kernel_source,
        levels,
    )

__all__ = [
    "ABI_VERSION",
    "C_FUNCTION_KERNEL",
    "UFUNC_KERNEL",
    "builtin_address",
    "builtin_kernel",
    "call",
    "cpu_features",
    "csrc_folder",
    "has_extension",
    "has_separate_adders",
    "is_permitted",
    "kernel_address",
    "kernel_names",
    "kernel_source",
    "levels",
    "load_library",
    "param_bits",
    "type_code",
    "ufunc_loop",
    "workspace_bytes",
]

__getattr__ = lazy_exports(
    __name__,
    ABI_VERSION="_native",
    C_FUNCTION_KERNEL="_native",
    UFUNC_KERNEL="_native",
    ufunc_loop="_native",
    call="abi",
    param_bits="abi",
    type_code="abi",
    workspace_bytes="abi",
    builtin_address="tables",
    builtin_kernel="tables",
    cpu_features="tables",
    csrc_folder="tables",
    has_extension="tables",
    has_separate_adders="tables",
    is_permitted="tables",
    kernel_address="tables",
    kernel_names="tables",
    kernel_source="tables",
    levels="tables",
    load_library="plugins",
)
