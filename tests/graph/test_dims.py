import operator
import random

import numpy as np
import pytest

from ms_dispatch.graph import Assumptions, Expr, Symbol, hint, maximum, minimum, same, scaled
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.dims import bounds


def evaluate(dim, sizes):
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, product in dim.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol):
                product *= sizes[atom.name]
            else:
                left, right = evaluate(atom.left, sizes), evaluate(atom.right, sizes)
                product *= atom.operation.apply(left, right)
        total += product
    return total


def guards_hold(assumptions, sizes):
    tests = {
        Relation.ZERO: operator.eq,
        Relation.NOT_ZERO: operator.ne,
        Relation.NOT_NEGATIVE: operator.ge,
    }
    return all(tests[g.relation](evaluate(g.expr, sizes), 0) for g in assumptions.guards)


STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a // b if b != 0 else a,
    lambda a, b: a % b if b != 0 else a,
    minimum,
    maximum,
    min,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: scaled(abs(a), 1.5),
]


def run_recipe(recipe, dims):
    dims = [*dims, -3, 1, 2, 4, 6]
    for step, left, right in recipe:
        dims.append(STEPS[step](dims[left], dims[right]))
    return dims


@pytest.mark.parametrize("seed", range(60))
def test_a_dim_is_right_wherever_its_guards_hold(seed):
    rng = random.Random(seed)
    recipe = [
        (rng.randrange(len(STEPS)), rng.randrange(7 + n), rng.randrange(7 + n)) for n in range(9)
    ]
    assumptions, planned = Assumptions(), {"a": rng.randint(1, 9), "b": rng.randint(1, 9)}
    dims = run_recipe(recipe, [assumptions.size(name, size) for name, size in planned.items()])
    assert guards_hold(assumptions, planned)
    for sizes in ({"a": a, "b": b} for a in range(1, 12) for b in range(1, 12)):
        if guards_hold(assumptions, sizes):
            for dim, want in zip(dims, run_recipe(recipe, sizes.values()), strict=True):
                assert evaluate(dim, sizes) == want
                assert bounds(dim)[0] <= want <= bounds(dim)[1]


def test_exact_division_cancels_without_a_guard():
    assumptions = Assumptions()
    n, t = assumptions.size("n", 2), assumptions.size("t", 5)
    before = len(assumptions.guards)
    assert (n * t * 384) // (n * t * 12) == 32
    assert same((n * t + n) // n, t + 1)
    assert len(assumptions.guards) == before


def test_two_strides_of_two_equal_one_of_four():
    h = Assumptions().size("h", 37)
    assert same(((h - 1) // 2 + 1 - 1) // 2 + 1, (h - 1) // 4 + 1)


def test_bounds_settle_a_comparison_without_a_guard():
    assumptions = Assumptions()
    n = assumptions.size("n", 3)
    before = len(assumptions.guards)
    assert n > 0 and n != -1 and n < 2**63 - 1
    assert len(assumptions.guards) == before


def test_a_guarded_equality_is_remembered():
    assumptions = Assumptions()
    a, b = assumptions.size("a", 3), assumptions.size("b", 3)
    assert not same(a, b)
    assert a == b
    assert same(a * 2, b + a)


def test_scaling_rounds_in_float32():
    assert (
        hint(scaled(Assumptions().size("w", 10), 0.7)) == int(np.float32(10) * np.float32(0.7)) == 7
    )
