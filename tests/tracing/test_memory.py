"""Results share memory as NumPy's do, and writes to a large array do not copy it."""

import tracemalloc

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.captures import assert_alike, assert_compiled, outcome

M = np.arange(12.0).reshape(3, 4)


def new_arrays(x):
    pointwise = (x * 2, x - x[0], x - x.mean(1, keepdims=True), x + np.ones(x.shape), x.T + 1)
    copies = (x.copy(), x.copy("F"), x.copy("K"), np.copy(x), np.array(x), np.asarray(x, "f4"))
    choices = (np.where(x > 2, x, 0), np.clip(x, 0, 1), np.round(x), np.nan_to_num(x), x[:, [0, 2]])
    lines = (np.cumsum(x, 0), np.cumprod(x, 1), np.sort(x), np.diff(x), np.roll(x, 1, 0))
    joined = (np.concatenate([x, x]), np.hstack([x, x]), np.vstack([x, x]), np.pad(x, 1))
    views = (np.exp(x).T, (x + 1)[::-1], (x + 2)[:, ::2], (x @ x.T).T * 2, x @ x.T)
    return *pointwise, *copies, *choices, *lines, *joined, *views, x.astype(int), np.zeros_like(x)


def test_results_are_in_numpys_order():
    fast = msd.capture(new_arrays, strict=True)
    for x in (M, np.asfortranarray(M), np.tile(M, 2)[:, ::2]):
        got, wanted = fast(x), new_arrays(x)
        assert_alike(got, wanted)
        assert [y.strides for y in got] == [y.strides for y in wanted]


def test_a_write_through_ravel_depends_on_that_order():
    def step(x):
        y = (x + 1).astype(np.float32)
        y.ravel()[0] = 9
        return y

    fast = msd.capture(step)
    assert_alike([fast(M), fast(M.T)], [step(M), step(M.T)])


def turned(x):
    return np.tanh(x + 1).transpose(1, 0, 2) * 2


def written_through_a_reshape(x):
    y = turned(x)
    y.reshape(-1)[0] = 9
    return y


def written_through_a_reduction(x):
    y = (x + 1).T.sum(1)
    y.ravel()[0] = 9
    return y


def read_in_memory_order(x):
    y = turned(x)
    return y.ravel("K")


def read_in_memory_order_after_a_python_line(x):
    y = turned(x)
    print(end="")
    return y.ravel("K")


def asked_for_strides(x):
    y = turned(x)
    return y.strides, y.flags.c_contiguous


def iterated(x):
    y = turned(x)
    return [float(each) for each in np.nditer(y)]


def returned_with_its_ravel(x):
    y = turned(x)
    return y, y.ravel()


@pytest.mark.filterwarnings("ignore:the captured function")
@pytest.mark.parametrize(
    "function",
    [
        written_through_a_reshape,
        written_through_a_reduction,
        read_in_memory_order,
        read_in_memory_order_after_a_python_line,
        asked_for_strides,
        iterated,
        returned_with_its_ravel,
    ],
)
def test_what_depends_on_the_order_of_three_axes_is_numpys(function):
    fast, cube = msd.capture(function), np.arange(24.0).reshape(2, 3, 4) / 24
    for x in (cube, cube.transpose(1, 0, 2)):
        got, wanted = fast(x), function(x)
        assert_alike(got, wanted)
        if function is returned_with_its_ravel:
            assert np.shares_memory(*got) == np.shares_memory(*wanted)


def recurrence(xs, h):
    outs = []
    for x in xs:
        h = np.tanh(h + x)
        outs.append(h)
    return outs, h


def with_pairs(xs, h):
    outs, c = [], h * 0
    for at, x in enumerate(xs):
        c = c + x
        h = np.tanh(h * c)
        outs.append((at, h))
    return outs, (h, c)


def held(xs, h):
    outs, h = [], h * 2
    for x in xs:
        if x[0] > 0:
            h = h + x
        outs.append(h)
    return outs, h


def kept_now_and_then(xs, h):
    outs = []
    for x in xs:
        h = h + x
        if x[0] > 0:
            outs.append(h)
    return outs, h


