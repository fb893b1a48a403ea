import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, open_session, random


def run_natively(equation, operands, constants=()):
    named = {f"x{at}": x for at, x in enumerate(operands)}
    weights = {f"x{at}": operands[at] for at in constants}
    feeds = {name: x for name, x in named.items() if name not in weights}
    net = model([node("Einsum", list(named), "y", equation=equation)], feeds, weights)
    with msd.use("cpu"):
        return open_session(net).run(None, feeds)[0]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("bA,Ac", [(3, 4), (4, 5)]),
        ("aB", [(3, 4)]),
        ("i,i", [(5,), (5,)]),
        ("i,j->ji", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ii", [(4, 4)]),
        ("iiji->ji", [(3, 3, 2, 3)]),
        ("... i i -> ...i", [(2, 3, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("a...b,b...->...a", [(2, 3, 4), (4, 3)]),
        ("ij,jk->ik", [(3, 1), (4, 5)]),
        ("ij,jk->ik", [(3, 0), (0, 5)]),
        ("aecd,abcd->acbe", [(2, 5, 3, 4), (2, 6, 3, 4)]),
        ("ab,bc,cd,d->a", [(2, 3), (3, 4), (4, 5), (5,)]),
    ],
)
def test_equations(equation, shapes):
    operands = [random(*shape, seed=at) for at, shape in enumerate(shapes)]
    want = np.asarray(np.einsum(equation, *operands))
    assert_same(run_natively(equation, operands), want)
    assert_same(msd.ops.einsum(*operands, equation=equation), want)


@pytest.mark.parametrize("seed", range(40))
def test_random_equations(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcde", rng.integers(1, 5, 5), strict=True))
    terms = [
        "".join(rng.choice(list(sizes), rng.integers(0, 5))) for _ in range(rng.integers(1, 4))
    ]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, len(used) + 1)])
    equation = f"{','.join(terms)}->{output}"
    operands = [random(*map(sizes.get, term), dtype=np.float64, seed=seed) for term in terms]
    got = run_natively(equation, operands, constants=[0] if len(terms) > 1 and seed % 2 else [])
    assert_same(got, np.asarray(np.einsum(equation, *operands)), 1e-10, 1e-10)


def test_the_cheapest_pair_is_multiplied_first():
    feeds = {"a": random(40, 50), "b": random(50, 60), "c": random(60)}
    session = open_session(model([node("Einsum", "a b c", "y", equation="ij,jk,k")], feeds))
    assert_same(session.run(None, feeds), [feeds["a"] @ feeds["b"] @ feeds["c"]], atol=1e-4)
    assert sum(task.flops for task in session.profile(feeds).tasks) == 2 * (50 * 60 + 40 * 50)


def test_integers():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_same(msd.ops.einsum(x, x, equation="ij,kj->ik"), x @ x.T)


@pytest.mark.parametrize(
    "equation", ["ij", "i,jk", "ij,jk->iq", "ij,jk->ii", "i1,1k", "ij,ij", "ii,jk"]
)
def test_wrong_equations_are_refused(equation):
    with pytest.raises(msd.Error):
        msd.ops.einsum(random(2, 3), random(3, 4), equation=equation)
