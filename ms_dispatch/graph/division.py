"""Divides symbolic dims, cancelling all that can be. A divisor is never zero."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ms_dispatch.graph.atoms import Application, Operation
from ms_dispatch.graph.dims import Dim, Expr, Monomial, polynomial

if TYPE_CHECKING:
    from ms_dispatch.graph.assumptions import Assumptions


def floor_divide(a: Dim, b: Dim, assumptions: Assumptions) -> Dim:
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b, assumptions)
        return assumptions.apply(Operation.FLOOR_DIVIDE, a, b) if exact is None else exact
    if not isinstance(a, Expr):
        return a // b
    if b < 0:
        return -a // -b
    whole, rest = _split(a, b)
    if not isinstance(rest, Expr):
        return whole + rest // b
    common = math.gcd(b, *(c for m, c in rest.terms.items() if m))
    rest = Expr({m: c // common for m, c in rest.terms.items() if c // common}, assumptions)
    return whole + _divide_remainder(rest, b // common)


def modulo(a: Dim, b: Dim, assumptions: Assumptions) -> Dim:
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b, assumptions)
        return assumptions.apply(Operation.MODULO, a, b) if exact is None else 0
    rest = _split(a, b)[1] if isinstance(a, Expr) else a
    return assumptions.apply(Operation.MODULO, rest, b) if isinstance(rest, Expr) else rest % b


def _exact_quotient(a: Dim, b: Dim, assumptions: Assumptions) -> Dim | None:
    """a / b where b divides a as a polynomial."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        terms = dim.terms if isinstance(dim, Expr) else {(): dim}
        return max(terms.items(), key=lambda term: (len(term[0]), term[0][::-1]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while isinstance(a, Expr) or a != 0:
        monomial, coefficient = leading(a)
        factors = list(monomial)
        for atom in divisor:
            if atom not in factors:
                return None
            factors.remove(atom)
        if coefficient % scale:
            return None
        term = polynomial({tuple(factors): coefficient // scale}, assumptions)
        quotient, a = quotient + term, a - term * b
    return quotient


def _split(a: Expr, divisor: int) -> tuple[Dim, Dim]:
    """(q, r) with a == q * divisor + r, where r keeps only the terms that do not divide."""
    quotient = {m: c // divisor for m, c in a.terms.items() if not m or c % divisor == 0}
    whole = polynomial(quotient, a.assumptions)
    return whole, a - whole * divisor


def _divide_remainder(rest: Expr, divisor: int) -> Dim:
    """Joins nested divisions, so that two strides of 2 give the same dim as one of 4."""
    (monomial, coefficient), *others = ((m, c) for m, c in rest.terms.items() if m)
    inner = monomial[0]
    if (
        not others
        and (len(monomial), coefficient) == (1, 1)
        and isinstance(inner, Application)
        and inner.operation is Operation.FLOOR_DIVIDE
        and isinstance(inner.right, int)
    ):
        return (inner.left + rest.terms.get((), 0) * inner.right) // (inner.right * divisor)
    return rest.assumptions.apply(Operation.FLOOR_DIVIDE, rest, divisor)
