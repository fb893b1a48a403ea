"""Matching arguments, shape code, native kernels, and deferred and calling tasks."""

import gc
import random
import sys
import weakref

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import runtime
from ms_dispatch.errors import KernelError, ShapeError
from ms_dispatch.graph import items_of, maximum, minimum, scaled
from ms_dispatch.program import Deferred, ObjectSlot
from ms_dispatch.program.tasks import Call
from tests.support.calls import python_calls
from tests.support.programs import function_of, planner


def negation(sketch, x):
    return [sketch.map(np.negative, x, last=True)]


def echo_of(formula):
    """A Function of an int64 vector, whose elements `formula` gets as symbols."""

    def write(sketch, _):
        sketch.inputs.reveal(sketch.specs[0])
        dims = formula(*items_of(sketch.specs[0]))
        return [sketch.probe("echo", shape=[len(dims)], params=dims)]

    return function_of(write)


def test_one_program_serves_every_size_but_not_another_dtype_or_rank():
    function = function_of(negation)
    for x in (np.ones(3), np.ones(5), np.ones(1), np.ones(3, "f4"), np.ones((1, 3)), np.ones(9)):
        (y,) = function(x)
        assert (y.dtype, y.tolist()) == (x.dtype, (-x).tolist())
    assert function.plan.calls == len(function.programs) == 3


def test_equal_dtypes_of_two_type_numbers_share_a_program():
    function = function_of(negation)
    function(np.ones(2, "l")), function(np.ones(2, "q"))
    assert function.plan.calls == 1


def test_a_failed_guard_plans_again_and_both_programs_stay():
    function = echo_of(lambda a: [a + 1 if a > 10 else a - 1])
    assert [function(np.array([a]))[0].item() for a in (3, 11, 10, 12)] == [2, 12, 9, 13]
    assert function.plan.calls == 2


def test_axes_that_share_a_symbol_must_be_equal():
    def write(sketch, x):
        return [sketch.probe("echo", params=[int(x.shape[0] == x.shape[1])])]

    function = function_of(write)
    shapes = [(2, 2), (2, 3), (4, 4), (5, 1)]
    assert [function(np.ones(shape))[0].item() for shape in shapes] == [1, 0, 1, 0]


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    function = echo_of(lambda a: [int(a)])
    for value in range(1, 200):
        assert function(np.array([value]))[0] == value
        assert function(np.array([0]))[0] == 0
    assert len(function.programs) < 100
    assert function.plan.calls == 200


def test_an_added_program_is_not_planned_again():
    function = function_of(negation)
    function.add(planner(negation)([np.ones(2)]))
    assert function(np.ones(4))[0].tolist() == [-1] * 4
    assert function.plan.calls == 0


def test_a_program_that_does_not_fit_its_arguments_is_an_error():
    function = runtime.Function(lambda _: planner(negation)([np.ones((2, 2))]))
    with pytest.raises(msd.Error, match="does not accept"):
        function(np.ones(2))


