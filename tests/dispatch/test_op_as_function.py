import copy
import gc
import inspect
import multiprocessing
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from unittest import mock

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.dispatch import find_op
from tests.support.processes import needs_posix

F32, F64 = np.ones(4, np.float32), np.ones(4)


@msd.op
def scale_add(x, y, *, alpha=1.0):
    """Adds a multiple of y."""
    return x + alpha * y


@scale_add.register(precision="int8")
def scale_add_int8(x, y, *, alpha=1.0):
    return "int8"


def test_it_looks_like_its_function():
    assert (scale_add.__name__, scale_add.__doc__) == ("scale_add", "Adds a multiple of y.")
    assert str(inspect.signature(scale_add)) == "(x, y, *, alpha=1.0)"
    assert str(scale_add) == f"{__name__.partition('.')[0]}::scale_add"


def test_it_is_a_callable():
    for subject in (scale_add, scale_add_int8, scale_add_int8.next, msd.ops.add):
        assert isinstance(subject, Callable)
        assert np.array_equal(subject.__call__(F32, F32), subject(F32, F32))
    assert inspect.signature(scale_add.__call__) == inspect.signature(scale_add)


def test_its_mock_has_its_signature():
    double = mock.create_autospec(scale_add, return_value=7)
    assert double(1, 2, alpha=3) == 7
    double.assert_called_once_with(1, y=2, alpha=3)
    with pytest.raises(TypeError):
        double(1)

    class Layer:
        forward = msd.op(lambda self, x: x)

    layer = mock.create_autospec(Layer, instance=True)
    layer.forward(1)
    layer.forward.assert_called_once_with(1)


def test_arrays_passed_by_keyword_are_dispatched_on_and_arrive_by_position():
    with scale_add.register(precision="float32")(lambda a, b, *, alpha=1.0: (a, b, alpha)):
        other = F32.copy()
        for _ in range(2):
            a, b, alpha = scale_add(alpha=3, y=other, x=F32)
            assert a is F32 and b is other and alpha == 3
            assert scale_add(F32, y=F64).dtype == np.float64
            assert scale_add(F32, F32, **{"".join(["al", "pha"]): 5})[2] == 5


def test_a_kernel_and_its_predicate_need_not_repeat_the_defaults():
    register = scale_add.register(when=lambda x, y, alpha: alpha == 1.0)
    with register(lambda x, y, *, alpha: alpha):
        assert scale_add(F32, F32) == 1.0
        assert scale_add.resolve(F32, F32, alpha=2.0) is scale_add.reference


def test_a_bad_call_raises_what_the_function_would():
    for arguments, keywords in [((F32,), {}), ((F32, F32), {"x": F32}), ((F32, F32), {"b": 1})]:
        with pytest.raises(TypeError):
            scale_add(*arguments, **keywords)


def test_any_number_of_arguments():
    total = msd.op(lambda *arrays, **named: "reference")
    total.register(precision="float32")(lambda *arrays, **named: "float32")
    for count in (0, 1, 8, 9, 40):
        assert total(*[F32] * count) == "float32"
        assert total(F64, *[F32] * count) == total(*[F32] * count, last=F64) == "reference"


def test_it_binds_as_a_method():
    class Layer:
        @msd.op
        def forward(self, x):
            return self, "reference"

    Layer.forward.register(precision="float32")(lambda self, x: (self, "float32"))
    layer = Layer()
    assert (layer.forward(F32), layer.forward(F64)) == ((layer, "float32"), (layer, "reference"))


def test_it_pickles_and_copies_by_name():
    named = msd.op(name="Pickled", domain="test")(lambda x: x)
    for subject in (scale_add, scale_add_int8, named, msd.ops.relu, msd.ops.relu.reference):
        assert pickle.loads(pickle.dumps(subject)) is subject
    assert copy.deepcopy(scale_add) is scale_add


def test_defining_it_again_replaces_it_and_frees_the_old_one():
    old = msd.op(name="Redefined", domain="test")(lambda x: "old")
    old.register()(lambda x, op=old: "kernel").next(F32)
    new = msd.op(name="Redefined", domain="test")(lambda x: "new")
    assert (old(F32), new(F32), find_op("test::Redefined").public) == ("kernel", "new", new)
    assert msd.lookup("test::Redefined", "cpu", "any", "any") == ()
    watched = weakref.ref(old)
    del old
    gc.collect()
    assert watched() is None


