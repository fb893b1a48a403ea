import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("axis", range(-1, 4))
def test_concat(axis):
    parts = (X, np.take(X, [], axis), np.take(X, [1], axis))
    np.testing.assert_array_equal(
        check_op("Concat", *parts, axis=axis), np.concatenate(parts, axis)
    )


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("indices", [-1, [1], [[0, -2], [1, 1]]])
@pytest.mark.parametrize("constants", [(), (1,)])
def test_gather(dtype, axis, indices, constants):
    check_op("Gather", X.astype(dtype), np.array(indices, np.int32), axis=axis, constants=constants)


@pytest.mark.parametrize("place", ["cpu", "reference"])
@pytest.mark.parametrize("index", [2, -3, 2**62, -(2**63)])
def test_gather_refuses_an_index_out_of_range(place, index):
    with msd.use(place), pytest.raises(msd.Error, match="out of range"):
        msd.ops.gather(X, np.array([0, index]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("seed", range(12))
def test_pad_agrees_with_numpy(mode, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rng.integers(1, 5, 3)).astype(np.float32)
    pads = rng.integers(0, 9, 6) * rng.integers(0, 2, 6)
    want = np.pad(x, pads.reshape(2, 3).T, mode)
    np.testing.assert_array_equal(check_op("Pad", x, pads, mode=mode), want)


def test_pad_crops_and_fills_chosen_axes():
    got = check_op("Pad", X, [2, -1, -2, 1], 9.0, [-1, 1])
    want = np.pad(X[:, 1:, :, :3], [(0, 0), (0, 1), (0, 0), (2, 0)], constant_values=9)
    np.testing.assert_array_equal(got, want)


def test_tile():
    assert check_op("Tile", X, [1, 2, 0, 3]).shape == (2, 6, 0, 15)
    np.testing.assert_array_equal(check_op("Tile", X, [2, 1, 1, 3]), np.tile(X, (2, 1, 1, 3)))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("terms", [(2, 11, 3), (5, -4, -2), (3, 3, 1), (3, 0, 1)])
def test_range(dtype, terms):
    got = check_op("Range", *(np.array(term, dtype) for term in terms))
    np.testing.assert_array_equal(got, np.arange(*terms, dtype=dtype), strict=True)


def test_a_range_may_span_more_than_its_type_holds():
    terms = -(2**62) - 1, 2**62 + 9, 2**62
    got = check_op("Range", *(np.array(term, np.int64) for term in terms))
    assert got.tolist() == [*range(*terms)]


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(mode):
    x = np.arange(2 * 8 * 3 * 5, dtype=np.int32).reshape(2, 8, 3, 5)
    spread = check_op("DepthToSpace", x, blocksize=2, mode=mode)
    assert spread[0, 0, 0, 1] == x[0, 2 if mode == "DCR" else 1, 0, 0]
    np.testing.assert_array_equal(check_op("SpaceToDepth", spread, blocksize=2, mode=mode), x)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize(("channels", "blocksize"), [(1, 2), (3, 3), (7, 2)])
def test_pixel_shuffle_of_a_channels_last_image(mode, channels, blocksize):
    shape = (2, 53, 101, channels * blocksize**2)
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).transpose(0, 3, 1, 2)
    check_op("DepthToSpace", x, blocksize=blocksize, mode=mode)


@pytest.mark.parametrize("seed", range(40))
def test_copy_between_any_two_orders(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([1, 2, 2, 3, 5, 19, 600])[: rng.integers(2, 7)]
    x = rng.integers(0, 250, shape).astype(rng.choice(["uint8", "int16", "float32", "int64"]))
    check_op("Tile", x.transpose(rng.permutation(x.ndim)), [1] * x.ndim, threads=(1, 3))


@pytest.mark.parametrize("length", [1, 7, 58])
def test_copy_interleaves_two_runs(length):
    halves = np.arange(3 * 2 * length, dtype=np.float32).reshape(3, 2, length)
    check_op("Reshape", halves.transpose(0, 2, 1), [3, 2 * length])


@pytest.mark.parametrize("places", [("cpu", "reference"), ("reference",)])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: msd.ops.gather(x, np.float32([0.5])),
        lambda x: msd.ops.tile(x, np.float32([1.5, 1])),
        lambda x: msd.ops.tile(x, [2]),
        lambda x: msd.ops.tile(x, [-1, 1]),
        lambda x: msd.ops.constant_of_shape(np.float32([2.5])),
        lambda x: msd.ops.top_k(x, np.float32([1.5])),
        lambda x: msd.ops.cum_sum(x, np.float32(0.5)),
    ],
)
def test_an_index_or_a_count_is_never_rounded_or_guessed(call, places):
    with msd.use(*places), pytest.raises(msd.Error, match=r"integers|repeats"):
        call(np.ones((2, 2), np.float32))
