"""Symbolic dims: integer polynomials that behave like the ints they stand for.

Arithmetic keeps a dim in normal form, and gives a plain int wherever the symbols cancel. A
comparison, or `int(dim)`, answers for the sizes being planned for, and records a guard unless
the bounds settle it. So a shape rule is ordinary Python, and is right for any sizes that
pass its guards. `same` and `hint` look without recording anything.
"""

from __future__ import annotations

import enum
import itertools
import math
from typing import Any, TypeAlias

import numpy as np

from ms_dispatch.records import record

#: No dim is larger. Together with INT64's range this lets Slice's "to the end" fold away.
MAX_DIM = 2**31 - 2
_INT64 = (-(2**63), 2**63 - 1)
_serials = itertools.count()


class Atom:
    """A factor that arithmetic cannot take apart."""

    __slots__ = ("high", "hint", "low", "serial")

    def __init__(self, hint: int, low: int, high: int) -> None:
        self.hint, self.low, self.high, self.serial = hint, low, high, next(_serials)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


class Symbol(Atom):
    """An integer that is read from the inputs of each run."""

    __slots__ = ("name",)

    def __init__(self, name: str, hint: int, low: int, high: int) -> None:
        super().__init__(hint, low, high)
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Operation(enum.Enum):
    """The steps that leave polynomials. Division and remainder round as Python's do."""

    FLOOR_DIVIDE = "floordiv"
    MODULO = "mod"
    MINIMUM = "min"
    MAXIMUM = "max"
    #: floor(float32(left) * scale) in float32; `right` holds the bits of the float32 scale.
    SCALE = "scale"

    def apply(self, left: int, right: int) -> int:
        match self:
            case Operation.FLOOR_DIVIDE:
                return left // right
            case Operation.MODULO:
                return left % right
            case Operation.MINIMUM:
                return min(left, right)
            case Operation.MAXIMUM:
                return max(left, right)
            case Operation.SCALE:
                return math.floor(np.float32(left) * np.uint32(right).view(np.float32))


class Application(Atom):
    """An operation on two dims."""

    __slots__ = ("left", "operation", "right")

    def __init__(self, operation: Operation, left: Dim, right: Dim) -> None:
        value = operation.apply(hint(left), hint(right))
        super().__init__(value, *_bounds_of(operation, bounds(left), bounds(right)))
        self.operation, self.left, self.right = operation, left, right

    def __repr__(self) -> str:
        return f"{self.operation.value}({self.left}, {self.right})"


class Relation(enum.Enum):
    ZERO = "== 0"
    NOT_ZERO = "!= 0"
    NOT_NEGATIVE = ">= 0"


@record(eq=False)
class Guard:
    """An assumption that a plan rests on."""

    expr: Expr
    relation: Relation

    def __repr__(self) -> str:
        return f"{self.expr} {self.relation.value}"