def test_a_local_op_dies_with_its_last_reference_but_a_named_one_lives():
    @msd.op
    def local(x):
        return x

    local(F32)
    watched = weakref.ref(local)
    del local
    msd.op(name="Kept", domain="test")(lambda x: x)
    gc.collect()
    assert watched() is None and find_op("test::Kept") is not None


def test_calls_leak_no_references():
    x = np.ones(3, np.float32)
    calls = [lambda: scale_add(x, x), lambda: scale_add(x, y=x), lambda: msd.ops.add(x, x, out=x)]
    for call in calls:
        call()
    before = sys.getrefcount(x), sys.getrefcount(x.dtype)
    for call in calls * 20:
        call()
    assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == before


def test_a_running_kernel_may_remove_itself_and_register_another():
    op = msd.op(lambda x: "reference")

    def once(x):
        op.resolve(x).remove()
        op.register()(lambda x: "second")
        gc.collect(0)
        return "first"

    op.register()(once)
    assert [op(F32), op(F32)] == ["first", "second"]


def test_an_op_that_is_its_own_kernel_overflows_no_stack():
    op = msd.op(lambda x: x)
    op.register()(op)
    with pytest.raises(RecursionError):
        op(F32)


def test_a_thread_sees_its_own_registrations_while_others_call():
    op, stop, seen = msd.op(lambda x: "reference"), threading.Event(), set()

    def call():
        while not stop.is_set():
            seen.add(op(F32))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    caller = threading.Thread(target=call)
    caller.start()
    try:
        for _ in range(200):
            with op.register()(lambda x: "kernel"):
                assert op(F32) == "kernel"
            assert op(F32) == "reference"
    finally:
        stop.set()
        caller.join()
        sys.setswitchinterval(interval)
    assert seen <= {"reference", "kernel"}


def test_a_class_kernel_is_made_once_for_each_set_of_attributes():
    op, log = msd.op(lambda x, *, gain=1: x * gain), []

    @op.register()
    class Scale:
        def __init__(self, gain):
            log.append(gain)
            self.gain = gain

        def prepare(self, x):
            log.append(x)

        def __call__(self, x):
            return x * self.gain

    results = [op(F32), op(F32, gain=1), op(F32[:2]), op(F32, gain=[2]), op(F32, gain=[2])]
    assert [result[0] for result in results] == [1, 1, 1, 2, 2]
    four, two = msd.Spec("float32", (4,)), msd.Spec("float32", (2,))
    assert log == [1, four, two, [2], four]


def assert_a_child_can_call(op, stalling_op, has_stalled, may_go_on):
    thread = threading.Thread(target=stalling_op, args=(F32,))
    thread.start()
    has_stalled.wait()
    child = multiprocessing.get_context("fork").Process(target=op, args=(F32,))
    child.start()
    may_go_on.set()
    thread.join()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@needs_posix
def test_a_child_forked_while_a_thread_is_in_a_class_kernel_can_call_it():
    op, inside, leave = msd.op(lambda x: x), threading.Event(), threading.Event()

    @op.register()
    class Waiting:
        def prepare(self, x):
            pass

        def __call__(self, x):
            if not inside.is_set():
                inside.set()
                leave.wait()

    assert_a_child_can_call(op, op, inside, leave)


@needs_posix
def test_a_child_forked_while_a_thread_inspects_a_kernel_can_call_other_ops():
    is_inspecting, may_go_on = threading.Event(), threading.Event()

    class Slow:
        def __call__(self, x):
            return x

        @property
        def __signature__(self):
            is_inspecting.set()
            may_go_on.wait()

    stalled, other = msd.op(lambda x: x), msd.op(lambda x: x)
    stalled.register()(Slow())
    other.register()(lambda x: x)
    assert_a_child_can_call(other, stalled, is_inspecting, may_go_on)


def test_a_block_of_use_can_be_left_by_another_thread():
    def steps():
        with msd.use("reference"):
            yield

    started = steps()
    thread = threading.Thread(target=next, args=(started,))
    thread.start()
    thread.join()
    started.close()
    assert msd.ops.relu.resolve(F32).native
