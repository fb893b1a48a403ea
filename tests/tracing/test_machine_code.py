"""Captured loops as machine code: its answers, its failures, and what decides that it runs."""

import contextlib
import copy
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.fusion.background import Job
from ms_dispatch.fusion.compiler import Compilation
from tests.support.loop_programs import PROGRAMS
from tests.support.processes import FAILING_COMPILER, needs_posix
from tests.tracing.test_execution import without_the_builder


def kernels(fast):
    return [task.kernel for task in fast.explain().tasks]


def compiled(function, *arguments):
    fast = msd.capture(function, strict=True)
    fast(*copy.deepcopy(arguments))
    fast._latest.runner.wait()
    return fast


@contextlib.contextmanager
def compiler_held_up():
    """Jobs take turns, so none ends while this one waits."""
    has_begun, may_end = threading.Event(), threading.Event()
    Job(lambda: has_begun.set() or may_end.wait(), may_end.set).start()
    has_begun.wait()
    try:
        yield
    finally:
        may_end.set()


def assert_alike(got, wanted):
    if isinstance(wanted, tuple | list):
        for pair in zip(got, wanted, strict=True):
            assert_alike(*pair)
    else:
        tolerance = 2e-4 if np.asarray(wanted).dtype == np.float32 else 1e-10
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def check_sizes(name, fast, sizes):
    function, make = PROGRAMS[name]
    for size in sizes:
        ours, theirs = (make(np.random.default_rng(size), size) for _ in range(2))
        assert_alike((fast(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_answers_alike_as_tasks_and_as_machine_code(name):
    fast = msd.capture(PROGRAMS[name][0], strict=True)
    with compiler_held_up():
        check_sizes(name, fast, [11, 12])
        assert kernels(fast)[0] == "tasks"
    fast._latest.runner.wait()
    check_sizes(name, fast, [13, 2, 3, 67])
    assert kernels(fast)[0] == "machine code"
    assert not fast.explain().python_lines


def test_a_loop_that_only_checks_becomes_machine_code():
    def checked(x):
        for sample in x:
            if sample < 0:
                raise ValueError("negative")
        return x * 2

    fast = compiled(checked, np.arange(50.0))
    assert kernels(fast)[0] == "machine code"
    assert_alike(fast(np.ones(50)), np.full(50, 2.0))
    with pytest.raises(ValueError, match="negative"):
        fast(-np.ones(50))


def test_waiting_outlasts_a_start_that_another_thread_has_only_begun(monkeypatch):
    job, start, begun = Job(lambda: abs, lambda: None), threading.Thread.start, threading.Event()

    def start_late(thread):
        begun.set()
        time.sleep(0.05)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_late)
    start(threading.Thread(target=job.start))
    begun.wait()
    job.start()
    job.wait()
    assert job.kernel is abs


def fill(x, places):
    for i in range(len(places)):
        x[places[i]] += 1
    for i in range(places[0]):
        x[i] = -1


@pytest.mark.parametrize("places", [[3] * 10 + [500], [501] + [-1] * 10, [*range(10), -501]])
def test_a_failed_run_is_undone_before_python_runs(places):
    fast, places = compiled(fill, np.zeros(500), np.arange(11)), np.array(places)
    assert kernels(fast) == ["machine code"]
    ours, theirs = np.zeros(500), np.zeros(500)
    for function, x in (fast, ours), (fill, theirs):
        with pytest.raises(IndexError):
            function(x, places)
    np.testing.assert_array_equal(ours, theirs)


def running_peak(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = msd.ops.relu(x[i]).max()
    return out


X = np.random.default_rng(0).standard_normal((20, 3))


def test_without_the_builder_a_loop_runs_as_tasks():
    with without_the_builder():
        fast = compiled(running_peak, X)
    assert "no builder" in fast.explain().tasks[0].reason
    assert_alike(fast(X), running_peak(X))


def test_a_node_with_no_coder_is_called_out_to():
    assert kernels(compiled(running_peak, X)) == ["machine code"]
    (handle,) = msd.codegen.coders.handles("capture", "any", "ReduceMax")
    handle.remove()
    try:
        fast = compiled(running_peak, X)
    finally:
        msd.codegen.coders.add(handle.key, handle.value)
    assert_alike(fast(X), running_peak(X))
    assert [task.op for task in fast.explain().tasks] == ["Loop", "ReduceMax"]


def sorted_columns(x):
    for _ in range(len(x)):
        order, values = np.argsort(x, 0, kind="stable"), np.sort(x, 0)
    return order, values


def test_short_lines_are_sorted_as_long_ones_are():
    fast, rng = compiled(sorted_columns, X), np.random.default_rng(0)
    for length in (20, 1, 32, 33, 70):
        x = rng.choice([np.nan, -np.inf, 1, 2, 3], (length, 3))
        assert_alike(fast(x), sorted_columns(x))
        assert length != 20 or kernels(fast) == ["machine code"]
        fast._latest.runner.wait()
    assert kernels(fast)[0] == "machine code"


def test_a_users_kernel_is_called_out_to():
    with msd.ops.relu.register(precision="float64")(lambda x: x + 100):
        fast = compiled(running_peak, X)
        assert_alike(fast(X), X.max(1) + 100)
        assert kernels(fast)[0] == "machine code"


def test_no_compiler_is_no_fault(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    fast = compiled(running_peak, X)
    assert "no C compiler" in fast.explain().tasks[0].reason
    assert_alike(fast(X), running_peak(X))


def test_a_failing_compiler_warns(monkeypatch):
    monkeypatch.setenv("CC", FAILING_COMPILER)
    with pytest.warns(RuntimeWarning, match="without machine code"):
        fast = compiled(running_peak, X)
    assert_alike(fast(X), running_peak(X))


def test_the_cache_serves_the_first_call(monkeypatch):
    compiled(running_peak, X)
    monkeypatch.delattr(Compilation, "_compile")
    fast = msd.capture(running_peak)
    fast(X)
    assert kernels(fast) == ["machine code"]


def count_up(x, count):
    for i in range(count):
        x[i % 4] += 1


def test_a_long_call_starts_again_as_machine_code():
    fast, x = msd.capture(count_up, strict=True), np.zeros(4)
    fast(x, 400_000_000)
    np.testing.assert_array_equal(x, [1e8] * 4)
    assert kernels(fast) == ["machine code"]


def test_threads_share_machine_code():
    fast, arrays = compiled(count_up, np.zeros(4), 40), [np.zeros(4) for _ in range(3)]
    threads = [threading.Thread(target=fast, args=(x, 4_000_000)) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(arrays, np.full((3, 4), 1e6))


@needs_posix
def test_a_process_does_not_wait_for_its_compiler(tmp_path, monkeypatch, cache_folder):
    slow = tmp_path / "slow-cc"
    slow.write_text('#!/bin/sh\ntouch "$0.began"\nsleep 600\n')
    slow.chmod(0o700)
    monkeypatch.setenv("CC", str(slow))
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, numpy as np, ms_dispatch as msd\n"
        "@msd.capture\n"
        "def total(x):\n"
        "    return sum(v for v in x)\n"
        "total(np.ones(99)), total(np.ones(99))\n"
        "while not os.path.exists(os.environ['CC'] + '.began'):\n"
        "    time.sleep(0.01)\n"
        "assert 'not ready' in str(total.explain())\n"
    )
    subprocess.run([sys.executable, script], check=True, timeout=100)
    assert not list((cache_folder / "kernels").iterdir())


def prefix_means(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = x[max(i - 3, 0) : i + 1].mean()
    return out


def test_tasks_leave_a_loop_that_would_copy_much_to_python():
    x = np.arange(9000.0)
    with without_the_builder():
        fast = msd.capture(prefix_means, strict=True)
        assert_alike(fast(x), prefix_means(x))
    assert "Python" in kernels(fast)