#: A product of atoms in the order of their making; the empty one is the constant term.
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Assumptions:
    """The symbols of one plan, and the guards that planning has relied on so far."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._guarded: set[tuple[Any, Relation]] = set()
        self._applications: dict[tuple[Operation, Any, Any], Application] = {}
        #: Atoms that a guard has shown to equal something simpler.
        self._equals: dict[Atom, Dim] = {}

    def size(self, name: str, hint: int) -> Expr:
        """A new symbol for the size of an axis, guarded to be at least 1."""
        symbol = self.integer(name, hint)
        self._guard(symbol - 1, Relation.NOT_NEGATIVE)
        self._guard(MAX_DIM - symbol, Relation.NOT_NEGATIVE)
        symbol.symbol.low, symbol.symbol.high = 1, MAX_DIM
        return symbol

    def integer(self, name: str, hint: int) -> Expr:
        """A new symbol for any int64."""
        return Expr({(Symbol(name, hint, *_INT64),): 1}, self)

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
        equals = self._equals
        if not equals or not isinstance(dim, Expr):
            return dim
        if equals.keys().isdisjoint(itertools.chain.from_iterable(dim.terms)):
            return dim
        total: Dim = 0
        for monomial, coefficient in dim.terms.items():
            factors = (equals[a] if a in equals else Expr({(a,): 1}, self) for a in monomial)
            total = total + math.prod(factors) * coefficient
        return self.simplify(total)

    def apply(self, operation: Operation, left: Dim, right: Dim) -> Expr:
        key = (operation, structure(left), structure(right))
        if key not in self._applications:
            self._applications[key] = Application(operation, left, right)
        return Expr({(self._applications[key],): 1}, self)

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
        self._equals[newest] = _dim({m: -c // coefficient for m, c in rest.items()}, self)


class Expr:
    """A polynomial in atoms that is not a constant."""

    __slots__ = ("_hint", "_key", "assumptions", "terms")
    # Makes NumPy's scalars hand arithmetic over to our reflected operators.
    __array_priority__ = 100

    def __init__(self, terms: Terms, assumptions: Assumptions) -> None:
        self.terms, self.assumptions = terms, assumptions
        self._key: frozenset[tuple[Monomial, int]] | None = None
        self._hint: int | None = None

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
        return _dim(terms, self.assumptions)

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
        return _dim(terms, self.assumptions)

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
        return _floor_divide(self, _plain(other), self.assumptions)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(_plain(other), self, self.assumptions)

    def __mod__(self, other: Dim) -> Dim:
        return _modulo(self, _plain(other), self.assumptions)

    def __rmod__(self, other: Dim) -> Dim:
        return _modulo(_plain(other), self, self.assumptions)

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
        if type(other) is int and bounds(self)[0] >= other:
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


def hint(dim: Dim) -> int:
    """The value at the sizes being planned for. Good for heuristics only: it records no guard."""
    return dim.hint if isinstance(dim, Expr) else dim


def structure(dim: Dim) -> Any:
    """A key that is equal for dims of the same form."""
    return dim.key if isinstance(dim, Expr) else dim


def simplify(dim: Dim) -> Dim:
    return dim.assumptions.simplify(dim) if isinstance(dim, Expr) else dim


def same(a: Dim, b: Dim) -> bool:
    """Whether two dims are known to be equal at every size that the plan serves."""
    if a is b:
        return True
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a == b
    if hint(a) != hint(b):
        return False
    return bool(structure(simplify(a)) == structure(simplify(b)))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def bounds(dim: Dim) -> tuple[int, int]:
    """A range that holds every value which `dim` can take."""
    if not isinstance(dim, Expr):
        return dim, dim
    low = high = 0
    for monomial, coefficient in dim.terms.items():
        least = most = coefficient
        for atom in monomial:
            corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    return low, high


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller dim, with no guard. Python's `min` guards, and gives a simpler expression."""
    return _extreme(Operation.MINIMUM, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger dim, with no guard."""
    return _extreme(Operation.MAXIMUM, a, b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """a / b rounded up, for a positive b."""
    return (a + b - 1) // b


def scaled(dim: Dim, scale: float) -> Dim:
    """floor(dim * scale), computed in float32 as Resize asks."""
    bits = int(np.float32(scale).view(np.uint32))
    if not isinstance(dim, Expr):
        return Operation.SCALE.apply(dim, bits)
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    if numerator < 2**8 and dim * numerator < 2**24:
        # The float32 product is exact, and this form cancels against other dims.
        return dim * numerator // denominator
    return dim.assumptions.apply(Operation.SCALE, dim, bits)


def _plain(value: Any, round_float: Any = None) -> Dim:
    if isinstance(value, Expr):
        return value
    if round_float is not None and isinstance(value, (float, np.floating)):
        return int(round_float(min(max(value, _INT64[0]), _INT64[1])))
    index: int = value.__index__()
    return index


def _terms(value: object) -> Terms | None:
    if isinstance(value, Expr):
        return value.terms
    return {(): int(value)} if isinstance(value, (int, np.integer)) else None


def _dim(terms: Terms, assumptions: Assumptions) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(terms, assumptions) if any(terms) else terms.get((), 0)


def _is_not_negative(dim: Dim) -> bool:
    return dim.assumptions.is_not_negative(dim) if isinstance(dim, Expr) else dim >= 0


def _extreme(operation: Operation, a: Dim, b: Dim) -> Dim:
    difference = simplify(a - b)
    low, high = bounds(difference)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (operation is Operation.MAXIMUM) else b
    assert isinstance(difference, Expr)
    return difference.assumptions.apply(operation, a, b)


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
        term = _dim({tuple(factors): coefficient // scale}, assumptions)
        quotient, a = quotient + term, a - term * b
    return quotient


def _split(a: Expr, divisor: int) -> tuple[Dim, Dim]:
    """(q, r) with a == q * divisor + r, where r keeps only the terms that do not divide."""
    quotient = {m: c // divisor for m, c in a.terms.items() if not m or c % divisor == 0}
    whole = _dim(quotient, a.assumptions)
    return whole, a - whole * divisor


def _floor_divide(a: Dim, b: Dim, assumptions: Assumptions) -> Dim:
    a, b = assumptions.simplify(a), assumptions.simplify(b)
    if b == 0:
        raise ZeroDivisionError("a dim is divided by zero")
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


def _modulo(a: Dim, b: Dim, assumptions: Assumptions) -> Dim:
    a, b = assumptions.simplify(a), assumptions.simplify(b)
    if b == 0:
        raise ZeroDivisionError("a dim is divided by zero")
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b, assumptions)
        return assumptions.apply(Operation.MODULO, a, b) if exact is None else 0
    rest = _split(a, b)[1] if isinstance(a, Expr) else a
    return assumptions.apply(Operation.MODULO, rest, b) if isinstance(rest, Expr) else rest % b


def _bounds_of(
    operation: Operation, left: tuple[int, int], right: tuple[int, int]
) -> tuple[int, int]:
    if operation is Operation.MODULO:
        return min(0, right[0] + 1), max(0, right[1] - 1)
    if operation is Operation.SCALE:
        return (0, _INT64[1]) if left[0] >= 0 and right[1] < 2**31 else _INT64
    if operation is Operation.FLOOR_DIVIDE and right[0] <= 0 <= right[1]:
        largest = max(map(abs, left))
        return (0 if min(left[0], right[0]) >= 0 else -largest), largest
    corners = [operation.apply(a, b) for a in left for b in right]
    return min(corners), max(corners)
