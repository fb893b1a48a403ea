"""Each NumPy spelling gives NumPy's values and dtypes, at the first sizes and at others."""

import copy
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ms_dispatch as msd
from tests.support import models
from tests.support.captures import assert_alike as assert_same
from tests.support.captures import assert_compiled

RNG = np.random.default_rng(0)
W = RNG.standard_normal((6, 4)).astype(np.float32)
TABLE = RNG.standard_normal((20, 3)).astype(np.float32)
LAYERS = [(TABLE, W)]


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


def write_by_masks_and_indices(x):
    y, counts = x.copy(), np.zeros(len(x))
    y[y > 0] *= 2
    y[:, x.argmax(1)] = x[:, :1]
    y[x[:, 0] < 0, 1:3] = [1, 2]
    y[np.arange(len(x)), x.argmin(1)] -= 1
    np.put_along_axis(y, x.argsort(1)[:, 2:3], 9, 1)
    np.add.at(counts, x.argmax(0), x[0])
    return y, counts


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
    "masks": lambda x: (
        x[x > 0],
        x[x[:, 0] > 0],
        x[:, x[0] > 0],
        np.nonzero(x > 1),
        np.argwhere(x > 0),
    ),
    "write by masks and indices": write_by_masks_and_indices,
    "complex": lambda x: [
        (z := x + 1j * x[::-1]) * z.conj(),
        1 / z,
        np.exp(z),
        np.sqrt(z),
        z**3,
        z @ z.T,
    ],
    "complex parts": lambda x: [
        abs(z := x * (1 - 2j)),
        np.angle(z),
        z.imag,
        z.sum(0),
        np.log(z),
        z.var(),
    ],
    "fourier": lambda x: (
        np.fft.fft(x),
        np.fft.rfft(x, 8, norm="ortho"),
        np.fft.irfft(x),
        np.fft.ifft2(x),
    ),
    "frequencies": lambda x: (
        np.fft.fftshift(x),
        np.fft.fftfreq(len(x)),
        np.fft.rfftfreq(len(x), 0.5),
    ),
    "systems": lambda x: (
        np.linalg.solve(a := x.astype(float) @ x.T + np.eye(len(x)), x[:, 0]),
        np.linalg.inv(a),
    ),
    "factors": lambda x: (np.linalg.cholesky(a := x @ x.T), np.linalg.det(a), np.linalg.slogdet(a)),
    "decompositions": lambda x: (
        np.linalg.svd(x),
        np.linalg.qr(x),
        np.linalg.eigvalsh(x @ x.T),
        np.linalg.pinv(x),
    ),
    "searches": lambda x: (
        np.searchsorted(np.sort(x[0]), x, "right"),
        np.interp(x, [-1, 0, 2], W[:3, 0]),
    ),
    "counts": lambda x: (
        np.bincount(k := x.argmax(0)),
        np.bincount(k, x[0], 9),
        np.unique(k, return_counts=True),
    ),
    "partitions": lambda x: (
        np.argpartition(x, 2),
        np.partition(x, -2, None),
        np.argsort(x > 0),
        np.argsort(x.round()),
    ),
    "quantiles": lambda x: (
        np.percentile(x.astype(float), [10, 75], 1),
        np.quantile(x.astype(float), 0.3),
    ),
    "ranges": lambda x: (
        np.arange(len(x), 0, -2),
        np.arange(0, len(x), 0.4),
        np.linspace(0, 1, len(x)),
    ),
    "grids": lambda x: (
        np.meshgrid(x[0], x[:, 0]),
        np.kron(x, W),
        np.cross(x[:, :3], x[:, 3:]),
        np.tri(len(x)),
    ),
    "positions": lambda x: (
        np.unravel_index(x.argmax(), x.shape),
        np.delete(x, x[0].argmax(), 1),
        x[np.ix_([1], [0, 2])],
    ),
    "running extremes": lambda x: (
        np.maximum.accumulate(x),
        np.nanmax(x, 0),
        np.repeat(x[0], x.argmax(0)),
    ),
    "polynomials": lambda x: (
        np.polyval(W[0], x),
        np.sinc(x),
        np.cov(x),
        np.isin(x.argmax(1), [0, 1]),
    ),
    "correlations": lambda x: [
        np.correlate(a, b, m) for a, b in ((x[0], W[0]), (W[0], x[0])) for m in ("full", "same")
    ],
    "math": lambda x: (
        math.floor(v := x[0, 0]),
        math.exp(v),
        math.log(abs(v), 3),
        math.atan2(v, 2),
        round(v),
    ),
    "lists": lambda x: (x[0].tolist(), x[:, 0].tolist(), x.argmax(1).tolist(), x[0, 0].item()),
    "least squares": lambda x: [
        np.linalg.lstsq(a, a[:, 0] + 1.0) for a in (x.astype(float), x.T.astype(float))
    ],
    "histograms": lambda x: (
        np.histogram(y := x.astype(float)),
        np.histogram(y, 3, (-1, 1)),
        np.histogram(y, [0, 1, 3]),
    ),
    "calculus": lambda x: (
        np.gradient(x),
        np.gradient(x[0], 0.5),
        np.trapezoid(x, dx=2),
        np.unwrap(x.astype(float) * 5),
    ),
    "tapers": lambda x: (
        np.hanning(len(x)),
        np.hamming(len(x)),
        np.blackman(len(x)),
        np.corrcoef(x[0], x[1]),
    ),
    "more joins": lambda x: (
        np.r_[x[0], 1.0, [2]],
        np.c_[x, x[:, 0]],
        np.dstack([x, x]),
        np.block([[x, x], [x[0], x[1]]]),
    ),
    "insertion": lambda x: (
        np.insert(x, x.argmax(), 7),
        np.insert(x[0], -1, x[1]),
        np.array(x, ndmin=3),
        copy.deepcopy(x),
    ),
    "shifts": lambda x: ((k := (x * 99).astype(np.int32)) >> 2, k << 3, k**2, k**3, k % 7, k // -3),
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
    "vectors": lambda x: (np.vecdot(x, x), np.linalg.multi_dot([x, W, W.T])),
    "chains": lambda x: (
        np.linalg.multi_dot([x[0], W, W.T, x.T, x[:, 1]]),
        np.linalg.multi_dot([W, W.T, x.T]),
        (x > 0) @ (x > 1).T,
    ),
    "windows": lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x, 4, axis=-1)),
    "filters": lambda x: [np.convolve(x[0], W[0], mode) for mode in ("full", "same", "valid")],
}
if hasattr(np, "matvec"):  # from NumPy 2.2 on
    MATRIX_FUNCTIONS["matvec"] = lambda x: np.matvec(x, W[:, 0])


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_function(name):
    function = MATRIX_FUNCTIONS[name]
    fast, rng = msd.capture(function, strict=True), np.random.default_rng(0)
    for rows in (3, 5, 2):
        x = rng.standard_normal((rows, 6)).astype(np.float32)
        assert_same(fast(x), function(x))
        assert_compiled(fast)
    assert len(fast._variants) <= 2, "one for the first sizes, and one for any"