def repeated(xs, h):
    return [h * 2] * len(xs)


def overlapping(xs, h):
    ys = xs * 2
    return [ys[at : at + 2] for at in range(len(ys) - 1)]


def arrays_in(x):
    if isinstance(x, list | tuple):
        return [array for item in x for array in arrays_in(item)]
    return [x] if isinstance(x, np.ndarray) else []


@pytest.mark.filterwarnings("ignore:the captured function")
@pytest.mark.usefixtures("without_machine_code")
@pytest.mark.parametrize(
    "function", [recurrence, with_pairs, held, kept_now_and_then, repeated, overlapping]
)
def test_the_items_of_a_list_share_memory_as_they_would(function):
    fast = msd.capture(function, strict=function in (recurrence, with_pairs))
    for count in (12, 13, 0, 1, 14):
        xs, h = np.random.default_rng(count).standard_normal((count, 2)), np.ones(2)
        results = [each(xs, h) for each in (fast, function)]
        assert_alike(*results)
        got, wanted = (
            [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays]
            for arrays in ([h, *arrays_in(result)] for result in results)
        )
        assert got == wanted


def test_a_tuple_is_given_back_itself():
    state = (np.ones(2), 3)
    assert msd.capture(lambda state: (state[0] * 2, state), strict=True)(state)[1] is state


KEYS = [
    lambda i, j: (slice(None), i),
    lambda i, j: (i, j),
    lambda i, j: (i[:, None], slice(1, None), j),
    lambda i, j: (slice(None, None, -2), i, slice(1, 3)),
    lambda i, j: (..., i),
    lambda i, j: (1, slice(None), i),
    lambda i, j: (None, slice(1, 3), i, j),
]


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("key", KEYS)
def test_a_write_through_indices_lands_where_numpys_does(key, is_view):
    def step(cache, i, j):
        target = cache[-1, 1:, ::-1, 1:5] if is_view else cache
        target[key(i, j)] = target[key(j, j)] * 2 + np.arange(target[key(j, j)].shape[-1])
        target[key(j, i)] = -1
        return cache.sum()

    fast = msd.capture(step, strict=True)
    for i in ([0, 2], [-1, 0], [1, 1], [0, 4], [-5, 0], [1, 9]):
        ours, theirs = (np.arange(750.0).reshape(5, 5, 5, 6) for _ in range(2))
        i, j = np.array(i), np.array([1, -2])
        assert_alike((outcome(fast, ours, i, j), ours), (outcome(step, theirs, i, j), theirs))


def by_positions(cache, row, at):
    cache[:, at] = row
    return cache[:, :8] @ row + cache[0, at[0] * 1000, 0]


def by_batch(cache, row, at):
    cache[np.arange(2), at] = row
    return cache[:, :8] @ row + cache[0, at[0] * 1000, 0]


def with_a_mask(cache, row, at):
    cache[0, at[0]] = row
    return cache[0, :8][cache[0, :8, 0] > 1] @ row + cache[0, at[0] * 1000, 0]


@pytest.mark.parametrize("step", [by_positions, by_batch, with_a_mask])
def test_a_cache_is_written_in_place_and_restored_on_failure(step):
    fast, row = msd.capture(step, strict=True), np.full(8, 2.0)
    ours, theirs = np.ones((2, 20_000, 8)), np.ones((2, 20_000, 8))
    assert_alike(fast(ours, row, np.array([1, 2])), step(theirs, row, np.array([1, 2])))
    fast._latest.runner.wait()
    tracemalloc.start()
    try:
        result = fast(ours, row, np.array([3, 4]))
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_alike(result, step(theirs, row, np.array([3, 4])))
    assert_compiled(fast)
    if step is with_a_mask:
        assert fast.explain().tasks[0].kernel == "machine code"
    else:
        assert allocated + fast._latest.runner._function.arena_bytes < ours.nbytes / 20
    assert_alike(ours, theirs)
    runner, at = fast._latest.runner, np.array([50, 51])
    with pytest.raises(msd.Error):
        runner.call(ours, row, at)
    assert_alike(ours, theirs)
