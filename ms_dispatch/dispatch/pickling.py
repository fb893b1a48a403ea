"""How ops and kernels are pickled."""

from __future__ import annotations

import os
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ms_dispatch.dispatch.catalog import need_op
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import Place
from ms_dispatch.errors import RegistrationError

#: For each kernel that was pickled and still lives, a token that no other process gives out.
_tokens: weakref.WeakKeyDictionary[KernelEntry, bytes] = weakref.WeakKeyDictionary()
_kernels: weakref.WeakValueDictionary[bytes, KernelEntry] = weakref.WeakValueDictionary()


def reduce_op(op: OpEntry) -> str | tuple[Any, ...]:
    """By its path in its module, as a function is, and else by the op's own name."""
    path = getattr(op.public, "__qualname__", "")
    found: Any = sys.modules.get(op.public.__module__)
    for part in path.split("."):
        found = getattr(found, part, None)
    return path if found is op.public else (_find_op, (op.key, op.builtin))


def reduce_kernel(kernel: KernelEntry) -> tuple[Any, ...]:
    """In this process it unpickles as itself; in another, as an unregistered copy.

    One that cannot travel, a lambda say, is an error only when it arrives elsewhere.
    """
    token = _tokens.setdefault(kernel, os.urandom(16))
    _kernels[token] = kernel
    try:
        recipe = pickle.dumps(_recipe(kernel))
    except (pickle.PicklingError, AttributeError, TypeError):
        recipe = None
    return _revive, (token, repr(kernel), recipe)


def _recipe(kernel: KernelEntry) -> tuple[Callable[..., KernelEntry], tuple[Any, ...]]:
    """How another process comes by the kernel."""
    if kernel.builtin or kernel.native or kernel is kernel.op.reference:
        return _find_kernel, (kernel.op, kernel.name, kernel.place)
    module = getattr(kernel.function, "__module__", "")
    name = getattr(kernel.function, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is kernel.public:
        return _import_kernel, (module, name)
    return KernelEntry, (kernel.op, kernel.function, kernel.declared, kernel.source)


def _revive(token: bytes, description: str, recipe: bytes | None) -> Kernel:
    if kernel := _kernels.get(token):
        return kernel.public
    if recipe is None:
        raise RegistrationError(
            f"{description} cannot be sent to another process: "
            "define it, its op and its when= at the top level of a module"
        )
    make, arguments = pickle.loads(recipe)
    made: KernelEntry = make(*arguments)
    return made.public


def _find_op(key: str, builtin: bool) -> Op:
    return need_op(key, builtin).public


def _import_kernel(module: str, name: str) -> KernelEntry:
    __import__(module)
    kernel: Kernel = getattr(sys.modules[module], name)
    return kernel._entry


def _find_kernel(op: OpEntry, name: str, place: Place) -> KernelEntry:
    for kernel in op.kernels:
        if (kernel.name, kernel.place) == (name, place):
            return kernel
    raise RegistrationError(f"kernel {name} of {op.key} at {place} is not registered here")
