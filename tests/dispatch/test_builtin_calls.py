import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.errors import InputError, RegistrationError
from ms_dispatch.storage.packed import as_constant
from tests.support.calls import Foreign, misaligned, python_calls
from tests.support.models import assert_same, random

add = msd.ops.add


FORMS = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": misaligned,
}
KERNELS = {
    "built-in": None,
    "without out": lambda a, b: a + b,
    "with out": lambda a, b, out=None: np.add(a, b, out=out),
}


@pytest.fixture(params=KERNELS)
def any_kernel(request):
    if KERNELS[request.param] is None:
        yield
    else:
        with add.register(precision="float32")(KERNELS[request.param]):
            yield


def test_every_form_of_argument_and_out_gives_numpys_answer(any_kernel):
    a, b = random(5, 7), random(5, 7, seed=1)
    for first, second, third in itertools.product(FORMS.values(), repeat=3):
        np.testing.assert_array_equal(add(first(a), second(b)), a + b)
        out = third(np.zeros_like(a))
        assert add(first(a), second(b), out=out) is out
        np.testing.assert_array_equal(out, a + b)


@pytest.mark.parametrize("shift", [-40, -1, 0, 1, 40])
def test_out_may_overlap_an_input(any_kernel, shift):
    memory = random(300)
    a, out = memory[50:250], memory[50 + shift : 250 + shift]
    expected = a + a
    assert_same(add(a, a, out=out), expected)


def test_a_bad_out_is_a_clear_error_and_a_wider_one_is_cast_to(any_kernel):
    a, frozen = random(4), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    for out in (frozen, np.zeros(4, np.int32), np.zeros(3), [0.0] * 4):
        with pytest.raises(InputError, match="out="):
            add(a, a, out=out)
    assert not frozen.any()
    assert_same(add(a, a, out=np.zeros(4)), (a + a).astype(np.float64))
    assert_same(add(a, a, out=None), a + a)


def test_shapes_that_share_a_route_are_each_handled():
    shapes = [((4,), (4,)), ((4,), (1,)), ((2, 1), (1, 2)), ((), ()), ((0, 3), (0, 3))]
    for left, right in [*shapes, ((40000,), (40000,))]:
        a, b = random(*left), random(*right, seed=1)
        assert_same(add(a, b), np.asarray(a + b))
        assert_same(msd.ops.less(a, b), np.asarray(a < b))
    with pytest.raises(msd.Error):
        add(random(4), random(3))


def test_native_kernels_never_see_irregular_arrays():
    a = random(4)
    assert add.resolve(a, a).native
    for odd in (misaligned(a), FORMS["swapped"](a), np.ma.masked_array(a)):
        assert not add.resolve(odd, a).native


def test_masked_elements_are_refused_rather_than_used():
    a = random(3)
    for function in (add, add.reference, add.resolve(a, a)):
        with pytest.raises(msd.Error, match="input 1 of Add has masked elements"):
            function(a, np.ma.masked_array(a, [False, True, False]))
    assert_same(add(a, np.ma.masked_array(a)), a + a)


def test_numbers_and_lists_are_arrays_by_the_time_a_kernel_is_chosen():
    a = random(3)
    assert_same(add(a, 2), a + 2)
    with add.register(precision="float32")(lambda a, b: b):
        assert_same(add(a, [1, 2, 3]), np.float32([1, 2, 3]))
        assert add(a.astype(np.float64), 2).dtype == np.float64


def test_inputs_of_another_type_than_the_data_are_exempt_from_the_precision():
    with msd.ops.gather.register(precision="float32")(lambda data, indices: "mine"):
        assert msd.ops.gather(random(3), np.arange(2)) == "mine"
    declared = {"B": msd.Place("cpu", "float64")}
    with msd.ops.mul.register(precision="float32", inputs=declared)(lambda a, b: "mine"):
        assert msd.ops.mul(random(3), np.ones(3)) == "mine"
    with pytest.raises(RegistrationError, match="no input 'Q'"):
        msd.ops.mul.register(inputs={"Q": msd.Place("cpu")})


def test_an_eager_call_is_of_the_newest_version():
    softmax, x = msd.ops.softmax, random(3)
    with softmax.register(opsets=(1, 12))(lambda x: x) as old:
        assert softmax.resolve(x) is not old
    with softmax.register(opsets=(13, 21))(lambda x: x) as current:
        assert softmax.resolve(x) is current


def test_an_override_reaches_the_native_kernel_through_next():
    with msd.ops.relu.register()(lambda x: wrapper.next(x) + 1) as wrapper:
        assert_same(msd.ops.relu(np.float32([-1, 2])), np.float32([1, 3]))


