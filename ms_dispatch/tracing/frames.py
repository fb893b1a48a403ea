"""The variables of one call of a function, and how its names are looked up."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable, Mapping, Sequence, Set

from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.control import Flag, present
from ms_dispatch.tracing.definitions import Definition
from ms_dispatch.tracing.objects import ABSENT, DictObject, Fields, Function
from ms_dispatch.tracing.outside import outside
from ms_dispatch.tracing.trace import Slot, tick


class Jump(enum.Enum):
    """Why the statements that follow are skipped."""

    NONE = enum.auto()
    CONTINUE = enum.auto()
    BREAK = enum.auto()
    RETURN = enum.auto()


class Frame:
    """A function's scope, or that of a comprehension in it."""

    def __init__(
        self, function: Function, names: Set[str], is_root: bool, parent: Frame | None = None
    ) -> None:
        self.function, self.definition = function, function.definition()
        self.names, self.parent = names, parent
        #: Whether its code is that of the captured function itself.
        self.is_root = is_root
        self.variables = Fields(dict)
        #: For a generator: takes what it yields, and tells whether to go on.
        self.consumer: Callable[[StandIn], Flag] | None = None
        self.jump, self.result = Slot(Jump.NONE, tick()), Slot(ABSENT, tick())

    def nested(self, names: Set[str]) -> Frame:
        return Frame(self.function, names, self.is_root, self)

    def holder_of(self, name: str) -> tuple[Fields, str]:
        """What keeps the variable, and under which key."""
        if name in self.names:
            return self.variables, name
        if name in self.definition.globals:
            return self.function.globals(), name
        if self.parent is not None:
            return self.parent.holder_of(name)
        return self.function.free(name) or (self.function.globals(), name)

    def load(self, name: str) -> StandIn:
        holder, key = self.holder_of(name)
        content = holder.get(key)
        if content is ABSENT and isinstance(holder, DictObject):
            content = outside().fixed(vars(builtins)).get(name)
        return present(content, NameError(f"name {name!r} is not defined"))

    def store(self, name: str, content: object) -> None:
        holder, key = self.holder_of(name)
        holder.set(key, content)


def bound_arguments(
    function: Function, definition: Definition, given: Sequence[object], named: Mapping[str, object]
) -> dict[str, object]:
    """What each parameter gets. Defaults are read only where they are needed."""
    parameters, named = definition.node.args, dict(named)
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    bound = dict(zip(positional, given, strict=False))
    if parameters.vararg:
        bound[parameters.vararg.arg] = tuple(given[len(positional) :])
    elif len(given) > len(positional):
        raise TypeError(f"{function.name}() is given too many arguments")
    for name in (each.arg for each in (*parameters.args, *parameters.kwonlyargs)):
        if name in named:
            if name in bound:
                raise TypeError(f"{function.name}() got multiple values for {name!r}")
            bound[name] = named.pop(name)
    if parameters.kwarg:
        bound[parameters.kwarg.arg] = DictObject.of(named)
    elif named:
        raise TypeError(f"{function.name}() got an unexpected keyword {next(iter(named))!r}")
    defaults: dict[str, object] = {}
    if any(name not in bound for name in positional):
        defaults |= zip(positional[::-1], function.defaults()[::-1], strict=False)
    if any(each.arg not in bound for each in parameters.kwonlyargs):
        defaults |= function.keyword_defaults()
    bound = defaults | bound
    if len(bound) < len(definition.parameters):
        raise TypeError(f"{function.name}() is missing an argument")
    return bound
