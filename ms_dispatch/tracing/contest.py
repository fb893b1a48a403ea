"""Finds out, on a program's own calls, whether a compiled function beats the plain one."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

#: The plain function must win on the best of so many calls.
_ROUNDS = 5
#: It gets no further call once it has taken this many times as long.
_HOPELESS = 2


class Contest:
    """Serves calls by each in turn, as they do the same. Then it names the winner to `settle`.

    It also tells whether other arguments might have another winner.
    """

    def __init__(
        self,
        compiled: Function,
        plain: Function,
        margin: float,
        settle: Callable[[Function, bool], None],
    ) -> None:
        self._entrants, self._margin, self._settle = (compiled, plain), margin, settle
        self._seconds: tuple[list[float], list[float]] = ([], [])

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        turn = len(self._seconds[0]) > len(self._seconds[1])
        start = time.perf_counter()
        result = self._entrants[turn](*arguments, **keywords)
        self._seconds[turn].append(time.perf_counter() - start)
        if turn:
            compiled, plain = map(min, self._seconds)
            if plain > compiled * _HOPELESS:
                self._settle(self._entrants[0], plain < compiled * _HOPELESS**2)
            elif len(self._seconds[1]) >= _ROUNDS:
                self._settle(self._entrants[plain * self._margin < compiled], True)
        return result
