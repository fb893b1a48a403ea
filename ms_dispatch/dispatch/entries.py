"""All that is known of an op and of a kernel. Users hold an `Op` or a `Kernel` in front of each."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar, overload

import numpy as np

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.entry_points import is_loading, load_plugins
from ms_dispatch.dispatch.instances import Instances
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.operation import Op
from ms_dispatch.dispatch.pins import PinEntry, tuning_files
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.registry import (
    Handle,
    WatchedRegistry,
    caller_source,
    unrecorded,
    write_lock,
)
from ms_dispatch.dispatch.signatures import Arguments, Function, Keywords, Parameters, Slot
from ms_dispatch.dispatch.traits import host_view, is_foreign
from ms_dispatch.dispatch.wrappers import is_superseded
from ms_dispatch.errors import RegistrationError

_Value = TypeVar("_Value")
#: Turns a built-in op's lists and numbers into arrays: (arguments, keywords) to the same.
Normalize = Callable[[Sequence[Any], dict[str, Any]], tuple[Sequence[Any], dict[str, Any]]]

_REFERENCE_PLACE, _REFERENCE_PRIORITY = Place("reference"), -1_000_000
_LITERALS = (bool, int, float, list, tuple)
_serials = itertools.count()


class KernelEntry:
    """One implementation of an op, with what was declared about it."""

    #: Its registration, unless it serves one session only.
    handle: Handle | None = None

    def __init__(
        self, op: OpEntry, function: Function, declared: Declarations, source: str
    ) -> None:
        #: What was registered, and the "file:line" where that was done.
        self.given, self.source = function, source
        self.name: str = declared.name or getattr(function, "__name__", type(function).__name__)
        if not declared.builtin and _is_foreign_code(function):
            function, declared = providers.installed.foreign_kernel(op, function, declared)
        #: The function or class that runs: what was registered, or a kernel made of its code.
        self.function = function
        self.op, self.declared = op, declared
        self.place, self.priority = declared.place, declared.priority
        self.inputs, self.outputs = declared.inputs, declared.outputs
        self.opsets, self.version, self.when = declared.opsets, declared.version, declared.when
        self.cost = declared.cost
        self.native, self.builtin, self.level = declared.native, declared.builtin, declared.level
        #: Sorts the kernels of one position in the scope, best first.
        self.precedence = -self.priority, self.place.count(ANY), -next(_serials)
        self.public = Kernel(self)

    @cached_property
    def callable(self) -> Function:
        """The kernel as a function of arrays and attributes, even where it is a class."""
        if isinstance(self.function, type):
            return Instances(self.function, self.op.parameters)
        return self.function

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function)

    @cached_property
    def when_parameters(self) -> Parameters:
        assert self.when is not None
        return Parameters(self.when)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} of {self.op.key} at {self.place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return entry_of, (self.public,)


class Watcher(Protocol):
    def _forget(self) -> None:
        """Drops what was derived from an op's kernels."""


