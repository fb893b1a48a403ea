"""A paired product errs no more than a plain one, whatever its inputs and weights."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native, operators
from ms_dispatch.graph import Constant
from ms_dispatch.lowering.epilogue import Activation, Epilogue
from tests.support.cases import check_op, fitting_kernels, removed, runs_of
from tests.support.models import assert_matches_onnxruntime, model, node, random

FUSED_GEMM = "ms_dispatch::FusedGemm"
ROWS, DEPTH, COLUMNS = 43, 301, 83


def products(x, w, algorithm="matmul_paired", threads=(1,)):
    """The result on each ISA level, and the C kernel that gave it."""
    kernels = [
        kernel
        for kernel in fitting_kernels("MatMul", (x, w), {}, constants=(1,))
        if kernel.name.startswith(f"{algorithm}[")
    ]
    assert len(kernels) == len(native.levels())
    for kernel in kernels:
        plan = kernel.runner.plan([True, Constant(w)], {}, [x])
        for _, (got,) in runs_of(plan, [x], kernel.level, threads):
            yield got, plan.program.tasks[-1].action.kernel.name


def powers(count, span, seed=1):
    return np.float32(10) ** np.random.default_rng(seed).uniform(-span, span, count).astype("f4")


def with_value(array, value, count=9):
    array.flat[np.random.default_rng(2).integers(array.size, size=count)] = value
    return array


def thinned(array, share):
    return array * (np.random.default_rng(3).random(array.shape) < share)


def faint_block(w, steps, columns, factor):
    w[:steps, :columns] *= np.float32(factor)
    return w


def loud_steps(x, steps, factor):
    x[:, :steps] *= np.float32(factor)
    return x


#: Each changes ordinary inputs and weights. For these, the weights can still be paired.
PAIRED = {
    "ordinary": lambda x, w: (x, w),
    "of one sign": lambda x, w: (np.abs(x) + 3, np.abs(w) + 3),
    "an offset": lambda x, w: (x + 1000, w),
    "rows of any size": lambda x, w: (x * powers(ROWS, 30)[:, None], w),
    "columns of any size": lambda x, w: (x, w * powers(COLUMNS, 17)),
    "columns of like sizes": lambda x, w: (x, w * powers(COLUMNS, 0.3) / 20),
    "one panel out of line": lambda x, w: (x, faint_block(w / 20, DEPTH, 3, 1e-3)),
    "steps of any size": lambda x, w: (x * powers(DEPTH, 1), w / powers(DEPTH, 1)[:, None]),
    "subnormal rows": lambda x, w: (x * np.float32(1e-41), w * np.float32(1e9)),
    "subnormal sums": lambda x, w: (x * np.float32(1e-10), w * np.float32(1e-32)),
    "rows of zeros": lambda x, w: (x * thinned(np.ones((ROWS, 1), "f4"), 0.5), w),
    "columns of zeros": lambda x, w: (x, w * thinned(np.ones(COLUMNS, "f4"), 0.5)),
    "sparse rows": lambda x, w: (thinned(x, 0.02), with_value(w, 0, 99)),
    "outliers at zeros": lambda x, w: (loud_steps(x, 1, 1e9), faint_block(w, 1, 9, 0)),
    "loud unused inputs": lambda x, w: (loud_steps(x, 60, 1e6), faint_block(w, 60, COLUMNS, 0)),
    "loud inputs, small weights": lambda x, w: (
        loud_steps(x, 60, 200),
        faint_block(w, 60, COLUMNS, 1 / 200),
    ),
    "loud inputs, one deaf column": lambda x, w: (loud_steps(x, 20, 1e6), faint_block(w, 20, 1, 0)),
    **{
        f"inputs of {value}": lambda x, w, value=value: (with_value(x, value), w / 8)
        for value in (1e5, -1e20, 3e38, np.inf, np.nan)
    },
}
PLAIN = {
    "pruned weights": lambda x, w: (x, thinned(w, 0.5)),
    "a triangle": lambda x, w: (x * powers(DEPTH, 4), np.triu(w, -9)),
    "a selection": lambda x, w: (x, np.eye(DEPTH, COLUMNS, dtype="f4")),
    "zeros": lambda x, w: (x, w * 0),
    "huge weights": lambda x, w: (x, w * np.float32(1e30)),
    "subnormal weights": lambda x, w: (x * np.float32(1e9), w * np.float32(1e-41)),
    "infinite weights": lambda x, w: (x, with_value(w, np.inf)),
    "weights of NaN": lambda x, w: (x, with_value(w, np.nan)),
}


@pytest.mark.parametrize("data", PAIRED | PLAIN)
@np.errstate(all="ignore")
def test_a_sum_errs_only_by_its_own_terms(data):
    x, w = (PAIRED | PLAIN)[data](random(ROWS, DEPTH), random(DEPTH, COLUMNS, seed=1))
    want = np.einsum("mk,kn", x.astype(float), w.astype(float))
    sizes = np.einsum("mk,kn", np.abs(x, dtype=float), np.abs(w, dtype=float))
    is_finite = np.isfinite(want)
    allowed = (1.5e-6 * sizes + np.where(sizes > 0, 1e-44, 0))[is_finite]
    for got, kernel in products(x, w):
        assert kernel == ("gemm_paired_f32" if data in PAIRED else "gemm_f32")
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
        assert (np.abs(got - want)[is_finite] <= allowed).all()


def test_even_rows_are_paired_and_others_are_not():
    x, w = random(ROWS, 200), random(200, COLUMNS, seed=1)
    x[::3, 5] = 1e4
    for (got, _), (plain, _) in zip(products(x, w), products(x, w, "matmul"), strict=True):
        np.testing.assert_array_equal((got == plain).all(1), np.arange(ROWS) % 3 == 0)


def test_a_row_depends_on_no_other_row_nor_on_the_threads():
    x, w = random(301, DEPTH), random(DEPTH, COLUMNS, seed=1)
    others = with_value(x * powers(301, 9)[:, None], np.nan, 99)
    others[::7] = x[::7]
    alone = products(x[::7].copy(), w, threads=(1, 1))
    for (got, _), (want, _) in zip(products(others, w, threads=(1, 2)), alone, strict=True):
        np.testing.assert_array_equal(got[::7], want)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 70, 33),
        (16, 64, 16),
        (17, 64, 16),
        (40, 49, 5),
        (41, 67, 41),
        (259, 97, 24),
        (46, 530, 150),
    ],
)
@pytest.mark.parametrize("has_scale", [False, True])
def test_odd_sizes_with_an_epilogue(rows, depth, columns, has_scale):
    x, w = with_value(random(rows, depth), 300), random(depth, columns, seed=1) / 16
    scale = random(columns, seed=2) if has_scale else None
    epilogue = Epilogue(Activation.CLIP, 0, 6) if has_scale else Epilogue(gain=2.0)
    inputs = x, w, scale, random(columns, seed=3), random(rows, columns, seed=4)
    check_op(
        FUSED_GEMM, *inputs, constants=(1,), runs="matmul_paired", atol=1e-4, epilogue=epilogue
    )


def test_pointwise_convolutions():
    x, w = random(2, 70, 5, 7), random(37, 70, 1, 1) / 8
    check_op("Conv", x, w, random(37), constants=(1,), runs="conv_paired", atol=1e-5)
    w = random(70, 19, 1, 1) / 8
    check_op("ConvTranspose", x, w, constants=(1,), runs="conv_transpose_paired", atol=1e-5)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "window"),
    [
        ((2, 37, 19, 21), (21, 37, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 70, 9, 7), (35, 70, 1, 1), {"strides": [2, 1]}),
        ((1, 19, 8, 9), (40, 19, 2, 5), {"dilations": [3, 1], "pads": [9, 0, 2, 4]}),
        ((3, 300, 11), (9, 300, 2), {"pads": [1, 0]}),
        ((1, 17, 3, 5, 4), (9, 17, 2, 2, 2), {}),
    ],
)
def test_unfolded_convolutions(x_shape, w_shape, window):
    x, w = with_value(random(*x_shape), 100, 3), random(*w_shape, seed=1) / 16
    residual = random(*operators.load("Conv").reference(x, w, **window).shape)
    inputs = x, w, random(len(w)), random(len(w), seed=1), residual
    options = {"constants": (1,), "runs": "conv_unfolded", "atol": 1e-4}
    check_op("ms_dispatch::FusedConv", *inputs, **options, **window)


@pytest.mark.usefixtures("msd_registries")
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "plain", "paired"),
    [
        ("MatMul", (2, 32, 128), (128, 96), "matmul", "matmul_paired"),
        ("Conv", (1, 128, 8, 8), (96, 128, 1, 1), "conv_pointwise", "conv_paired"),
        ("Conv", (1, 48, 12, 11), (128, 48, 2, 1), "conv_direct", "conv_unfolded"),
    ],
)
def test_it_is_chosen_where_adders_are_separate(op, x_shape, w_shape, plain, paired):
    def algorithm():
        feed, nodes = {"x": random(*x_shape)}, [node(op, "x w", "p"), node("Relu", "p", "y")]
        session = assert_matches_onnxruntime(model(nodes, feed, {"w": random(*w_shape) / 9}), feed)
        (task,) = (task for task in session.explain().tasks if task.op != "Copy")
        return task.kernel.partition("[")[0]

    pays = native.has_separate_adders() and native.levels()[-1] == "avx2"
    assert algorithm() == (paired if pays else plain)
    with removed(getattr(msd.ops, op.lower()), lambda name: name.startswith(paired)):
        assert algorithm() == plain
