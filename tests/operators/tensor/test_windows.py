import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import runtime
from tests.support.cases import check_op, fitting_kernels


def random_window(rng, shape):
    """The sizes, the starts, the steps, and the key that NumPy takes for them."""
    sizes, starts, steps, key = [], [], [], []
    for size in shape:
        step = int(rng.choice([0, 1, 1, 2, -1, -3]))
        first, last = (int(x) for x in rng.integers(-size, size, 2))
        key.append(slice(first, last, step) if step else first)
        starts.append(np.array(key[-1].indices(size)[0] if step else first))
        sizes += [len(range(size)[key[-1]])] if step else []
        steps.append(step)
    return np.array(sizes, np.int64), starts, tuple(steps), tuple(key)


@pytest.mark.parametrize("seed", range(12))
def test_windows_are_those_of_basic_indexing(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = rng.integers(1, 9, seed % 3 + 1), ("u1", "f4", "f8", "c16")[seed % 4]
    x = rng.integers(100, size=shape).astype(dtype)
    sizes, starts, steps, key = random_window(rng, x.shape)
    known = [at for at in range(len(starts)) if rng.random() < 0.3]
    constants = [2 + at for at in known]
    got = check_op("ms_dispatch::Load", x, sizes, *starts, steps=steps, constants=constants)
    np.testing.assert_array_equal(got, x[key])

    content, want = rng.integers(100, size=sizes[seed % 2 :]).astype(dtype), x.copy()
    want[key], constants = content, [3 + at for at in known]
    inputs = (x, content, sizes, *starts)
    got = check_op("ms_dispatch::Store", *inputs, steps=steps, constants=constants)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("shape", "sizes", "starts", "steps"),
    [
        ((4,), [], [4], (0,)),
        ((4,), [], [-5], (0,)),
        ((4,), [3], [2], (1,)),
        ((4,), [3], [1], (-1,)),
        ((4, 0), [0], [4, 0], (0, 1)),
    ],
)
def test_a_window_outside_its_array_fails(shape, sizes, starts, steps):
    x, operands = np.zeros(shape), [np.array(sizes, np.int64), *map(np.array, starts)]
    for op, inputs in ("Load", [x, *operands]), ("Store", [x, np.zeros(()), *operands]):
        kernels = fitting_kernels(f"ms_dispatch::{op}", inputs, {"steps": steps}, ())
        assert kernels
        for kernel in kernels:
            plan = kernel.runner.plan([True] * len(inputs), {"steps": steps}, inputs)
            with pytest.raises(msd.Error, match="out of range"):
                runtime.Function(lambda _, plan=plan: plan, guard_bytes=True)(*inputs)


def test_append_takes_any_first_row():
    rows = check_op("ms_dispatch::Append", np.zeros((0, 0)), np.arange(3.0))
    rows = check_op("ms_dispatch::Append", rows, np.ones(3))
    np.testing.assert_array_equal(rows, [[0, 1, 2], [1, 1, 1]])


@pytest.mark.parametrize(("axis", "width"), [(0, 1), (0, 3), (1, 0), (1, 4), (1, 9)])
def test_sliding_windows_are_numpys(axis, width):
    x = np.arange(27, dtype=np.int16).reshape(3, 9)
    want = np.lib.stride_tricks.sliding_window_view(x, width, axis)
    got = check_op("ms_dispatch::Slide", x, [width], axis=axis)
    np.testing.assert_array_equal(np.moveaxis(got, axis + 1, -1), want, strict=True)


@pytest.mark.parametrize(("axis", "width"), [(0, 4), (1, -1), (2, 1)])
def test_a_sliding_window_must_fit(axis, width):
    with pytest.raises(msd.Error, match="no window"):
        check_op("ms_dispatch::Slide", np.zeros((3, 9)), [width], axis=axis)
