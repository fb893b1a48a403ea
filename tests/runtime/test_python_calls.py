import traceback
from dataclasses import replace

import numpy as np
import pytest

from ms_dispatch.errors import InputError, KernelError
from ms_dispatch.program import ObjectSlot
from tests.support.programs import function_of


def after_negation(kernel):
    """Runs `kernel` on a tensor in the arena, whose memory later tasks reuse."""

    def write(sketch, x):
        result = sketch.map(kernel, sketch.map(np.negative, x))
        for _ in range(3):
            result = sketch.map(lambda y: y + 1, result)
        return [sketch.map(np.positive, result, last=True)]

    return function_of(write)


def test_a_kernel_gets_read_only_views_of_the_callers_memory():
    seen, x = [], np.arange(6.0).reshape(2, 3)

    def write(sketch, x):
        sketch.add(
            replace(
                sketch.externals.python(lambda *a, **k: seen.append((*a, k))), attributes={"k": 1}
            ),
            [x.transposed([1, 0]), None],
        )
        return []

    function_of(write)(x)
    ((view, absent, attributes),) = seen
    assert (absent, attributes) == (None, {"k": 1})
    assert np.shares_memory(view, x) and not view.flags.writeable
    np.testing.assert_array_equal(view, x.T)


@pytest.mark.parametrize("size", [4, 300_000])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:][::2], memoryview])
def test_a_kept_view_keeps_its_values(size, keep):
    kept = []
    function = after_negation(lambda x: kept.append(keep(x)) or x)
    for value in range(3):
        assert (function(np.full(size, float(value)))[0] == 3 - value).all()
    del function
    assert [set(np.asarray(view)) for view in kept] == [{0}, {-1}, {-2}]


def test_a_boxed_result_does_not_change_with_the_arena():
    def write(sketch, x):
        negated = sketch.map(np.negative, x)
        object_slots = [ObjectSlot(), ObjectSlot(), ObjectSlot()]
        sketch.add(
            sketch.externals.python(lambda y: (y, [y[:1]], {"y": y})), [negated], object_slots
        )
        sketch.map(np.zeros_like, x)
        return object_slots

    array, listed, mapped = function_of(write)(np.ones(2))
    assert (array.tolist(), listed[0].tolist(), mapped["y"].tolist()) == ([-1, -1], [-1], [-1, -1])


@pytest.mark.parametrize(
    "kernel", [lambda x: x[::-1][::-1], lambda x: x.astype(">f8"), lambda x: (x, "surplus")]
)
def test_a_result_may_be_any_array_of_the_right_type_and_shape(kernel):
    assert after_negation(kernel)(np.arange(3.0))[0].tolist() == [3, 2, 1]


def test_a_numpy_scalar_is_a_result_of_rank_zero():
    assert after_negation(lambda x: x[()])(np.array(1.0))[0] == 2


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x[:1], r"shape \(1,\).*shape \(3,\)"),
        (lambda x: x.astype("f4"), "dtype float32.*dtype float64"),
        (lambda x: None, "NoneType"),
        (lambda x: (), "0 of the node's 1 results"),
    ],
)
def test_a_wrong_result_is_an_error(kernel, message):
    with pytest.raises(KernelError, match=f"node 'n1'.*{message}"):
        after_negation(kernel)(np.ones(3))


def test_an_exception_keeps_its_type_and_traceback_and_gains_the_node():
    def fussy(x):
        if x[0]:
            raise ZeroDivisionError("no")
        return x

    function = after_negation(fussy)
    with pytest.raises(ZeroDivisionError) as caught:
        function(np.ones(1))
    text = "".join(traceback.format_exception(caught.value))
    assert "in fussy" in text and "node 'n1'" in text
    assert function(np.zeros(1))[0] == 3


def test_our_own_errors_name_the_node_in_their_message():
    def fussy(x):
        raise InputError("no")

    with pytest.raises(InputError) as caught:
        after_negation(fussy)(np.ones(1))
    assert str(caught.value) == "node 'n1' (Sketch): no"


def test_a_kernel_may_run_its_own_function():
    function = after_negation(lambda x: function(x[1:].copy())[0].sum() + x if x.size > 1 else x)
    assert function(np.array([1.0, 2.0]))[0].tolist() == [7, 6]
