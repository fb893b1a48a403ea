"""The statements of a C function, and the integer variables that sizes and indices are made of."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeAlias

import numpy as np

from ms_dispatch.graph import Assumptions, Dim, Expr, Symbol, hint, same
from ms_dispatch.graph.atoms import INT64_BOUNDS, Atom
from ms_dispatch.graph.formulas_c import spell_literal

#: One position in an array.
Index: TypeAlias = tuple[Dim, ...]

#: The hint of every variable. Were it a call's own size, that would reach the cache's key.
_NOMINAL_SIZE = 100
#: Less work than this is covered by what a trip of a loop is charged.
_MIN_CHARGED = 64
#: A shorter loop is better unrolled than vectorised.
_MIN_VECTORIZED = 4
#: As in csrc/jit/prelude.h.
_UNROLLED_TRIPS = 4


def spell_dim(dim: Dim) -> str:
    """C that may stand beside any operator. Equal dims are spelled alike."""
    if not isinstance(dim, Expr):
        text = str(dim) if abs(dim) < 2**15 else spell_literal(np.uint64(dim % 2**64).view("i8"))
        return f"({text})" if dim < 0 else text
    terms = sorted(
        " * ".join(([] if factor == 1 and atoms else [spell_dim(factor)]) + [*map(str, atoms)])
        for atoms, factor in dim.terms.items()
    )
    return terms[0] if len(terms) == 1 and terms[0].isidentifier() else f"({' + '.join(terms)})"


def spell_less(a: str, b: str) -> str:
    """C for the order of a sort, in which NaN comes last."""
    return f"(({a} < {b}) | (({b} != {b}) & ({a} == {a})))"


class Source:
    """Collects a function's lines, and what must stand before the function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        #: Includes and helper functions, each once.
        self.preamble: dict[str, None] = {}
        self._serials = itertools.count()
        self._assumptions = Assumptions()
        self._variables: dict[str, Expr] = {}

    def emit(self, *lines: str) -> None:
        self.lines += lines

    def define(self, *texts: str) -> None:
        self.preamble |= dict.fromkeys(texts)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def let(self, c_type: str, expression: str) -> str:
        """The name of a new constant."""
        name = self.name("t")
        self.emit(f"const {c_type} {name} = {expression};")
        return name

    def declare(self, c_type: str, expression: str) -> str:
        """The name of a new variable."""
        name = self.name("v")
        self.emit(f"{c_type} {name} = {expression};")
        return name

    def as_dim(self, text: str, low: int = INT64_BOUNDS[0]) -> Expr:
        """An int64 name or call as a dim, whose hint is a nominal size. Never compare one."""
        if text not in self._variables:
            symbol = Symbol(text, _NOMINAL_SIZE, low, INT64_BOUNDS[1])
            self._variables[text] = Expr({(symbol,): 1}, self._assumptions)
        return self._variables[text]

    def variables(self) -> set[Atom]:
        """Those of all the dims that have been made so far."""
        return {dim.symbol for dim in self._variables.values()}

    def let_size(self, expression: str) -> Expr:
        return self.as_dim(self.let("int64_t", expression), 0)

    def require(self, condition: str) -> None:
        self.emit(f"REQUIRE({condition});")

    def require_equal(self, a: Dim, b: Dim) -> None:
        if not same(a, b):
            self.require(f"{spell_dim(a)} == {spell_dim(b)}")

    def charge(self, work: Dim) -> None:
        """Brings the next poll nearer."""
        if hint(work) >= _MIN_CHARGED or isinstance(work, Expr):
            self.emit(f"fuel -= {spell_dim(work)};")

    @contextlib.contextmanager
    def diverted(self, lines: list[str]) -> Iterator[list[str]]:
        """Within the block, statements go to these lines."""
        outer, self.lines = self.lines, lines
        try:
            yield lines
        finally:
            self.lines = outer

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        with self.diverted([]) as lines:
            yield
        self.emit(f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}")

    @contextlib.contextmanager
    def nest(self, dims: Sequence[Dim], pragma: str = "") -> Iterator[Index]:
        """Loops over every position, in C order. The pragma goes before the innermost loop."""
        looping = [axis for axis, dim in enumerate(dims) if not same(dim, 1)]
        index: list[Dim] = [0] * len(dims)
        self.charge(prod(dims))
        with contextlib.ExitStack() as loops:
            for axis in looping:
                name, dim = self.name("i"), dims[axis]
                is_short = not isinstance(dim, Expr) and dim < _MIN_VECTORIZED
                if pragma and axis == looping[-1] and not is_short:
                    self.emit(pragma)
                head = f"for (int64_t {name} = 0; {name} < {spell_dim(dim)}; {name}++)"
                loops.enter_context(self.block(head))
                index[axis] = self.as_dim(name, 0)
            yield tuple(index)

    def independent_nest(self, dims: Sequence[Dim]) -> contextlib.AbstractContextManager[Index]:
        """A nest whose innermost trips may run in any order."""
        *outer, last = [dim for dim in dims if not same(dim, 1)] or [1]
        # A lone loop of unknown length is often short, and pays more to enter an unrolled body.
        is_unrolled = bool(outer) if isinstance(last, Expr) else last > _UNROLLED_TRIPS
        return self.nest(dims, "INDEPENDENT_UNROLLED" if is_unrolled else "INDEPENDENT")


def is_straight(lines: Sequence[str]) -> bool:
    """Whether the statements have no loop, call or exit, and move no buffer."""
    words = ("for (", "REQUIRE(", "TRY(", "return ", "RETURN", "fuel -=", "slots")
    return not any(word in line for line in lines for word in words)