def test_shape_code_computes_what_python_does():
    def formula(a, b, c):
        return [
            *(a * b - 3 * c + 7, a // b, a % b, (a * c) // 4, -a % 5),
            *(minimum(a, c) * maximum(b, 2), scaled(a * a, 0.3), (a // b + c) // 3),
        ]

    function, rng = echo_of(formula), random.Random(0)
    for _ in range(300):
        values = [rng.randint(-999, 999), rng.choice([-7, -1, 1, 3, 64]), rng.randint(-999, 999)]
        assert function(np.array(values))[0].tolist() == formula(*values)
    assert function.plan.calls == 1


def test_guards_hold_at_the_ends_of_int64():
    low, high = -(2**63), 2**63 - 1
    function = echo_of(lambda a, b: [int(a + b > high), int(a * b < low), int(a > low)])
    for a, b in [(1, 1), (high, high), (high, 1), (low, 2), (low, low), (high, 0), (high, -2)]:
        assert function(np.array([a, b]))[0].tolist() == [a + b > high, a * b < low, a > low]


def test_float_params_are_the_bits_of_doubles():
    (bits,) = echo_of(lambda _: [0.1, np.float32(-2), 2**64 - 1])(np.array([0]))
    assert bits[:2].view(np.float64).tolist() == [0.1, -2]
    assert bits[2] == -1


@pytest.mark.parametrize("size", [2**40, 2**62, -1])
def test_an_impossible_size_names_its_node_and_the_function_lives_on(size):
    def write(sketch, _):
        sketch.inputs.reveal(sketch.specs[0])
        (n,) = items_of(sketch.specs[0])
        sketch.probe("echo", params=[0])
        sketch.add(
            sketch.externals.python(lambda: np.ones((2, 2))), [], [sketch.temporary("f8", (n, n))]
        )
        return []

    function = function_of(write)
    function(np.array([2]))
    with pytest.raises(ShapeError, match="node 'n1'"):
        function(np.array([size]))
    assert function(np.array([2])) == []


def test_only_arguments_that_kernels_cannot_read_are_copied():
    function = function_of(lambda sketch, x: [sketch.probe("locate", [x])])
    plain, read_only = np.arange(8.0), np.frombuffer(bytes(64))
    misaligned = np.frombuffer(bytes(65), offset=1)
    for x in (plain, read_only):
        assert function(x)[0] == x.ctypes.data
    for x in (plain[::2], plain.astype(">f8"), misaligned):
        assert function(x)[0] != x.ctypes.data
        np.testing.assert_array_equal(function_of(negation)(x)[0], -x)
    assert function.plan.calls == 1


def test_outputs_belong_to_the_caller():
    function = function_of(negation)
    (first,), (second,) = function(np.ones(3)), function(np.zeros(3))
    assert first.flags.owndata and first.flags.writeable
    assert (first.tolist(), second.tolist()) == ([-1] * 3, [0] * 3)


def test_a_boxed_output_shares_nothing_with_the_input():
    given = [np.ones(2)]
    (result,) = function_of(lambda sketch, object_slot: [object_slot])(given)
    assert result is not given and not np.shares_memory(result[0], given[0])
    assert result[0].tolist() == [1, 1]


def test_out_is_used_only_where_it_fits_and_overlaps_nothing():
    function, x = function_of(negation), np.arange(4.0)
    out = np.empty(4)
    assert function.run([x], None, out)[0] is out
    assert out.tolist() == [0, -1, -2, -3]
    for unfit in (x, np.zeros(8)[::2], np.zeros(4, "f4"), np.zeros(5), np.frombuffer(bytes(32))):
        before = unfit.copy()
        assert function.run([x], None, unfit)[0].tolist() == [0, -1, -2, -3]
        np.testing.assert_array_equal(unfit, before)


def test_a_failing_kernel_names_its_node():
    function = function_of(lambda sketch, x: [sketch.probe("fail_if", [x])])
    with pytest.raises(KernelError, match=r"node 'n0' \(Sketch\).*it was told to"):
        function(np.array(1))
    assert function(np.array(0))[0] == 0


def test_a_kernel_with_only_empty_outputs_is_skipped():
    function = function_of(lambda sketch, x: [sketch.probe("fail_if", [x], shape=[0])])
    assert function(np.array(1))[0].shape == (0,)


def test_a_plugins_state_is_made_from_attributes_and_destroyed_with_the_function():
    def stateful(**attributes):
        return function_of(lambda sketch: [sketch.probe("stateful", shape=[2], **attributes)])

    first, second = stateful(axes=(1, 2), alpha=4.0, mode="edge", absent=None), stateful()
    total, live = first()[0]
    assert total == 11
    assert second()[0].tolist() == second()[0].tolist() == [0, live + 1]
    del second
    gc.collect()
    assert first()[0][1] == live
    with pytest.raises(KernelError, match="refused the node's attributes"):
        stateful(alpha=-1)()


@pytest.mark.parametrize(
    ("in_workspace", "byte", "message"),
    [(0, -1, "output's buffer"), (0, 8, "output's buffer"), (1, -1, "workspace"), (1, 100, "work")],
)
def test_guard_bytes_catch_a_write_just_outside(in_workspace, byte, message):
    def write(sketch):
        return [sketch.probe("poke", params=[in_workspace, byte])]

    with pytest.raises(KernelError, match=f"outside.*{message}"):
        function_of(write, guard_bytes=True)()


def test_guard_bytes_poison_what_a_kernel_leaves_unwritten():
    function = function_of(lambda sketch: [sketch.probe("poke", params=[1, 99])], guard_bytes=True)
    assert function()[0] == -1


def test_a_cached_deferred_task_resumes_without_python():
    rest = planner(lambda sketch, x: [sketch.probe("fail_if", [x])])

    def write(sketch, x):
        sketch.add(
            Deferred(sketch.externals.continuation(rest)),
            [sketch.probe("echo", params=[x.shape[0] - 3])],
        )
        return []

    function, x = function_of(write), np.ones(3)
    assert function(x)[0] == 0
    assert python_calls(function, x) == 0
    assert rest.calls == 1
    ((_, (continuation,)),) = function.linked
    assert len(continuation.programs) == 1


def test_a_long_chain_of_deferred_tasks_takes_neither_stack_nor_arenas():
    def step(left):
        def write(sketch, x):
            if not left:
                return negation(sketch, x)
            sketch.add(
                Deferred(sketch.externals.continuation(step(left - 1))),
                [sketch.map(np.negative, x)],
            )
            return []

        return planner(write)

    function, x = runtime.Function(step(3000)), np.ones(1000)
    assert function(x)[0].tolist() == function(x)[0].tolist() == [-1] * 1000
    assert function.arena_bytes <= 3 * x.nbytes


def test_a_calling_task_takes_its_callees_outputs_and_goes_on():
    def write(sketch, x):
        call = Call(sketch.externals.continuation(planner(negation)))
        object_slot = sketch.add(call, [x], [ObjectSlot()])
        again = sketch.add(call, [object_slot], [sketch.temporary(x.dtype, x.shape)])
        return [object_slot, sketch.map(np.sqrt, again, last=True)]

    assert [y.tolist() for y in function_of(write)(np.array([4.0, 9.0]))] == [[-4, -9], [2, 3]]


def test_named_call_prepares_only_what_does_not_match():
    prepared, x = [], np.ones(2)

    def prepare(feeds):
        prepared.append(feeds)
        return [np.asarray(feeds["x"], np.float64)]

    call = runtime.NamedCall(function_of(negation), ["x"], prepare)
    unusual = [{"x": x}, {"x": [1, 1]}, {"x": x, "other": x}, {"x": x.astype("f4")}]
    for feeds in [*unusual, {"x": x}, {"x": np.ones(4)[::2]}]:
        assert call(feeds)[0].tolist() == [-1, -1]
    assert [*map(id, prepared)] == [*map(id, unusual)]


def test_a_function_in_a_cycle_is_collected():
    class Owner:
        def kernel(self, x):
            return x

    def make(owner):
        owner.function = function_of(lambda sketch, x: [sketch.map(owner.kernel, x, last=True)])
        owner.call = runtime.NamedCall(owner.function, ["x"], lambda feeds: [owner and feeds["x"]])
        owner.call({"x": np.ones(2)})
        return weakref.ref(owner)

    alive = make(Owner())
    gc.collect()
    assert alive() is None


def test_runs_keep_no_reference_to_their_arguments():
    function, x = function_of(lambda sketch, x: [sketch.probe("fail_if", [x])]), np.array(0)
    function(np.array(0))
    before = sys.getrefcount(x), sys.getrefcount(x.dtype)
    for _ in range(100):
        function(x)
    assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == before
