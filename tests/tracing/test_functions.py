"""Each NumPy spelling gives NumPy's values and dtypes, at the traced sizes and at others."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ms_dispatch as msd
from tests.support import models

RNG = np.random.default_rng(0)
W = RNG.standard_normal((6, 4)).astype(np.float32)
TABLE = RNG.standard_normal((20, 3)).astype(np.float32)
LAYERS = [(TABLE, W)]


def assert_same(got, want):
    models.assert_same(got, want, rtol=2e-5, atol=2e-6)


def accumulate(x):
    total = np.zeros((x.shape[0], 6), np.float32)
    alias = total
    total += x
    total *= 2
    return alias


def write_through_views(x):
    y = x * 2
    left = y[:, :2]
    left += 1
    y[:, 4:] -= x[:, :2]
    y.T[2] = 7
    y[y < -1] = 0
    y[0, [1, 3]] = 5
    return y, left


def causal_mask(x):
    scores = x @ x.T
    return scores + np.triu(np.full(scores.shape, -1e9, np.float32), 1)


def scalars_do_not_change(x):
    total = before = x.sum()
    total += np.float64(1)
    box = alias = np.zeros(())
    box += total
    return total, before, alias


def write_to_a_computed_row(x):
    y = x + 1
    row = y[x[:, 0].argmax()]
    row *= 2
    return y


def write_where(x):
    y = np.zeros_like(W[:, 0])
    y += x[0]
    np.copyto(y, 7, where=y > 0)
    return y, np.divide(1, x, out=np.zeros_like(x), where=x > 0)


def change_a_constant_in_place(x):
    matrix = np.ones((6, 6))
    np.fill_diagonal(matrix, 3)
    np.add.at(matrix, ([0, 0], [1, 1]), 1)
    matrix.sort()
    return x @ matrix


def kinds(x):
    answers = isinstance(x, np.ndarray), np.isscalar(x.sum()), isinstance(x.shape[0], int)
    return [x * answer for answer in answers]


def narrow_comparisons(x):
    codes = (abs(x) * 40).astype(np.uint8)
    return codes > 300, codes != -1, codes < x.shape[0] * 100


MATRIX_FUNCTIONS = {
    "weights": lambda x: np.tanh(x @ W + 1),
    "weights on the left": lambda x: W.T @ x.T,
    "promotion": lambda x: (x * 2.5, x * np.float64(2), x + np.arange(6), (x > 0) * 3),
    "dot": lambda x: (x.dot(W), np.dot(x, W[:, 0]), np.inner(x, x), np.outer(x[0], W[0])),
    "tensordot": lambda x: np.tensordot(x, x, ([0], [0])),
    "einsum": lambda x: np.einsum("ij,jk->ki", x, W),
    "statistics": lambda x: (x.mean(), x.var(0), x.std(-1, ddof=1, keepdims=True), np.ptp(x, 1)),
    "sums": lambda x: (x.sum((0, 1)), x.prod(1), (x > 0).sum(0), x.cumsum(1), np.add.reduce(x)),
    "extremes": lambda x: (x.max(), x.min(1), x.argmax(), x.argmin(1, keepdims=True)),
    "truth": lambda x: ((x > 0).any(1), np.all(x > -1), np.count_nonzero(x > 0, 0)),
    "norms": lambda x: [np.linalg.norm(x, order, -1) for order in (None, 1, 3, np.inf)],
    "sorts": lambda x: (np.sort(x), np.argsort(-x)[:, :2]),
    "where": lambda x: (np.where(x > 0, x, 0), np.where(x > 0, 1.0, 0), np.where(x, 1, 2)),
    "clip": lambda x: (x.clip(-0.5, 0.5), np.clip(x, None, 0), np.clip(x, x[0], 1)),
    "casts": lambda x: ((x * 9).astype(np.int32), x.astype(bool), x.astype("f8", copy=False)),
    "reshapes": lambda x: (x.reshape(x.shape[0], 2, -1), x.ravel(), x.flatten(), x.reshape(-1, 3)),
    "axes": lambda x: (np.expand_dims(x, (0, 2)).squeeze(0), np.moveaxis(x[None], 0, -1), x.mT),
    "slices": lambda x: (x[1:], x[::-1, 1::2], x[..., None, -2], x[-1], x[0, 1], x[:, -9::-1]),
    "index arrays": lambda x: (x[:, [3, -1]], x[[0, 1], [2, 3]], x[:, None][0, :, [1, 2]]),
    "rows by argmax": lambda x: x[np.arange(x.shape[0]), x.argmax(1)],
    "along an axis": lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "constant mask": lambda x: x[:, np.arange(6) % 2 == 0],
    "joins": lambda x: (np.concatenate([x, W.T]), np.stack([x, -x], -1), np.hstack([x, x > 0])),
    "splits": lambda x: (np.split(x, 3, 1), np.split(x, [1, 4], -1), np.array_split(x, 4, 1)),
    "pads": lambda x: (np.pad(x, 1), np.pad(x, [(0, 1), (2, 0)], "reflect")),
    "repeats": lambda x: (np.tile(x, 2), x.repeat(2, 0), np.roll(x, 2, 1), np.flip(x), np.diff(x)),
    "sizes": lambda x: (x.sum(0) / x.shape[0], x / math.sqrt(x.shape[1]), x.shape[0] * 2),
    "size in a ufunc": lambda x: x / np.sqrt(x.shape[1]),
    "table by size": lambda x: x[:, :3] + TABLE[: x.shape[0]],
    "makers": lambda x: (
        np.ones_like(x),
        np.eye(x.shape[0]),
        np.asarray(x, float),
        np.array([x, x]),
    ),
    "results": lambda x: {"same": x, "weights": W, "number": 3, "nothing": None},
    "eager ops": lambda x: msd.ops.softmax(msd.ops.reshape(x, [x.shape[0], 2, 3]), axis=1),
    "op of unknown shape": lambda x: msd.ops.non_zero(x > 0) * 2,
    "accumulate": accumulate,
    "write through views": write_through_views,
    "causal mask": causal_mask,
    "scalars do not change": scalars_do_not_change,
    "write to a computed row": write_to_a_computed_row,
    "write where": write_where,
    "change a constant in place": change_a_constant_in_place,
    "kinds": kinds,
    "narrow comparisons": narrow_comparisons,
    "methods of weights": lambda x: W.T.dot(x.T),
    "table in a tuple": lambda x: LAYERS[0][0][x.argmax(1)],
    "lists of arrays": lambda x: (np.mean([x, 2 * x], axis=0), np.max([x[0], x[1]])),
    "constants of other types": lambda x: x * abs(np.ones(6, complex) + np.full(6, 1j)),
    "column order": lambda x: (x.reshape(6, -1, order="F"), x.flatten("F")),
    "bits of a size": lambda x: (x * (x.shape[1] >> 1 & 1), x * divmod(x.shape[1], 4)[1]),
    "averages": lambda x: (np.average(x, 1, abs(W[:, 0])), np.median(x, 1), np.median(x[:2])),
    "without NaN": lambda x: [f(np.where(x > 1, np.nan, x), 1) for f in (np.nansum, np.nanmean)],
    "choices": lambda x: (np.select([x > 1, x > 0], [x, -x], 2), np.isclose(x, 0.5, atol=0.3)),
    "diagonals": lambda x: (np.trace(x), np.diag(x[0]), x.diagonal(2), np.diag(x @ x.T)),
    "vectors": lambda x: (np.vecdot(x, x), np.matvec(x, W[:, 0]), np.linalg.multi_dot([x, W, W.T])),
    "windows": lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x, 4, axis=-1)),
    "filters": lambda x: [np.convolve(x[0], W[0], mode) for mode in ("full", "same", "valid")],
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_function(name):
    function, traces = MATRIX_FUNCTIONS[name], []
    fast = msd.capture(lambda x: traces.append(1) or function(x))
    for rows in (3, 5, 2):
        x = RNG.standard_normal((rows, 6)).astype(np.float32)
        assert_same(fast(x), function(x))
    assert len(traces) == (2 if name == "op of unknown shape" else 1)


def test_a_table_can_be_indexed_by_an_argument():
    class Embedding:
        def __init__(self):
            self.tables = {"words": TABLE}

        def __call__(self, ids):
            return self.tables["words"][ids] + np.take(TABLE, ids, axis=0)

    embed = Embedding()
    ids = np.array([[3, -1], [0, 7]], np.int32)
    assert_same(msd.capture(embed)(ids), embed(ids))
    assert embed.tables["words"] is TABLE and type(TABLE) is np.ndarray


def test_slices_may_have_computed_bounds():
    def window(x, at):
        return TABLE[at : at + x.shape[0]] * x[: at + 1, None, -1].sum(), x[:, at:]

    traces = []
    fast = msd.capture(lambda *arguments: traces.append(1) or window(*arguments))
    x = RNG.standard_normal((4, 6)).astype(np.float32)
    for at in np.int32([2, 3, 4, 5]):
        assert_same(fast(x, at), window(x, at))
    assert len(traces) <= 4, "one for each stretch, and none for each position"
    for at in np.int32([18, 0, -3, 30]):
        assert_same(fast(x, at), window(x, at))


SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 1, -1, 3, -7, 100, np.inf, -np.inf, np.nan]
WHOLE = [0, 1, -1, 2, -3, 7, 100, -128, 127]
UFUNCS = [
    "absolute", "add", "arccos", "arcsinh", "arctan", "arctan2", "bitwise_and", "bitwise_xor",
    "ceil", "copysign", "cos", "deg2rad", "divide", "equal", "exp", "exp2", "expm1", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "greater", "heaviside", "hypot", "invert", "isfinite",
    "isinf", "isnan", "less_equal", "log", "log10", "log1p", "log2", "logaddexp", "logical_and",
    "logical_not", "logical_xor", "maximum", "minimum", "multiply", "negative", "not_equal",
    "positive", "remainder", "rint", "sign", "sin", "sqrt", "square", "subtract", "tanh", "trunc",
]  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint16", "bool"])
@pytest.mark.parametrize("name", UFUNCS)
def test_ufunc_on_special_values(name, dtype):
    ufunc = getattr(np, name)
    values = np.array(SPECIAL if dtype.startswith("float") else WHOLE).astype(dtype)
    arguments = np.meshgrid(values, values)[: ufunc.nin]
    fast = msd.capture(lambda *arrays: ufunc(*arrays))
    with np.errstate(all="ignore"):
        try:
            want = ufunc(*arguments)
        except TypeError:
            with pytest.raises(TypeError):
                fast(*arguments)
            return
    got = fast(*arguments)
    if want.dtype == np.float16:
        np.testing.assert_allclose(got, want, rtol=2e-3, strict=True)
    else:
        assert_same(got, want)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b - 1,
    lambda a, b: np.maximum(a, b),
    lambda a, b: np.where(a > b, a, -b),
    lambda a, b: np.tanh(a) * 2,
    lambda a, b: a - b.max(-1, keepdims=True),
    lambda a, b: a[::-1] + b[:1],
    lambda a, b: abs(a).clip(0, 3),
    lambda a, b: (a.T + b.T).T,
    lambda a, b: np.concatenate([a[:, 2:], b[:, :2]], 1),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_functions_agree_on_every_route(seed):
    rng = np.random.default_rng(seed)
    recipe = [
        (rng.integers(len(STEPS)), rng.integers(2 + n), rng.integers(2 + n)) for n in range(10)
    ]

    def function(*values):
        values = list(values)
        for step, left, right in recipe:
            values.append(STEPS[step](values[left], values[right]))
        return values[-1], values[-4]

    x = rng.standard_normal((5, 19)).astype(np.float32)
    x[1, 3], x[2, 18], x[4, 0] = np.nan, np.inf, -np.inf
    y = rng.integers(-3, 4, (5, 19)).astype(["float32", "int16", "int64"][seed % 3])
    with np.errstate(all="ignore"):
        want = function(x, y)
    assert_same(msd.capture(function)(x, y), want)
    with msd.use("reference"):
        assert_same(msd.capture(function)(x, y), want)
