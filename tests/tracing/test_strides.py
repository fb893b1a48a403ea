"""Arrays leave compiled code with their axes in NumPy's order, however the operands lie."""

import copy
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import ms_dispatch as msd
from tests.support.captures import assert_alike

pytestmark = pytest.mark.usefixtures("without_machine_code")


def laid_out(elements, order):
    return elements.transpose(order).copy().transpose(np.argsort(order))


def operand(kind, shape, rng):
    elements, axes = rng.standard_normal(shape), np.arange(len(shape))
    match kind:
        case "C":
            return elements
        case "Fortran":
            return laid_out(elements, axes[::-1])
        case "permuted":
            return laid_out(elements, np.roll(axes, rng.choice([1, -1])))
        case "reversed":
            return np.flip(laid_out(elements, rng.permutation(axes)), rng.choice(axes))
        case "strided":
            return laid_out(elements.repeat(2, 0), rng.permutation(axes))[::2]
        case "broadcast":
            once = elements.take([0], rng.choice(axes))
            return np.broadcast_to(laid_out(once, rng.permutation(axes)), shape)
    raise ValueError(kind)


KINDS = ("C", "Fortran", "permuted", "reversed", "strided", "broadcast")


def layouts(result):
    """For each array: how the strides of its long axes compare, and its flags."""
    if isinstance(result, list | tuple):
        return [layouts(item) for item in result]
    if not isinstance(result, np.ndarray) or not result.size:
        return None
    steps = [step for step, size in zip(result.strides, result.shape, strict=True) if size > 1]
    order = [np.sign(step) * (1 + sorted(map(abs, steps)).index(abs(step))) for step in steps]
    return [*map(int, order)], result.flags.c_contiguous, result.flags.f_contiguous


def assert_lies_alike(fast, function, *arguments):
    got, wanted = fast(*arguments), function(*arguments)
    assert_alike(got, wanted)
    assert layouts(got) == layouts(wanted), [np.asarray(x).strides for x in arguments]


def square(x):
    a = x[:, :3, :3] * 0.1
    a += np.diag([2, 4, 6])
    return a


