"""Layouts, packed arrays, and the registry that says how each input of an op is kept."""

from ms_dispatch.storage import builtin
from ms_dispatch.storage.configs import FormatInfo, StorageConfig, config, formats, register
from ms_dispatch.storage.layout import layouts, register_layout
from ms_dispatch.storage.packed import Packed, pack

builtin.register_all()

__all__ = [
    "FormatInfo",
    "Packed",
    "StorageConfig",
    "config",
    "formats",
    "layouts",
    "pack",
    "register",
    "register_layout",
]
