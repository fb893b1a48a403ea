"""`msd.from_pointer`."""

import ctypes
import gc
import inspect
import subprocess
import weakref
from ctypes import POINTER, c_double, c_float, c_int32, c_int64, c_void_p
from pathlib import Path

import cffi
import numpy as np
import pytest
from scipy import LowLevelCallable

import ms_dispatch as msd
from ms_dispatch import system
from ms_dispatch.errors import InputError, RegistrationError, ShapeError, UnsupportedError
from tests.support.calls import python_calls
from tests.support.foreign import X, Y, assert_is_native_axpy, define, new_axpy, session_of
from tests.support.models import model, node, open_session
from tests.support.saving import save

DOUBLES = POINTER(c_double)
AXPY = "x, y, out, x.size"
AXPY_TYPES = (DOUBLES, DOUBLES, DOUBLES, c_int64)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    library = str(tmp_path_factory.mktemp("foreign") / "functions.so")
    source = Path(__file__).with_name("functions.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def library(path):
    return ctypes.CDLL(path)


def declared(function, *types, result=None):
    function.argtypes, function.restype = types, result
    return function


def register(op, function, arguments, **options):
    return op.register(precision="float64", **options)(msd.from_pointer(function, arguments))


def by_cffi(path, element="double"):
    ffi = cffi.FFI()
    ffi.cdef(f"void axpy(const {element} *, const double *, double *, long long);")
    return ffi.dlopen(path).axpy


def affine(x, *, gain=1.0, shift=0):
    return gain * x + shift


SOURCES = {
    "ctypes": lambda library, path: library.axpy,
    "declared ctypes": lambda library, path: declared(library.axpy, *AXPY_TYPES),
    "ndpointer": lambda library, path: declared(
        library.axpy, *[np.ctypeslib.ndpointer(np.float64)] * 3, ctypes.c_size_t
    ),
    "address": lambda library, path: ctypes.cast(library.axpy, c_void_p).value,
    "cffi": lambda library, path: by_cffi(path),
    "LowLevelCallable": lambda library, path: LowLevelCallable(declared(library.axpy, *AXPY_TYPES)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_function_is_a_native_kernel(source, library, path):
    op = new_axpy()
    with register(op, SOURCES[source](library, path), AXPY) as kernel:
        assert_is_native_axpy(op, kernel)
    assert op.resolve(X, Y) is op.reference


def test_a_numba_cfunc_is_a_native_kernel():
    import numba

    @numba.cfunc("void(CPointer(f8), CPointer(f8), CPointer(f8), i8)")
    def loop(x, y, out, n):
        for i in range(n):
            out[i] = 2 * x[i] + y[i]

    op = new_axpy()
    assert_is_native_axpy(op, register(op, loop, AXPY))
    with pytest.raises(
        RegistrationError, match="x holds float32, but the function declares float64"
    ):
        op.register(precision="float32")(msd.from_pointer(loop, AXPY))


@pytest.mark.parametrize("is_narrow", [False, True])
def test_attributes_arrive_in_the_functions_types(is_narrow, library):
    narrow = declared(library.narrow_affine, DOUBLES, DOUBLES, c_int64, c_float, c_int32)
    op = define(affine)
    register(op, narrow if is_narrow else library.affine, "x, out, out.size, gain, shift")
    for attributes in ({}, {"gain": -2}, {"gain": 0.5, "shift": -3}):
        np.testing.assert_array_equal(op(X, **attributes), affine(X, **attributes))
        (result,) = session_of(op, **attributes).run(None, {"x": X})
        np.testing.assert_array_equal(result, affine(X, **attributes))
    for shift in (0.5, 2**31 if is_narrow else 2**63):
        with pytest.raises(InputError, match=f"shift is {shift}"):
            op(X, shift=shift)


def test_numbers_by_position_may_change_from_call_to_call(library):
    def by_position(x, gain: float, shift=0):
        return gain * x + shift

    op = define(by_position)
    register(op, library.affine, "x, out, x.size, gain, shift")
    for numbers in [(0.1,), (0.3,), (3, 4), (5, -6)]:
        np.testing.assert_array_equal(op(X, *numbers), by_position(X, *numbers))
    np.testing.assert_array_equal(op(X, 2.0, shift=7), 2 * X + 7)
    assert python_calls(op, X, 0.7) == 0


def test_arguments_beyond_the_registers(library):
    values = {f"{kind}{at}": at + step for at in range(10) for kind, step in (("i", 1), ("d", 0.5))}

    def echo(x, **attributes):
        return x + np.array([*values.values()])

    keyword = inspect.Parameter.KEYWORD_ONLY
    named = [inspect.Parameter(name, keyword, default=value) for name, value in values.items()]
    x, _ = inspect.signature(echo).parameters.values()
    echo.__signature__ = inspect.Signature([x, *named])
    op = define(echo)
    kernel = register(op, library.echo, ", ".join([*values, "x", "out"]))
    np.testing.assert_array_equal(kernel(np.ones(20)), echo(np.ones(20)))


@pytest.mark.parametrize("last", [[c_float, c_float], [c_int32, c_float], [c_float, c_int32]])
def test_narrow_arguments_that_apple_packs_on_the_stack_are_refused(last, library, monkeypatch):
    def register_with(*types):
        names = [f"a{at}" for at in range(len(types))]
        op = define(eval(f"lambda x, *, {', '.join(names)}: x"))
        function = declared(library.echo, DOUBLES, DOUBLES, *types)
        register(op, function, ", ".join(["x", "out", *names]))

    in_registers = [c_int32] * 6 + [c_float] * 8
    monkeypatch.setattr(system, "PACKS_STACK_ARGUMENTS", False)
    register_with(*in_registers, *last)
    monkeypatch.setattr(system, "PACKS_STACK_ARGUMENTS", True)
    register_with(*in_registers, last[0], c_double, last[1])
    with pytest.raises(RegistrationError, match="a15 would share a word of the stack"):
        register_with(*in_registers, *last)


def test_several_results_and_dims(library):
    op = define(lambda x: (x[:, 0], x[:, -1]), shape=lambda x: [msd.Spec(x.dtype, x.shape[:1])] * 2)
    register(op, library.row_ends, "x, out[0], out[1], out[1].size, x.shape[-1]")
    for x in (X, X, X.T):
        np.testing.assert_array_equal(op(x), (x[:, 0], x[:, -1]))
    with pytest.raises(RegistrationError, match="has 2 results, but it writes 1"):
        register(op, library.row_ends, "x, out, out, x.shape[0], x.shape[1]")
    register(op, library.row_ends, "x, out[0], out[1], x.shape[0], x.shape[1]")
    with pytest.raises(ShapeError, match=r"no x.shape\[1\]: its rank is 1"):
        op(X[0])


def test_an_input_that_is_left_out_is_null(library):
    op = define(lambda x, y=None: x if y is None else x + y)
    register(op, library.maybe_add, AXPY)
    np.testing.assert_array_equal([op(X), op(X, None), op(X, y=Y)], [X, X, X + Y])


def test_an_attribute_that_the_function_is_not_given_must_have_its_default(library):
    op = define(lambda x, y, *, a=2: a * x + y)
    kernel = register(op, library.axpy, AXPY)
    assert op.resolve(X, Y) is op.resolve(X, Y, a=2) is kernel
    np.testing.assert_array_equal([op(X, Y), op(X, Y, a=3)], [2 * X + Y, 3 * X + Y])
    np.testing.assert_array_equal(
        session_of(op, "x y", a=3).run(None, {"x": X, "y": Y}), [3 * X + Y]
    )
    assert python_calls(op, X, Y) == 0
    with pytest.raises(InputError, match="attribute that axpy is not given"):
        kernel(X, Y, a=3)


def test_a_predicate_is_asked_once_for_each_shape(library):
    op = define(lambda x, y, *, unused=0: -x)
    register(op, library.axpy, AXPY, when=lambda x, y, unused: x.size > 4)
    for _ in range(2):
        np.testing.assert_array_equal(op(X, Y), 2 * X + Y)
        np.testing.assert_array_equal(op(X[:1], Y[:1]), -X[:1])
    assert python_calls(op, X, Y) == 0


def test_a_predicate_sees_each_number_that_is_given_by_position(library):
    op = define(lambda x, gain=1.0, shift=0: -x)
    register(op, library.affine, "x, out, x.size, gain, shift", when=lambda x, gain: gain < 3)
    np.testing.assert_array_equal([op(X, 2.0), op(X, 4.0), op(X, 0.5)], [2 * X, -X, X / 2])


def test_the_function_never_reads_beyond_an_input(library):
    op = new_axpy()
    kernel = register(op, library.axpy, AXPY)
    np.testing.assert_array_equal(op(X, 1.5), 2 * X + 1.5)
    with pytest.raises(ShapeError, match="refuses these shapes"):
        op(X, Y[:2])
    with pytest.raises(InputError, match="argument x is float32, not float64"):
        kernel(X.astype(np.float32), Y)


def test_a_builtin_ops_inputs_are_broadcast(library):
    a, b = inspect.signature(msd.ops.add.reference).parameters
    with register(msd.ops.add, library.axpy, f"{a}, {b}, out, out.size"):
        np.testing.assert_array_equal(msd.ops.add(X[:, :1], Y[0]), 2 * X[:, :1] + Y[0])
        np.testing.assert_array_equal(msd.ops.add(X, Y, out=np.empty_like(X)), 2 * X + Y)


def test_the_precision_may_come_from_the_declared_types(library):
    with pytest.raises(RegistrationError, match="give precision="):
        new_axpy().register(msd.from_pointer(library.axpy, AXPY))
    pointer = msd.from_pointer(declared(library.axpy, *AXPY_TYPES), AXPY)
    assert new_axpy().register(pointer).place.precision == "float64"
    source = model([node("foreign::Subject", "x w", "y")], {"x": X, "w": Y})
    session = open_session(source, kernels={"Subject": pointer})
    np.testing.assert_array_equal(session.run(None, {"x": X, "w": Y})[0], 2 * X + Y)


def test_user_data_is_passed_where_it_is_listed(library):
    function = declared(library.axpy, DOUBLES, c_void_p, DOUBLES, c_int64)
    carrying, op = LowLevelCallable(function, c_void_p(Y.ctypes.data)), define(lambda x: 2 * x + Y)
    np.testing.assert_array_equal(register(op, carrying, "x, user_data, out, x.size")(X), 2 * X + Y)
    with pytest.raises(RegistrationError, match="leave out user_data"):
        register(op, carrying, "x, x, out, x.size")


@pytest.mark.parametrize(
    ("arguments", "types", "message"),
    [
        ("x, z, out, x.size", None, "no parameter z"),
        ("x, out, x.size", None, "leave out y"),
        ("x, y, x.size", None, "must hold `out`"),
        ("x, y, out[1], x.size", None, "must hold `out`"),
        ("x, y, out, len(x)", None, r"cannot read 'len\(x\)'"),
        ("x, y, out", AXPY_TYPES, "declares 4 arguments, but 3"),
        ("x.size, x, y, out", AXPY_TYPES, "x.size is int64, but it declares a pointer"),
        (AXPY, (*AXPY_TYPES[:3], c_int32), "x.size is int64, but it declares int32"),
        (AXPY, (c_double, *AXPY_TYPES[1:]), "x is a pointer, but it declares float64"),
        (AXPY, (DOUBLES, POINTER(c_float), DOUBLES, c_int64), "y holds float64, but"),
        (AXPY, (DOUBLES, DOUBLES, POINTER(c_int64), c_int64), "out holds float64, but"),
    ],
)
def test_a_signature_that_does_not_fit_is_refused(arguments, types, message, library):
    op = new_axpy()
    with pytest.raises(RegistrationError, match=message):
        register(op, declared(library.axpy, *types) if types else library.axpy, arguments)
    assert op.kernels == (op.reference,)


def test_other_mistakes_are_refused(library, path):
    for function in (0, True, None, "axpy", lambda x: x, ctypes.PyDLL(path).axpy):
        with pytest.raises(RegistrationError):
            msd.from_pointer(function, AXPY)
    with pytest.raises(RegistrationError, match="returns float64"):
        msd.from_pointer(declared(library.affine, result=c_double), AXPY)
    with pytest.raises(RegistrationError, match="declares float32"):
        register(new_axpy(), by_cffi(path, "float"), AXPY)
    with pytest.raises(RegistrationError, match="needs a shape rule"):
        register(define(lambda x, y: x, shape=None), library.axpy, AXPY)
    with pytest.raises(RegistrationError, match="whether gain is an integer or a double"):
        register(define(lambda x, *, gain: x), library.axpy, "x, out, gain")


def test_a_plan_keeps_the_owner_alive_and_is_never_saved(tmp_path):
    @ctypes.CFUNCTYPE(None, *AXPY_TYPES)
    def callback(x, y, out, n):
        for i in range(n):
            out[i] = 2 * x[i] + y[i]

    op, owner = new_axpy(), weakref.ref(callback)
    with register(op, callback, AXPY) as kernel:
        session = session_of(op, "x y")
        function, _ = kernel._entry.function.runner.compiled((X, Y), {})
        function(X, Y)
    with pytest.raises(UnsupportedError, match="function pointer"):
        save(function, "programs")
    del callback, kernel, function
    gc.collect()
    np.testing.assert_array_equal(session.run(None, {"x": X, "y": Y})[0], 2 * X + Y)
    assert owner() is not None
    del session
    gc.collect()
    assert owner() is None
