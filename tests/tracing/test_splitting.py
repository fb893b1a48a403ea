"""A line that cannot be compiled runs as Python, between compiled pieces."""

import contextlib
import functools
import itertools
import linecache
import sys
import types

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.tracing import contest
from tests.support.captures import assert_alike, outcome

pytestmark = [
    pytest.mark.usefixtures("without_machine_code"),
    pytest.mark.filterwarnings("error:the captured function"),
]
TOTAL = 0.0


def in_an_expression(x, rng):
    return np.tanh(x * 2 + 1) + rng.normal(size=3)  # python


def in_a_loop(x, rng, steps=6):
    h = x * 2 + 1
    for step in range(steps):
        h = np.tanh(h) * step
        if h[0] > rng.random() + 2:  # python
            break
        h = h * h + 1
    else:
        h = -h - 1
    return h * 3 + step


def dropout(x, rng):
    kept = rng.random(x.shape) > 0.5  # python
    return x * kept * 2


def in_a_helper(x, rng):
    return dropout(np.exp(x) + 1, rng)  # python


def with_a_global(x, rng):
    global TOTAL
    TOTAL = x.sum() * 2
    draw = rng.random()  # python
    return x * TOTAL + draw


def with_a_closure(x, rng):
    def scaled(y):
        return y * gain

    gain = x * 2 + 1
    first = scaled(x)
    draw = rng.random()  # python
    gain = np.sin(gain) * draw
    return first + scaled(x) * 2


def with_an_unbound_variable(x, rng):
    y = np.sin(x) * 2
    if rng.random() > 0.5:  # python
        z = y * y + 1
    return z * y + 1


def after_a_loop_that_may_make_no_trip(x, rng):
    count = int(rng.integers(3))  # python
    for at in range(count):
        y = np.sin(x) * at
    draw = rng.random()  # python
    return y * draw + at


def in_a_with_block(x, rng):
    result = x
    with contextlib.suppress(IndexError):  # python
        result = x * 2 + 1
        at = rng.integers(5)  # python
        scaled = np.tanh(x) * at
        result = result + scaled[at]
    return result * result + 1


class Base:
    def __call__(self, x):
        return x * 2 + 1


class InAMethod(Base):
    def __call__(self, x, rng):
        self.__last = super().__call__(x) * 3
        return self.__last * self.__last + rng.random()  # python


@pytest.mark.parametrize(
    "function",
    [
        *(in_an_expression, in_a_loop, in_a_helper, with_a_global, with_a_closure),
        *(with_an_unbound_variable, InAMethod(), functools.partial(in_a_loop, steps=2)),
        *(after_a_loop_that_may_make_no_trip, in_a_with_block),
    ],
)
def test_the_random_stream_is_kept_and_the_rest_is_compiled(function):
    fast, streams = msd.capture(function), [np.random.default_rng(0) for _ in range(2)]
    for scale in range(8):
        x = np.arange(3.0) / (scale + 1)
        assert_alike(outcome(fast, x, streams[0]), outcome(function, x, streams[1]))
    assert_alike(*streams)
    report = fast.explain()
    lines = [linecache.getline(each.file, each.line) for each in report.python_lines]
    assert report.tasks and lines and all("# python" in line for line in lines), report


def test_output_comes_in_order_and_once(capsys):
    def step(x):
        for n in range(2):
            x = x * 2 + 1
            print(n, x)
        return x

    msd.capture(step)(np.zeros(1))
    assert capsys.readouterr().out == "0 [1.]\n1 [3.]\n"


def test_only_the_calls_that_reach_the_line_are_split():
    def step(x, verbose):
        y = x * 2 + 1
        if verbose:
            print(y)
        return y

    fast = msd.capture(step)
    assert fast.explain(np.ones(2), True).python_lines
    assert not fast.explain(np.ones(2), False).python_lines


@pytest.mark.parametrize(("slowdown", "stays_split"), [(0.5, False), (1.0, True), (9.0, True)])
def test_a_split_that_does_not_pay_gives_way(slowdown, stays_split, monkeypatch):
    """The clock is a fake, by which the plain function takes `slowdown` times as long."""
    now, plain_calls = [0.0], []

    class Clock:
        def __setitem__(self, key, value):
            is_plain = sys._getframe(1).f_code is step.__code__
            plain_calls.append(is_plain)
            now[0] += slowdown if is_plain else 1

    def step(x, clock):
        y = np.tanh(x * 2) + 1
        clock[0] = 0
        return y

    monkeypatch.setattr(contest, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    fast = msd.capture(step)
    for _ in range(30):
        assert_alike(outcome(fast, np.zeros(2), Clock()), np.ones(2))
    assert bool(fast.explain().tasks) == stays_split != plain_calls[-1]
    assert slowdown < 9 or sum(plain_calls) == 1


def test_a_first_call_under_errstate_does_not_settle_that_nothing_compiles():
    fast, rng = msd.capture(in_an_expression), np.random.default_rng(0)
    with np.errstate(all="raise"):
        fast(np.ones(3), rng)
    assert fast.explain(np.ones(3), rng).tasks


@pytest.mark.parametrize("is_copy_slow", [False, True])
def test_a_whole_function_that_copies_a_list_may_give_way(is_copy_slow, monkeypatch):
    """The clock is read before and after each call, and the compiled function goes first."""
    steps = itertools.cycle([0, 3 if is_copy_slow else 1, 0, 1])
    clock = itertools.accumulate(steps)
    monkeypatch.setattr(contest, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    table = [float(at) for at in range(99)]
    fast = msd.capture(lambda x, at: x * table[at])
    for at in range(30):
        table[at] = -1.0 - at
        assert_alike(outcome(fast, np.ones(2), at), np.full(2, -1.0 - at))
    report = fast.explain()
    assert ("costs more" in str(report), not report.tasks) == (is_copy_slow, is_copy_slow)
