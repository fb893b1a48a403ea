"""Many threads at once on one op, registry, session, stream and captured function.

With a GIL this shows little that other tests do not. It is for a free-threaded Python, and TSan.
"""

import contextlib
import copy
import importlib
import os
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import model, node, open_session, random
from tests.support.processes import run_script

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 2000 if IS_FREE_THREADED else 100
THREADS = 4


def contend(work, meanwhile=None):
    """Runs `work(thread, round)` on every thread, and repeats `meanwhile()` until they are done."""
    start = threading.Barrier(THREADS)

    def repeat(thread):
        start.wait()
        for each in range(ROUNDS):
            work(thread, each)

    with ThreadPoolExecutor(THREADS) as pool:
        workers = [pool.submit(repeat, thread) for thread in range(THREADS)]
        while meanwhile and not all(worker.done() for worker in workers):
            meanwhile()
        for worker in workers:
            worker.result()


@pytest.fixture(scope="module", autouse=True)
def extensions():
    """They are loaded first, as TSan finds no names to suppress in what follows its first race."""
    paths = Path(msd.__file__).parent.glob(f"*/*{EXTENSION_SUFFIXES[0]}")
    names = [f"ms_dispatch.{path.parent.name}.{path.name.split('.')[0]}" for path in paths]
    return [importlib.import_module(name).__name__ for name in names]


def test_no_extension_turns_the_gil_on(extensions):
    has_gil = run_script(f"""
        import sys, {", ".join(extensions)}
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """)
    assert extensions and has_gil.strip() == str(not IS_FREE_THREADED)


UNLOCKED_CALLS = """
import ctypes, threading
import ms_dispatch as msd

answer = msd.op(lambda x: None, name="Answer")

def call():
    ctypes.CDLL(None).AnnotateIgnoreSyncBegin(b"", 0)  # as if this thread took no lock
    while True:
        answer(1.0)

answer(1.0)
threading.Thread(target=call, daemon=True).start()
for _ in range(2000):
    answer.register()(lambda x: None).remove()
"""


@pytest.mark.skipif(
    not (IS_FREE_THREADED and "tsan" in os.environ.get("LD_PRELOAD", "")),
    reason="it checks the settings of TSan on a free-threaded Python",
)
def test_what_is_suppressed_does_not_hide_a_missing_lock():
    done = subprocess.run([sys.executable, "-c", UNLOCKED_CALLS], capture_output=True, text=True)
    assert "ThreadSanitizer: data race" in done.stderr
    assert "Dispatcher_forget" in done.stderr, done.stderr


def test_eager_calls_keep_to_their_own_arrays():
    def work(thread, each):
        x = np.full((1 + each % 5, 3 + thread), thread + each, np.float32)
        assert (msd.ops.add(x, x) == 2 * (thread + each)).all()
        assert (msd.ops.mul(x, 3) == 3 * (thread + each)).all()
        assert np.allclose(msd.ops.softmax(x), 1 / (3 + thread))
        assert (msd.ops.matmul(x, np.ones_like(x.T)) == (3 + thread) * (thread + each)).all()

    contend(work)


def test_calls_while_a_list_among_their_arguments_changes():
    @msd.op
    def first(x, items):
        return x

    x, numbers, arrays = np.ones((1, 1), np.float32), [], []

    def work(thread, each):
        assert first(x, numbers) is x
        assert first(x, arrays) is x

    def refill():
        numbers.extend([1.0] * 1000)
        arrays.extend([x] * 1000)
        numbers.clear()
        arrays.clear()

    contend(work, refill)


def test_calls_and_lookups_while_kernels_come_and_go(msd_registries):
    @msd.op
    def answer(x):
        return "reference"

    answer.register(name="lasting")(lambda x: "lasting")
    x = np.float32([-1, 2])

    def work(thread, each):
        assert answer(x) in ("lasting", "passing")
        assert msd.lookup(answer)[-1].name == "lasting"
        assert msd.ops.relu(x).tolist() == [0, 2]

    def come_and_go():
        answer.register(name="passing")(lambda x: "passing").remove()
        msd.ops.relu.register(precision="float32")(lambda x: np.maximum(x, 0)).remove()

    contend(work, come_and_go)
    assert answer(x) == "lasting"


def test_every_thread_sees_what_it_has_just_registered(msd_registries):
    @msd.op
    def answer(x):
        return None

    types = ["float32", "float64", "int32", "int64"]

    def work(thread, each):
        if each % 10 == 0:
            x = np.ones(1, types[thread])
            kernel = answer.register(precision=types[thread])(lambda x: each)
            assert answer(x) == each
            kernel.remove()
            assert answer(x) is None

    contend(work)


@pytest.mark.parametrize("has_python_kernel", [False, True])
def test_runs_of_one_session_keep_to_their_own_arenas(has_python_kernel):
    kept = [None]

    def negate(x):
        kept[0] = x
        return -x

    weights = np.eye(8, dtype=np.float32)
    nodes = [node("MatMul", "x w", "a"), node("Neg", "a", "b"), node("MatMul", "b w", "y")]
    net = model(nodes, {"x": random(2, 8)}, {"w": weights})
    session = open_session(net, kernels={"Neg": negate} if has_python_kernel else {})

    def work(thread, each):
        x = np.full((2, 8), thread * ROUNDS + each, np.float32)
        assert (session.run(None, {"x": x})[0] == -x).all()

    contend(work)


def test_a_stream_loses_no_step_and_shows_no_half_of_one():
    ones = np.ones(4, np.float32)
    nodes = [node("Add", "x a", "next_a"), node("Add", "x b", "next_b"), node("Neg", "next_a", "y")]
    net = model(nodes, dict.fromkeys("xab", ones), outputs="y next_a next_b")
    step, counts = open_session(net).stream({"next_a": "a", "next_b": "b"}), []

    def work(thread, each):
        with contextlib.suppress(msd.Error):
            counts.append(-step({"x": ones})[0][0])

    def read():
        state = copy.copy(step).state
        assert state["a"][0] == state["b"][0]

    contend(work, read)
    assert sorted(counts) == list(range(1, int(step.state["a"][0]) + 1))


SETTINGS = {"offset": np.zeros(3), "gains": [1.0, 1.0]}


def scaled(x, by):
    return x * by * SETTINGS["gains"][1] + SETTINGS["offset"]


def summed(x, by):
    for i in range(len(x)):
        x[i] *= by
    return x.sum() + SETTINGS["offset"]


@pytest.mark.parametrize("function", [scaled, summed])
def test_a_captured_function_while_what_it_reads_is_replaced(function):
    fast = msd.capture(function, strict=True)

    def work(thread, each):
        by = float(thread * ROUNDS + each)
        assert (fast(np.ones(3), by) == function(np.ones(3), by)).all()

    def replace():
        SETTINGS["offset"], SETTINGS["gains"] = np.zeros(3), [1.0, float("1")]

    contend(work, replace)
    fast._latest.runner.wait()
    contend(work, replace)
