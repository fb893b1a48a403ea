"""Symbolic dims: integer polynomials that behave like the ints they stand for.

Arithmetic keeps a dim in normal form, and gives a plain int wherever the symbols cancel. A
comparison, or `int(dim)`, answers for the sizes being planned for, and records a guard unless
the bounds settle it. So a shape rule is ordinary Python, and is right for any sizes that
pass its guards. `same` and `hint` look without recording anything.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ms_dispatch.graph.atoms import INT64_BOUNDS, Application, Atom, Bounds, Operation, Symbol

if TYPE_CHECKING:
    from ms_dispatch.graph.assumptions import Assumptions

#: No dim is larger. Together with INT64's range this lets Slice's "to the end" fold away.
MAX_DIM = 2**31 - 2


#: A product of atoms in the order of their making; the empty one is the constant term.
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A polynomial in atoms that is not a constant."""

    __slots__ = ("_bounds", "_hint", "_key", "assumptions", "terms")
    # Makes NumPy's scalars hand arithmetic over to our reflected operators.
    __array_priority__ = 100

    def __init__(self, terms: Terms, assumptions: Assumptions) -> None:
        self.terms, self.assumptions = terms, assumptions
        self._key: frozenset[tuple[Monomial, int]] | None = None
        self._hint: int | None = None
        self._bounds: Bounds | None = None

    @property
    def key(self) -> frozenset[tuple[Monomial, int]]:
        """Equal for expressions of the same form."""
        if self._key is None:
            self._key = frozenset(self.terms.items())
        return self._key

    @property
    def hint(self) -> int:
        if self._hint is None:
            products = (c * math.prod([atom.hint for atom in m]) for m, c in self.terms.items())
            self._hint = sum(products)
        return self._hint

    @property
    def bounds(self) -> Bounds:
        if self._bounds is None:
            low = high = 0
            for monomial, coefficient in self.terms.items():
                least = most = coefficient
                for atom in monomial:
                    ends = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                    least, most = min(ends), max(ends)
                low, high = low + least, high + most
            self._bounds = low, high
        return self._bounds

    @property
    def symbol(self) -> Symbol:
        """The symbol of an expression that is nothing else."""
        ((symbol,),) = self.terms
        assert isinstance(symbol, Symbol)
        return symbol

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0:
            return self
        addend = _terms(other)
        if addend is None:
            return NotImplemented
        terms = dict(self.terms)
        for monomial, coefficient in addend.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return polynomial(terms, self.assumptions)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other != 0:
            scaled_terms = {m: c * other for m, c in self.terms.items()}
            return self if other == 1 else Expr(scaled_terms, self.assumptions)
        factor = _terms(other)
        if factor is None:
            return NotImplemented
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), factor.items()):
            monomial = tuple(sorted(left + right)) if right else left
            terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms, self.assumptions)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Dim) -> Dim:
        return self.assumptions.floor_divide(self, _plain(other))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self.assumptions.floor_divide(_plain(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self.assumptions.modulo(self, _plain(other))

    def __rmod__(self, other: Dim) -> Dim:
        return self.assumptions.modulo(_plain(other), self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (Expr, int, np.integer)):
            return int(self) == other if isinstance(other, float) else NotImplemented
        if isinstance(other, Expr) and self.terms == other.terms:
            return True
        difference = self - _plain(other)
        if isinstance(difference, Expr):
            return self.assumptions.is_zero(difference)
        return difference == 0

    def __ge__(self, other: Dim | float) -> bool:
        if type(other) is int and self.bounds[0] >= other:
            return True
        return _is_not_negative(self - _plain(other, math.ceil))

    def __le__(self, other: Dim | float) -> bool:
        return _is_not_negative(_plain(other, math.floor) - self)

    def __gt__(self, other: Dim | float) -> bool:
        return not self <= other

    def __lt__(self, other: Dim | float) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The size being planned for. The plan then serves that size alone."""
        value = self.hint
        self.__eq__(value)
        return value

    def __truediv__(self, other: Dim | float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = [
            "*".join(map(str, m if c == 1 and m else (c, *m)))
            for m, c in sorted(self.terms.items(), key=lambda term: -len(term[0]))
        ]
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def polynomial(terms: Terms, assumptions: Assumptions) -> Dim:
    """The sum of these terms: an int where no atom is left."""
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(terms, assumptions) if any(terms) else terms.get((), 0)


def hint(dim: Dim) -> int:
    """The value at the sizes being planned for. Good for heuristics only: it records no guard."""
    return dim.hint if isinstance(dim, Expr) else dim


def evaluate(dim: Dim, values: Mapping[Atom, int]) -> int:
    """The value where the symbols have these."""

    def value_of(atom: Atom) -> int:
        if not isinstance(atom, Application):
            return values[atom]
        return atom.operation.apply(evaluate(atom.left, values), evaluate(atom.right, values))

    if not isinstance(dim, Expr):
        return dim
    return sum(c * math.prod(map(value_of, monomial)) for monomial, c in dim.terms.items())


def describe(*shapes: Sequence[Dim]) -> str:
    """Shapes for a message, at the sizes being planned for."""
    return " and ".join(str(tuple(map(hint, shape))) for shape in shapes)


def structure(dim: Dim) -> Any:
    """A key that is equal for dims of the same form."""
    return dim.key if isinstance(dim, Expr) else dim


def simplify(dim: Dim) -> Dim:
    return dim.assumptions.simplify(dim) if isinstance(dim, Expr) else dim


def same(a: Dim, b: Dim) -> bool:
    """Whether two dims are known to be equal at every size that the plan serves."""
    if a is b:
        return True
    if type(a) is not Expr and type(b) is not Expr:
        return a == b
    if (a.hint if type(a) is Expr else a) != (b.hint if type(b) is Expr else b):
        return False
    return bool(structure(simplify(a)) == structure(simplify(b)))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def bounds(dim: Dim) -> Bounds:
    """A range that holds every value which `dim` can take."""
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller dim, with no guard. Python's `min` guards, and gives a simpler expression."""
    return _extreme(Operation.MINIMUM, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger dim, with no guard."""
    return _extreme(Operation.MAXIMUM, a, b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """a / b rounded up, for a positive b."""
    return (a + b - 1) // b


def _plain(value: Any, round_float: Any = None) -> Dim:
    if isinstance(value, Expr):
        return value
    if round_float is not None and isinstance(value, (float, np.floating)):
        return int(round_float(min(max(value, INT64_BOUNDS[0]), INT64_BOUNDS[1])))
    index: int = value.__index__()
    return index


def _terms(value: object) -> Terms | None:
    if isinstance(value, Expr):
        return value.terms
    return {(): int(value)} if isinstance(value, (int, np.integer)) else None


def _is_not_negative(dim: Dim) -> bool:
    return dim.assumptions.is_not_negative(dim) if isinstance(dim, Expr) else dim >= 0


def _extreme(operation: Operation, a: Dim, b: Dim) -> Dim:
    difference = simplify(a - b)
    low, high = bounds(difference)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (operation is Operation.MAXIMUM) else b
    assert isinstance(difference, Expr)
    return difference.assumptions.apply(operation, a, b)