def test_a_users_op_of_the_same_name_leaves_the_builtin_alone():
    mine = msd.op(name="Relu", domain="")(lambda x: "mine")
    try:
        assert_same(msd.ops.relu(np.float32([-1, 2])), np.float32([0, 2]))
    finally:
        mine.remove()
    assert msd.lookup("Relu", "cpu", "float32", "contiguous")


def test_dlpack_arrays_are_viewed_not_copied():
    a, out = random(4), np.zeros(4, np.float32)
    assert_same(add(Foreign(a), 1), a + 1)
    # An old NumPy imports every such array as read-only.
    if np.from_dlpack(out).flags.writeable:
        add(a, Foreign(a), out=Foreign(out))
        assert_same(out, a + a)
    else:
        with pytest.raises(msd.Error, match="read-only"):
            add(a, Foreign(a), out=Foreign(out))
    assert np.shares_memory(msd.op(lambda x: x)(Foreign(a)), a)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_broadcasts_that_share_a_route_give_numpys_answer(dtype):
    shapes = [
        (),
        (1,),
        (5,),
        (1, 5),
        (3, 1),
        (3, 5),
        (1, 1, 1),
        (2, 3, 5),
        (2, 1, 5),
        (300, 5),
        (0, 5),
    ]
    for left, right in itertools.product(shapes, repeat=2):
        a, b = (9 * random(*left)).astype(dtype), (9 * random(*right, seed=1)).astype(dtype)
        try:
            expected = np.asarray(a - b)
        except ValueError:
            with pytest.raises(msd.Error):
                msd.ops.sub(a, b)
            continue
        assert_same(msd.ops.sub(a, b), expected, rtol=0, atol=0)
        assert_same(msd.ops.sub(a, b, out=np.empty_like(expected)), expected, rtol=0, atol=0)


def test_an_input_that_repeats_may_lie_inside_out():
    a = random(4, 5)
    expected = a - a[1]
    assert_same(msd.ops.sub(a, a[1], out=a), expected)


@pytest.mark.parametrize("size", [7, 5000])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_number_is_read_on_every_call(dtype, size):
    a = random(size).astype(dtype)
    for number in (2.0, 0.1, -3, True, np.nan, -np.inf, np.dtype(dtype).type(5), [4.0]):
        typed = np.array(number, dtype)
        assert_same(msd.ops.sub(a, number), a - typed, rtol=0, atol=0)
        assert_same(msd.ops.sub(number, a), typed - a, rtol=0, atol=0)


def test_a_number_that_does_not_fit_is_an_error_even_after_one_that_did():
    a = np.int8([1, 2])
    assert_same(add(a, 3), a + 3)
    for number in (300, 2**70, 0.5):
        with pytest.raises(InputError):
            add(a, number)


def test_repeated_calls_follow_their_attributes_and_lists():
    x, axes = random(3, 4, 5), [0]
    for value in (0, 1, 2, 0, 1):
        axes[0] = value
        assert_same(msd.ops.reduce_sum(x, axes, keepdims=0), x.sum(value))
        assert_same(msd.ops.reduce_sum(axes=axes, data=x), x.sum(value, keepdims=True))
        assert_same(msd.ops.leaky_relu(x, alpha=value / 4), np.where(x < 0, x * (value / 4), x))
        assert_same(msd.ops.clip(x, max=value), np.minimum(x, value))
        assert_same(msd.ops.clip(x, None, max=np.array(value, x.dtype)), np.minimum(x, value))


def test_repeated_calls_follow_the_scope_and_the_registry():
    x = random(3, 4)
    expected = msd.ops.softmax(x, axis=0)
    with msd.ops.softmax.register(when=lambda x, axis: x[0, 0] > 0)(lambda x, axis: "mine"):
        assert msd.ops.softmax(abs(x), axis=0) == "mine"
        assert msd.ops.softmax(-abs(x), axis=0).shape == x.shape
    with msd.use("elsewhere"), pytest.raises(msd.DispatchError):
        msd.ops.softmax(x, axis=0)
    assert_same(msd.ops.softmax(x, axis=0), expected)


def test_packed_weights_are_told_apart_and_let_go():
    x = random(2, 16)
    for seed in range(4):
        w = random(16, 8, seed=seed)
        packed = msd.pack(w, "fractal_nz")
        for _ in range(2):
            assert_same(msd.ops.matmul(x, packed), x @ w)
        watched = weakref.ref(as_constant(packed))
        del packed
    gc.collect()
    assert watched() is None


