import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.lowering.epilogue import RELU, Activation, Epilogue
from tests.support.cases import check_op
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

CLOSE = {"rtol": 1e-4, "atol": 2e-4}
FUSED = "ms_dispatch::FusedGemm"

SIZES = [
    (1, 1, 1),
    (1, 17, 64),
    (1, 64, 6),
    (1, 33, 247),
    (2, 70, 3),
    (3, 5, 81),
    (5, 200, 130),
    (16, 400, 200),
    (37, 67, 1),
    (250, 19, 35),
    (200, 70, 130),
    (61, 790, 97),
    (4, 0, 5),
    (1, 0, 20),
    (0, 3, 5),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constants", [(), (1,)], ids=["variable", "weights"])
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_matrices(rows, depth, columns, constants, dtype):
    a, b = random(rows, depth, dtype=dtype), random(depth, columns, dtype=dtype)
    tolerance = CLOSE if dtype is np.float32 else {"rtol": 1e-12, "atol": 1e-12}
    check_op("MatMul", a, b, constants=constants, **tolerance)


@pytest.mark.parametrize("columns", [7, 13, 16, 24, 32, 41, 48, 57, 64])
def test_every_tile_shape(columns):
    a, b = random(11, 9), random(9, columns)
    residual, bias = random(11, columns), random(columns)
    for rows in range(2, 12):
        check_op(FUSED, a[:rows], b, None, bias, residual[:rows], threads=(1,), **CLOSE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constants", [(), (0,), (1,)])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 3, 70), (70,)),
        ((2, 3, 4, 7), (7, 19)),
        ((2, 3, 4, 7), (1, 1, 7, 19)),
        ((3, 1, 4, 7), (2, 7, 19)),
        ((4, 7), (2, 3, 7, 19)),
        ((3, 70, 90), (3, 90, 80)),
    ],
)
def test_vectors_and_batches(left, right, constants, dtype):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype, seed=1)
    check_op("MatMul", a, b, constants=constants, **CLOSE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("perm", [(0, 2, 1), (1, 2, 0), (2, 1, 0), (1, 0, 2)])
def test_transposes_become_strides(perm, rows, dtype):
    b = random(3, 37, 45, dtype=dtype).transpose(np.argsort(perm)).copy()
    feeds = {"a": random(3, rows, 37, dtype=dtype), "b": b}
    nodes = [node("Transpose", "b", "t", perm=perm), node("MatMul", "a t", "y")]
    session = assert_matches_onnxruntime(model(nodes, feeds), feeds, **CLOSE)
    assert len(session.explain().tasks) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_product_is_cut_into_parts(threads, dtype):
    feeds = {"a": random(500, 1100, dtype=dtype), "b": random(1100, 1850, dtype=dtype)}
    net = model([node("MatMul", "a b", "y")], feeds)
    (y,) = open_session(net, threads).run(None, feeds)
    probe = random(1850, dtype=np.float64)
    np.testing.assert_allclose(y @ probe, feeds["a"] @ (feeds["b"] @ probe), atol=0.02)


def test_one_plan_serves_every_number_of_rows():
    net = model([node("MatMul", "x w", "y")], {"x": (np.float32, ["n", 40])}, {"w": random(40, 70)})
    assert_matches_onnxruntime(net, *({"x": random(n, 40)} for n in (5, 1, 300, 2)), **CLOSE)


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize("rows", [1, 9])
def test_special_values_stay_in_their_rows_and_columns(rows, constants):
    a, b = random(rows, 20), random(20, 21)
    a[0, 3], b[4, 20], b[5, 0] = 0, np.nan, np.inf
    b[3, 1] = np.inf
    y = check_op("MatMul", a, b, constants=constants, **CLOSE)
    assert np.isnan(y[0, 1]) and np.isfinite(y[:, 2:20]).all()


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize(
    "epilogue",
    [RELU, Epilogue(gain=2.0, offset=-1.0), Epilogue(Activation.CLIP, -1.0, 1.0, 0.5, 3.0)]
    + [Epilogue(activation, 0.3, 0.6) for activation in Activation],
    ids=str,
)
def test_epilogues(epilogue, rows):
    a, b = random(rows, 390) / 8, random(390, 83)
    a[rows // 2, 0] = np.nan if rows > 1 else 0
    vectors = random(83), random(83, seed=1), random(rows, 83)
    check_op(FUSED, a, b, *vectors, constants=(1, 2, 3), epilogue=epilogue, **CLOSE)


@pytest.mark.parametrize("addend", [None, (), (1,), (21,), (1, 21), (5, 1), (5, 21)])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"transA": 1, "alpha": 0.5}, {"transB": 1, "beta": 0.25}, {"alpha": -2.0, "beta": 0.0}],
    ids=str,
)
def test_gemm(addend, attributes):
    a = random(9, 5) if attributes.get("transA") else random(5, 9)
    b = random(21, 9) if attributes.get("transB") else random(9, 21)
    weights = {"b": b} if addend is None else {"b": b, "c": random(*addend)}
    check_op("Gemm", a, *weights.values(), **attributes, **CLOSE)
    for dtype in (np.float32, np.float64):
        feeds, constants = {"a": a.astype(dtype)}, {k: w.astype(dtype) for k, w in weights.items()}
        net = model([node("Gemm", ["a", *weights], "y", **attributes)], feeds, constants)
        with msd.use("cpu"):
            assert_matches_onnxruntime(net, feeds, **CLOSE)


