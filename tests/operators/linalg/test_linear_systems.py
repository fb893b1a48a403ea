import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op, native_kernels

SOLVE, CHOLESKY, LOG_DET = (f"ms_dispatch::{name}" for name in ("Solve", "Cholesky", "LogDet"))
SHAPES = [(0, 0), (1, 1), (2, 2), (3, 3), (7, 7), (33, 33), (2, 3, 5, 5), (0, 3, 3)]
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_matrices(shape):
    a = normal(*shape)
    for columns in (0, 1, 6):
        check_op(SOLVE, a.mT, normal(*shape[:-1], columns), **CLOSE)
    check_op(LOG_DET, a, **CLOSE)
    check_op(CHOLESKY, np.tril(a @ a.mT + np.eye(shape[-1])), **CLOSE)


def test_scales_are_not_taken_for_singularity():
    a = np.diag([1e-30, 1, 1e30]) @ (normal(3, 3) + 4 * np.eye(3))
    check_op(SOLVE, a, a @ normal(3, 2), **CLOSE)
    check_op(CHOLESKY, np.diag([1e-30, 1, 1e30]), **CLOSE)
    check_op(LOG_DET, np.diag([1e-200, 1e-200, -1e300, 1e300]), **CLOSE)


SINGULAR = [
    np.zeros((2, 2)),
    np.arange(1.0, 10).reshape(3, 3),
    np.array([[0.3, 0.7, 0], [0.1, 0.5, 1], [0.03, 0.07, 0]]),
    normal(6, 4) @ normal(6, 4).T,
    np.full((2, 2), np.nan),
]


@pytest.mark.parametrize("a", SINGULAR)
def test_a_matrix_that_rounding_may_have_made_singular_fails(a):
    for op, inputs in ((SOLVE, [a, a]), (CHOLESKY, [a @ a.T])):
        for kernel in native_kernels(op, inputs, {}):
            with pytest.raises(msd.Error, match="working precision"):
                kernel(*inputs)


def test_the_determinant_of_a_singular_matrix_has_no_sign():
    assert check_op(LOG_DET, np.array([[1.0, 2], [2, 4]])) == (0, -np.inf)


def test_large_matrices_are_left_to_lapack():
    with pytest.raises(AssertionError, match="native kernels for"):
        native_kernels(CHOLESKY, [np.eye(200)], {})
