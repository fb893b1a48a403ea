import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
FAR = 2**63 - 1

CASES = [
    ("Identity", (X,), {}, X),
    ("Reshape", (X, [0, -1, 5]), {}, X.reshape(2, 12, 5)),
    ("Reshape", (X[:0], [4, 0]), {"allowzero": 1}, np.zeros((4, 0), np.float32)),
    ("Flatten", (X,), {"axis": -1}, X.reshape(24, 5)),
    ("Flatten", (X,), {"axis": 4}, X.reshape(120, 1)),
    ("Squeeze", (X[:1, :, :1],), {}, X[0, :, 0]),
    ("Squeeze", (X[:1, :, :1], [-2]), {}, X[:1, :, 0]),
    ("Unsqueeze", (X, [5, 0]), {}, X[None, ..., None]),
    ("Transpose", (X,), {}, X.T),
    ("Slice", (X, [1, -1], [FAR, -FAR - 1], [1, 3], [1, -2]), {}, X[:, 1:, :, ::-2]),
    ("Slice", (X, [3], [1], [2]), {}, X[:, :, :0]),
    ("Slice", (X, [0], [FAR], [3], [FAR]), {}, X[..., :1]),
    ("Split", (X, [1, 0, 4]), {"axis": 3}, (X[..., :1], X[..., :0], X[..., 1:])),
    ("Split", (X,), {"axis": 3, "num_outputs": 2}, (X[..., :3], X[..., 3:])),
    ("Expand", (X[0, :, :1], [2, 1, 4, 1]), {}, np.broadcast_to(X[0, :, :1], (2, 3, 4, 5))),
    ("ConstantOfShape", ([2, 3],), {"value": np.array([7], np.int8)}, np.full((2, 3), 7, np.int8)),
    ("Shape", (X,), {"start": -3, "end": -1}, np.array([3, 4])),
    ("Size", (X,), {}, np.array(120)),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "want"), CASES)
def test_kernels_and_reference(op, inputs, attributes, want):
    got = check_op(op, *inputs, **attributes)
    pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
    for result, expected in pairs:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 67), (3, 37, 18), (1, 300, 401)])
@pytest.mark.parametrize("perm", [(0, 2, 1), (2, 0, 1), (1, 0, 2), (2, 1, 0)])
def test_transposing_copies(dtype, shape, perm):
    x = np.random.default_rng(0).integers(-100, 100, shape).astype(dtype)
    check_op("Transpose", x, perm=perm, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(1, 2051, 3001), (41, 301, 499)])
def test_a_long_copy_is_made_in_pieces(shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    check_op("Transpose", x, perm=(0, 2, 1))


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_an_eager_result_is_never_a_view_of_its_input(place):
    with msd.use(place):
        assert not np.shares_memory(msd.ops.reshape(X, [-1]), X)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: msd.ops.reshape(X, [7, -1]), "cannot be reshaped"),
        (lambda: msd.ops.reshape(X, [-1, -1]), "cannot be reshaped"),
        (lambda: msd.ops.squeeze(X, [0]), "size 1"),
        (lambda: msd.ops.transpose(X, perm=(0, 0, 1, 2)), "twice"),
        (lambda: msd.ops.slice(X, [0], [1], [0], [0]), "step of 0"),
        (lambda: msd.ops.split(X, [1, 2]), "does not split"),
        (lambda: msd.ops.expand(X, [7]), "do not broadcast"),
        (lambda: msd.ops.constant_of_shape([-1]), "shape"),
        (lambda: msd.ops.constant_of_shape([2**30, 2**30]), "limit"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(msd.Error, match=words):
        call()


@pytest.mark.parametrize("rows", [3, 4, 7, 16, 37, 259])
@pytest.mark.parametrize("columns", [3, 4, 7, 16, 37, 259])
def test_words_are_transposed_in_blocks_of_every_size(rows, columns):
    words = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
    check_op("Transpose", words, perm=(1, 0), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 7, 8, 15, 16, 19])
def test_pixels_become_planes_and_back(channels, dtype):
    for pixels in (5, 16, 18, 147):
        x = np.random.default_rng(0).integers(0, 2**15, (pixels, channels)).astype(dtype)
        for matrix in (x, x.T.copy()):
            check_op("Transpose", matrix, perm=(1, 0), threads=(1,))
    spaced = np.arange(channels * 3 * 37).reshape(channels, 3, 37).astype(dtype)
    for cube in (spaced, spaced.T.copy()):
        check_op("Transpose", cube, perm=(2, 1, 0), threads=(1,))
