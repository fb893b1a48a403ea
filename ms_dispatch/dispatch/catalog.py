"""Defines ops, and finds them by name."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch._core import make_lookup
from ms_dispatch.dispatch.entries import Normalize, OpEntry
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.pins import tuning_files
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.registry import WatchedRegistry, sees_as_shipped, write_lock
from ms_dispatch.dispatch.signatures import Function
from ms_dispatch.dispatch.traits import targets
from ms_dispatch.errors import DispatchError, RegistrationError

#: Under each key: a user's Op, a built-in one, or the first in front of the second.
ops = WatchedRegistry("ops", ("op",))


@overload
def op(
    function: Function,
    /,
    *,
    name: str | None = ...,
    domain: str | None = ...,
    shape: Function | None = ...,
) -> Op: ...


@overload
def op(
    *, name: str | None = ..., domain: str | None = ..., shape: Function | None = ...
) -> Callable[[Function], Op]: ...


def op(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    domain: str | None = None,
    shape: Function | None = None,
) -> Op | Callable[[Function], Op]:
    """Makes a function an op: its body is the reference, and kernels can be registered for it.

    The op serves a model's nodes of its `domain` (by default the function's top-level package)
    and `name`. `shape(*specs, **attributes)` gives a Spec for each result. Defining an op again
    replaces it.
    """
    if function is None:
        return functools.partial(op, name=name, domain=domain, shape=shape)
    if not callable(function):
        raise RegistrationError(f"msd.op takes a function, not {function!r}; name it with name=")
    if shape is not None and not callable(shape):
        raise RegistrationError(f"shape= must be a function of Specs, not {shape!r}")
    defined = OpEntry(function, *_names(function, name, domain), shape)
    # Nothing but its owner can mean a local function that was given no name, so it may die.
    is_local = (
        name is None and domain is None and "<locals>" in getattr(function, "__qualname__", "")
    )
    publish(defined, weakly=is_local)
    return defined.public


def publish(defined: OpEntry, *, weakly: bool) -> None:
    """Gives a user's op its name, in place of any other user's op that had it."""
    with write_lock:
        ours = [each.handle for each in _defined(defined.key) if each.builtin]
        replaced = [handle for handle in ops.handles(defined.key) if handle not in ours]
        public = defined.public
        defined.handle = ops.add(defined.key, weakref.ref(public) if weakly else public)
        for handle in replaced:
            handle.remove()


def _names(function: Function, name: Any, domain: Any) -> tuple[str, str]:
    if name is None:
        name = getattr(function, "__name__", type(function).__name__)
    if isinstance(name, str) and domain is None and "::" in name:
        domain, _, name = name.rpartition("::")
    if domain is None:
        domain = (getattr(function, "__module__", None) or "__main__").partition(".")[0]
    if not isinstance(name, str) or not isinstance(domain, str) or not name or "::" in name:
        raise RegistrationError(f"cannot name an op {name!r} in the domain {domain!r}")
    return name, "" if domain == providers.installed.DEFAULT_DOMAIN else domain


def define_builtin(
    key: str,
    reference: Function,
    shape: Function | None,
    *,
    operands: Sequence[int] = (),
    normalize: Normalize | None = None,
) -> OpEntry:
    """Makes one of our own ops, whose calls take `out=`.

    A kernel's precision says nothing about the inputs at `operands`. `normalize` turns the
    lists and numbers of a call into arrays, before a kernel is chosen.
    """
    domain, _, name = key.rpartition("::")
    defined = OpEntry(
        reference, name, domain, shape, builtin=True, operands=operands, normalize=normalize
    )
    with write_lock:
        in_front = [each for each in _defined(key) if not each.builtin]
        (defined.handle,) = ops.add_all(
            [((defined.key,), defined.public)], defined.reference.source
        )
        for each in in_front:
            ops.renew(each.handle)
    return defined


def canonical_key(key: str) -> str:
    """An op's name, which says nothing of the default domain."""
    return key.removeprefix(f"{providers.installed.DEFAULT_DOMAIN}::").removeprefix("::")


def warn_if_misspelt(key: str) -> None:
    """For registries that take any op's name, where "relu" would silently serve no node."""
    builtin = providers.installed.op_keys()
    if "::" in key or key in builtin or _defined(key):
        return
    letters = key.replace("_", "").lower()
    if meant := [each for each in builtin if each.rpartition("::")[2].lower() == letters]:
        warnings.warn(f"no op is named {key!r}; did you mean {meant[0]!r}?", stacklevel=3)


def find_op(key: str, *, builtin: bool = False) -> OpEntry | None:
    """The op of that name, loaded if need be. With `builtin`, ours even where a user has one."""
    load_plugins()
    key, builtin = canonical_key(key), builtin or sees_as_shipped()

    def newest() -> OpEntry | None:
        return next((each for each in _defined(key) if each.builtin or not builtin), None)

    if found := newest():
        return found
    providers.installed.load_op(key)
    return newest()


def need_op(name: Op | str, builtin: bool = False) -> OpEntry:
    """As `find_op`, but a miss is an error that names the nearest ops."""
    if isinstance(name, Op):
        return name._entry
    if not isinstance(name, str):
        raise DispatchError(f"expected an op or its name, not {name!r}")
    if found := find_op(name, builtin=builtin):
        return found
    import difflib

    providers.installed.load_all_ops()
    keys = {each.key.lower(): each.key for each in all_ops()}
    nearest = ", ".join(keys[key] for key in difflib.get_close_matches(name.lower(), keys))
    hint = f"; did you mean {nearest}?" if nearest else ""
    raise DispatchError(f"no op is named {name!r}{hint}")


def all_ops() -> list[OpEntry]:
    """Every op that is loaded, newest first."""
    load_plugins()
    return [each for handle in ops.handles() if (each := _alive(handle.value))]


def _defined(key: str) -> list[OpEntry]:
    return [each for value in ops.lookup(key) if (each := _alive(value))]


def _alive(value: Op | weakref.ref[Op]) -> OpEntry | None:
    public = value if isinstance(value, Op) else value()
    return None if public is None else public._entry


def _lookup(
    op: Op | str, target: str | Place = "cpu", precision: Any = ANY, layout: str = ANY
) -> tuple[Kernel, ...]:
    if not isinstance(op, Op | str):
        raise DispatchError(f"expected an op or its name, not {op!r}")
    load_plugins()
    found = op._entry if isinstance(op, Op) else find_op(op)
    try:
        place = target if isinstance(target, Place) else Place(target, precision, layout)
    except RegistrationError:
        return ()
    return () if found is None else found.registry.lookup(*place)


def forget_routes() -> None:
    """Has every op work out its next calls afresh."""
    for handle in ops.handles():
        if each := _alive(handle.value):
            each.changed()


lookup = make_lookup(ops, Op, _lookup)
targets.on_change = tuning_files.on_change = forget_routes
