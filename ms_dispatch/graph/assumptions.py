"""What a plan takes for granted about its symbols."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass
from typing import Any

from ms_dispatch.graph import division
from ms_dispatch.graph.atoms import INT64_BOUNDS, Application, Atom, Operation, Symbol
from ms_dispatch.graph.dims import MAX_DIM, Dim, Expr, bounds, hint, polynomial, structure


class Relation(enum.Enum):
    ZERO = "== 0"
    NOT_ZERO = "!= 0"
    NOT_NEGATIVE = ">= 0"


@dataclass(eq=False, repr=False)
class Guard:
    """An assumption that a plan rests on."""

    expr: Expr
    relation: Relation

    def __repr__(self) -> str:
        return f"{self.expr} {self.relation.value}"


class Assumptions:
    """The symbols of one plan, and the guards that planning has relied on so far."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._guarded: set[tuple[Any, Relation]] = set()
        self._applications: dict[tuple[Operation, Any, Any], Application] = {}
        self._quotients: dict[tuple[Any, Any], Dim] = {}
        #: Atoms that a guard has shown to equal something simpler.
        self.equals: dict[Atom, Dim] = {}

    def size(self, name: str, hint: int, least: int = 1) -> Expr:
        """A new symbol for the size of an axis, guarded to be at least `least`."""
        symbol = self.integer(name, hint)
        self._guard(symbol - least, Relation.NOT_NEGATIVE)
        self._guard(MAX_DIM - symbol, Relation.NOT_NEGATIVE)
        symbol.symbol.low, symbol.symbol.high = least, MAX_DIM
        return Expr(symbol.terms, self)

    def integer(self, name: str, hint: int) -> Expr:
        """A new symbol for any int64."""
        return Expr({(Symbol(name, hint, *INT64_BOUNDS),): 1}, self)

    def is_zero(self, expr: Expr) -> bool:
        simpler = self.simplify(expr)
        if not isinstance(simpler, Expr):
            return simpler == 0
        low, high = bounds(simpler)
        if low > 0 or high < 0:
            return False
        if simpler.hint != 0:
            self._guard(simpler, Relation.NOT_ZERO)
            return False
        self._guard(simpler, Relation.ZERO)
        self._learn_zero(simpler)
        return True

    def is_not_negative(self, expr: Expr) -> bool:
        simpler = self.simplify(expr)
        low, high = bounds(simpler)
        if low >= 0 or high < 0:
            return low >= 0
        holds = hint(simpler) >= 0
        self._guard(simpler if holds else -1 - simpler, Relation.NOT_NEGATIVE)
        return holds

    def simplify(self, dim: Dim) -> Dim:
        """`dim` with every atom replaced that a guard has shown to equal something simpler."""
        equals = self.equals
        if not equals or not isinstance(dim, Expr):
            return dim
        if equals.keys().isdisjoint(itertools.chain.from_iterable(dim.terms)):
            return dim
        total: Dim = 0
        for monomial, coefficient in dim.terms.items():
            factors = (equals[a] if a in equals else Expr({(a,): 1}, self) for a in monomial)
            total = total + math.prod(factors) * coefficient
        return self.simplify(total)

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        a, b = self.simplify(a), self._divisor(b)
        key = structure(a), structure(b)
        if key not in self._quotients:
            self._quotients[key] = division.floor_divide(a, b, self)
        return self._quotients[key]

    def modulo(self, a: Dim, b: Dim) -> Dim:
        return division.modulo(self.simplify(a), self._divisor(b), self)

    def apply(self, operation: Operation, left: Dim, right: Dim) -> Expr:
        key = (operation, structure(left), structure(right))
        if key not in self._applications:
            value = operation.apply(hint(left), hint(right))
            low, high = operation.bounds(bounds(left), bounds(right))
            self._applications[key] = Application(operation, left, right, value, low, high)
        return Expr({(self._applications[key],): 1}, self)

    def _divisor(self, dim: Dim) -> Dim:
        dim = self.simplify(dim)
        if dim == 0:
            raise ZeroDivisionError("a dim is divided by zero")
        return dim

    def _guard(self, expr: Dim, relation: Relation) -> None:
        if isinstance(expr, Expr) and (expr.key, relation) not in self._guarded:
            self._guarded.add((expr.key, relation))
            self.guards.append(Guard(expr, relation))

    def _learn_zero(self, expr: Expr) -> None:
        """Solves for the newest atom where it stands alone, so that replacing cannot loop."""
        newest = max(atom for monomial in expr.terms for atom in monomial)
        rest = {m: c for m, c in expr.terms.items() if m != (newest,)}
        coefficient = expr.terms.get((newest,))
        if coefficient is None or any(newest in m or c % coefficient for m, c in rest.items()):
            return
        self.equals[newest] = polynomial({m: -c // coefficient for m, c in rest.items()}, self)
