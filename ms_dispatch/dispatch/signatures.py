"""The parameters of ops and kernels, and how a call's arguments are fitted to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ms_dispatch.dispatch.traits import describe

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """A function's parameters. One that cannot be inspected is taken to accept anything."""

    def __init__(self, function: Callable[..., Any], of_builtin_op: bool = False) -> None:
        self._positional_are_inputs = of_builtin_op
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
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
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
            and (
                self._positional_are_inputs or name not in self.defaults or describe(keywords[name])
            )
        ]
        names = later[: max(moving, default=0)]
        if not all(name in keywords or name in self.defaults for name in names):
            return tuple(arguments), dict(keywords)
        moved = [keywords[name] if name in keywords else self.defaults[name] for name in names]
        return (*arguments, *moved), {k: v for k, v in keywords.items() if k not in names}

    def defaults_needed_by(
        self, callee: Parameters, count: int, keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The defaults to add to a call with `count` arguments, where `callee` has none itself."""
        padding: list[Any] = []
        named: dict[str, Any] = {}
        for name in callee.names[min(count, len(callee.positional)) :]:
            if name in keywords or name in callee.defaults:
                continue
            position = callee.names.index(name)
            if name in self.defaults:
                named[name] = self.defaults[name]
            elif name in callee.positional and position == count + len(padding):
                own = self.positional[position : position + 1]
                padding += [self.defaults[each] for each in own if each in self.defaults]
        return tuple(padding), named

    def accepts(self, count: int, keywords: Iterable[str]) -> bool:
        """Whether there is a parameter for each of `count` arguments and these keywords."""
        if count > len(self.positional) and not self.takes_any_count:
            return False
        return self.takes_any_keyword or all(name in self.names[count:] for name in keywords)