# fmt: off
SPELLINGS = {
    "operators": lambda x, y: (-x, x + y, x * 2, x > y, x ** 2, x - x[0], abs(x), divmod(x, y)),
    "ufuncs": lambda x, y: (
        np.exp(x), np.maximum(x, y), special.erf(x), np.add.outer(x[0], y[0, 0]), np.isfinite(x),
        np.add.reduce(x), np.maximum.accumulate(x, 1),
    ),
    "SciPy": lambda x, y: (special.softmax(x, 1), special.log_softmax(x), special.logsumexp(x, 1)),
    "choices": lambda x, y: (
        np.where(x > 0, x, y), np.select([x > 0], [y]), np.isclose(x, y), np.clip(x, y, 1),
        x.round(1), np.nan_to_num(x), np.polyval([1, 2], x), np.sinc(x),
    ),
    "complex": lambda x, y: (z := x + 1j * y, (z * 2).real, (z * 3).imag, np.angle(z), z.conj()),
    "copies": lambda x, y: (
        x.copy(), x.copy("F"), x.copy("K"), np.copy(x), np.array(x), np.array([x, y]),
        np.asarray(x, "f4"), x.astype(int), copy.deepcopy(x), np.ascontiguousarray(x),
        np.array(x, ndmin=4), np.float32(x),
    ),
    "making": lambda x, y: (
        np.zeros_like(x), np.ones_like(x, shape=(2, 3, 4)), np.full_like(x, y), np.full(x.shape, y),
        np.meshgrid(x[0, 0], y[0, 0], x[:, 0, 0]), np.tri(len(x)), np.eye(len(x)),
    ),
    "products": lambda x, y: (
        x @ y.mT, x[0] @ y[0].T, x @ y[0, 0], np.dot(x, y[0].T), np.inner(x, y), np.vecdot(x, y),
        np.outer(x[0], y[0]), np.tensordot(x, y, (1, 1)), np.cross(x[..., :3], y[..., :3]),
    ),
    "kron": lambda x, y: np.kron(x[0], y[0]),
    "einsum": lambda x, y: (
        np.einsum("bij,bkj->bik", x, y), np.einsum("bij,bij->jb", x, y), np.einsum("bij->ji", x),
        np.einsum("ij,kj", x[0], y[0]), np.einsum("bij->jbi", x + 1),
        np.einsum("bij,bkj->kib", x, y, optimize=True),
    ),
    "systems": lambda x, y: (
        np.linalg.solve(a := square(x), y[:, :3]), np.linalg.inv(a), np.linalg.cholesky(a),
        np.linalg.norm(x, axis=1), np.linalg.pinv(a), np.linalg.multi_dot([x[0], y[0].T, x[0]]),
    ),
    "factors": lambda x, y: (np.linalg.eigh(a := square(x)), np.linalg.svd(a), np.linalg.qr(a)),
    "Fourier": lambda x, y: (
        np.fft.fft(x, axis=0), np.fft.rfft(x), np.fft.irfft(x, axis=1), np.fft.fft2(x),
        np.fft.rfft2(x), np.fft.ifftn(x), np.fft.fftshift(x),
    ),
    "reductions": lambda x, y: (
        x.sum(0), x.prod(1), x.mean(2, keepdims=True), np.average(x, 1, y * y), x.var(0), x.std(1),
        x.max(1), np.ptp(x, 0), x.argmax(1), (x > 0).any(0), np.count_nonzero(x, 1),
    ),
    "statistics": lambda x, y: (
        np.nansum(x, 0), np.nanmean(x, 1), np.nanmax(x, 2), np.trace(x[None] * y[:, None]),
        x.cumsum(1), x.cumprod(0), np.cov(x[0]), np.trapezoid(x, axis=1),
    ),
    "order": lambda x, y: (
        np.sort(x, 1), x.argsort(0, "stable"), np.sort(np.partition(x, 3)), np.median(x, 1),
        np.quantile(x, [0.2, 0.5], 1), np.searchsorted([0, 1], x), np.digitize(x, [0, 1]),
        np.interp(x, [0, 1], [2, 3]), np.isin(x, y[0, 0]), np.argpartition(x, 1) * 0,
    ),
    "views": lambda x, y: (
        (x + 1).T, (x + 2).swapaxes(0, 1) * 2, np.moveaxis(x + 3, 0, -1), np.flip(x + 4) + 1,
        (x + 5)[:, ::2], (x + 6)[0, :, 0], x[:, None].squeeze(1) + 1, np.expand_dims(x, 1) + y,
        np.broadcast_to(x[0], (2, *x.shape)) + 1, x.diagonal(0, 0, 2) + 1, np.diag(x[0, 0]),
        sliding_window_view(x, 2, 1) * 2, sliding_window_view(x, 3, 2)[..., ::2] * 2,
    ),
    "reshapes": lambda x, y: (
        (x + 1).reshape(-1, x.shape[2]), (x + 2).reshape(len(x), -1), (x + 3).ravel(),
        (x + 4).reshape(len(x), 2, 2, -1) * 2, (x + 5).reshape(4, -1, order="F"), x.flatten(),
        (x + 6)[..., ::2].reshape(len(x), -1),
    ),
    "joins": lambda x, y: (
        np.concatenate([x, y], 1), np.stack([x, y]), np.stack([x[0], y[0]], -1), np.hstack([x, y]),
        np.vstack([x, y]), np.dstack([x[0], y[0]]), np.block([[x[0], y[0]], [y[0], y[0]]]),
        np.r_[x, y], np.c_[x[0], y[0, :, 0]], np.append(x, y, 0), np.split(x + 1, 2, 1),
    ),
    "resizing": lambda x, y: (
        np.delete(z := x + 1, 1, 1), np.delete(z, [0, 3], 2), np.pad(z, 1), np.pad(z, 1, "edge"),
        np.tile(x, 2), np.tile(x, 1), x.repeat(2, 1), np.roll(x, 1, 0), np.roll(x, 1),
    ),
    "differences": lambda x, y: (
        np.diff(x, 3), np.diff(x, prepend=0), np.gradient(x, axis=1), np.unwrap(x), np.tril(x),
    ),
    "indexing": lambda x, y: (
        x[:, [3, 0]], x[[0, 0], :, [1, 3]], x[0, :, [1, 2]], x[:, [0, 1], ..., [1, 2]],
        x[..., (y[0] > 0).astype(int)], x[:, np.ix_([0, 1], [2, 3])[0]], x[y[:, 0, 0] < 9],
        x.take([0, 3], 1), np.take_along_axis(x, (y > 0) * 1, 1), np.argwhere(x < 9),
        np.unravel_index((x > 0) * 3, (2, 2))[0] + 1,
    ),
    "ops": lambda x, y: (msd.ops.relu(x), msd.ops.add(x, y), msd.ops.softmax(x, axis=1)),
}
# fmt: on


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name):
    function, rng = SPELLINGS[name], np.random.default_rng(sum(name.encode()))
    fast = msd.capture(function, strict=True)
    for kind in KINDS:
        x, y = (operand(each, (2, 4, 5), rng) for each in (kind, rng.choice([kind, *KINDS])))
        assert_lies_alike(fast, function, x, y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the captured function")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_as_sizes_change(name):
    function, rng = SPELLINGS[name], np.random.default_rng(0)
    for kinds in zip(KINDS, itertools.cycle(["permuted", "C"])):
        fast = msd.capture(function)
        for shape in ((2, 4, 5), (3, 4, 6), (1, 4, 6), (4, 4, 4)):
            rng = np.random.default_rng(len(kinds[0]))
            assert_lies_alike(fast, function, *(operand(kind, shape, rng) for kind in kinds))


def test_each_order_of_an_argument_has_its_variant():
    def function(x):
        return x + 1

    fast, cube = msd.capture(function, strict=True), np.arange(27.0).reshape(3, 3, 3)
    for order in [*itertools.permutations(range(3))] * 2:
        assert_lies_alike(fast, function, cube.transpose(order))
    assert len(fast._variants) == 6


def test_windows_that_overlap_change_their_order_with_the_hop():
    def function(frames):
        return frames[:, ::3] + 1

    fast = msd.capture(function, strict=True)
    for hop in (1, 2, 4):
        assert_lies_alike(fast, function, sliding_window_view(np.arange(40.0), 8)[::hop][:5])


@pytest.mark.filterwarnings("ignore:the captured function")
def test_a_size_of_one_may_settle_a_conflict_of_orders():
    def function(x, y):
        return x.T + y

    fast = msd.capture(function)
    for middle in (3, 4, 1, 5, 1, 1, 2):
        assert_lies_alike(fast, function, np.ones((4, middle, 2)), np.ones((middle, 4)))


@pytest.mark.filterwarnings("ignore:the captured function")
def test_numpy_may_reuse_a_large_temporary():
    def function(x):
        return np.exp(x.T) + x, x - 1

    fast = msd.capture(function)
    for size in (4, 5, 200, 200, 200, 6):
        assert_lies_alike(fast, function, np.ones((size, size)))


def carried(x, count):
    for _ in range(count):
        x = np.tanh(x) + x[0]
    return x


def turned_by_a_loop(x, count):
    for _ in range(count):
        x = (x.mT @ np.eye(3)).mT
    return x


def collected(x, count):
    items = []
    for _ in range(count):
        x = x * 0.5
        items.append(x)
    return items, x


def joined(x, count):
    items = [x * at for at in range(count + 1)]
    return np.stack(items), np.concatenate(items), np.array(items)


def picked(x, count):
    return [x * at for at in range(count + 1)][count // 2] + 1


def branching(x, count):
    return x.T.copy().T if count % 2 else x + 1


def collected_in_two_orders(x, count):
    return [branching(x, at) for at in range(count)]


def padded(x, count):
    return np.pad(x[:count], 1)


@pytest.mark.filterwarnings("ignore:the captured function")
@pytest.mark.parametrize("kind", ["C", "Fortran", "permuted"])
@pytest.mark.parametrize(
    "function",
    [
        *(carried, turned_by_a_loop, collected, joined, picked),
        *(branching, collected_in_two_orders, padded),
    ],
)
def test_the_order_after_loops_and_branches(function, kind):
    is_compiled = function in (carried, turned_by_a_loop, collected, picked)
    fast = msd.capture(function, strict=is_compiled)
    x = operand(kind, (2, 3, 4), np.random.default_rng(0))
    for count in (20, 21, 2, 1, 0):
        assert_lies_alike(fast, function, x, count)


def test_an_order_that_is_not_known_is_named_only_where_it_shows():
    x = np.ones((2, 3))
    assert msd.capture(lambda x, n: branching(x, n).sum(0), strict=True)(x, 1).shape == (3,)
    with pytest.raises(msd.Error, match=r"orders this array's axes[^$]*if count % 2"):
        msd.capture(branching, strict=True)(x, 1)


def test_a_function_of_constants_sees_their_order():
    def function(x):
        return x + 1, np.nancumsum(np.eye(3).T, 0), np.sort_complex(np.eye(3).T)

    assert_lies_alike(msd.capture(function, strict=True), function, np.ones(2))


@pytest.mark.filterwarnings("ignore:the captured function")
def test_a_function_of_constant_windows_sees_their_elements():
    def function(x):
        return x + 1, np.nancumsum(sliding_window_view(np.eye(5)[1] * 2, 3)[::-1], 0)

    assert_lies_alike(msd.capture(function), function, np.ones(2))
