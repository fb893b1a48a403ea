import contextlib
from dataclasses import dataclass

import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.models import assert_same, model, node, open_session, random

X, W = random(1, 3, 2, 4), random(1, 3, 2, 4, seed=1)
FEEDS = {"x": X}
#: Two Adds in a row, which share `x`; then an op that is left to the built-in kernels.
NODES = [node("Add", "x w", "a", "one"), node("Add", "a x", "b", "two"), node("Neg", "b", "y")]
NET = model(NODES, {"x": (np.float32, ["n", 3, 2, 4])}, {"w": W})
EXPECTED = -(X + W + X)
HOST = msd.Place("cpu")


@dataclass
class OnDevice:
    content: np.ndarray


@pytest.fixture
def keep():
    """Holds registrations until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def log():
    return []


@pytest.fixture
def device(keep, log):
    def upload(x):
        log.append("up")
        return OnDevice(x)

    def download(x):
        log.append("down")
        return x.content

    keep(msd.register_target("device", OnDevice))
    keep(msd.conversions.io_copy.register("device", inputs={0: HOST})(upload))
    keep(msd.conversions.io_copy.register("device", outputs={0: HOST})(download))
    keep(msd.ops.add.register("device")(lambda a, b: OnDevice(a.content + b.content)))


def session_in(*places, net=NET):
    with msd.use(*places):
        return open_session(net)


def conversions_of(session, kind):
    return [task for task in session.explain().tasks if task.reason.startswith(kind)]


def test_values_cross_targets_once_and_constants_only_when_planning(device, log):
    session = session_in("device", "cpu")
    assert_same(session.run(None, FEEDS), [EXPECTED])
    assert log == ["up", "up", "down"]
    log.clear()
    assert_same(session.run(None, {"x": np.tile(X, (2, 1, 1, 1))})[0][1:], EXPECTED)
    assert log == ["up", "down"]
    assert [task.kernel for task in conversions_of(session, "io_copy")] == ["upload", "download"]


def test_the_order_of_the_scope_decides(device, log):
    assert_same(session_in("cpu", "device").run(None, FEEDS), [EXPECTED])
    assert log == []


def test_an_upload_that_aliases_its_argument_outlives_the_arenas_reuse(device):
    nodes = [node("Neg", "x", "n"), node("Add", "n w", "a"), node("Softmax", "a", "s")]
    nodes += [node("Softmax", "s", "t"), node("Add", "t n", "y")]
    net = model(nodes, FEEDS, {"w": W})
    assert_same(
        session_in("device", "cpu", net=net).run(None, FEEDS), open_session(net).run(None, FEEDS)
    )


def test_a_missing_conversion_names_both_places(keep):
    keep(msd.ops.add.register("island", "float32")(np.add))
    with pytest.raises(msd.DispatchError, match=r"at cpu/float32.*at island/float32.*io_copy"):
        session_in("island", "cpu").run(None, FEEDS)
    keep(msd.register_target("island", np.ndarray))
    assert_same(session_in("island", "cpu").run(None, FEEDS), [EXPECTED])


def test_another_precision_is_used_only_where_the_scope_names_it(keep, log):
    keep(msd.ops.add.register(precision="float64")(lambda a, b: log.append(a.dtype) or a + b))
    assert_same(open_session(NET).run(None, FEEDS), [EXPECTED])
    assert log == []
    session = session_in(msd.Place("cpu", "float64"), "cpu")
    assert_same(session.run(None, FEEDS), [EXPECTED])
    assert log == [np.float64] * 2
    assert len(conversions_of(session, "calib")) == 2


def test_builtin_kernels_run_in_the_named_precision():
    big = np.full_like(X, 1e9)
    net = model([node("Add", "x w", "a"), node("Sub", "a w", "y")], FEEDS, {"w": big})
    assert not open_session(net).run(None, FEEDS)[0].any()
    assert_same(session_in(msd.Place("cpu", "float64"), net=net).run(None, FEEDS), [X])


def test_a_result_of_unforeseen_shape_returns_to_the_models_precision():
    op = msd.op(name="Flat", domain="test")(np.ravel)
    op.register(precision="float16")(np.ravel)
    net = model([node("test::Flat", "x", "y")], FEEDS)
    result = session_in(msd.Place("cpu", "float16"), "cpu", net=net).run(None, FEEDS)
    assert_same(result, [X.ravel().astype(np.float16).astype(np.float32)], rtol=0, atol=0)


def test_integers_take_a_users_calib(keep):
    ints, floats = msd.Place("cpu", "int16"), msd.Place("cpu", "float32")
    net = model(NODES[:2], FEEDS, {"w": W}, outputs="b")
    keep(msd.ops.add.register(precision="int16")(np.add))
    with pytest.raises(msd.DispatchError, match=r"float32.*int16.*calib"):
        session_in(ints, "cpu", net=net).run(None, FEEDS)
    calib = msd.conversions.calib
    keep(calib.register(floats, outputs={0: ints})(lambda x: np.int16(np.rint(x * 1000))))
    keep(calib.register(ints, outputs={0: floats})(lambda x: np.float32(x) / 1000))
    assert_same(session_in(ints, "cpu", net=net).run(None, FEEDS), [-EXPECTED], atol=2e-3)


def is_nhwc(x):
    return x.transpose(0, 2, 3, 1).flags.c_contiguous


def test_a_kernel_gets_the_layout_that_it_declared(keep, log):
    keep(msd.ops.add.register(layout="nhwc")(lambda a, b: log.extend([a, b]) or a + b))
    session = open_session(NET)
    assert_same(session.run(None, FEEDS), [EXPECTED])
    assert len(log) == 4 and all(map(is_nhwc, log))
    assert len(conversions_of(session, "layout")) == 1


def test_a_contiguous_kernel_gets_no_strided_view(keep, log):
    keep(msd.ops.neg.register(layout="contiguous")(lambda x: log.append(x.flags) or -x))
    net = model([node("Transpose", "x", "t"), node("Neg", "t", "y")], FEEDS)
    assert_same(open_session(net).run(None, FEEDS), [-X.T])
    assert log[0].c_contiguous


def test_packed_values_stay_packed_between_their_kernels(keep, log):
    def add_packed(a, b):
        log.append((a.layout, b.layout))
        return msd.pack(np.asarray(a) + np.asarray(b), "nc1hwc0")

    keep(msd.ops.add.register(layout="nc1hwc0")(add_packed))
    session = open_session(NET)
    assert_same(session.run(None, FEEDS), [EXPECTED])
    assert log == [("nc1hwc0", "nc1hwc0")] * 2
    assert len(conversions_of(session, "layout")) == 2


def test_a_users_layout_kernel_replaces_ours(keep, log):
    register = msd.conversions.layout.register(outputs={0: msd.Place("cpu", layout="nhwc")})
    keep(register(lambda x, to: log.append(to.layout) or x))
    keep(msd.ops.add.register(layout="nhwc")(np.add))
    assert_same(open_session(NET).run(None, FEEDS), [EXPECTED])
    assert log == ["nhwc"] * 2


def test_explain_says_which_nodes_fell_back_and_a_strict_scope_refuses_them():
    feeds = {"x": random(2, 2)}
    msd.op(name="Plain", domain="test", shape=lambda x: x)(lambda x: x)
    net = model([node("test::Plain", "x", "p", "plain"), node("Det", "p", "y", "odd")], feeds)
    session = open_session(net)
    session.run(None, feeds)
    assert ["NumPy" in task.reason for task in session.explain().tasks] == [True, True]
    with pytest.raises(msd.Error, match=r"plain.*odd"):
        session_in("cpu", net=net)
