"""The quick ways of eager calls give what the general one does."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import Error
from tests.support.calls import python_calls
from tests.support.models import assert_same, random

CALLS = {
    "reduce_mean": lambda x: ((x,), {"axes": [1]}),
    "softmax": lambda x: ((x,), {}),
    "matmul": lambda x: ((x, x.T.copy()), {}),
    "add": lambda x: ((x, x), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_op_and_its_kernel_agree_with_the_reference_as_sizes_change(name):
    op, results = getattr(msd.ops, name), []
    for seed, shape in enumerate([(3, 5), (3, 5), (300, 400), (3, 5), (1, 9), (0, 9), (3, 5)]):
        arguments, attributes = CALLS[name](random(*shape, seed=seed))
        expected = op.reference(*arguments, **attributes)
        for call in (op, op.resolve(*arguments, **attributes)):
            out = np.empty_like(expected)
            assert call(*arguments, **attributes, out=out) is out
            results += [(out, expected), (call(*arguments, **attributes), expected)]
    for result, expected in results:
        assert_same(result, expected, atol=1e-3)


def test_a_kernels_call_runs_no_python_of_ours():
    x = random(4, 4)
    for op in (msd.ops.add, msd.ops.matmul):
        kernel = op.resolve(x, x)
        kernel(x, x)
        assert python_calls(kernel, x, x) == 0
    kernel = msd.op(lambda x: x).register(lambda x: -x)
    kernel(x)
    assert python_calls(kernel, x) == 1


def test_out_may_be_an_input():
    x = random(4, 4)
    for _ in range(3):
        expected = x @ x
        assert_same(msd.ops.matmul(x, x, out=x), expected)


def test_several_results_and_failures():
    x = np.float32([3, 9, 1])
    for _ in range(3):
        values, indices = msd.ops.top_k(x, [2])
        assert (values.tolist(), indices.tolist()) == ([9, 3], [1, 0])
        assert msd.ops.gather(x, np.int64([1])).tolist() == [9]
        with pytest.raises(Error, match="Gather"):
            msd.ops.gather(x, np.int64([3]))


def test_lists_of_arrays_are_told_apart_with_no_python():
    op = msd.op(lambda *lists: "reference")
    op.register(precision="float32")(lambda *lists: "float32")
    a, b = random(2), random(2, dtype=np.float64)
    calls = {
        "float32": [([a],), ([a] * 20, a), ([a, None], (a,))],
        "reference": [([a, b],), ([a], b)],
    }
    calls["reference"].append(([a, a[::-1]] * 5 + [b],))
    for _ in range(2):
        for expected, listed in calls.items():
            assert [op(*arguments) for arguments in listed] == [expected] * len(listed)
    assert python_calls(op, [a, a]) == 1


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
@pytest.mark.parametrize("length", [2, 20, 400])
def test_strided_inputs_of_any_size(dtype, length):
    whole = (10 * random(length, 4, 6)).astype(dtype)
    views = [whole.T, whole[::-1, 1:, ::2], whole[:, 0, 0], np.broadcast_to(whole[0], (3, 4, 6))]
    for x in views * 2:
        np.testing.assert_array_equal(
            msd.ops.concat(x, x[::-1], axis=0), np.concatenate([x, x[::-1]])
        )


def test_strided_axes_are_read_by_their_strides():
    x = random(2, 3, 4)
    for axes in (np.int64([0, 1]), np.int64([0, 1, 2])[::2]) * 2:
        assert_same(msd.ops.reduce_sum(x, axes), x.sum(tuple(axes), keepdims=True))


def test_small_strided_pointwise_calls_are_native():
    for x, is_native in ((random(8, 8), True), (random(80, 80), False)):
        assert msd.ops.sub.resolve(x.T, x).native is is_native
        for _ in range(2):
            assert_same(msd.ops.sub(x.T, x), x.T - x)
            assert_same(msd.ops.mul(x[::2, 1], 3.0), x[::2, 1] * 3)
        assert (python_calls(msd.ops.sub, x.T, x) == 0) is is_native
