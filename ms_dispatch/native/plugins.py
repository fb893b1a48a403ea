"""Shared libraries of kernels, read through the C ABI."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from ms_dispatch.errors import RegistrationError
from ms_dispatch.native import _native


class PluginKernel(NamedTuple):
    """What a plugin's MsdKernel declares."""

    name: str
    address: int
    op: str
    target: str
    precision: str
    layout: str
    priority: int
    #: The first and last op version that it implements; None for all.
    opsets: tuple[int, int | None] | None
    #: What a KernelRef calls it: its name, and its position too where an earlier one has that name.
    unique_name: str


def load_library(path: str | os.PathLike[str]) -> tuple[PluginKernel, ...]:
    """Opens a plugin for the life of the process and describes its kernels."""
    return _load(os.path.abspath(path))


@functools.cache
def _load(path: str) -> tuple[PluginKernel, ...]:
    """The system, too, opens a path once, whatever becomes of its file."""
    try:
        found = _native.plugin_kernels(os.fsencode(path))
    except ValueError as error:
        raise RegistrationError(f"cannot load the plugin {path}: {error}") from None
    kernels: dict[str, PluginKernel] = {}
    for position, fields in enumerate(found):
        name = f"{fields[0]}#{position}" if fields[0] in kernels else fields[0]
        kernels[name] = PluginKernel(*fields[:7], _opsets(*fields[7:]), name)
    return tuple(kernels.values())


def _opsets(first: int, last: int) -> tuple[int, int | None] | None:
    if not first and not last:
        return None
    return first or 1, last or None