def test_a_repeated_call_runs_no_python():
    x, w, out = random(2, 16), random(16, 8), np.empty((2, 8), np.float32)
    ops, packed, frames = msd.ops, msd.pack(w, "fractal_nz"), []

    def calls(number):
        ops.matmul(x, w, out=out), ops.matmul(x, packed), ops.softmax(x, axis=0)
        ops.mul(x, number), ops.reduce_sum(x, [1]), ops.transpose(x, perm=(1, 0))

    calls(2.0)
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name))
    calls(3.0)
    sys.setprofile(None)
    assert set(frames) == {"calls", "test_a_repeated_call_runs_no_python"}


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 3), (2, 1, 3, 1)])
def test_a_small_result_is_an_ordinary_array(shape):
    result, ordinary = add(random(*shape), random(*shape)), np.empty(shape, np.float32)
    assert (result.flags, result.strides, result.base) == (ordinary.flags, ordinary.strides, None)
    result.resize(100, refcheck=False)
    assert not result[50:].any()


def composite_calls():
    channels = [abs(random(6)) for _ in range(4)]
    return [
        (msd.ops.batch_normalization, (random(2, 5, 6).swapaxes(1, 2), *channels)),
        (msd.ops.non_zero, (random(7, 9) > 0,)),
        (msd.ops.non_max_suppression, (random(1, 40, 4), random(1, 2, 40), [9], [0.3])),
    ]


@pytest.mark.parametrize(("op", "arguments"), composite_calls())
def test_a_composite_runs_the_native_kernels_of_its_parts(op, arguments):
    expected = op.reference(*arguments)
    with msd.use("cpu"):
        assert op.resolve(*arguments).native
        np.testing.assert_allclose(op(*arguments), expected, 1e-5, 1e-6, strict=True)
        assert python_calls(op, *arguments) == 0


def test_a_composite_keeps_nothing_of_a_users_graph_builder():
    class Zeros(msd.fusion.GraphKernelBuilder):
        def build(self, subgraph):
            return lambda *arrays: subgraph.reference(*arrays) * 0

    op, arguments = composite_calls()[0]
    with msd.fusion.builders.add(("cpu", True), Zeros):
        got = op(*arguments, epsilon=0.125)
    np.testing.assert_allclose(got, op.reference(*arguments, epsilon=0.125), 1e-5, 1e-6)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_misspelt_attribute_is_a_type_error(target):
    op, arguments = composite_calls()[0]
    with msd.use(target), pytest.raises(TypeError, match="eps"):
        op(*arguments, eps=0.1)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: add(x, None), "not None"),
        (lambda x: add(x, [[1], [2, 3]]), "ragged"),
        (lambda x: msd.ops.concat([x, x], axis=0), "separate arguments"),
        (lambda x: msd.ops.softmax(x, axis=0.5), "an axis is an integer"),
        (lambda x: add(x), "missing a required argument"),
    ],
)
def test_a_slip_that_numpy_would_turn_into_an_answer_is_an_error(target, call, message):
    with msd.use(target), pytest.raises(InputError, match=message):
        call(random(2, 3))


def test_a_kernel_need_not_give_out_a_default():
    x, out = random(3), np.empty(3, np.float32)
    with msd.ops.relu.register()(lambda x, out: np.negative(x, out=out)):
        assert_same(msd.ops.relu(x), -x)
        assert msd.ops.relu(x, out=out) is out
    assert_same(out, -x)


def test_explain_says_what_runs_and_lists_each_builtin_kernel_at_most_twice():
    x = random(3)
    chosen = add.resolve(x, x)
    heading, *rows = add.explain(x, x).splitlines()
    assert f"runs {chosen.name}" in heading
    assert "the best built-in kernel for float32, compiled for" in rows[0]
    assert sum(f" {chosen.name}  " in row[:30] for row in rows) == 2
    assert all(kernel.place.precision in "".join(rows) for kernel in add.kernels)
    with add.register(name="mine")(np.add):
        assert f"higher priority than the built-in {chosen.name}" in add.explain(x, x)


@pytest.mark.parametrize("divisor", [np.zeros(3, np.int64), np.zeros((2, 1), np.int64), 0])
def test_a_failing_kernel_is_named_with_its_op_on_every_route(divisor):
    x = np.arange(3)
    with pytest.raises(msd.Error) as caught:
        msd.ops.div(x, divisor)
    name = msd.ops.div.resolve(x, divisor).name
    assert str(caught.value) == f"Div: the kernel {name} failed: integer division by zero"