class _until_changed(Generic[_Value]):
    """A property that stays a plain attribute until its op changes, so guards run no Python."""

    def __init__(self, compute: Callable[[OpEntry], _Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, op: OpEntry, owner: type | None = None) -> _Value:
        if op is None:
            return self
        revision, value = op.revision, self._compute(op)
        with write_lock:
            # While plugins load, other threads must come this way, to wait for them.
            if revision == op.revision and not is_loading():
                vars(op)[self._compute.__name__] = value
        return value


class OpEntry:
    """An op's definition, its kernels and its pins."""

    #: Its registration under its name.
    handle: Handle
    #: What a pin compares of a call, where the attributes themselves will not do.
    settings: Callable[..., Hashable] | None = None

    def __init__(
        self,
        function: Function,
        name: str,
        domain: str,
        shape: Function | None,
        *,
        builtin: bool = False,
        operands: Sequence[int] = (),
        normalize: Normalize | None = None,
    ) -> None:
        self.function, self._normalize = function, normalize
        self.name, self.domain, self.builtin = name, domain, builtin
        #: "Relu" in the default domain, and else "domain::name".
        self.key = sys.intern(f"{domain}::{name}" if domain else name)
        #: The rule that gives the Specs of the results, if there is one.
        self.shape = shape
        #: The inputs of another type than the data, which a precision says nothing about.
        self.operands = frozenset(operands)
        #: The keywords that a call is expected to use.
        self.keywords = _keywords_of(function, builtin)
        #: What `pin` and `tune` decided.
        self.own_pins = WatchedRegistry(f"pins of {self.key}", ("kernel",), self.changed)
        #: Whoever besides `public` remembers something that depends on this op's kernels.
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        #: Each Kernel, under its place.
        self.registry = WatchedRegistry(f"kernels of {self.key}", Place._fields, self.changed)
        #: How often its kernels or pins have changed.
        self.revision = 0
        self.public = Op(self)
        declared = Declarations(_REFERENCE_PLACE, "reference", _REFERENCE_PRIORITY, builtin=builtin)
        source = definition_source(function) if builtin else caller_source()
        with unrecorded():
            self.reference = self.add(function, declared, source)

    @_until_changed
    def kernels(self) -> tuple[KernelEntry, ...]:
        """Every kernel, the reference included, newest first."""
        load_plugins()
        return tuple([handle.value._entry for handle in self.registry.handles()])

    @_until_changed
    def pins(self) -> tuple[PinEntry, ...]:
        """Its own pins, newest first, and then those of the open tuning files."""
        own = [handle.value for handle in self.own_pins.handles()]
        saved = [pin for file in tuning_files.handles() for pin in file.value.pins_for(self)]
        return (*own, *saved)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function, of_builtin_op=self.builtin)

    def add(self, function: Function, declared: Declarations, source: str) -> KernelEntry:
        """Registers a function or a class as a kernel."""
        if isinstance(function, Kernel):
            function = function._entry.given
        if not callable(function):
            raise RegistrationError(f"a kernel is a function or a class, not {function!r}")
        with write_lock:
            (kernel,) = self.add_all([(function, declared)], source)
            for older in self.registry.lookup(*kernel.place):
                if is_superseded(older._entry, kernel):
                    older.remove()
        return kernel

    def add_all(
        self, functions: Iterable[tuple[Function, Declarations]], source: str
    ) -> list[KernelEntry]:
        """Registers many kernels as one change; the last is the newest."""
        kernels = [KernelEntry(self, *each, source) for each in functions]
        self._register(kernels, source)
        return kernels

    def adopt(self, kernel: KernelEntry) -> None:
        """Registers a kernel that was made earlier, as the newest."""
        kernel.precedence = *kernel.precedence[:2], -next(_serials)
        self._register([kernel], kernel.source)

    def _register(self, kernels: Sequence[KernelEntry], source: str) -> None:
        items = [(tuple(kernel.place), kernel.public) for kernel in kernels]
        for kernel, handle in zip(kernels, self.registry.add_all(items, source), strict=True):
            kernel.handle = handle

    def changed(self) -> None:
        """Drops all that was derived from the kernels and pins."""
        with write_lock:
            self.revision += 1
            for name in ("kernels", "pins"):
                vars(self).pop(name, None)
        self.public._forget()
        if self.watchers:
            for watcher in list(self.watchers):
                watcher._forget()

    def has_literals(self, arguments: Arguments) -> bool:
        """Whether arguments of these kinds may need `converted`."""
        if self._normalize is None:
            return False
        return not all(x is None or hasattr(x, "shape") for x in arguments)

    def converted(self, arguments: Arguments) -> Sequence[Any]:
        """The arguments with lists and numbers as arrays, where this is a built-in op."""
        if self._normalize is None or not any(isinstance(x, _LITERALS) for x in arguments):
            return arguments
        viewed = [host_view(x) if is_foreign(x) else x for x in arguments]
        return self._normalize(viewed, {})[0]

    def normalized(
        self, arguments: Arguments, keywords: Keywords
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call as the rules see it: arrays by position, and attributes by keyword."""
        arguments, attributes = self.parameters.by_position(arguments, keywords)
        if self.builtin:
            attributes.pop("out", None)
        return tuple(self.converted(arguments)), attributes

    def apply_rule(self, specs: Arguments, attributes: Keywords) -> tuple[Any, ...]:
        """What the shape rule gives, as a tuple. It need not repeat the op's defaults."""
        assert self.shape is not None
        padding, named = self.parameters.defaults_needed_by(
            self._rule_parameters, len(specs), attributes
        )
        results = self.shape(*specs, *padding, **named, **attributes)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    @cached_property
    def _rule_parameters(self) -> Parameters:
        assert self.shape is not None
        return Parameters(self.shape)

    def spell_argument(self, slot: Slot) -> str:
        names = self.parameters.positional
        if isinstance(slot, str) or slot < len(names):
            return f"argument {slot if isinstance(slot, str) else names[slot]}"
        return f"argument {slot}"

    def __repr__(self) -> str:
        return f"<Op {self.key}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return entry_of, (self.public,)


@overload
def entry_of(public: Op) -> OpEntry: ...


@overload
def entry_of(public: Kernel) -> KernelEntry: ...


def entry_of(public: Op | Kernel) -> OpEntry | KernelEntry:
    """What stands behind an object that a user handed in."""
    return public._entry


def definition_source(function: Function) -> str:
    """The "file:line" where a function of ours is defined."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else caller_source()


def _is_foreign_code(function: object) -> bool:
    """Whether it is compiled code. numba wraps its ufuncs in a class of its own."""
    if isinstance(function, np.ufunc | providers.NativeCode):
        return True
    return type(function).__module__.startswith("numba.") and hasattr(function, "ufunc")


def _keywords_of(function: Function, builtin: bool) -> tuple[str, ...]:
    """The interned names of the parameters, keyword-only ones first."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return (*(["out"] if builtin else []), *reversed(names))
