"""Answers questions about symbolic sizes that only a run could settle."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ms_dispatch.graph import Assumptions, Dim, Expr, Symbol, hint
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.atoms import Application, Operation
from ms_dispatch.graph.dims import bounds, structure

#: The hint of a symbol whose value no example shows: large, so that it is no special case.
UNSEEN = 1009


def symbols_in(dim: Dim) -> Iterator[Symbol]:
    for monomial in dim.terms if isinstance(dim, Expr) else ():
        for atom in monomial:
            if isinstance(atom, Application):
                yield from symbols_in(atom.left)
                yield from symbols_in(atom.right)
            elif isinstance(atom, Symbol):
                yield atom


class Guesses(Assumptions):
    """Takes the likely answer, and tells `rely_on` what must then hold."""

    def __init__(self, rely_on: Callable[[Expr, Relation], None]) -> None:
        super().__init__()
        self.rely_on = rely_on
        #: The symbols whose hints are the values of the call that is being compiled.
        self.seen: set[Symbol] = set()

    def symbol(self, name: str, low: int, high: int, example: int | None = None) -> Expr:
        symbol = Symbol(
            name, min(max(UNSEEN, low), high) if example is None else example, low, high
        )
        if example is not None:
            self.seen.add(symbol)
        return Expr({(symbol,): 1}, self)

    def is_seen(self, dim: Dim) -> bool:
        return self.seen.issuperset(symbols_in(dim))

    def fix(self, symbol: Symbol) -> None:
        """Notes that a guard holds the symbol to its hint."""
        self.equals[symbol] = symbol.hint

    def is_zero(self, expr: Expr) -> bool:
        simpler = self.simplify(expr)
        low, high = bounds(simpler)
        if not isinstance(simpler, Expr) or low > 0 or high < 0:
            return low == high == 0
        holds = simpler.hint == 0 if self.is_seen(simpler) else _compares_sizes(simpler)
        self.rely_on(simpler, Relation.ZERO if holds else Relation.NOT_ZERO)
        return holds

    def is_not_negative(self, expr: Expr) -> bool:
        simpler = self.simplify(expr)
        low, high = bounds(simpler)
        if not isinstance(simpler, Expr) or low >= 0 or high < 0:
            return low >= 0
        holds = simpler.hint >= 0
        relied = simpler if holds else -1 - simpler
        assert isinstance(relied, Expr)
        self.rely_on(relied, Relation.NOT_NEGATIVE)
        return holds

    def apply(self, operation: Operation, left: Dim, right: Dim) -> Expr:
        key = (operation, structure(left), structure(right))
        if key not in self._applications:
            divides = operation in (Operation.FLOOR_DIVIDE, Operation.MODULO)
            value = operation.apply(hint(left), hint(right) or int(divides))
            low, high = operation.bounds(bounds(left), bounds(right))
            self._applications[key] = Application(operation, left, right, value, low, high)
        return Expr({(self._applications[key],): 1}, self)

    def _divisor(self, dim: Dim) -> Dim:
        dim = self.simplify(dim)
        low, high = bounds(dim)
        if low == high == 0:
            raise ZeroDivisionError("integer division by zero")
        if isinstance(dim, Expr) and low <= 0 <= high:
            self.rely_on(dim, Relation.NOT_ZERO)
        return dim


def _compares_sizes(difference: Expr) -> bool:
    """Two sizes that are compared usually agree, whereas a size is seldom 0 or 1."""
    signs = {coefficient > 0 for monomial, coefficient in difference.terms.items() if monomial}
    return len(signs) > 1 or abs(difference.terms.get((), 0)) > 1