@pytest.mark.parametrize("dtypes", ["i8 i8", "u1 i4", "f4 f8", "f8 i8", "? ?", "f2 f2", "c8 c8"])
def test_isin_among_few_and_many(dtypes):
    def function(x, members):
        return np.isin(x, members)

    fast, rng = msd.capture(function, strict=True), np.random.default_rng(0)
    for size, count in [(40, 3), (40, 30), (2, 30), (50, 0), (0, 20), (60, 25)]:
        x = rng.integers(40, size=(size, 2)).astype(dtypes.split()[0])
        members = rng.integers(40, size=count).astype(dtypes.split()[1])
        if x.dtype.kind == members.dtype.kind == "f":
            x[:1], members[:2] = [np.nan, -0.0], [np.nan, 0][:count]
        assert_same(fast(x, members), function(x, members))


def test_isin_compares_no_element_with_every_member():
    fast = msd.capture(lambda x: np.isin(x, x[::3]), strict=True)
    x = np.arange(400_000)
    assert_same(fast(x), x % 3 == 0)
    assert any(task.kernel.startswith("search_sorted") for task in fast.explain().tasks)


def test_scipys_special_functions():
    from scipy import special

    def function(x):
        sums = special.logsumexp(x), special.logsumexp(x, 1), special.logsumexp(x, 0, keepdims=True)
        return special.softmax(x, axis=-1), special.log_softmax(x), special.expit(x), sums

    for x in (W, np.where(W > 0, W, -np.inf).T.astype(float)):
        assert_same(msd.capture(function, strict=True)(x), function(x))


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

    fast = msd.capture(window, strict=True)
    x = RNG.standard_normal((4, 6)).astype(np.float32)
    for at in np.int32([2, 3, 4, 5, 18, 0, -3, 30, 17, -20]):
        assert_same(fast(x, at), window(x, at))
    assert_compiled(fast)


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
    fast = msd.capture(ufunc, strict=True)
    with np.errstate(all="ignore"):
        try:
            want = ufunc(*arguments)
        except TypeError:
            with pytest.raises(TypeError):
                fast(*arguments)
            return
    got = fast(*arguments)
    assert_compiled(fast)
    tolerance = 2e-3 if want.dtype == np.float16 else 2e-5
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=2e-6, strict=True)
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
    for places in (["cpu", "reference"], ["reference"]):
        with msd.use(places):
            models.assert_same(msd.capture(function, strict=True)(x, y), want, 2e-5, 2e-6)


def test_a_decorator_may_be_strict():
    @msd.capture(strict=True)
    def double(x, shows):
        if shows:
            print(x)
        return x * 2

    assert double(np.ones(2), False).tolist() == [2, 2]
    with pytest.raises(msd.Error, match="print"):
        double(np.ones(2), True)
