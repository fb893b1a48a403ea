"""Captured functions export with their state and loops, and give NumPy's answers call by call."""

import collections

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import ExportError
from tests.support.exported import run_exported, run_program, run_selftest
from tests.support.models import assert_same, random

WINDOW, EDGES = np.hanning(48).astype(np.float32), np.array([0, 2, 5, 11, 25])


class LogMel:
    def __init__(self):
        self.buffer, self.last, self.floor = np.zeros(80, np.float32), 0.0, np.ones(4, np.float32)

    def __call__(self, block):
        self.buffer[:-32] = self.buffer[32:]
        self.buffer[-32:] = block - 0.97 * np.concatenate(([self.last], block[:-1]))
        self.last = block[-1]
        rows = []
        for start in range(0, 33, 16):
            power = np.abs(np.fft.rfft(self.buffer[start : start + 48] * WINDOW)) ** 2
            bands = np.empty(4, np.float32)
            for band in range(4):
                bands[band] = power[EDGES[band] : EDGES[band + 1]].sum()
            rows.append(np.log(bands + self.floor))
        return np.stack(rows)


class Kalman:
    def __init__(self):
        self.x, self.p = np.array([1.0, 0, 0]), 5 * np.eye(3)
        self.f, self.h = np.eye(3) + 0.1 * np.eye(3, k=1), np.eye(2, 3)
        self.rejected, self.is_started = 0, False

    @msd.capture
    def step(self, z, noise):
        if not self.is_started:
            self.x[:2], self.is_started = z, True
        x, p = self.f @ self.x, self.f @ self.p @ self.f.T + 0.01 * np.eye(3)
        s, surprise = self.h @ p @ self.h.T + noise * np.eye(2), z - self.h @ x
        if surprise @ np.linalg.solve(s, surprise) > 3:
            self.rejected += 1
        else:
            gain = p @ self.h.T @ np.linalg.inv(s)
            x, p = x + gain @ surprise, p - gain @ self.h @ p
        self.x, self.p = x, p
        return x, self.rejected, np.linalg.cholesky(s), np.linalg.det(p), np.linalg.slogdet(s)[1]


def ring():
    """State in a closure, a dict, a list and a deque. Two places start with one array."""
    samples, at, zeros = np.zeros(5), 0, np.zeros(2)
    kept = {"low": zeros, "high": zeros, "pair": (0, 1.0), "phase": 1 + 0j}
    taps, recent = [0.0, 0.0], collections.deque([0.0] * 3, maxlen=3)

    def step(x):
        nonlocal at
        for sample in x:
            samples[at] = sample
            at = (at + 1) % 5
            taps[0], taps[1] = 0.5 * taps[0] - 0.2 * taps[-1] + sample, taps[0]
        recent.append(x[0])
        kept["low"], kept["high"] = np.minimum(kept["low"], x), np.maximum(kept["high"], x)
        kept["pair"] = kept["pair"][1], sum(kept["pair"])
        kept["phase"] *= np.exp(1j * x[1])
        spread = kept["high"] - kept["low"]
        return np.median(samples), taps[0], sum(recent), spread, kept["pair"][0], kept["phase"].real

    return step


def root(x):
    guess = 1.0
    while True:
        better = (guess + abs(x[0]) / guess) / 2
        if abs(better - guess) < 1e-12:
            return better
        guess = better


def library(x):
    ordered, spectrum = np.sort(x), np.fft.fft(x.reshape(3, 4), 5, axis=0)
    return (
        *(ordered, np.argsort(x.round(), kind="stable"), np.searchsorted(ordered, x[:3], "right")),
        *(np.interp(x, [-1, 0, 1], [3, 1, 2]), np.convolve(x, x[:4], "same"), np.cumprod(x)),
        *(np.maximum.accumulate(x), np.arctan2(x, 2), np.log10(abs(x)), np.hypot(x, 1), root(x)),
        *(np.fft.ifft(spectrum.T[1:]).imag, np.fft.irfft(np.fft.rfft(x)[:5], 12), (x > 1).any()),
        *(x.std(), x.argmax(), np.roll(x, 2), np.diff(x), np.outer(x[:2], x), (x > 0).sum()),
    )


def results(function, *arguments):
    returned = function(*arguments)
    return [np.array(y) for y in (returned if isinstance(returned, tuple) else [returned])]


def check(function, calls, folder, **how):
    """The export comes after the first call, and changes nothing."""
    function(*calls[0])
    captured = function if hasattr(function, "explain") else msd.capture(function)
    report = msd.export_c(captured, folder, example=calls[0], target=how.pop("target", "portable"))
    want = [results(function, *arguments) for arguments in calls[1:]]
    feeds = [dict(enumerate(map(np.asarray, arguments))) for arguments in calls[1:]]
    assert_same(run_exported(folder, feeds, want[0], **how), want, rtol=1e-4, atol=1e-5)
    run_selftest(folder, **how)
    return report


def draws(size, dtype=np.float64):
    return [(random(size, dtype=dtype, seed=seed),) for seed in range(7)]


