import numpy as np
import pytest

from ms_dispatch.graph import Assumptions, Constant
from ms_dispatch.program import Buffer, BufferKind, Tensor, dense_strides


def tensor_of(array):
    buffer = Buffer(BufferKind.CONSTANT, array.nbytes, Constant(array))
    return Tensor(buffer, array.dtype, array.shape, dense_strides(array.shape))


@pytest.mark.parametrize("seed", range(80))
def test_views_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    array = np.arange(144).reshape(2, 6, 1, 12)
    axes, axis, step = rng.permutation(4).tolist(), int(rng.integers(4)), int(rng.choice([1, 2]))
    want = array.transpose(axes)[(*[slice(None)] * axis, slice(None, None, step))]
    view = tensor_of(array).transposed(axes).sliced(axis, 0, want.shape[axis], step)
    np.testing.assert_array_equal(view.value, want)
    assert view.is_dense() == want.flags.c_contiguous

    shape = want.reshape(-1, rng.choice([1, 2, 3, 6, 12]), 1).shape
    reshaped = view.reshaped(shape)
    assert (reshaped is not None) == np.shares_memory(want.reshape(shape), array)
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.value, want.reshape(shape))


def test_a_size_that_happens_to_be_one_does_not_make_a_view_dense():
    n = Assumptions().size("n", 1)
    tensor = Tensor(Buffer(BufferKind.ARENA, n * 32), np.dtype("f4"), (n, 8), (8, 1))
    assert tensor.is_dense()
    assert not tensor.transposed((1, 0)).is_dense()
    assert tensor.transposed((1, 0)).is_dense((1, 0))
