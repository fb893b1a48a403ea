# cython: freethreading_compatible=True
"""Symbolic dims: integer polynomials that behave like the ints they stand for.

Arithmetic keeps a dim in normal form, and gives a plain int wherever the symbols cancel. A
comparison, or `int(dim)`, answers for the sizes being planned for, and records a guard unless
the bounds settle it. So a shape rule is ordinary Python, and is right for any sizes that
pass its guards. `same` and `hint` look without recording anything.
"""

cimport cython

import math

import numpy as np

from ms_dispatch.graph.atoms import INT64_BOUNDS, Application, Atom, Operation, Symbol

#: No dim is larger. Together with INT64's range this lets Slice's "to the end" fold away.
MAX_DIM = 2**31 - 2

#: A product of atoms in the order of their making; the empty one is the constant term.
Monomial = tuple[Atom, ...]
Terms = dict[Monomial, int]
cdef object numpy_integer = np.integer


@cython.final
cdef class Expr:
    """A polynomial in atoms that is not a constant."""

    # Makes NumPy's scalars hand arithmetic over to our reflected operators.
    __array_priority__ = 100

    def __init__(self, terms, assumptions):
        self.terms, self.assumptions = terms, assumptions

    @property
    def key(self):
        """Equal for expressions of the same form."""
        return structure(self)

    @property
    def hint(self):
        return hint(self)

    @property
    def bounds(self):
        if self._bounds is None:
            low = high = 0
            for monomial, coefficient in self.terms.items():
                least = most = coefficient
                for atom in monomial:
                    ends = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                    least, most = min(ends), max(ends)
                low, high = low + least, high + most
            with cython.critical_section(self):
                if self._bounds is None:
                    self._bounds = low, high
        return self._bounds

    @property
    def symbol(self):
        """The symbol of an expression that is nothing else."""
        ((symbol,),) = self.terms
        assert isinstance(symbol, Symbol)
        return symbol

    cdef make_tables(self):
        with cython.critical_section(self):
            if self._sums is None:
                self._sums, self._products = {}, {}

    cdef object plus(self, other):
        if not _is_dim(other):
            return NotImplemented
        other = _plain(other)
        if type(other) is int and other == 0:
            return self
        if self._sums is None:
            self.make_tables()
        total = self._sums.get(structure(other))
        if total is None:
            terms = self.terms.copy()
            for monomial, coefficient in _terms(other).items():
                terms[monomial] = terms.get(monomial, 0) + coefficient
            total = self._sums[structure(other)] = polynomial(terms, self.assumptions)
        return total

    cdef object times(self, other):
        if not _is_dim(other):
            return NotImplemented
        other = _plain(other)
        if type(other) is int and other == 1:
            return self
        if self._products is None:
            self.make_tables()
        result = self._products.get(structure(other))
        if result is None:
            terms = {}
            for left, a in self.terms.items():
                for right, b in _terms(other).items():
                    monomial = tuple(sorted(left + right)) if right else left
                    terms[monomial] = terms.get(monomial, 0) + a * b
            result = self._products[structure(other)] = polynomial(terms, self.assumptions)
        return result

    def __add__(self, other):
        return self.plus(other)

    def __radd__(self, other):
        return self.plus(other)

    def __mul__(self, other):
        return self.times(other)

    def __rmul__(self, other):
        return self.times(other)

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __abs__(self):
        return self if self >= 0 else -self

    def __floordiv__(self, other):
        return self.assumptions.floor_divide(self, _plain(other))

    def __rfloordiv__(self, other):
        return self.assumptions.floor_divide(_plain(other), self)

    def __mod__(self, other):
        return self.assumptions.modulo(self, _plain(other))

    def __rmod__(self, other):
        return self.assumptions.modulo(_plain(other), self)

    def __eq__(self, other):
        if not _is_dim(other):
            return int(self) == other if isinstance(other, float) else NotImplemented
        if other is self or isinstance(other, Expr) and self.terms == (<Expr>other).terms:
            return True
        difference = self - _plain(other)
        if isinstance(difference, Expr):
            return self.assumptions.is_zero(difference)
        return difference == 0

    def __ge__(self, other):
        if type(other) is int and self.bounds[0] >= other:
            return True
        return _is_not_negative(self - _plain(other, math.ceil))

    def __le__(self, other):
        return _is_not_negative(_plain(other, math.floor) - self)

    def __gt__(self, other):
        return not self <= other

    def __lt__(self, other):
        return not self >= other

    def __bool__(self):
        return self != 0

    def __index__(self):
        """The size being planned for. The plan then serves that size alone."""
        value = self.hint
        self.assumptions.is_zero(self - value)
        return value

    def __truediv__(self, other):
        return int(self) / other

    def __rtruediv__(self, other):
        return other / int(self)

    def __hash__(self):
        return hash(structure(self))

    def __repr__(self):
        parts = []
        for monomial in sorted(self.terms, key=len, reverse=True):
            times = self.terms[monomial]
            factors = monomial if times == 1 and monomial else (times, *monomial)
            parts.append("*".join(map(str, factors)))
        return " + ".join(parts).replace("+ -", "- ")


