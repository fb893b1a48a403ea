"""Folding keeps its results, and not the steps that led to them."""

import gc
import tracemalloc

import numpy as np
import pytest

from tests.support.models import assert_same, model, node, open_session, random, run_onnxruntime

WEIGHTS = random(256, 256)
X = {"x": random(256, 256)}


def chain(length, op="Add", other="one"):
    """v0 is the weights, and each further value follows from the one before."""
    return [node(op, f"v{at} {other or f'v{at}'}", f"v{at + 1}") for at in range(length)]


@pytest.fixture
def traced_matrices():
    """Gives the memory now and at its peak, in matrices, with the cycle collector off."""
    open_session(model([*chain(2), node("Mul", "x v2", "y")], X, constants())).run(None, X)
    gc.disable()
    tracemalloc.start()
    yield lambda: [size / WEIGHTS.nbytes for size in tracemalloc.get_traced_memory()]
    tracemalloc.stop()
    gc.enable()


def constants():
    return {"v0": WEIGHTS, "one": np.float32(1)}


def test_memory_does_not_grow_with_the_steps(traced_matrices):
    source = model([*chain(60), node("Mul", "x v60", "y")], X, constants())
    before, _ = traced_matrices()
    session = open_session(source)
    session.run(None, X)
    held, peak = traced_matrices()
    assert held - before < 5 and peak - before < 12
    assert_same(session.run(None, X), run_onnxruntime(source, X))


def test_a_step_that_the_plan_reads_is_worked_out_again():
    """Each step reads its input twice, and the chain is longer than Python's stack is deep."""
    nodes = [*chain(1500, "Max", None), node("Add", "v1500 one", "u"), node("Neg", "u", "w")]
    later = [node("Sin", f"w{at or ''}", f"w{at + 1}") for at in range(8)]
    x = {"x": random(16, 16)}
    ends = [node("Sum", "x w8 u v1400 v3", "y")]
    source = model([*nodes, *later, *ends], x, {**constants(), "v0": random(16, 16, seed=1)})
    assert_same(open_session(source).run(None, x), run_onnxruntime(source, x))


def test_a_later_plan_may_ask_for_a_step():
    source = model([*chain(12), node("Mul", "x v12", "y")], X, constants(), outputs="y v5")
    session = open_session(source)
    for names in (["y"], ["v5"], ["y", "v5"]):
        wanted = dict(zip(["y", "v5"], run_onnxruntime(source, X), strict=True))
        assert_same(session.run(names, X), [wanted[name] for name in names])
