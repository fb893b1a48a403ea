"""How ops and kernels are pickled: as their functions would be.

`pickle` sends a name. cloudpickle and dill send what another process could not import, such as a
script's functions, by value; so such an op goes by value too, with its kernels.
"""

from __future__ import annotations

import os
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

from ms_dispatch.dispatch.catalog import find_op, need_op, ops, publish
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.places import Place
from ms_dispatch.dispatch.registry import Handle
from ms_dispatch.dispatch.signatures import Function
from ms_dispatch.errors import DispatchError, RegistrationError

_Entry = TypeVar("_Entry", OpEntry, KernelEntry)
#: The process in which an op or a kernel was made, and bytes that no other has.
Token = tuple[int, bytes]

_BY_VALUE_PICKLERS = {"cloudpickle", "dill"}

#: A token for each op and kernel that was pickled and still lives. Copies share the original's.
_tokens: weakref.WeakKeyDictionary[OpEntry | KernelEntry, Token] = weakref.WeakKeyDictionary()
_originals: weakref.WeakValueDictionary[Token, OpEntry | KernelEntry]
_originals = weakref.WeakValueDictionary()


def reduce_op(op: OpEntry, caller: FrameType | None) -> str | tuple[Any, ...]:
    """By value, by its path in its module, or by its own name. `caller` is what pickles it."""
    if _sends_by_value(caller) and not _is_importable(op):
        # The kernels follow as state, once the op exists, as they refer to it.
        kernels = [kernel.public for kernel in reversed(op.kernels) if kernel is not op.reference]
        has_name = op.handle in ops.handles(op.key)
        state = kernels, has_name, op.handle.value is not op.public
        definition = _token_of(op), op.function, op.name, op.domain, op.shape, op.reference.source
        return _copy_op, definition, state, None, None, _complete_op
    module = op.public.__module__
    if not op.builtin and (path := _path_of(op.public, module)):
        return path
    return _find_op, (op.key, op.builtin, module)


def reduce_kernel(kernel: KernelEntry, caller: FrameType | None) -> tuple[Any, ...]:
    """In this process it unpickles as itself; in another, as a copy, registered if its op is one.

    One that cannot travel, a lambda under `pickle` say, is an error only when it arrives elsewhere.
    """
    op, token = kernel.op, _token_of(kernel)
    if _sends_by_value(caller) and not kernel.builtin:
        if kernel is op.reference:
            return getattr, (op.public, "reference")
        module = getattr(kernel.function, "__module__", None)
        is_found = _is_importable(op) and _has_source(module) and _path_of(kernel.public, module)
        if _can_be_copied(kernel) and not is_found:
            return _copy_kernel, (token, op, kernel.given, kernel.declared, kernel.source)
        if not _is_importable(op):
            return _refuse_native, (token, repr(kernel))
    try:
        recipe = pickle.dumps(_recipe(kernel))
    except (pickle.PicklingError, AttributeError, TypeError):
        recipe = None
    return _revive, (token, repr(kernel), recipe)


def _can_be_copied(kernel: KernelEntry) -> bool:
    """Of native kernels, only a ufunc means anything to another process."""
    return not kernel.native or hasattr(kernel.given, "nin")


def _sends_by_value(caller: FrameType | None) -> bool:
    """`__reduce__` is not told which pickler asks, but those of this kind are written in Python."""
    modules = [str(caller.f_globals.get("__name__"))] if caller else []
    if caller and modules == ["pickle"]:
        modules = [cls.__module__ for cls in type(caller.f_locals.get("self")).__mro__]
    return any(_BY_VALUE_PICKLERS.intersection(module.split(".")) for module in modules)


def _is_importable(op: OpEntry) -> bool:
    module = op.public.__module__
    return op.builtin or (_has_source(module) and _path_of(op.public, module) is not None)


def _has_source(module: str | None) -> bool:
    """Whether another process can import the module, and is meant to."""
    if module is None or module in ("__main__", "__mp_main__") or module not in sys.modules:
        return False
    cloudpickle = sys.modules.get("cloudpickle")
    by_value = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return not any(f"{module}.".startswith(f"{package}.") for package in by_value)