Dim = <object>int | <object>Expr
Shape = tuple[Dim, ...]


cpdef polynomial(dict terms, assumptions):
    """The sum of these terms: an int where no atom is left."""
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(terms, assumptions) if any(terms) else terms.get((), 0)


cpdef hint(dim):
    """The value at the sizes being planned for. Good for heuristics only: it records no guard."""
    if not isinstance(dim, Expr):
        return dim
    cdef Expr expr = dim
    if expr._hint is None:
        total = 0
        for monomial, term in expr.terms.items():
            for atom in monomial:
                term *= atom.hint
            total += term
        with cython.critical_section(expr):
            if expr._hint is None:
                expr._hint = total
    return expr._hint


cpdef evaluate(dim, values):
    """The value where the symbols have these."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, term in (<Expr>dim).terms.items():
        for atom in monomial:
            if isinstance(atom, Application):
                left, right = evaluate(atom.left, values), evaluate(atom.right, values)
                term = term * atom.operation.apply(left, right)
            else:
                term = term * values[atom]
        total = total + term
    return total


def describe(*shapes):
    """Shapes for a message, at the sizes being planned for."""
    return " and ".join([str(tuple(map(hint, shape))) for shape in shapes])


cpdef structure(dim):
    """A key that is equal for dims of the same form."""
    if not isinstance(dim, Expr):
        return dim
    cdef Expr expr = dim
    if expr._key is None:
        key = frozenset(expr.terms.items())
        with cython.critical_section(expr):
            if expr._key is None:
                expr._key = key
    return expr._key


cpdef simplify(dim):
    if isinstance(dim, Expr) and (<Expr>dim).assumptions.equals:
        return (<Expr>dim).assumptions.simplify(dim)
    return dim


cpdef bint same(a, b) except -1:
    """Whether two dims are known to be equal at every size that the plan serves."""
    if a is b:
        return True
    if type(a) is not Expr and type(b) is not Expr:
        return a == b
    if hint(a) != hint(b):
        return False
    if type(a) is type(b) and structure(a) == structure(b):
        return True
    return bool(structure(simplify(a)) == structure(simplify(b)))


cpdef bint same_shape(a, b) except -1:
    if len(a) != len(b):
        return False
    for at in range(len(a)):
        if not same(a[at], b[at]):
            return False
    return True


cpdef product(dims):
    """As `math.prod`, for other compiled modules."""
    total = 1
    for dim in dims:
        total = total * dim
    return total


cpdef bounds(dim):
    """A range that holds every value which `dim` can take."""
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def minimum(a, b):
    """The smaller dim, with no guard. Python's `min` guards, and gives a simpler expression."""
    return _extreme(Operation.MINIMUM, a, b)


def maximum(a, b):
    """The larger dim, with no guard."""
    return _extreme(Operation.MAXIMUM, a, b)


def ceil_div(a, b):
    """a / b rounded up, for a positive b."""
    return (a + b - 1) // b


cdef bint _is_dim(value) except -1:
    return isinstance(value, (Expr, int)) or isinstance(value, numpy_integer)


cdef _plain(value, round_float=None):
    if isinstance(value, Expr) or type(value) is int:
        return value
    if round_float is not None and isinstance(value, (float, np.floating)):
        return int(round_float(min(max(value, INT64_BOUNDS[0]), INT64_BOUNDS[1])))
    return value.__index__()


cdef dict _terms(dim):
    return (<Expr>dim).terms if isinstance(dim, Expr) else {(): dim}


cdef _is_not_negative(dim):
    return dim.assumptions.is_not_negative(dim) if isinstance(dim, Expr) else dim >= 0


cdef _extreme(operation, a, b):
    difference = simplify(a - b)
    low, high = bounds(difference)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (operation is Operation.MAXIMUM) else b
    return difference.assumptions.apply(operation, a, b)