def test_gemm_ignores_c_when_beta_is_zero():
    y = check_op("Gemm", random(2, 3), random(3, 4), np.full(4, np.nan, np.float32), beta=0.0)
    assert np.isfinite(y).all()


def test_integers_are_exact():
    a, b = np.array([[2**40 + 1, 3]]), np.array([[2**20 + 1], [5]])
    assert msd.ops.matmul(a, b) == (2**40 + 1) * (2**20 + 1) + 15
    assert msd.ops.gemm(a, b, np.array(1), alpha=2.0, beta=-1.0) == 2 * (a @ b) - 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_summed_in_float32(dtype):
    feeds = {"a": np.ones((2, 3000), dtype), "b": np.ones((3000, 2), dtype)}
    (y,) = open_session(model([node("MatMul", "a b", "y")], feeds)).run(None, feeds)
    for result in (y, msd.ops.matmul(*feeds.values())):
        assert result.dtype == dtype and (result == dtype(3000)).all()


@pytest.mark.parametrize(("left", "right"), [((2, 3), (4, 5)), ((), (3,)), ((2, 2, 3), (3, 3, 4))])
def test_shapes_that_do_not_fit_are_refused(left, right):
    for places in ("cpu", "reference"):
        with msd.use(places), pytest.raises(msd.Error, match="shapes"):
            msd.ops.matmul(random(*left), random(*right))


@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul(transposed):
    x, weights, bias = random(5, 7), random(3, 7, 19), random(3, 19)
    indices = np.array([[0, 2], [1, 1], [2, 0], [0, 0], [1, 2]])
    stored = weights.swapaxes(1, 2).copy() if transposed else weights
    want = np.einsum("mk,mskn->msn", x, weights[indices]) + bias[indices]
    got = msd.ops.grouped_matmul(x, stored, indices, bias, transB=transposed)
    np.testing.assert_allclose(got, want, **CLOSE)
    for wrong in (-1, 3):
        with pytest.raises(msd.Error, match="group"):
            msd.ops.grouped_matmul(x, stored, np.full((5, 1), wrong), transB=transposed)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 3e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (5, 3), (9, 5), (19, 127), (77, 131)])
def test_a_vector_times_a_matrix_either_way_round(depth, columns, dtype, atol):
    vector, matrix = random(depth, dtype=dtype), random(depth, columns, dtype=dtype)
    for right in (matrix, np.asfortranarray(matrix)):
        check_op("MatMul", vector, right, rtol=0, atol=atol)
        check_op("MatMul", right.T, vector, rtol=0, atol=atol)
