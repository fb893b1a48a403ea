"""The cost of a dispatched call, a lookup and a callback, each beside what it replaces."""

import contextvars
import random
import sysconfig
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ovld import ovld

import ms_dispatch as msd
from tests.support.models import model, node, open_session

A, OUT = np.ones(16, np.float32), np.empty(16, np.float32)
#: Statements are repeated, so that the timing loop's own cost hardly counts.
REPEATS = 10
SCOPE = contextvars.ContextVar("scope", default="cpu")


class PerStatement(timeit.Timer):
    def __init__(self, statement, **names):
        super().__init__(";".join([statement] * REPEATS), globals={**globals(), **names})

    def timeit(self, number):
        rounds = max(1, number // REPEATS)
        return super().timeit(rounds) * number / (rounds * REPEATS)


def first(x, y):
    return x


BY_KEY = {("cpu", A.dtype, A.dtype, True, True): first}


def by_dict(x, y):
    return BY_KEY[SCOPE.get(), x.dtype, y.dtype, x.flags.c_contiguous, y.flags.c_contiguous](x, y)


@ovld
def by_type(x: np.ndarray, y: np.ndarray):
    return x


@ovld
def by_type(x: int, y: int):  # noqa: F811
    return y


def test_call(race, msd_registries):
    op = msd.op(first)
    op.register(precision="float32", layout="contiguous")(first)
    race(
        "Dispatch",
        "a call that reaches a Python kernel",
        ours=PerStatement("op(A, A)", op=op),
        dict=PerStatement("by_dict(A, A)"),
        ovld=PerStatement("by_type(A, A)"),
    )


@pytest.mark.parametrize("arguments", ["A, A", "A, A, out=OUT"])
def test_small_add(race, arguments):
    race(
        "Dispatch",
        "add of 16 floats" + ", with out=" * ("out" in arguments),
        ours=PerStatement(f"add({arguments})", add=msd.ops.add),
        NumPy=PerStatement(f"add({arguments})", add=np.add),
    )


EAGER_CALLS = {
    "times a number": ("ops.mul(x, 2.0)", "x * 2.0"),
    "plus a bias": ("ops.add(x, b)", "x + b"),
    "leaky_relu": ("ops.leaky_relu(x, alpha=0.1)", "np.where(x < 0, x * 0.1, x)"),
    "reduce_sum": ("ops.reduce_sum(x, [1])", "x.sum(1, keepdims=True)"),
    "reduce_sum of everything": ("ops.reduce_sum(x)", "np.add.reduce(x, None)"),
    "reduce_mean": ("ops.reduce_mean(x)", "x.mean()"),
    "as 8x8, squared": ("ops.matmul(square, square)", "square @ square"),
    "softmax": ("ops.softmax(x, axis=-1)", "e = np.exp(x - x.max()); e / e.sum()"),
    "times a 64x64 matrix": ("ops.matmul(x, w)", "x @ w"),
    "times a packed 64x64 matrix": ("ops.matmul(x, packed)", "x @ w"),
}


@pytest.mark.parametrize("title", EAGER_CALLS)
def test_eager_op(race, title):
    w = np.ones((64, 64), np.float32)
    names = {"ops": msd.ops, "x": w[:1], "b": w[0], "w": w, "packed": msd.pack(w, "panels")}
    names["square"] = np.ones((8, 8), np.float32)
    ours, theirs = (PerStatement(statement, **names) for statement in EAGER_CALLS[title])
    race("Dispatch", f"a row of 64 floats: {title}", ours=ours, NumPy=theirs)


def test_ufunc_as_a_kernel(race):
    op = msd.op(first, shape=first)
    op.register(precision="float32")(np.hypot)
    ours, theirs = (PerStatement("call(A, A)", call=call) for call in (op, np.hypot))
    race("Dispatch", "a ufunc as a kernel, on 16 floats", ours=ours, NumPy=theirs)


@pytest.mark.parametrize("entries", [100, 10_000, 1_000_000])
def test_lookup(race, entries):
    """Keys are drawn from all over the table, so that a large one misses the caches."""
    registry, table = msd.Registry("bench", ("op", "target", "precision", "layout")), {}
    for index in range(entries):
        key = (f"op{index // 2}", "cpu", ("float32", "int8")[index % 2], "contiguous")
        registry.add(key, index)
        table[key] = (index,)
    keys = random.Random(0).choices(list(table), k=50_000)

    class PerKey(timeit.Timer):
        def __init__(self, expression):
            names = {"keys": keys, "lookup": registry.lookup, "table": table}
            super().__init__(f"for a, b, c, d in keys: {expression}", globals=names)

        def timeit(self, number):
            return super().timeit(1) * number / len(keys)

    race(
        "Dispatch",
        f"a lookup among {entries:,} entries",
        ours=PerKey("lookup(a, b, c, d)"),
        dict=PerKey("table[a, b, c, d]"),
    )


def test_callback(race):
    """What a Python kernel costs in a session, beyond its own work: a long chain less a short."""
    count, feeds = 100, {"v0": A}

    def chain(length):
        nodes = [node("Relu", f"v{at}", f"v{at + 1}") for at in range(length)]
        session = open_session(model(nodes, feeds, outputs=f"v{length}"), kernels={"Relu": same})
        return timeit.Timer(lambda: session.run(None, feeds))

    def same(x):
        return x

    short, long = chain(1), chain(1 + count)

    class PerCallback(timeit.Timer):
        def timeit(self, number):
            return max(long.timeit(10) - short.timeit(10), 1e-9) * number / (10 * count)

    race("Dispatch", "a Python callback inside a session", ours=PerCallback())


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="threads share a GIL")
@pytest.mark.parametrize("size", [16, 4096])
def test_adds_on_two_threads(race, size):
    calls = 10_000

    def repeat(add):
        x = np.ones(size, np.float32)
        for _ in range(calls):
            add(x, x)

    with ThreadPoolExecutor(2) as pool:
        race(
            f"Dispatch on free-threaded Python {sysconfig.get_python_version()}",
            f"{calls:,} adds of {size:,} floats on each of two threads",
            ours=lambda: list(pool.map(repeat, [msd.ops.add] * 2)),
            NumPy=lambda: list(pool.map(repeat, [np.add] * 2)),
            **{"one thread": lambda: [repeat(msd.ops.add) for _ in range(2)]},
        )
