"""Which arguments count in a choice, and whose defaults a kernel gets."""

import array
import collections
import functools
import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ms_dispatch as msd
from tests.support.calls import Foreign
from tests.support.models import model, node, open_session

F32, F64 = np.ones(4, np.float32), np.ones(4)
Pair = collections.namedtuple("Pair", "first second")
HOLDERS = [
    lambda x: [x],
    lambda x: (F32, x, F32),
    lambda x: [1, "a", None, [2.0, (x,)]],
    lambda x: [[[[[[[x]]]]]]],
    lambda x: [*range(200), x],
    lambda x: {"weights": [x]},
    lambda x: {"weights": x}.values(),
    lambda x: Pair(F32, x),
    lambda x: collections.deque([x]),
    lambda x: types.MappingProxyType({0: x}),
]


class Wrapped:
    def __array__(self, dtype=None, copy=None):
        return F64


ARRAY_LIKES = [
    pd.Series(F64),
    pd.Series(F32),
    pd.Series({"layout": "nhwc"}),
    pd.DataFrame({"a": F64}),
    pd.Index(F64),
    scipy.sparse.csr_array(np.eye(2, dtype=np.float32)),
    scipy.sparse.coo_matrix(np.eye(2)),
    scipy.sparse.dok_array(np.eye(2)),
    array.array("d", [1]),
    memoryview(F64),
    Wrapped(),
    types.SimpleNamespace(__array_interface__=F64.__array_interface__),
]


@pytest.fixture
def op():
    op = msd.op(lambda x=None, *, extra=None: "reference")
    op.register(precision="float32", layout="contiguous")(lambda x, extra: "float32")
    return op


@pytest.mark.parametrize("hold", HOLDERS)
def test_arrays_in_containers_count(op, hold):
    cases = [(1.0, "float32"), (F64, "reference"), (F32, "float32"), (F32[::2], "reference")]
    for item, expected in cases * 2:
        assert op(hold(item)) == op(x=hold(item)) == op(F32, extra=hold(item)) == expected
        assert (op.resolve(hold(item)) is op.reference) == (expected == "reference")


def test_a_list_is_looked_at_anew_on_every_call(op):
    items = []
    items.append(items)
    for item, expected in [(1, "float32"), (F32, "float32"), (F64, "reference")]:
        items.append(item)
        assert op(items) == expected
    assert "container of float32 contiguous and float64 contiguous" in op.explain(items)


def test_numpy_scalars_in_a_container_count_by_position_only(op):
    assert (op(list(F64)), op(list(F32))) == ("reference", "float32")
    assert op(F32, extra=(np.int64(2), 3)) == "float32"
    assert op(F32, extra=(np.array(2), 3)) == "reference"


@pytest.mark.parametrize("value", ARRAY_LIKES, ids=lambda value: type(value).__name__)
def test_array_likes_reach_only_kernels_that_ask_for_no_ndarray(op, value):
    assert op(value) == op([value]) == op(F32, extra=value) == "reference"
    assert "no ndarray" in op.explain(value)
    op.register(precision="float32", inputs={"extra": "cpu"})(lambda x, extra: extra)
    assert op(F32, extra=value) is value


def test_what_is_viewed_alone_is_not_passed_for_an_ndarray_in_a_list(op):
    assert (op(Foreign(F32)), op([Foreign(F32)])) == ("float32", "reference")


@pytest.mark.parametrize(
    "value", [np.float64, np.dtype("f8"), msd.Spec("float64", (2,)), range(3), b"a", {"a": 1}]
)
def test_other_values_do_not_count(op, value):
    assert op(F32, extra=value) == op(value) == "float32"


def test_a_targets_own_arrays_count_in_a_list(op):
    class Remote:
        dtype, shape = "float32", (4,)

    op.register("remote", "float32")(lambda x, extra: "remote")
    with msd.register_target("remote", Remote), msd.use("remote", "cpu", "reference"):
        assert [op([Remote()]), op([F32]), op([Remote(), F32])] == [
            "remote",
            "float32",
            "reference",
        ]


def test_built_in_ops_follow_the_same_rules():
    with msd.ops.sequence_length.register(precision="float32")(lambda sequence: -1):
        assert [msd.ops.sequence_length([x]) for x in (F32, F64, F32)] == [-1, 1, -1]
    with msd.ops.relu.register(precision="float32")(lambda x: -1):
        assert msd.ops.relu(pd.Series([-1.0, 2.0])).tolist() == [0, 2]


def test_lists_of_arrays_can_be_checked_tuned_and_prepared_for():
    total = msd.op(lambda arrays: sum(arrays))

    @total.register(precision="float32")
    class Total:
        def prepare(self, arrays):
            self.count = len(arrays)

        def __call__(self, arrays):
            return np.add.reduce(arrays)

    assert msd.check(total, ([F32, F32],)) == (Total,)
    with msd.tune(total, ([F32, F32],)):
        assert total([F32, F32]).tolist() == [2] * 4


class Gain:
    def __init__(self, gain=3.0):
        self.gain = gain

    def __call__(self, x):
        return self.gain


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, *, gain=3.0: gain,
        lambda x, gain=2: gain,
        lambda x, gain=None, own=5: gain,
        functools.partial(lambda x, gain: gain, gain=3.0),
        Gain,
    ],
)
def test_a_kernel_gets_the_ops_default_and_not_its_own(kernel):
    op = msd.op(lambda x, *, gain=2.0: "reference")
    op.register(when=lambda x, gain=-1: gain > 0)(kernel)
    assert [repr(op(F32)), op(F32, gain=4)] == ["2.0", 4]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, low=0, high=9: (low, high),
        lambda x, a=0, b=9: (a, b),
        lambda x, a=0, b=9, /: (a, b),
        lambda x, low, high=9, /: (low, high),
        type("Bounds", (), {"__call__": lambda self, x, low=0, high=9: (low, high)}),
    ],
)
def test_so_it_does_by_position(kernel):
    op = msd.op(lambda x, low=0, high=None: "reference")
    op.register()(kernel)
    assert [op(F32), op(F32, 1), op(F32, 1, 2)] == [(0, None), (1, None), (1, 2)]


def test_so_it_does_in_a_session_unless_it_takes_an_older_opset():
    def axis_in(opset, **declared):
        net = model([node("Softmax", "x", "y")], {"x": x}, opset=opset)
        with msd.ops.softmax.register(**declared)(lambda x, axis=1: np.full_like(x, axis)):
            return open_session(net).run(None, {"x": x})[0].max()

    x = np.ones((2, 2, 2), np.float32)
    assert axis_in(13) == -1
    assert axis_in(11, opsets=(1, 12), when=lambda x, axis=1: axis == 1) == 1


def test_a_built_in_ops_none_leaves_a_kernels_default_alone():
    with msd.ops.transpose.register()(lambda x, perm=(0,): perm):
        assert msd.ops.transpose(F32) == (0,)
