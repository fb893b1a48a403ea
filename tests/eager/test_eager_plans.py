"""An eager call is a graph of one node, and its Programs last as long as what they came from."""

import gc
import weakref

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native
from ms_dispatch.dispatch import entry_of
from ms_dispatch.plan import Planner
from tests.support.cases import native_kernels
from tests.support.models import random

A, B = random(5, 7), random(7, 18)


@pytest.fixture
def plans(monkeypatch):
    """The Programs that the planner finishes from here on."""
    made, assembled = [], Planner._assembled

    def record(*arguments):
        plan = assembled(*arguments)
        made.append(plan.program)
        return plan

    monkeypatch.setattr(Planner, "_assembled", record)
    msd.storage.register("Relu").remove()  # Any change drops the plans of earlier tests.
    return made


def halved():
    return msd.storage.register_layout("halved", lambda x, _: x / 2, lambda data, *_: data)


def test_one_plan_serves_every_size(plans):
    for rows in (3, 4, 9):
        np.testing.assert_allclose(msd.ops.softmax(random(rows, 6)).sum(-1), 1, rtol=1e-6)
    assert len(plans) == 1


@pytest.mark.parametrize("key", ["Softmax", "Transpose"])
def test_a_kernel_that_is_called_is_the_one_that_runs(plans, key):
    kernels = native_kernels(key, [A], {})
    for kernel in kernels:
        kernel(A)
    named = [{task.provenance.kernel.partition("[")[2] for task in each.tasks} for each in plans]
    assert named == [{f"{kernel.level}]"} for kernel in kernels]
    assert {kernel.level for kernel in kernels} == set(native.levels())


def test_a_call_of_packed_arrays_alone_is_not_folded(plans):
    y = msd.ops.matmul(msd.pack(A, "contiguous"), msd.pack(B, "panels"))
    np.testing.assert_allclose(y, A @ B, atol=1e-5)
    assert [task.provenance.op for task in plans[0].tasks] == ["MatMul"]


@pytest.mark.parametrize("packed", [False, True])
def test_plans_die_with_the_formats_that_they_used(packed):
    b = msd.pack(B, "panels") if packed else B
    np.testing.assert_allclose(msd.ops.matmul(A, b), A @ B, atol=1e-5)
    with halved(), msd.storage.register("MatMul").set_index_format(1, lambda *_: "halved"):
        np.testing.assert_allclose(msd.ops.matmul(A, b), A @ B / 2, atol=1e-5)
        with msd.storage.register_layout("halved", lambda x, _: x, lambda data, *_: data):
            np.testing.assert_allclose(msd.ops.matmul(A, b), A @ B, atol=1e-5)
        np.testing.assert_allclose(msd.ops.matmul(A, b), A @ B / 2, atol=1e-5)
    np.testing.assert_allclose(msd.ops.matmul(A, b), A @ B, atol=1e-5)


def test_plans_die_with_their_weights():
    b = msd.pack(B, "panels")
    msd.ops.matmul(A, b)
    weights = weakref.ref(b.data)
    del b
    gc.collect()
    gc.collect()
    assert weights() is None


def test_a_composite_follows_the_kernels_of_its_parts(plans):
    a, b = A.astype("f8"), B.astype("f8")
    msd.ops.gemm(a, b)
    with entry_of(msd.ops.matmul).registry.clear(), pytest.raises(msd.Error, match="MatMul"):
        msd.ops.gemm(a, b)
    np.testing.assert_allclose(msd.ops.gemm(a, b), a @ b)


@pytest.mark.parametrize("beta", [0.0, 1.0, -0.5])
def test_gemm_is_native_in_float64(beta):
    a, b, c = (x.astype("f8") for x in (A, B, random(18)))
    with msd.use("cpu"):
        y = msd.ops.gemm(a.T, b, c, alpha=3.0, beta=beta, transA=1)
    np.testing.assert_allclose(y, 3 * a @ b + beta * c, atol=1e-13)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("ij,jk,k", [(3, 4), (4, 5), (5,)]),
        ("ii", [(4, 4)]),
        ("ij->ij", [(2, 3)]),
        ("...i,i->...", [(2, 0, 3), (3,)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum_is_native(equation, shapes, dtype):
    inputs = [np.asarray(random(*shape), dtype) for shape in shapes]
    with msd.use("cpu"):
        y = msd.ops.einsum(*inputs, equation=equation)
    assert y.dtype == dtype and not np.shares_memory(y, inputs[0])
    np.testing.assert_allclose(y, np.einsum(equation, *inputs), atol=100 * np.finfo(dtype).eps)
