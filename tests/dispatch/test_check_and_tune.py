import contextlib
import ctypes
import time

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.dispatch import entry_of
from ms_dispatch.errors import CheckError, InputError
from ms_dispatch.opdef.kernels import ObjectKernel
from pytest_ms_dispatch import each_kernel
from tests.support.models import random

X = random(3, 4)


@pytest.fixture
def double():
    return msd.op(lambda x, *, gain=2: x * gain)


def test_trials_leave_the_callers_arrays_alone():
    total = msd.op(lambda pair, *, table: pair[0] + table["bias"])

    @total.register
    def in_place(pair, *, table):
        table["bias"] += pair[0]
        pair[0][:] = 0
        return table["bias"]

    x, bias = X.copy(), X.copy()
    msd.tune(total, [(x,)], table={"bias": bias}).remove()
    np.testing.assert_array_equal([x, bias], [X, X])


def one_element_off(x):
    y = x * 2
    y[1, 2] += 0.01
    return y


def assumes_c_order(x):
    return (x.ravel("K") * 2).reshape(x.shape)


def overwrites(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (one_element_off, r"one_element_off.*1 of 12 elements.*index \(1, 2\)"),
        (assumes_c_order, "Fortran-ordered"),
        (overwrites, "modified its input, argument x"),
        (lambda x: x * np.float64(2), "dtype is float64"),
        (lambda x: (x * 2).ravel(), r"shape is \(12,\)"),
        (lambda x: x * np.nan, "nan instead of"),
        (lambda x: (x * 2, x), "2 results"),
        (lambda x: x * (2 if min(x.strides) > 0 else 3), "reversed"),
        (lambda x: x * (2 if 4 in map(abs, x.strides) else 3), "strided"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_check_catches(double, kernel, message):
    double.register(priority=1)(lambda x: x + x)
    double.register()(kernel)
    given = X.copy()
    with pytest.raises(CheckError, match=message):
        msd.check(double, (given,))
    np.testing.assert_array_equal(given, X)


def test_check_gives_each_kernel_only_what_it_declared(double):
    contiguous = double.register(layout="contiguous")(assumes_c_order)
    nhwc = double.register(layout="nhwc", when=lambda x: x.ndim == 4)(lambda x: x + x)
    double.register(precision="int8")(one_element_off)
    with msd.use("reference"):
        assert msd.check(double, (X,)) == (contiguous,)
    assert set(msd.check(double, (random(2, 3, 4, 5),))) == {contiguous, nhwc}


def test_check_passes_attributes_and_tolerances(double):
    double.register()(lambda x, gain: x * 2.001)
    msd.check(double, (X,), rtol=0.01)
    with pytest.raises(CheckError):
        msd.check(double, (X,), gain=3, rtol=0.01)
    with pytest.raises(CheckError):
        msd.check(double, (X,))


def test_check_takes_nan_for_nan_and_lets_no_huge_element_excuse_the_rest(double):
    x = np.float32([np.nan, np.inf, 1e30, 1e-3, 2e-3, 3e-3])
    with double.register()(lambda x: x + x):
        msd.check(double, x)
    with double.register()(lambda x: x + x + np.float32(1e-4)), pytest.raises(CheckError):
        msd.check(double, x)


def test_check_holds_a_kernel_to_its_declared_outputs(double):
    double.register(outputs={0: msd.Place("cpu", "float16")})(lambda x: x + x)
    with pytest.raises(CheckError, match="declares output 0 as float16"):
        msd.check(double, (X,))


def test_check_generates_cases_for_builtin_ops_only(double):
    assert any(kernel.native for kernel in msd.check("Relu"))
    with msd.ops.relu.register(precision="float32")(np.abs), pytest.raises(CheckError):
        msd.check(msd.ops.relu)
    with pytest.raises(InputError, match="needs arguments"):
        msd.check(double)
    with pytest.raises(msd.DispatchError, match="did you mean Relu"):
        msd.check("relu")


def drops_a_tail_of(width):
    def whole_vectors(x):
        y, end = np.zeros_like(x), x.shape[-1] // width * width
        y[..., :end] = 2 * x[..., :end]
        return y

    return whole_vectors


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (drops_a_tail_of(8), r"\(2, 1\)"),
        (lambda x: np.where(np.arange(x.shape[1]) < 64, x + x, 0), r"\(2, 65\)"),
        (lambda x: x + x + 0 * x.max(), "zero-size"),
        (lambda x: x * (2 if len(x) % 2 == 0 else 3), r"\(1, 64\)"),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_check_varies_sizes(double, kernel, message, alone):
    registered = double.register()(kernel)
    with pytest.raises(CheckError, match=message):
        msd.check(registered if alone else double, (random(2, 64),))


@pytest.mark.parametrize(
    ("written", "message"),
    [(lambda n: n, None), (lambda n: -(-n // 8) * 8, "outside"), (lambda n: min(n, 16), "differ")],
)
def test_check_catches_native_code_that_writes_too_much_or_too_little(written, message):
    floats = ctypes.POINTER(ctypes.c_float)

    @ctypes.CFUNCTYPE(None, floats, floats, ctypes.c_int64)
    def clear(x, out, n):
        ctypes.memset(out, 0, 4 * written(n))

    op = msd.op(shape=lambda x: x)(lambda x: np.zeros_like(x))
    kernel = op.register(precision="float32")(msd.from_pointer(clear, "x, out, x.size"))
    with pytest.raises(CheckError, match=message) if message else contextlib.nullcontext():
        assert msd.check(kernel, (random(16),)) == (kernel,)


def test_check_keeps_to_the_sizes_that_the_kernel_and_the_reference_take(double):
    whole = double.register(when=lambda x: x.shape[-1] % 8 == 0)(drops_a_tail_of(8))
    assert msd.check(double, (random(2, 64),)) == (whole,)
    luma = msd.op(lambda rgb: rgb @ np.float32([0.25, 0.5, 0.25]))
    msd.check(luma.register()(lambda x: (x[:, 0] + x[:, 2]) / 4 + x[:, 1] / 2), (random(5, 3),))


def test_check_forgives_the_ties_and_singular_matrices_that_resizing_makes():
    order = msd.op(lambda x: np.argsort(x, kind="stable"))
    last_first = order.register()(lambda x: len(x) - 1 - np.argsort(x[::-1], kind="stable"))
    msd.check(last_first, (random(20),))
    inverse = msd.op(lambda a: np.linalg.inv(a))
    msd.check(inverse.register()(lambda a: np.linalg.inv(a.T).T), (random(5, 5, dtype=float),))


def test_check_takes_one_kernel_in_its_own_precision():
    take = msd.op(lambda x, at: x[at])
    declared = {"precision": "float32", "inputs": {"at": msd.Place("cpu", "int32")}}
    seen, example = set(), (np.arange(9.0), np.array([0, 5, 2]))
    right = take.register(**declared)(
        lambda x, at: seen.add((x.dtype.name, at.dtype.name)) or x[at]
    )
    wrong = take.register(**declared)(lambda x, at: x[at - 1])
    assert msd.check(right, example) == (right,) and seen == {("float32", "int32")}
    with pytest.raises(CheckError, match="elements differ"):
        msd.check(wrong, example)


@each_kernel("Relu", (X,))
def test_check_takes_a_builtin_kernel(kernel):
    assert msd.check(kernel, (X.astype(np.float64),)) == (kernel,)


def test_checking_nothing_is_an_error(double):
    with pytest.raises(CheckError, match="no kernel but its reference"):
        msd.check(double, (X,))
    for_empty = double.register(when=lambda x: x.size == 0)(np.copy)
    with pytest.raises(CheckError, match=r"nothing was checked.*predicate is false"):
        msd.check(for_empty, (X,))
    for_empty.remove()
    double.register(precision="float64")(np.copy)
    with pytest.raises(CheckError, match="is float32, not float64"):
        msd.check(double, (X,))
    with pytest.raises(CheckError, match="nothing was checked"):
        msd.check("RandomNormalLike")


@pytest.fixture
def race():
    def slowly(x):
        time.sleep(0.003)
        return x * 2

    op = msd.op(slowly)
    fast = op.register(version=3)(lambda x: x + x)
    op.register()(lambda x: x)
    return op, fast, op.register()(slowly)


def test_tune_pins_the_fastest_correct_kernel_for_those_arguments_only(race):
    op, fast, slow = race
    ran = []
    entry_of(fast).callable = lambda x: ran.append(x.shape) or x + x
    pin = msd.tune(op, (X,))
    assert op.resolve(X) is pin.kernel is fast
    assert "pinned" in op.explain(X) and "version 3" in op.explain(X)
    others = [X[:2], X.astype(np.float64), np.asfortranarray(X)]
    assert all(op.resolve(other) is slow for other in others)
    ran.clear()
    for argument in (*others, X):
        op(argument)
    assert ran == [X.shape]
    with msd.use("reference"):
        assert op.resolve(X) is op.reference
    pin.remove()
    assert op.resolve(X) is slow


def test_a_pin_goes_with_its_kernel(race):
    op, fast, slow = race
    msd.tune(op, (X,))
    fast.remove()
    assert op.resolve(X) is slow and not entry_of(op).pins


def ops_with_native_kernels():
    from ms_dispatch import operators

    published = [definition.publish() for definition in operators.load_all() if definition.pure]
    return [op for op in published if any(kernel.native for kernel in op.kernels)]


def test_every_op_with_a_native_kernel_has_generated_cases():
    from ms_dispatch.operators.samples import cases_for

    assert all(map(cases_for, ops_with_native_kernels()))


@pytest.mark.slow
def test_every_native_kernel_passes_its_generated_cases():
    for op in ops_with_native_kernels():
        checked = {(kernel.name, kernel.place.precision) for kernel in msd.check(op.key)}
        compiled = [k for k in op.kernels if k.native or isinstance(k.function, ObjectKernel)]
        assert checked == {(k.name, k.place.precision) for k in compiled}, op
