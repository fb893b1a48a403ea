"""Segments as tasks and as machine code, against their ops' references."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.tracing.execution import Runner
from tests.support.segments import RandomSegment, evaluate


def check_call(runner, segment, arguments):
    """Gives whether the call succeeded."""
    before = [x.copy() for x in arguments]
    try:
        wanted = evaluate(segment.graph, [x.copy() for x in before])
    except msd.Error:
        with pytest.raises(msd.Error):
            runner.call(*arguments)
        np.testing.assert_equal(arguments, before)
        return False
    got = runner.call(*arguments)
    for output, (position, _) in segment.updates.items():
        assert got[output] is None
        got[output], before[position] = arguments[position], arguments[position]
    for result, expected in zip(got, wanted, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9, strict=True)
    np.testing.assert_equal(arguments, before)
    assert not any(np.shares_memory(got[0], x) for x in (*arguments, got[1]))
    return True


def check_random_segment(seed, is_compiled):
    random = RandomSegment(seed)
    with contextlib.nullcontext() if is_compiled else without_the_builder():
        runner = Runner(random.segment)
    assert check_call(runner, random.segment, random.arguments(1))
    runner.wait()
    assert (runner.report().tasks[0].kernel == "machine code") == is_compiled
    for integer in (0, 2, 3, 6, 7, 11, 31):
        arguments = random.arguments(integer)
        if integer == 7:
            arguments[:2] = map(np.asfortranarray, arguments[:2])
        check_call(runner, random.segment, arguments)


@contextlib.contextmanager
def without_the_builder():
    (handle,) = msd.fusion.builders.handles("capture", True)
    handle.remove()
    try:
        yield
    finally:
        msd.fusion.builders.add(handle.key, handle.value)


def seeds(quick, total):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x >= quick)) for x in range(total)]


@pytest.mark.parametrize("seed", seeds(14, 300))
def test_random_segments_as_tasks(seed):
    check_random_segment(seed, is_compiled=False)


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_random_segments_as_machine_code(seed):
    check_random_segment(seed, is_compiled=True)


def cache_step(cache, row, position, probe):
    evicted = cache[position].copy()
    cache[position] = row
    if row[0] > 0:
        cache[0, 0] += 1
    return cache[position - 2 : position + 1] @ evicted + cache[probe[0], 0]


def test_a_step_writes_to_its_cache_in_place_and_undoes_that_on_failure():
    fast, cache = msd.capture(cache_step, strict=True), np.ones((100_000, 8))
    fast(cache, np.full(8, 2.0), 5, np.array([5]))
    tracemalloc.start()
    try:
        result = fast(cache, np.full(8, 3.0), 6, np.array([0]))
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result, [11, 19, 27])
    assert allocated + fast._latest.runner._function.arena_bytes < cache.nbytes / 20
    with pytest.raises(IndexError):
        fast(cache, np.full(8, 4.0), 7, np.array([len(cache)]))
    assert cache[0, 0] == 4, "only the plain function's write has stayed"


def test_weights_in_fortran_order_are_not_copied():
    weights, x = np.arange(60_000.0).reshape(200, 300).T, np.ones(200)
    fast = msd.capture(lambda weights, x: weights @ x, strict=True)
    fast(weights, x)
    tracemalloc.start()
    try:
        result = fast(weights, x)
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result, weights @ x)
    assert allocated < weights.nbytes / 20
    np.testing.assert_array_equal(fast(weights[::-1], x), weights[::-1] @ x)
