"""Works out, once for each kind of call, what the compiled dispatcher does with it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ms_dispatch.dispatch import matching, ranking, reports, shortcuts
from ms_dispatch.dispatch._core import Dispatcher, Index, Route, Shortcut, enable_vectorcall
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Slot
from ms_dispatch.dispatch.steps import Cheapest, Step, both, step_for
from ms_dispatch.dispatch.traits import Traits, describe
from ms_dispatch.dispatch.wrappers import calls_next_of

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
    from ms_dispatch.dispatch.pins import PinEntry


#: The `isbuiltin` of a dtype that is not NumPy's own, such as bfloat16.
_USER_DEFINED = 2


class Router(Dispatcher):
    """Dispatches among some of an op's kernels."""

    def __init__(self, op: OpEntry, *table: Index) -> None:
        super().__init__(op.keywords, *table)
        self._entry = op
        self._forget()

    def _kernels(
        self, places: Sequence[Place], arrays: Mapping[Slot, Traits]
    ) -> Sequence[KernelEntry]:
        raise NotImplementedError

    def _pins(self) -> Sequence[PinEntry]:
        return ()

    #: For the compiled dispatcher: what tells apart the arguments that it cannot read itself.
    _describe = staticmethod(describe)

    def _route(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Route:
        load_plugins()
        op = self._entry
        if len(op.parameters.by_position(arguments, keywords)[0]) != len(arguments):
            route, may_be_native = Route(self._by_position), op.builtin
        elif op.has_literals(arguments):
            steps = self._steps(places, arguments, keywords)
            route, may_be_native = Route(functools.partial(self._with_literals, steps)), True
            self._bind_with_numbers(route, places, arguments, keywords)
        else:
            steps = self._steps(places, arguments, keywords)
            route, may_be_native = _chain(steps, arguments, keywords), _is_native(steps[0])
        if may_be_native and all(map(shortcuts.is_known, (*arguments, *keywords.values()))):
            route.allow_shortcuts()
        return route

    def _bind_with_numbers(
        self,
        route: Route,
        places: tuple[Place, ...],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        """Lets `x * 2.0` and its like run as a call of arrays alone would."""
        arrays = [x for x in arguments if type(x) not in (int, float)]
        if not arrays or not all(_is_plain(x) and x.dtype.kind == "f" for x in arrays):
            return
        inputs = self._entry.converted([1.0 if type(x) in (int, float) else x for x in arguments])
        when, _, kernel = self._steps(places, tuple(inputs), keywords)[0]
        if when is None and kernel is not None and kernel.native:
            _bind_elementwise(route, kernel, inputs, keywords)

    def _shortcut(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Shortcut | None:
        """Goes straight to the compiled function, if native kernels alone are in the running."""
        if not all(map(shortcuts.is_known, (*arguments, *keywords.values()))):
            return None
        call = shortcuts.Call(self._entry, arguments, keywords, self._forget)
        kind = (places, *map(describe, call.inputs), *call.attributes)
        known = self._steps_by_kind
        if kind not in known:
            known[kind] = self._steps(places, call.inputs, call.attributes)
        steps = known[kind]
        first = steps[0]
        is_choice = isinstance(first.call, Cheapest) and first.call.depends_on_shapes
        depends_on_shapes = is_choice or first.when is not None
        for when, run, kernel in steps:
            if isinstance(run, Cheapest) and kernel is not None and kernel.native:
                kernel = run.step(call.inputs, call.attributes).kernel
            if kernel is None or not kernel.native or (when and call.has_plain_numbers):
                break
            if when is None or when(*call.inputs, **call.attributes):
                return call.shortcut_to(kernel, depends_on_shapes)
        return call.shortcut_to(None, depends_on_shapes)

    def _forget(self) -> None:
        self._steps_by_kind: dict[Hashable, list[Step]] = {}
        super()._forget()

    def _steps(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Step]:
        """The kernels that may run, in order; the last step has no condition."""
        arrays = matching.arrays_of(self._entry, arguments, keywords)
        matches = matching.match_kernels(self._entry, self._kernels(places, arrays), places, arrays)
        matches = [match for match in matches if not match.objections]
        fitting = [match.kernel for match in matches]
        steps, miss = [], Step(None, functools.partial(self._miss, places))
        pins = ranking.pins_in_play(self._pins(), fitting, arrays)
        # Pins that only confirm the usual choice need no test of shapes.
        if any(kernel is not fitting[0] or kernel.cost for kernel in pins.values()):
            for pin, pinned in pins.items():
                step = step_for(pinned, arguments, keywords)
                test = pin.test_for(arguments, keywords)
                steps.append(step._replace(when=both(test, step.when)) if test else step)
                if steps[-1].when is None:
                    return steps
        for group in ranking.cost_groups(matches):
            kernel = group[0].kernel
            if any(match.kernel.name != kernel.name for match in group):
                rest = matches[matches.index(group[0]) :]
                choices = [step_for(match.kernel, arguments, keywords) for match in rest]
                return [*steps, Step(None, Cheapest(rest, [*choices, miss]), kernel)]
            steps.append(step_for(kernel, arguments, keywords))
            if kernel.when is None:
                return steps
        return [*steps, miss]

    def _miss(self, places: tuple[Place, ...], /, *arguments: Any, **keywords: Any) -> NoReturn:
        op = self._entry
        arguments, attributes = op.normalized(arguments, keywords)
        kernels = self._kernels(places, matching.arrays_of(op, arguments, attributes))
        verdicts = ranking.rank_kernels(op, kernels, places, arguments, attributes)
        raise reports.miss(self._spell_call(arguments, attributes), places, verdicts)

    def _spell_call(self, arguments: Arguments, attributes: Keywords) -> str:
        return reports.spell_call(self._entry, arguments, attributes)

    def _by_position(self, /, *arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = self._entry.parameters.by_position(arguments, keywords)
        return self(*arguments, **keywords)

    def _with_literals(self, steps: list[Step], /, *arguments: Any, **keywords: Any) -> Any:
        """Dispatches again if lists or numbers became arrays. What stays a list is a sequence."""
        converted = self._entry.converted(arguments)
        if any(new is not old for new, old in zip(converted, arguments, strict=True)):
            return self(*converted, **keywords)
        step = next(s for s in steps if s.when is None or s.when(*arguments, **keywords))
        return step.call(*arguments, **keywords)


@enable_vectorcall
class Shadowed(Router):
    """`Kernel.next`: dispatches among the kernels that come after one."""

    def __init__(self, kernel: KernelEntry) -> None:
        super().__init__(kernel.op)
        self._kernel = kernel
        kernel.op.watchers.add(self)

    def _kernels(
        self, places: Sequence[Place], arrays: Mapping[Slot, Traits]
    ) -> Sequence[KernelEntry]:
        others = [
            kernel
            for kernel in self._entry.kernels
            if kernel is not self._kernel and not calls_next_of(kernel, self._kernel)
        ]
        (own,) = matching.match_kernels(self._entry, [self._kernel], places, arrays)
        # A session runs its kernels in any scope. One that is outside it must still not reach
        # those of its own target that beat it, as they may be what called it.
        if own.position == len(places):
            target, precedence = self._kernel.place.target, self._kernel.precedence
            return [k for k in others if k.place.target != target or k.precedence > precedence]
        matches = matching.match_kernels(self._entry, others, places, arrays)
        return [match.kernel for match in matches if match.order > own.order]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._kernel.public, "next")

    def _spell_call(self, arguments: Arguments, attributes: Keywords) -> str:
        return f"{super()._spell_call(arguments, attributes)} after {self._kernel.name}"


@enable_vectorcall
class Direct(Router):
    """A native kernel's own call, which takes the quick ways that its op's call would."""

    def __init__(self, kernel: KernelEntry) -> None:
        super().__init__(kernel.op)
        self._kernel = kernel
        kernel.op.watchers.add(self)

    def _steps(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Step]:
        arrays = matching.arrays_of(self._entry, arguments, keywords)
        (match,) = matching.match_kernels(self._entry, [self._kernel], [Place(ANY)], arrays)
        unaided = Step(None, self._kernel.callable)
        if match.objections:
            return [unaided]
        if self._kernel.builtin:
            return [step_for(self._kernel, arguments, keywords), unaided]
        return [unaided._replace(kernel=self._kernel)]


@enable_vectorcall
class Frozen(Router):
    """Dispatches among the kernels, places and pins that a session saw when it was made."""

    def __init__(
        self,
        op: OpEntry,
        kernels: Sequence[KernelEntry],
        places: tuple[Place, ...],
        pins: Sequence[PinEntry],
    ) -> None:
        super().__init__(op)
        self._frozen_kernels, self._places, self._frozen_pins = kernels, places, pins

    def _kernels(
        self, places: Sequence[Place], arrays: Mapping[Slot, Traits]
    ) -> Sequence[KernelEntry]:
        return self._frozen_kernels

    def _pins(self) -> Sequence[PinEntry]:
        return self._frozen_pins

    def _route(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Route:
        return super()._route(self._places, arguments, keywords)

    def _shortcut(
        self, places: tuple[Place, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Shortcut | None:
        return super()._shortcut(self._places, arguments, keywords)


def _is_native(step: Step) -> bool:
    return step.kernel is not None and step.kernel.native


def _chain(steps: Sequence[Step], arguments: Arguments, keywords: Keywords) -> Route:
    route = None
    for when, call, kernel in reversed(steps):
        route = Route(call, when, route)
        if kernel is not None and kernel.native:
            _bind_elementwise(route, kernel, arguments, keywords)
    assert route is not None
    return route


def _bind_elementwise(
    route: Route, kernel: KernelEntry, arguments: Arguments, keywords: Keywords
) -> None:
    """Lets the route call a pointwise kernel's C code itself, where this kind of call allows."""
    out = keywords.get("out")
    if keywords.keys() - {"out"} or not all(map(_is_plain, arguments)):
        return
    direct = getattr(kernel.function, "elementwise", None)
    if direct is None or len({argument.dtype for argument in arguments}) != 1:
        return
    address, params, result_type, arity = direct
    if len(arguments) == arity and (out is None or (_is_plain(out) and out.dtype == result_type)):
        input_types = [argument.dtype for argument in arguments]
        name = f"{kernel.op.key}: the kernel {kernel.name}"
        route.bind_elementwise(name, address, params, input_types, result_type, out is not None)


def _is_plain(array: Any) -> bool:
    """Whether every argument that shares a route with this one is a contiguous, numeric ndarray."""
    if type(array) is not np.ndarray:
        return False
    is_numeric = array.dtype.kind in "biuf" and array.dtype.isbuiltin != _USER_DEFINED
    return is_numeric and array.dtype.isnative and array.flags.aligned and array.flags.c_contiguous
