"""The parameters of ops and kernels, and how a call's arguments are fitted to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ms_dispatch.dispatch.traits import describe

Function = Callable[..., Any]
#: Those of a call, which may be of any type.
Arguments = Sequence[Any]
Keywords = Mapping[str, Any]
#: Where an argument stands in a call: its position, or its keyword.
Slot = int | str

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """A function's parameters. One that cannot be inspected is taken to accept anything."""

    def __init__(self, function: Function, of_builtin_op: bool = False) -> None:
        self._of_builtin_op = of_builtin_op
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            found = [_Parameter("arrays", _Parameter.VAR_POSITIONAL)]
            found.append(_Parameter("attributes", _Parameter.VAR_KEYWORD))
        kinds = {parameter.kind for parameter in found}
        self.positional = tuple(p.name for p in found if p.kind in _POSITIONAL)
        self.keyword_only = tuple(p.name for p in found if p.kind is _Parameter.KEYWORD_ONLY)
        self.names = self.positional + self.keyword_only
        self.positional_only = {p.name for p in found if p.kind is _Parameter.POSITIONAL_ONLY}
        self.defaults = {p.name: p.default for p in found if p.default is not _Parameter.empty}
        if of_builtin_op:
            self.defaults["out"] = None
        self.takes_any_count = _Parameter.VAR_POSITIONAL in kinds
        self.takes_any_keyword = _Parameter.VAR_KEYWORD in kinds

    def by_position(
        self, arguments: Arguments, keywords: Keywords
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with its inputs by position.

        Unless all positional parameters are inputs, one that has a default is so only when it is
        given an array.
        """
        later = self.positional[len(arguments) :]
        moving = [
            index + 1
            for index, name in enumerate(later)
            if name in keywords
            and name not in self.positional_only
            and (self._of_builtin_op or name not in self.defaults or describe(keywords[name]))
        ]
        names = later[: max(moving, default=0)]
        if not all(name in keywords or name in self.defaults for name in names):
            return tuple(arguments), dict(keywords)
        moved = [keywords[name] if name in keywords else self.defaults[name] for name in names]
        return (*arguments, *moved), {k: v for k, v in keywords.items() if k not in names}

    def defaults_needed_by(
        self, callee: Parameters, count: int, keywords: Keywords
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The defaults to add to a call with `count` arguments, by position and by keyword.

        They are those that `callee` lacks or has otherwise: a default belongs to the op.
        """
        padding: list[Any] = []
        named: dict[str, Any] = {}
        first = min(count, len(callee.positional))
        for position, name in enumerate(callee.names[first:], first):
            own = name
            if name not in self.names and name in callee.positional:
                own = self.positional[position] if position < len(self.positional) else name
            if name in keywords or own in keywords or own not in self.defaults:
                continue
            is_needed = self._overrules(own, callee, name)
            is_next = position == count + len(padding)
            if is_next and (name in callee.positional_only or (is_needed and own != name)):
                padding.append(self.defaults[own] if is_needed else callee.defaults[name])
            elif is_needed and name not in callee.positional_only:
                named[name] = self.defaults[own]
        return tuple(padding), named

    def named_defaults_needed_by(self, callee: Parameters, keywords: Keywords) -> dict[str, Any]:
        """The same for a callee that takes attributes alone, as a kernel's class does."""
        return {
            name: self.defaults[name]
            for name in callee.names
            if name in self.defaults and name not in keywords
            if self._overrules(name, callee, name)
        }

    def keeping_defaults(self, op: Parameters, attributes: Keywords) -> dict[str, Any]:
        """The attributes of a node of an older opset, whose defaults are not those of `op`."""
        own = {name: value for name, value in self.defaults.items() if name in op.keyword_only}
        return {**own, **attributes}

    def _overrules(self, own: str, callee: Parameters, name: str) -> bool:
        """Whether our default for `own` must be passed to the callee's parameter `name`."""
        if name not in callee.defaults:
            return True
        ours, theirs = self.defaults[own], callee.defaults[name]
        # A built-in op's None is no value: it stands for one that depends on the inputs.
        if ours is theirs or (ours is None and self._of_builtin_op):
            return False
        # Equality will not do: 1 equals True, and 0.0 equals -0.0.
        return not (type(ours) is type(theirs) in (int, float, str) and repr(ours) == repr(theirs))

    def accepts(self, count: int, keywords: Iterable[str]) -> bool:
        """Whether there is a parameter for each of `count` arguments and these keywords."""
        if count > len(self.positional) and not self.takes_any_count:
            return False
        return self.takes_any_keyword or all(name in self.names[count:] for name in keywords)
