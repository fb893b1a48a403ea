"""A stream that threads share loses no step, and shows no half of one."""

import contextlib
import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import model, node, open_session

ONES = {"x": np.ones(50_000, np.float32)}


def counter(**kernels):
    """Counts its steps twice, in `a` and in `b`."""
    nodes = [node("Add", "x a", "next_a"), node("Add", "x b", "next_b"), node("Neg", "next_a", "y")]
    net = model(nodes, dict.fromkeys("xab", ONES["x"]), outputs="y next_a next_b")
    return open_session(net, kernels=kernels).stream({"next_a": "a", "next_b": "b"})


def count_of(step):
    state = step.state
    assert state["a"][0] == state["b"][0]
    return state["a"][0]


@contextlib.contextmanager
def in_its_second_step():
    calls, inside, leave = [], threading.Event(), threading.Event()

    def negate(x):
        calls.append(x.shape)
        if len(calls) == 2:
            inside.set()
            leave.wait()
        return -x

    step = counter(Neg=negate)
    step(ONES)
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(step, ONES)
        inside.wait()
        try:
            yield step
        finally:
            leave.set()
        stepping.result()


def test_every_step_that_returns_counts():
    step, counts = counter(), []

    def work(_):
        for _ in range(100):
            with contextlib.suppress(msd.Error):
                counts.append(-step(ONES)[0][0])
            count_of(step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert counts and sorted(counts) == list(range(1, int(count_of(step)) + 1))


def test_during_a_step_writers_are_refused_and_readers_see_the_state_before():
    with in_its_second_step() as step:
        for write in (lambda: step(ONES), step.reset, lambda: step(ONES)):
            with pytest.raises(msd.Error, match="middle of a step"):
                write()
        twin = copy.copy(step)
        assert count_of(step) == 1
        assert [-twin(ONES)[0][0] for _ in range(2)] == [2, 3]
    assert count_of(step) == 2
    step.reset()
    assert (count_of(step), count_of(twin)) == (0, 3)


def test_a_kernel_cannot_step_the_stream_that_runs_it():
    step = counter(Neg=lambda x: step(ONES))
    with pytest.raises(msd.Error, match="middle of a step"):
        step(ONES)
    assert count_of(step) == 0


def test_a_child_forked_during_a_step_goes_on_from_the_state_before():
    def go_on():
        assert step(ONES)[0][0] == -2

    with in_its_second_step() as step:
        child = multiprocessing.get_context("fork").Process(target=go_on)
        child.start()
        child.join()
    assert child.exitcode == 0
