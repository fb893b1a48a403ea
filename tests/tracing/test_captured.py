import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd

X = np.arange(6, dtype=np.float32).reshape(2, 3)
STATE = np.zeros(3, np.float32)
HISTORY = []
GENERATOR = np.random.default_rng(0)


@msd.capture
def doubled(x):
    """Twice x."""
    return x * 2


def halved(x):
    return x / 2


def test_it_looks_like_its_function_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(msd.capture(halved)))(X), X / 2)


def test_what_makes_it_trace_again():
    traces = []

    @msd.capture
    def step(x, *, scale=1.0):
        traces.append(1)
        return x * scale

    calls = [
        (X, {}, 1),
        (np.ones((7, 9), np.float32), {}, 1),
        (X.T, {}, 1),
        (X.astype(float), {}, 2),
        (X[0], {}, 3),
        (X, {"scale": 2.0}, 4),
        (X, {"scale": 2.0}, 4),
        (X, {"scale": 3.0}, 5),
    ]
    for x, keywords, count in calls:
        np.testing.assert_array_equal(
            step(x, **keywords), x * keywords.get("scale", 1), strict=True
        )
        assert len(traces) == count


def test_a_branch_on_a_size_is_guarded():
    fast = msd.capture(lambda x: (x + 1,) if x.shape[0] > 2 else -x)
    np.testing.assert_array_equal(fast(X), -X)
    np.testing.assert_array_equal(fast(X.T)[0], X.T + 1)
    np.testing.assert_array_equal(fast(X), -X)


def test_weights_are_copied_when_traced():
    weights = np.ones(3, np.float32)
    fast = msd.capture(lambda x: x * weights)
    fast(X)
    weights[:] = 5
    np.testing.assert_array_equal(fast(X), X)


def test_methods_nested_arguments_and_nested_captures():
    class Cell:
        bias = 1

        @msd.capture
        def step(self, state, *, extra):
            return doubled(state["h"][0]) + extra + self.bias

    np.testing.assert_array_equal(Cell().step({"h": [X]}, extra=X), X * 3 + 1)


def test_results_belong_to_the_caller():
    first, second = msd.capture(lambda x: (x, x))(X)
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)


@pytest.mark.parametrize("shape", [None, lambda x, *, by: msd.Spec(x.dtype, x.shape)])
def test_a_users_op_runs_its_kernel_on_every_call(shape):
    @msd.op(name="shift", domain="tracing_test", shape=shape)
    def shift(x, *, by):
        return x + by

    seen = []
    shift.register(precision="float32")(lambda x, *, by: seen.append(x.shape) or x + by)
    fast = msd.capture(lambda x: shift(x * 2, by=1.0) - x)
    for x in (X, X.T):
        np.testing.assert_array_equal(fast(x), x + 1)
    assert seen == [(2, 3), (3, 2)]


def test_explain_names_the_lines_and_shows_fusion():
    fast = msd.capture(lambda x: np.tanh(x * 2 + 1) * x)
    with pytest.raises(msd.Error, match="nothing to explain"):
        fast.explain()
    fast(X)
    (task,) = fast.explain().tasks
    assert task.nodes[0].startswith("test_captured.py:")


def test_threads_share_one_function():
    inputs = [np.full((n, 5), n, np.float32) for n in range(1, 40)]
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, pool.map(msd.capture(halved), inputs), strict=True):
            np.testing.assert_array_equal(got, x / 2)


def branches(x):
    return x if x.sum() > 0 else -x  # refused


def writes_argument(x):
    x += 1  # refused


def writes_view_of_argument(x):
    row = x[0]
    row[1] = 2  # refused


def writes_weights(x):
    STATE[:] = x[0]  # refused


def adds_to_weights(x, state=STATE):
    state += x[0]  # refused


def unknown_call(x):
    return np.linalg.svd(x)  # refused


def masks(x):
    return x[x > 1]  # refused


def swallows_the_error(x):
    try:
        return float(x[0, 0])  # refused
    except TypeError:
        return x


def reads_what_a_reshape_may_have_changed(x):
    y = x + 1
    flat = y.reshape(-1)
    flat += 1
    return y * 2  # refused


def reads_what_einsum_may_have_changed(x):
    y = x + 1
    np.einsum("ij->ji", y)[0] = 0
    return y * 2  # refused


def reads_what_a_contiguous_form_may_have_changed(x):
    y = x + 1
    np.ascontiguousarray(y.T)[0] = 0
    return y * 2  # refused


def keeps_a_history(x):
    HISTORY.append(x)
    return np.stack(HISTORY)  # refused


def draws(x):
    return x + np.random.rand(3)  # refused


def draws_from_a_generator(x):
    return x + GENERATOR.random(3)  # refused


def formats_a_value(x):
    return f"{x.sum():.2f}"  # refused


@pytest.mark.parametrize(
    "function",
    [
        branches,
        writes_argument,
        writes_view_of_argument,
        writes_weights,
        adds_to_weights,
        unknown_call,
        masks,
        swallows_the_error,
        reads_what_a_reshape_may_have_changed,
        reads_what_einsum_may_have_changed,
        reads_what_a_contiguous_form_may_have_changed,
        keeps_a_history,
        draws,
        draws_from_a_generator,
        formats_a_value,
    ],
)
def test_a_refusal_names_its_line(function):
    with pytest.raises(msd.Error, match=r"test_captured.py:\d+: .*\n.*# refused"):
        msd.capture(function)(X.copy())
    assert not STATE.any()


@pytest.mark.parametrize("first", [STATE, None])
def test_state_in_an_attribute_is_refused_and_left_as_it_was(first):
    class Cell:
        def step(self, x):
            self.h = x[0] if self.h is None else self.h + x[0]
            return self.h

    cell = Cell()
    cell.h = first
    with pytest.raises(msd.Error, match=r"test_captured.py:\d+: .*keeps an array in 'h'"):
        msd.capture(cell.step)(X)
    assert cell.h is first


@pytest.mark.parametrize("change", [lambda s: s.append(s[0] * 2), lambda s: s.reverse(), list.pop])
def test_changing_a_list_among_the_arguments_is_refused(change):
    with pytest.raises(msd.Error, match=r"keeps an array|must not change"):
        msd.capture(lambda state: change(state))([X, X])


def test_a_constant_may_be_cached():
    cache = {"mask": None}

    @msd.capture
    def masked(x):
        if cache["mask"] is None:
            cache["mask"] = np.triu(np.ones((2, 3)))
        return x * cache["mask"]

    for x in (X, X.astype(np.int32)):
        np.testing.assert_array_equal(masked(x), np.triu(x))
    assert type(cache["mask"]) is np.ndarray


def test_only_a_scalar_argument_may_be_added_to():
    @msd.capture
    def tick(time):
        time += 1
        return time

    assert [tick(np.float32(n)) for n in (1, 5)] == [2, 6]
    with pytest.raises(msd.Error, match="must not write to an argument"):
        tick(np.zeros((), np.float32))


@pytest.mark.parametrize(
    "odd", [np.ma.masked_less(X, 2), X.view(np.matrix)], ids=["mask", "matrix"]
)
def test_arrays_with_arithmetic_of_their_own_are_refused(odd):
    for function, argument in ((halved, odd), (lambda x: x * odd, X)):
        with pytest.raises(msd.Error, match=type(odd).__name__):
            msd.capture(function)(argument)


def test_a_traced_array_cannot_be_kept():
    kept = []
    msd.capture(lambda x: kept.append(x) or x + 1)(X)
    with pytest.raises(msd.Error, match="after its tracing ended"):
        kept[0] + 1