def _path_of(subject: Op | Kernel, module: str | None) -> str | None:
    """Its qualified name if that leads to it, and else any name that the module has for it."""
    home = sys.modules.get(module or "")
    path = getattr(subject, "__qualname__", "")
    found: object = home
    for part in path.split("."):
        found = getattr(found, part, None)
    if found is subject:
        return path
    # A script's other names may exist only in this run of it.
    names = vars(home).copy() if home and _has_source(module) else {}
    return next((name for name, value in names.items() if value is subject), None)


def _token_of(entry: OpEntry | KernelEntry) -> Token:
    """A forked child's ops and kernels are its own, so it gives them new tokens."""
    token = _tokens.get(entry)
    if token is None or (token[0] != os.getpid() and token in _originals):
        token = _tokens[entry] = os.getpid(), os.urandom(16)
        _originals[token] = entry
    return token


def _original(token: Token, kind: type[_Entry]) -> _Entry | None:
    """A forked worker's own may be out of date, so it takes a copy like any other."""
    found = _originals.get(token) if token[0] == os.getpid() else None
    return found if isinstance(found, kind) else None


def _copy_op(
    token: Token, function: Function, name: str, domain: str, shape: Function | None, source: str
) -> Op:
    op = _original(token, OpEntry)
    if op is None:
        op = OpEntry(function, name, domain, shape)
        op.reference.source, _tokens[op] = source, token
    return op.public


def _complete_op(public: Op, state: tuple[Sequence[Kernel], bool, bool]) -> None:
    """Pickle calls this twice for an op that its own function refers to."""
    op, (kernels, has_name, is_local) = public._entry, state
    if hasattr(op, "handle"):
        return
    for kernel in kernels:
        op.adopt(kernel._entry)
    if has_name:
        publish(op, weakly=is_local)
    else:
        op.handle = Handle(None, (op.key,), public, op.reference.source)


def _copy_kernel(
    token: Token, op: OpEntry, function: Function, declared: Declarations, source: str
) -> Kernel:
    kernel = _original(token, KernelEntry)
    if kernel is None:
        kernel = KernelEntry(op, function, declared, source)
        _tokens[kernel] = token
    return kernel.public


def _refuse_native(token: Token, description: str) -> Kernel:
    kernel = _original(token, KernelEntry)
    if kernel is None:
        raise RegistrationError(
            f"{description} is native code, and cannot be sent to another process: "
            "define its op and load its plugin in a module that can be imported there"
        )
    return kernel.public


def _recipe(kernel: KernelEntry) -> tuple[Callable[..., KernelEntry], tuple[Any, ...]]:
    """How another process comes by the kernel."""
    if kernel.builtin or not _can_be_copied(kernel) or kernel is kernel.op.reference:
        return _find_kernel, (kernel.op, kernel.name, kernel.place)
    module = getattr(kernel.function, "__module__", "")
    if path := _path_of(kernel.public, module):
        return _import_kernel, (module, path)
    return KernelEntry, (kernel.op, kernel.given, kernel.declared, kernel.source)


def _revive(token: Token, description: str, recipe: bytes | None) -> Kernel:
    if isinstance(kernel := _originals.get(token), KernelEntry):
        return kernel.public
    if recipe is None:
        raise RegistrationError(
            f"{description} cannot be sent to another process: "
            "define it, its op and its when= at the top level of a module"
        )
    make, arguments = pickle.loads(recipe)
    made: KernelEntry = make(*arguments)
    return made.public


def _find_op(key: str, builtin: bool, module: str) -> Op:
    # Dask turns to cloudpickle when it sees `__main__` in a pickle, as it does in `module`.
    if not builtin and find_op(key) is None:
        raise DispatchError(
            f"the op {key} of {module} is not defined in this process: "
            "define it at the top level of a module, or send it with cloudpickle"
        )
    return need_op(key, builtin).public


def _import_kernel(module: str, path: str) -> KernelEntry:
    kernel: Kernel = pkgutil.resolve_name(f"{module}:{path}")
    return kernel._entry


def _find_kernel(op: OpEntry, name: str, place: Place) -> KernelEntry:
    for kernel in op.kernels:
        if (kernel.name, kernel.place) == (name, place):
            return kernel
    raise RegistrationError(f"kernel {name} of {op.key} at {place} is not registered here")
