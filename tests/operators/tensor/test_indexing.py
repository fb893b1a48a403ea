import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.layouts import check_strided
from tests.support.models import assert_matches_onnxruntime, model, node, random

every_width = pytest.mark.parametrize(
    "dtype", ["bool", "float16", "float32", "int64", "complex128"]
)
both_places = pytest.mark.parametrize("place", ["cpu", "reference"])


def values(*shape, dtype="float32", seed=0):
    return (random(*shape, seed=seed) * 9).round().astype(np.int64).astype(dtype)


def indices(size, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(-size, size, shape, dtype)


@every_width
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_of_any_type(dtype, axis):
    x, shape = values(4, 5, 6, dtype=dtype), [3, 4, 5]
    shape[axis] = 7
    where = indices(x.shape[axis], *shape, dtype=np.int32)
    check_op("GatherElements", x, where, axis=axis)
    check_op("ScatterElements", x, where, values(*shape, dtype=dtype, seed=1), axis=axis)


@every_width
@pytest.mark.parametrize(("batch_dims", "depth"), [(0, 1), (0, 3), (1, 1), (1, 2), (2, 1)])
def test_gathers_by_tuple(dtype, batch_dims, depth):
    x = values(4, 5, 6, dtype=dtype)
    check_op("GatherND", x, indices(4, *x.shape[:batch_dims], 3, depth), batch_dims=batch_dims)


def test_one_tuple_gives_a_scalar():
    assert check_op("GatherND", np.arange(6).reshape(2, 3), [1, -1]).tolist() == 5
    assert check_op("ScatterND", np.arange(3), [1], np.array(9)).tolist() == [0, 9, 2]


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint32", "int64"])
def test_repeated_indices_are_combined(reduction, dtype):
    x = values(3, 4, 5, dtype=dtype)
    for depth in (0, 1, 3):
        updates = values(9, *x.shape[depth:], dtype=dtype, seed=1)
        check_op("ScatterND", x, indices(3, 9, depth), updates, reduction=reduction, threads=(1,))
    updates = values(3, 9, 2, dtype=dtype)
    check_op("ScatterElements", x, indices(4, 3, 9, 2), updates, axis=1, reduction=reduction)


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("axis", [0, 1])
def test_indices_that_are_expanded_along_rows(reduction, dtype, axis):
    nodes = [
        node("Expand", "at shape", "spread"),
        node("ScatterElements", "x spread u", "y", axis=axis, reduction=reduction),
    ]
    feeds = {
        "x": values(9, 21, dtype=dtype),
        "at": indices(4, 8, 1),
        "u": values(8, 19, dtype=dtype),
    }
    assert_matches_onnxruntime(model(nodes, feeds, {"shape": np.array([8, 19])}), feeds)


def test_an_integer_mean_rounds_down_and_does_not_overflow():
    x, updates = np.array([127, -2, 5], np.int8), np.array([127, -1], np.int8)
    assert msd.ops.scatter_elements(x, [0, 1], updates, reduction="mean").tolist() == [127, -2, 5]


def test_any_strides():
    x, order = random(4, 5, 6), (2, 0, 1)
    check_strided("GatherElements", x, indices(5, 4, 2, 6), order=order, axis=1)
    check_strided("GatherND", x, indices(4, 7, 2), order=(1, 0, 2))
    check_strided("GatherND", x, indices(4, 7, 3), order=order)
    check_strided("ScatterND", x, np.array([[1], [3]]), random(2, 5, 6), order=order)


def test_no_indices_leave_the_data_as_it_is():
    x, nothing = random(3, 2), np.zeros((0, 2), np.int64)
    np.testing.assert_array_equal(check_op("ScatterElements", x, nothing, random(0, 2)), x)
    np.testing.assert_array_equal(check_op("ScatterND", x, nothing, random(0)), x)
    assert check_op("GatherND", x, nothing).shape == (0,)


@both_places
@pytest.mark.parametrize("bad", [3, -4, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, bad: msd.ops.gather_elements(x, [[0, bad]]),
        lambda x, bad: msd.ops.gather_nd(x, [[0, bad]]),
        lambda x, bad: msd.ops.scatter_elements(x, [[0, bad]], random(1, 2)),
        lambda x, bad: msd.ops.scatter_nd(x, [[bad, 0]], random(1)),
        lambda x, bad: msd.ops.tensor_scatter(x, random(3, 1), [0, 0, bad], axis=1),
        lambda x, bad: msd.ops.reverse_sequence(x[:2].copy(), [0, 1, bad]),
    ],
)
def test_an_index_out_of_range_is_an_error(place, bad, call):
    with msd.use(place), pytest.raises(msd.Error, match="out of range"):
        call(random(3, 3), bad)


@both_places
@pytest.mark.parametrize(
    "call",
    [
        lambda x: msd.ops.gather_elements(x, np.zeros((1, 4), np.int64)),
        lambda x: msd.ops.gather_elements(x, np.zeros((1, 1), np.float32)),
        lambda x: msd.ops.gather_nd(x, [[0, 0, 0]]),
        lambda x: msd.ops.gather_nd(x, [[0], [0]], batch_dims=1),
        lambda x: msd.ops.scatter_nd(x, [[0]], random(1, 2)),
        lambda x: msd.ops.scatter_nd(x, [[0]], np.zeros((1, 3), np.int8)),
        lambda x: msd.ops.tensor_scatter(x, random(3, 4), axis=1),
    ],
)
def test_inputs_that_do_not_fit_are_errors(place, call):
    with msd.use(place), pytest.raises(msd.errors.InputError):
        call(random(3, 3))


@pytest.mark.parametrize(
    ("mode", "starts"), [("linear", None), ("linear", [0, 4]), ("circular", [6, -9])]
)
def test_a_cache_is_updated(mode, starts):
    check_op("TensorScatter", random(2, 3, 7, 5), random(2, 3, 3, 5), starts, mode=mode)


@pytest.mark.parametrize("batch_axis", [0, 1])
def test_sequences_are_reversed(batch_axis):
    axes = {"batch_axis": batch_axis, "time_axis": 1 - batch_axis}
    check_op("ReverseSequence", random(4, 4, 3), [4, 0, 1, 3], **axes)
