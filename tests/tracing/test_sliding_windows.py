"""Sliding windows are read where they lie, although they overlap."""

import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ms_dispatch as msd
from tests.support.captures import assert_alike
from tests.support.models import random
from tests.tracing.test_machine_code import compiler_held_up, kernels


@pytest.mark.parametrize(
    ("function", "ran"),
    [
        (lambda x: sliding_window_view(x, 400)[::160] * 2, "mul"),
        (lambda x: sliding_window_view(x, 400).mean(-1), "reduce_mean"),
    ],
)
def test_windows_are_not_copied(function, ran):
    fast = msd.capture(function, strict=True)
    for size in (2000, 1700, 400, 999):
        assert_alike(fast(random(size)), function(random(size)))
    assert [kernel.partition("[")[0] for kernel in kernels(fast)] == [ran]
    with pytest.raises(ValueError, match="larger than input"):
        fast(random(399))


def write_to_a_copy(x):
    for trip in range(len(x) // 4):
        own = sliding_window_view(x * 2, 3).copy()
        own[trip, 1] = 9
        x = x + own.sum(0)[trip % 3] / 100
    return x


def smooth_in_place(x):
    for _ in range(len(x) // 4):
        x[1:-1] = sliding_window_view(x, 3).mean(-1)
        x[2:] = sliding_window_view(x, 3)[:, 0]
    return x


def read_after_a_write(x):
    windows, total = sliding_window_view(x[1:], 4), 0.0
    for at in range(len(x) - 4):
        before = windows[at].copy()
        x[at + 2] = total
        total += (before - 2 * windows[at]).sum() / 8
    return total


def of_many_widths(x):
    total = 0.0
    for width in range(1, len(x) // 3):
        total += sliding_window_view(x, width).max(-1).sum()
    return total


def of_complex_numbers(x):
    z = x + 1j * x[::-1]
    for _ in range(len(x) // 4):
        z = z + sliding_window_view(z, 5)[::2, 1].sum() / 50
    return z


@pytest.mark.parametrize(
    "function",
    [
        write_to_a_copy,
        smooth_in_place,
        read_after_a_write,
        of_many_widths,
        of_complex_numbers,
    ],
)
def test_loops_over_windows(function):
    def check(*sizes):
        for size in sizes:
            ours, theirs = (random(size, dtype=float) for _ in range(2))
            assert_alike((fast(ours), ours), (function(theirs), theirs))

    fast = msd.capture(function, strict=True)
    with compiler_held_up():
        check(21, 22, 23)
    fast._latest.runner.wait()
    check(24, 13)
    assert kernels(fast)[0] == "machine code"
