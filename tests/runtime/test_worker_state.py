"""Workers compute in their caller's floating-point mode and on its CPUs, whoever came before."""

import contextlib
import ctypes
import ctypes.util
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch.ort as ort
from tests.support.models import model, node, random
from tests.support.programs import function_of

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
#: Bits to set in the 32-bit words of an fenv_t.
MODES = {
    "x86_64": {"flush": {7: 0x8040}, "upward": {0: 0x800, 7: 0x4000}},
    "aarch64": {"flush": {0: 1 << 24}, "upward": {0: 1 << 22}},
}[platform.machine()]
#: Their product is subnormal, and is rounded down by default.
FACTORS = np.float32([1e-20, 1e-20])


@contextlib.contextmanager
def float_mode(name):
    usual = (ctypes.c_uint32 * 16)()
    LIBM.fegetenv(usual)
    changed = type(usual)(*usual)
    for word, bits in MODES[name].items():
        changed[word] |= bits
    LIBM.fesetenv(changed)
    try:
        yield
    finally:
        LIBM.fesetenv(usual)


def products_on_three_threads():
    def write(sketch, x):
        return [sketch.probe("share_product", [x], shape=(30,), params=[5_000_000])]

    (results,) = function_of(write, 3)(FACTORS)
    assert set(results >> 32) == {0, 1, 2}
    return set(results & 0xFFFFFFFF)


@pytest.mark.parametrize("mode", MODES)
def test_workers_take_on_their_callers_mode_and_drop_it_again(mode):
    (usual,) = products_on_three_threads()
    with float_mode(mode):
        changed = products_on_three_threads()
    assert changed == {0 if mode == "flush" else usual + 1}
    assert products_on_three_threads() == {usual}


def test_parallel_streams_do_so_too():
    seen = {}

    def note(x):
        seen[threading.get_ident()] = int((FACTORS[:1] * FACTORS[1:]).view(np.uint32)[0])
        return x

    nodes = [node("MatMul", f"x w{at}", f"m{at}") for at in (0, 1)]
    nodes += [node("Relu", f"m{at}", f"r{at}") for at in (0, 1)]
    nodes += [node("MatMul", f"r{at} w{at}", f"n{at}") for at in (0, 1)]
    feed, weights = {"x": random(256, 256)}, {f"w{at}": random(256, 256, seed=at) for at in (0, 1)}
    options = ort.SessionOptions()
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.inter_op_num_threads, options.intra_op_num_threads = 2, 1
    net = model([*nodes, node("Add", "n0 n1", "y")], feed, weights)
    session = ort.InferenceSession(net, options, kernels={"Relu": note})
    for flushes in (True, False, True):
        seen.clear()
        with float_mode("flush") if flushes else contextlib.nullcontext():
            session.run(None, feed)
        assert [bits == 0 for bits in seen.values()] == [flushes] * 2


def masks_of_all_threads():
    return [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]


def test_workers_follow_the_affinity_of_a_process_both_ways():
    allowed = os.sched_getaffinity(0)
    one = {min(allowed)}
    try:
        os.sched_setaffinity(0, one)
        time.sleep(0.005)
        products_on_three_threads()
        assert masks_of_all_threads().count(one) >= 3
    finally:
        os.sched_setaffinity(0, allowed)
    time.sleep(0.005)
    products_on_three_threads()
    assert all(mask == allowed for mask in masks_of_all_threads())


def test_a_thread_that_is_pinned_to_one_cpu_does_not_crowd_its_workers_there():
    allowed = os.sched_getaffinity(0)

    def pinned():
        os.sched_setaffinity(0, {min(allowed)})
        products_on_three_threads()
        return masks_of_all_threads()

    with ThreadPoolExecutor(1) as pool:
        assert sum(mask != allowed for mask in pool.submit(pinned).result()) <= 1
