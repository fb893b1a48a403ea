"""Ufuncs as kernels."""

import pickle

import cloudpickle
import numpy as np
import pytest
import scipy.special

import ms_dispatch as msd
from ms_dispatch.errors import KernelError, RegistrationError
from tests.support.calls import python_calls
from tests.support.foreign import X, Y, assert_is_native_axpy, define, new_axpy, session_of
from tests.support.models import model, node, open_session
from tests.support.processes import run_script


@pytest.mark.parametrize("signatures", [["f8(f8, f8)"], []], ids=["typed", "lazy"])
def test_numbas_ufunc_is_a_native_kernel(signatures):
    import numba

    op = new_axpy()
    ufunc = numba.vectorize(signatures)(lambda x, y: 2 * x + y)
    assert_is_native_axpy(op, op.register(precision="float64")(ufunc))


@pytest.mark.parametrize("ufunc", [np.sqrt, np.isnan, np.frexp, scipy.special.erf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_inner_loop_gives_what_the_ufunc_does(ufunc, dtype):
    def rule(x):
        return [
            msd.Spec(each, x.shape)
            for each in ufunc.resolve_dtypes((x.dtype, *[None] * ufunc.nout))[1:]
        ]

    op = define(lambda x: None, shape=rule)
    op.register(precision=dtype)(ufunc)
    for x in (X.astype(dtype), np.ones((), dtype), np.arange(50_000, dtype=dtype)):
        np.testing.assert_array_equal(op(x), ufunc(x), strict=True)
        assert python_calls(op, x) == 0


def test_inputs_are_broadcast_along_any_axes():
    a, b = X.reshape(3, 1, 4, 1), Y.reshape(2, 1, 6)
    with msd.ops.add.register(precision="float64")(np.subtract):
        np.testing.assert_array_equal(msd.ops.add(a, b), a - b)
        session = open_session(model([node("Add", "a b", "y")], {"a": a, "b": b}))
    np.testing.assert_array_equal(session.run(None, {"a": a, "b": b})[0], a - b)


@pytest.mark.parametrize("size", [3, 300_000], ids=["with the GIL", "without"])
def test_the_exception_of_a_loop_fails_the_call(size):
    op, ones = new_axpy(), np.ones(size, np.int64)
    op.register(precision="int64")(np.power)
    for _ in range(2):
        with pytest.raises(KernelError, match="ValueError: Integers to negative integer powers"):
            op(ones, -ones)
    np.testing.assert_array_equal(op(2 * ones, 3 * ones), 8 * ones)


def test_a_ufunc_that_does_not_fit_is_refused():
    with pytest.raises(RegistrationError, match="takes 1 arrays, and the op 2"):
        new_axpy().register(precision="float64")(np.abs)
    with pytest.raises(RegistrationError, match="no loop for int32, int32"):
        new_axpy().register(precision="int32")(np.hypot)


def test_numpy_calls_a_ufunc_whose_loop_cannot_be_told():
    kernels = [
        new_axpy().register(np.add),
        new_axpy().register(precision="float64")(np.matmul),
        define(lambda x, y: x, shape=None).register(precision="float64")(np.add),
    ]
    assert [kernel.native for kernel in kernels] == [False] * 3
    np.testing.assert_array_equal(kernels[0](X, 1), X + 1)


def test_an_attribute_is_not_dropped():
    op = define(lambda x, *, gain=1: gain * x)
    op.register(precision="float64")(np.negative)
    np.testing.assert_array_equal(session_of(op, gain=1).run(None, {"x": X})[0], -X)
    with pytest.raises(TypeError, match="gain"):
        op(X, gain=2)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_its_kernel_travels_to_another_process(pickler):
    with msd.ops.relu.register(precision="float64")(np.negative) as kernel:
        sent = pickler.dumps(kernel)
    script = f"import pickle, numpy; k = pickle.loads({sent!r}); print(k.native, k(numpy.ones(1)))"
    assert run_script(script).split() == ["True", "[-1.]"]


def test_the_plan_cache_keeps_no_address(tmp_path):
    path = tmp_path / "relu.onnx"
    path.write_bytes(model([node("Relu", "x", "y")], {"x": X}))
    # Not even the same name and version make the plan of one serve the other.
    for ufunc in (np.negative, np.sqrt):
        script = f"""
            import numpy as np, ms_dispatch as msd
            msd.ops.relu.register(precision="float64", name="k", version=1)(np.{ufunc.__name__})
            session = msd.InferenceSession({str(path)!r})
            print(session.run(None, {{"x": np.full((3, 4), 4.0)}})[0][0, 0])
        """
        assert float(run_script(script)) == ufunc(4.0)
