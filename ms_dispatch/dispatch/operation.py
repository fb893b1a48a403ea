"""An op: a function whose calls are dispatched among its kernels."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ms_dispatch.dispatch import declarations, ranking, reports
from ms_dispatch.dispatch._core import Dispatcher, enable_vectorcall
from ms_dispatch.dispatch.declarations import Declarations, PlacesOf
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.ranking import Slot, Verdict
from ms_dispatch.dispatch.registry import Handle, Registry, caller_source
from ms_dispatch.dispatch.routes import Router
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.signatures import Parameters
from ms_dispatch.dispatch.traits import Traits
from ms_dispatch.errors import RegistrationError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.tuning import Pin

Function = Callable[..., Any]
#: Turns a built-in op's lists and numbers into arrays: (arguments, keywords) to the same.
Normalize = Callable[[Sequence[Any], dict[str, Any]], tuple[Sequence[Any], dict[str, Any]]]

_REFERENCE_PRIORITY = -1_000_000
_LITERALS = (bool, int, float, list, tuple)


@enable_vectorcall
class Op(Router):
    """Made by `msd.op`. It behaves like the function that it wraps, which is its reference."""

    _handle: Handle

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
        functools.update_wrapper(self, function, updated=())
        self._function, self._normalize = function, normalize
        self.name, self.domain = name, domain
        #: "Relu" for ONNX's default domain, and else "domain::name".
        self.key = sys.intern(f"{domain}::{name}" if domain else name)
        #: The rule that gives the Specs of the results, if there is one.
        self.shape = shape
        self.builtin = builtin
        #: The inputs of another type than the data, which a precision says nothing about.
        self.operands = frozenset(operands)
        #: The keywords that a call is expected to use.
        self.keywords = _keywords_of(function, builtin)
        #: What `tune` decided, newest first.
        self.pins: tuple[Pin, ...] = ()
        #: Other dispatchers whose routes depend on this op's kernels.
        self.watchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self._listed: dict[None, tuple[Kernel, ...]] = {}
        self._registry = Registry(f"kernels of {self.key}", ("target", "precision", "layout"))
        self._registry.on_change = self.changed
        super().__init__(self, self._registry)
        place = Place("reference")
        declared = Declarations(place, "reference", _REFERENCE_PRIORITY, builtin=builtin)
        self.reference = self._add(function, declared, _source_of(function, builtin))

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Every kernel, the reference included, newest first."""
        load_plugins()
        listed = self._listed
        if not listed:
            listed[None] = tuple(handle.value for handle in self._registry.handles())
        return listed[None]

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self._function, positional_are_inputs=self.builtin)

    @overload
    def register(self, target: Function, /) -> Kernel: ...

    @overload
    def register(
        self, target: str | Place = ..., precision: Any = ..., layout: str = ..., **declared: Any
    ) -> Callable[[Function], Kernel]: ...

    def register(  # type: ignore[misc]
        self,
        target: str | Place | Function = "cpu",
        precision: Any = ANY,
        layout: str = ANY,
        *,
        name: str | None = None,
        priority: int = 0,
        inputs: PlacesOf = None,
        outputs: PlacesOf = None,
        opsets: tuple[int, int | None] | None = None,
        version: Any = None,
        when: Function | None = None,
        native: bool = False,
        builtin: bool | None = None,
        source: str | None = None,
    ) -> Callable[[Function], Kernel] | Kernel:
        """A decorator that makes a function or a class a Kernel of this op, at that place.

        The place must hold for every array argument but those that `inputs` declares, by name
        or position; `outputs` declares the results. `opsets=(first, last)` limits the versions
        of the op that it serves, and `when(*arguments, **attributes)` the calls. Of the kernels
        that fit, the first in the scope wins, then the highest `priority`, then the one with
        the fewest "any", then the newest. The last three parameters are for our own kernels.
        """
        declarations.checked_scalars(name, priority, version, when)
        if isinstance(target, Place) and (precision, layout) != (ANY, ANY):
            raise RegistrationError("give register() a Place, or a precision and layout; not both")
        place = (
            target
            if isinstance(target, Place)
            else Place("cpu" if callable(target) else target, precision, layout)
        )
        declared = Declarations(
            place,
            name,
            int(priority),
            declarations.checked_inputs(self, inputs),
            declarations.checked_outputs(self, outputs),
            declarations.checked_opsets(opsets),
            version,
            when,
            native,
            native if builtin is None else builtin,
        )
        add = functools.partial(self._add, declared=declared, source=source or caller_source())
        return add(target) if callable(target) else add

    def resolve(self, /, *arguments: Any, **keywords: Any) -> Kernel:
        """The Kernel that this call would run."""
        call, verdicts = self._judge(arguments, keywords)
        if not verdicts[0].accepted:
            raise reports.miss(call, current_places(), verdicts)
        return verdicts[0].kernel

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """Every kernel, where it was registered, and why it would win or lose this call."""
        call, verdicts = self._judge(arguments, keywords)
        return reports.explanation(call, current_places(), verdicts)

    def remove(self) -> None:
        """Frees the op's name. The object goes on working, but no model finds it."""
        if self.builtin:
            raise RegistrationError(f"the built-in op {self.key} cannot be removed")
        self._handle.remove()

    def changed(self) -> None:
        """Drops all that was derived from the kernels and pins."""
        self._listed = {}
        self._forget()
        if self.watchers:
            for watcher in list(self.watchers):
                watcher._forget()

    def has_literals(self, arguments: Sequence[Any]) -> bool:
        """Whether arguments of these kinds may need `converted`."""
        if self._normalize is None:
            return False
        return not all(x is None or hasattr(x, "shape") for x in arguments)

    def converted(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The arguments with lists and numbers as arrays, where this is a built-in op."""
        if self._normalize is None or not any(isinstance(x, _LITERALS) for x in arguments):
            return arguments
        viewed = [
            ranking.as_ndarray(x)
            if hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
            else x
            for x in arguments
        ]
        return self._normalize(viewed, {})[0]

    def normalized(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call as the rules see it: arrays by position, and attributes by keyword."""
        arguments, attributes = self.parameters.by_position(arguments, keywords)
        if self.builtin:
            attributes.pop("out", None)
        return tuple(self.converted(arguments)), attributes

    def apply_rule(self, specs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        """What the shape rule gives, as a tuple. It need not repeat the op's defaults."""
        assert self.shape is not None
        padding, named = self.parameters.defaults_needed_by(
            self._rule_parameters, len(specs), attributes
        )
        results = self.shape(*specs, *padding, **named, **attributes)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    @functools.cached_property
    def _rule_parameters(self) -> Parameters:
        assert self.shape is not None
        return Parameters(self.shape)

    def spell_argument(self, slot: Slot) -> str:
        names = self.parameters.positional
        if isinstance(slot, str) or slot < len(names):
            return f"argument {slot if isinstance(slot, str) else names[slot]}"
        return f"argument {slot}"

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self._function)
        if not self.builtin or "out" in signature.parameters:
            return signature
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        in_order = sorted([*signature.parameters.values(), out], key=lambda p: p.kind)
        return signature.replace(parameters=in_order)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __str__(self) -> str:
        return self.key

    def __repr__(self) -> str:
        return f"<Op {self.key}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name, as a function does."""
        from ms_dispatch.dispatch.catalog import need_op

        path = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in path.split("."):
            found = getattr(found, part, None)
        return path if found is self else (need_op, (self.key, self.builtin))

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def _add(self, function: Function, declared: Declarations, source: str) -> Kernel:
        if isinstance(function, Kernel):
            function = function.function
        if not callable(function):
            raise RegistrationError(f"a kernel is a function or a class, not {function!r}")
        kernel = Kernel(self, function, declared, source)
        kernel._handle = self._registry.add(tuple(declared.place), kernel, source=source)
        return kernel

    def _kernels(self, places: Sequence[Place], arrays: Mapping[Slot, Traits]) -> Sequence[Kernel]:
        return self.kernels

    def _pins(self) -> Sequence[Pin]:
        return self.pins

    def _judge(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[str, list[Verdict]]:
        arguments, attributes = self.normalized(arguments, keywords)
        verdicts = ranking.rank_kernels(self, self.kernels, current_places(), arguments, attributes)
        return reports.spell_call(self, arguments, attributes), verdicts


def _keywords_of(function: Function, builtin: bool) -> tuple[str, ...]:
    """The interned names of the parameters, keyword-only ones first."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return (*(["out"] if builtin else []), *reversed(names))


def _source_of(function: Function, builtin: bool) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if builtin and code else caller_source()
