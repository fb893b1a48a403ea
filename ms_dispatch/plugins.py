"""Kernels from C and C++ libraries."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ms_dispatch import native
from ms_dispatch.dispatch import Kernel, OpEntry, Place, find_op
from ms_dispatch.dispatch.declarations import Declarations, checked_opsets
from ms_dispatch.dispatch.registry import Removable
from ms_dispatch.errors import RegistrationError
from ms_dispatch.foreign.kernels import abi_lowering, lowered_kernel, takes_tensors
from ms_dispatch.native.plugins import PluginKernel
from ms_dispatch.opdef.kernels import NativeKernel
from ms_dispatch.program import KernelRef, Provider


class Plugin(Removable, Sequence[Kernel]):
    """The kernels of one library. Removing it removes them all; the library stays loaded."""

    def __init__(self, path: str, kernels: Sequence[Kernel]) -> None:
        self._path, self._kernels = path, tuple(kernels)

    def remove(self) -> None:
        for kernel in self._kernels:
            kernel.remove()

    def __getitem__(self, index: Any) -> Any:
        return self._kernels[index]

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<Plugin {self._path}: {', '.join(kernel.name for kernel in self._kernels)}>"


def get_include() -> str:
    """The folder to put on a plugin's include path, for `#include "ms_dispatch/kernel.h"`."""
    return os.path.join(native.csrc_folder(), "include")


def load_plugin(path: str | os.PathLike[str]) -> Plugin:
    """Registers the kernels of a shared library that exports `msd_plugin_kernels`.

    Each must be for an op with a shape rule: a built-in one, or one that `msd.op` has defined.
    If any is not, none is registered.
    """
    path = os.path.abspath(path)
    checked = [(entry, *_op_and_declarations(path, entry)) for entry in native.load_library(path)]
    kernels = [
        op.add(_as_function(path, entry, op, declared), declared, path).public
        for entry, op, declared in checked
    ]
    return Plugin(path, kernels)


def _op_and_declarations(path: str, entry: PluginKernel) -> tuple[OpEntry, Declarations]:
    subject = f"kernel {entry.name} of the plugin {path}"
    op = find_op(entry.op)
    if op is None or op.shape is None:
        raise RegistrationError(
            f"{subject} is for {entry.op}, which {'has no shape rule' if op else 'is unknown'}; "
            "define it first, with msd.op(name=, domain=, shape=)"
        )
    try:
        place = Place(entry.target, entry.precision, entry.layout)
        opsets = checked_opsets(entry.opsets)
    except RegistrationError as error:
        raise RegistrationError(f"{subject}: {error}") from None
    declared = Declarations(place, entry.name, entry.priority, opsets=opsets, native=True)
    if not takes_tensors(declared):
        raise RegistrationError(
            f"{subject} wants {place.layout}, but C kernels get strided tensors"
        )
    return op, declared


def _as_function(
    path: str, entry: PluginKernel, op: OpEntry, declared: Declarations
) -> NativeKernel:
    kernel = KernelRef(Provider.PLUGIN, entry.unique_name, library=path)
    takes_strides = declared.place.layout not in ("contiguous", "nhwc")
    lower = abi_lowering(op, declared, lambda ctx: kernel, takes_strides)
    return lowered_kernel(op, declared.place, entry.name, lower)
