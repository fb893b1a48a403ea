"""Shared libraries of kernels, read through the C ABI."""

from __future__ import annotations

import os
from typing import NamedTuple

from ms_dispatch.errors import RegistrationError
from ms_dispatch.native import _native


class PluginKernel(NamedTuple):
    """What a plugin's MsdKernel declares."""

    name: str
    #: The address of the MsdKernel, for a NativeCall.
    address: int
    op: str
    target: str
    precision: str
    layout: str
    priority: int
    #: The first and last op version that it implements; None for all.
    opsets: tuple[int, int | None] | None


def load_library(path: str | os.PathLike[str]) -> tuple[PluginKernel, ...]:
    """Opens a plugin for the life of the process and describes its kernels."""
    try:
        found = _native.plugin_kernels(os.fsencode(os.path.abspath(path)))
    except ValueError as error:
        raise RegistrationError(f"cannot load the plugin {os.fspath(path)}: {error}") from None
    return tuple(PluginKernel(*fields[:7], _opsets(*fields[7:])) for fields in found)


def _opsets(first: int, last: int) -> tuple[int, int | None] | None:
    if not first and not last:
        return None
    return first or 1, last or None