@pytest.mark.parametrize("how", [{}, {"target": "cortex-m", "core": "m4"}])
def test_a_log_mel_front_end(how, tmp_path):
    check(LogMel(), draws(32, np.float32), tmp_path, **how)


def test_a_kalman_filter(tmp_path):
    check(Kalman().step, [(z, 0.2 + at / 9) for at, (z,) in enumerate(draws(2))], tmp_path)


def test_state_wherever_python_keeps_it(tmp_path):
    check(ring(), draws(2), tmp_path)


def test_numpys_functions(tmp_path):
    check(library, draws(12), tmp_path)


def test_frames_are_read_where_they_lie(tmp_path):
    def energies(x):
        frames = np.lib.stride_tricks.sliding_window_view(x, 400)[::160]
        chosen = x[3 + 5 * np.arange(4)[:, None] + 2 * np.arange(6)]
        return (frames**2).sum(axis=1), chosen, x[np.array([[0, 1], [2, 4]])]

    report = check(energies, draws(8000, np.float32)[:2], tmp_path)
    assert report.flash_bytes < 100 and report.ram_bytes < 48 * 400 * 4 + 34_000


def test_a_ring_buffer_is_read_in_order(tmp_path):
    samples, at = np.zeros((2, 12)), 0

    def step(x):
        nonlocal at
        samples[:, at : at + 4] = x
        at = (at + 4) % 12
        return np.roll(samples, -at, 1), np.concatenate([samples[:, at:], samples[:, :at]], 1)

    check(step, draws(4), tmp_path)


def test_state_takes_the_type_that_calls_leave_in_it(tmp_path):
    step, x = ring(), np.float64([0.5, -2])
    msd.export_c(msd.capture(step), tmp_path, example=(x,))
    want = [[np.float64(y)[...] for y in results(step, x)] for _ in range(3)]
    assert_same(run_exported(tmp_path, [{"x": x}] * 3, want[0]), want)


def test_reset_restores_the_state_and_a_failed_run_keeps_it(tmp_path):
    totals = np.array([5, 7], np.int32)

    def count(at):
        totals[0] += 1
        totals[at] += 10
        return totals[0]

    msd.export_c(msd.capture(count), tmp_path, example=(1,))
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(64)));
        static void run(int64_t at) {
          *(int64_t *)net_input(arena, 0) = at;
          printf("%d ", net_run(arena) ? -1 : *(const int32_t *)net_output(arena, 0));
        }
        int main(void) { net_reset(arena), run(1), run(2), run(-2), net_reset(arena), run(1); }
    """)
    assert run_program(tmp_path, tmp_path.glob("*.c")).stdout == "6 -1 17 6 "
    assert totals.tolist() == [5, 7]


def test_a_loop_stores_in_place_and_a_written_argument_is_an_output(tmp_path):
    def accumulate(x):
        for n in range(1, len(x)):
            x[n] += 0.5 * x[n - 1]

    x = random(300)
    report = msd.export_c(msd.capture(accumulate), tmp_path, example=(x,))
    assert report.ram_bytes < 2.5 * x.nbytes
    assert (tmp_path / "net.c").read_text().count(f", {x.nbytes});") <= 2
    (got,) = run_exported(tmp_path, [{"x": x}], [x])
    accumulate(x)
    assert_same(got, [x])


LOG, PLACES, SHARED = [], {"last": None}, np.zeros(4)
HALF = SHARED[:3]


def prints(x):
    print(x)
    return x


def selects(x):
    return x[x > 0]


def grows(x):
    LOG.append(x)
    return x


def starts_empty(x):
    last = x if PLACES["last"] is None else PLACES["last"]
    PLACES["last"] = x
    return x - last


def shares(x):
    SHARED[0] = x[0]
    return x + HALF


@pytest.mark.parametrize(
    ("function", "line", "problem"),
    [
        (prints, 1, "print"),
        (selects, 1, "shape that is known"),
        (grows, 1, "changes its kind or its size"),
        (starts_empty, 2, "make one before the export"),
        (shares, 0, "shares its memory"),
    ],
)
def test_what_c_cannot_do_is_an_error_that_names_the_line(function, line, problem, tmp_path):
    with pytest.raises(ExportError, match=problem) as caught:
        msd.export_c(msd.capture(function), tmp_path / "out", example=(random(3),))
    assert f"test_functions.py:{function.__code__.co_firstlineno + line}" in str(caught.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("function", "arguments", "problem"),
    [
        (msd.capture(root), {}, "needs example="),
        (msd.capture(root), {"example": random(3)}, "a tuple of its arguments"),
        (msd.capture(root), {"example": (random(3),), "state": {"y": "x"}}, "is for models"),
        (msd.capture(root), {"example": ()}, "TypeError"),
        (root, {"example": (random(3),)}, "msd.capture"),
    ],
)
def test_unfit_arguments_are_refused(function, arguments, problem, tmp_path):
    with pytest.raises(ExportError, match=problem):
        msd.export_c(function, tmp_path, **arguments)
