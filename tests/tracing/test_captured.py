"""The captured function as an object: when it compiles, and what it says of itself."""

import gc
import importlib.util
import linecache
import pickle
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.calls import python_calls
from tests.support.captures import assert_alike, assert_compiled

pytestmark = pytest.mark.usefixtures("without_machine_code")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@msd.capture
def doubled(x):
    """Twice x."""
    return x * 2


def halved(x):
    return x / 2


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_it_looks_like_its_function_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert_alike(pickle.loads(pickle.dumps(msd.capture(halved)))(X), X / 2)


def test_numbers_and_sizes_share_a_variant_where_dtypes_and_ranks_do_not():
    def step(x, *, scale):
        return x * scale

    fast = msd.capture(step, strict=True)
    calls = [(X, 1), (X, 1), (X[:1], 2), (np.tile(X, (4, 1)), 2), (X.astype(int), 3), (X[0], 4)]
    for scale, (x, count) in enumerate(calls):
        assert_alike(fast(x, scale=scale / 2), step(x, scale=scale / 2))
        assert len(fast._variants) == count


def test_methods_nested_arguments_and_nested_captures():
    class Cell:
        bias = 1

        @msd.capture
        def step(self, state, *, extra):
            return doubled(state["h"][0]) + extra + self.bias

    assert_alike(Cell().step({"h": [X]}, extra=X), X * 3 + 1)
    assert_compiled(Cell.step)


@pytest.mark.parametrize("shape", [None, lambda x, *, by: msd.Spec(x.dtype, x.shape)])
def test_a_users_op_runs_its_kernel_on_every_call(shape):
    @msd.op(name="shift", domain="tracing_test", shape=shape)
    def shift(x, *, by):
        return x + by

    seen = []
    shift.register(precision="float32")(lambda x, *, by: seen.append(x.shape) or x + by)
    fast = msd.capture(lambda x: shift(x * 4 / 2, by=1.0) - x, strict=shape is not None)
    for x in (X, X.T):
        assert_alike(fast(x), x + 1)
    assert seen == [(2, 3), (3, 2)]


def test_a_kernel_counts_from_its_registration_to_its_removal():
    fast = msd.capture(lambda x: msd.ops.relu(x - 3) * 2, strict=True)
    assert_alike(fast(X), np.maximum(X - 3, 0) * 2)
    with msd.ops.relu.register(precision="float32")(lambda x: np.maximum(x, x / 2)):
        assert_alike(fast(X), np.maximum(X - 3, (X - 3) / 2) * 2)
    assert_alike(fast(X), np.maximum(X - 3, 0) * 2)


def test_numpys_functions_do_not_get_a_users_kernel():
    with msd.ops.tanh.register(precision="float32")(lambda x: x.clip(-1, 1)):
        assert_alike(msd.capture(lambda x: np.tanh(x) * 2, strict=True)(X), np.tanh(X) * 2)


def test_explain_names_the_lines_and_shows_fusion():
    fast = msd.capture(lambda x: np.tanh(x * 2 + 1) * x)
    with pytest.raises(msd.Error, match="nothing to explain"):
        fast.explain()
    (task,) = fast.explain(X).tasks
    assert task.nodes[0].startswith("test_captured.py:")
    assert "run as Python: none" in str(fast.explain())


def test_threads_share_one_function():
    inputs = [np.full((n, 5), n, np.float32) for n in range(1, 40)]
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(inputs, pool.map(msd.capture(halved), inputs), strict=True):
            assert_alike(got, x / 2)


@pytest.mark.parametrize("strict", [False, True])
def test_threads_that_write_to_rows_of_one_array_lose_nothing(strict):
    """A strided array is copied for a run, and copied back. The op lets another thread in."""

    @msd.op(
        name=f"pause{strict}", domain="tracing_test", shape=lambda x: msd.Spec(x.dtype, x.shape)
    )
    def pause(x):
        time.sleep(0.01)
        return x + 1

    def step(table, at):
        table[at] = pause(table[at])

    fast, table = msd.capture(step, strict=strict), np.zeros((3, 4)).T
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: fast(table, at % 4), range(20)))
    assert_alike(table, np.full((4, 3), 5.0))


def test_a_loop_that_waits_for_another_thread_ends():
    def spin(state, x):
        while not state.is_stopped:
            x = x * 0.5

    state = types.SimpleNamespace(is_stopped=False)
    with pytest.raises(msd.Error, match="another thread"):
        msd.capture(spin, strict=True)(state, X)
    threading.Timer(0.1, setattr, (state, "is_stopped", True)).start()
    with warnings.catch_warnings(action="ignore"):
        msd.capture(spin)(state, X)
    assert state.is_stopped


def test_it_keeps_no_argument_alive():
    fast = msd.capture(lambda x, n: x[:n] * len(x), strict=True)
    # Nor may it count on a collection, which does nothing while another thread is in one.
    gc.disable()
    try:
        for size in (3, 4, 5):
            x = np.ones(size)
            fast(x, 2)
            watch = weakref.ref(x)
            del x
            assert watch() is None
    finally:
        gc.enable()


def test_strict_raises_at_the_line_before_anything_has_run():
    def step(x):
        x += 1
        print(x)  # the culprit

    x = X.copy()
    with pytest.raises(msd.Error, match=r"test_captured.py:\d+: print .*\n.*# the culprit"):
        msd.capture(step, strict=True)(x)
    assert_alike(x, X)


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (eval("lambda x: x * 2"), X, "source of <lambda> is not available"),
        (halved, np.ma.masked_less(X, 2), "MaskedArray"),
        (lambda x: repr(x), X, "repr"),
        (fibonacci, 15, "recursion"),
    ],
)
def test_what_stays_wholly_in_python_warns_once(function, argument, reason):
    fast = msd.capture(function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert repr(fast(argument)) == repr(function(argument))
    assert len(caught) == 1 and reason in str(caught[0].message)
    assert reason in str(fast.explain())


def test_a_function_whose_structure_never_repeats_stops_compiling():
    fast = msd.capture(lambda x, name: (x + 1, name))
    with pytest.warns(RuntimeWarning, match="too often"):
        for at in range(40):
            assert_alike(fast(X, str(at)), (X + 1, str(at)))


def test_a_file_that_has_changed_since_its_import_is_not_believed(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def step(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def step(x):\n    return x - 1\n")
    with pytest.warns(RuntimeWarning, match="not what was imported"):
        assert_alike(msd.capture(module.step)(X), X + 1)


def test_a_notebooks_cell_compiles(monkeypatch):
    """IPython keeps a cell's text in linecache alone, and compiles each statement by itself."""
    lines = ["import numpy as np\n", "def step(x):\n", "    return np.tanh(x) + 1\n"]
    monkeypatch.setitem(linecache.cache, "<cell 1>", (1, None, lines, "<cell 1>"))
    scope = {}
    for text in (lines[0], "\n" + "".join(lines[1:])):
        exec(compile(text, "<cell 1>", "exec"), scope)
    assert_alike(msd.capture(scope["step"], strict=True)(X), np.tanh(X) + 1)


def test_calls_after_the_first_stay_out_of_python():
    x, fast = np.ones(8), msd.capture(lambda x: np.tanh(x) * x + 1)
    fast(x)
    assert [python_calls(fast, x) for _ in range(5)] == [0] * 5
