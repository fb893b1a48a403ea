"""Layouts, packed arrays, and the registry that says how each input of an op is kept."""

from ms_dispatch.storage import builtin, changes, layout
from ms_dispatch.storage.configs import config, formats, register
from ms_dispatch.storage.layout import register_layout
from ms_dispatch.storage.packed import Packed, pack

builtin.register_all()
formats.on_change = layout.layouts.on_change = changes.note_change

__all__ = ["Packed", "config", "formats", "pack", "register", "register_layout"]
