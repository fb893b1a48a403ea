"""The storage-format registry, and what its choices do to a session."""

import contextlib
import gc
import tracemalloc

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.graph import constant_of
from tests.support.models import assert_matches_onnxruntime, model, node, open_session, random

FEED = {"x": random(1, 8, 6, 7)}
WEIGHTS = {"w": random(20, 8, 3, 3), "b": random(20), "m": random(5, 9)}
NET = model(
    [node("Conv", "x w b", "c", "conv"), node("Relu", "c", "r"), node("MatMul", "r m", "y")],
    FEED,
    WEIGHTS,
)


def reasons(session):
    return [task.reason for task in session.explain().tasks]


def kept_as(layout):
    session = assert_matches_onnxruntime(NET, FEED, atol=1e-4)
    return any(f"is kept as {layout}" in reason for reason in reasons(session))


def copies(session):
    return sum(task.kernel.startswith("copy") for task in session.explain().tasks)


def test_a_config_adds_to_what_is_there_and_can_be_removed():
    built_in = msd.storage.config("Conv").info(1)
    config = msd.storage.register("Conv")
    assert config.set_index_format(2, print, expand_dims="1011") is config
    merged = msd.storage.config("Conv")
    assert (merged.info(2).choose, merged.info(2).expand_dims) == (print, "1011")
    assert merged.info(1) is built_in
    config.remove()
    assert msd.storage.config("Conv").info(2) is None
    assert msd.storage.config("Conv").info(1) is built_in
    assert msd.storage.config("Relu") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((-1, print), "index"), ((0, "nhwc"), "function"), ((0, print, "12"), "0s and 1s")],
)
def test_a_bad_format_is_refused(arguments, message):
    with msd.storage.register("Conv") as config, pytest.raises(msd.Error, match=message):
        config.set_index_format(*arguments)


def stored_layouts(session):
    """Those of the weights in the session's Program."""
    tasks = session._sess.runners.main.function.programs[0].tasks
    keys = [getattr(x, "buffer", None) and x.buffer.weight for task in tasks for x in task.inputs]
    return {key.stored_as for key in keys if key} - {""}


def keep(op, index, layout, mask=""):
    return msd.storage.register(op).set_index_format(index, lambda node, spec: layout, mask)


@pytest.fixture
def half():
    """A layout that shows in the answers. It gives what it makes of an array."""
    with msd.storage.register_layout(
        "half", lambda x, block: x.astype("f2"), lambda data, shape, block: data.astype("f4")
    ):
        yield lambda x: x.astype("f2").astype("f4")


def integers(*shape):
    return (random(*shape) * 20).astype(np.int8)


def layer(op, x, *weights, **attributes):
    named = {f"w{at}": each for at, each in enumerate(weights)}
    return model([node(op, " ".join(["x", *named]), "y", **attributes)], {"x": x}, named), {"x": x}


LAYERS = {
    "panels": layer("MatMul", random(3, 8), random(8, 20)),
    "panels of a Gemm": layer("Gemm", random(3, 8), random(20, 8), random(20), transB=1),
    "panels of a GRU": layer(
        "GRU", random(3, 1, 5), random(1, 12, 5), random(1, 12, 4), hidden_size=4
    ),
    "filter_panels": layer("Conv", random(1, 8, 5, 5), random(32, 8, 2, 1)),
    "filter_panels transposed": layer("ConvTranspose", random(1, 8, 3, 3), random(8, 32, 1, 1)),
    "nhwc": layer("Conv", random(1, 8, 12, 12), random(2, 8, 5, 5), strides=[2, 2]),
    "winograd": layer("Conv", random(1, 32, 24, 24), random(32, 32, 3, 3)),
    "byte_panels": layer("MatMulInteger", integers(3, 8), integers(8, 20)),
    "taps": layer("ConvInteger", integers(1, 8, 5, 5), integers(8, 1, 3, 3), group=8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_weights_are_packed_only_where_the_registry_says_so(name):
    (net, feed), layout = LAYERS[name], name.split()[0]
    session = open_session(net)
    (want,) = session.run(None, feed)
    assert any(each.startswith(layout) for each in stored_layouts(session))
    assert any(f"a weight is kept as {layout}" in reason for reason in reasons(session))
    with msd.storage.formats.clear():
        session = open_session(net)
    np.testing.assert_allclose(session.run(None, feed)[0], want, atol=1e-3)
    assert not stored_layouts(session)
    assert not any("kept as" in reason for reason in reasons(session))


@pytest.mark.parametrize("w", [random(80, 2), random(80, 20).astype("f8")])
def test_explain_names_no_layout_that_a_weight_does_not_have(w):
    net, feed = layer("MatMul", random(3, 80).astype(w.dtype), w)
    session = assert_matches_onnxruntime(net, feed, atol=1e-4)
    assert "panels" not in reasons(session)[0] and len(reasons(session)) == 1


@pytest.mark.parametrize("layout", ["contiguous", "nchw", "panels"])
def test_a_layout_that_the_kernel_reads_costs_no_task(layout):
    with keep("MatMul", 1, layout):
        session = assert_matches_onnxruntime(*LAYERS["panels"], atol=1e-4)
    (reason,) = reasons(session)
    assert f"kept as {layout}" in reason
    assert stored_layouts(session) == {layout} & {"panels"}


@pytest.mark.parametrize(
    ("name", "layout", "kernel"),
    [
        ("winograd", "filter_panels", "conv_direct"),
        ("nhwc", "filter_panels", "conv_direct"),
        ("nhwc", ("filter_panels", "nhwc"), "conv_narrow"),
        ("winograd", "fractal_z", "conv_direct"),
    ],
)
def test_the_kept_layout_picks_the_algorithm(name, layout, kernel):
    with keep("Conv", 1, layout):
        session = assert_matches_onnxruntime(*LAYERS[name], atol=1e-3)
    (conv,) = (task for task in session.explain().tasks if task.kernel.startswith("conv"))
    assert conv.kernel.startswith(kernel)


def test_among_equal_priorities_the_reader_of_the_kept_layout_wins():
    net, feed = LAYERS["panels"]

    def add_kernel(layout, priority=0):
        return msd.ops.matmul.register(
            name=layout, priority=priority, inputs={1: msd.Place("cpu", "float32", layout)}
        )(lambda x, w: x @ np.asarray(w))

    def last_task():
        return assert_matches_onnxruntime(net, feed, atol=1e-4).explain().tasks[-1]

    with add_kernel("panels"), add_kernel("fractal_nz"), add_kernel("contiguous"):
        assert last_task().kernel == "panels"
        with keep("MatMul", 1, "fractal_nz"):
            assert last_task().kernel == "fractal_nz"
            assert "needs fewer inputs converted" in last_task().reason
            with add_kernel("strided", priority=1):
                assert last_task().kernel == "strided"
        with msd.storage.formats.clear():
            assert last_task().kernel == "contiguous"


X, W, ROW = random(4, 6), random(6, 6), random(6)
#: Nodes, the input that is kept as "half", and the answer, given how that rounds.
LOSSY = {
    "folded": ([node("Gather", "w i", "g"), node("Add", "g x", "y")], "Gather", 0,
                lambda h: h(W)[[5, 0, 0, 2]] + X),
    "looked up": ([node("ArgMax", "x", "a", axis=1, keepdims=0), node("Gather", "w a", "y")],
                  "Gather", 0, lambda h: h(W)[X.argmax(1)]),
    "an activation": ([node("MatMul", "x w", "y")], "MatMul", 0, lambda h: h(X) @ W),
    "a fused bias": ([node("MatMul", "x w", "m"), node("Add", "m r", "y")], "Add", 1,
                     lambda h: X @ W + h(ROW)),
    "inside a cluster": ([node("Sin", "x", "s"), node("Mul", "s r", "m"), node("Neg", "m", "y")],
                         "Mul", 1, lambda h: -np.sin(X) * h(ROW)),
    "under an epilogue": ([node("Gemm", "x w r", "m", transB=1), node("Relu", "m", "y")], "Gemm", 1,
                          lambda h: np.maximum(X @ h(W).T + ROW, 0)),
    "a composite": ([node("Einsum", "x w", "y", equation="ij,kj->ik")], "Einsum", 1,
                    lambda h: X @ h(W).T),
    "one of two readers": ([node("MatMul", "x w", "m"), node("Gemm", "m w", "y")], "Gemm", 1,
                           lambda h: X @ W @ h(W)),
}  # fmt: skip


@pytest.mark.parametrize("name", LOSSY)
def test_a_format_holds_for_any_op_however_it_fuses(name, half):
    nodes, op, index, answer = LOSSY[name]
    net = model(nodes, {"x": X}, {"w": W, "r": ROW, "i": np.int64([5, 0, 0, 2])})
    with keep(op, index, "half"):
        (y,) = open_session(net).run(None, {"x": X})
    assert np.abs(answer(half) - answer(lambda x: x)).max() > 1e-4
    np.testing.assert_allclose(y, answer(half), atol=1e-5)


@pytest.mark.parametrize("layout", ["filter_panels", "half"])
def test_a_format_for_one_node_holds_for_its_fused_form_alone(layout, half):
    x, w = random(1, 32, 24, 24), random(32, 32, 3, 3) / 16
    nodes = [node("Conv", "x w", "a", "first"), node("Relu", "a", "b")]
    nodes += [node("Conv", "b w", "c", "second"), node("Relu", "c", "y")]
    config = msd.storage.register("Conv")
    with config.set_index_format(1, lambda node, spec: None if node.name == "first" else layout):
        tasks = open_session(model(nodes, {"x": x}, {"w": w})).explain().tasks
    kernels = [task.kernel.partition("[")[0] for task in tasks if task.kernel.startswith("conv")]
    assert kernels == ["conv_winograd", "conv_direct"]


def test_a_format_sees_weights_that_are_folded_late(half):
    codes, scale = integers(6, 6), np.float32(0.0123)
    nodes = [node("DequantizeLinear", "q s", "w"), node("MatMul", "x w", "y")]
    config = msd.storage.register("MatMul")
    with config.set_index_format(1, lambda node, spec: "half" if constant_of(spec) else None):
        session = open_session(model(nodes, {"x": X}, {"q": codes, "s": scale}))
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ half(codes * scale), atol=1e-6)


def test_a_format_holds_for_a_users_op(half):
    @msd.op(name="Project", domain="test", shape=lambda x, w: x)
    def project(x, w):
        return x @ w

    net = model([node("test::Project", "x w", "y")], {"x": X}, {"w": W})
    with keep(project, 1, "half"):
        np.testing.assert_allclose(open_session(net).run(None, {"x": X})[0], X @ half(W))


def test_a_format_holds_for_a_direct_pointwise_call(half):
    assert (msd.ops.add(X, X) == X + X).all()
    with keep("Add", 1, "half"):
        assert (msd.ops.add(X, X) == X + half(X)).all()
    assert (msd.ops.add(X, X) == X + X).all()


def test_an_input_that_decides_a_shape_takes_no_format():
    net = model([node("Reshape", "x s", "y")], {"x": X}, {"s": np.int64([3, 8])})
    with keep("Reshape", 1, "nc1hwc0", "1011"):
        with pytest.raises(msd.Error, match="input 1 decides"):
            open_session(net).run(None, {"x": X})
        with pytest.raises(msd.Error, match="input 1 decides"):
            msd.ops.reshape(X, np.int64([3, 8]))


def test_arithmetic_on_sizes_keeps_no_input(half):
    nodes = [node("Shape", "x", "s"), node("Gather", "s i", "t"), node("Reshape", "x t", "y")]
    with keep("Gather", 0, "half"):
        session = open_session(model(nodes, {"x": (np.float32, None)}, {"i": np.int64([1, 0])}))
    assert session.run(None, {"x": X})[0].shape == (6, 4) and len(reasons(session)) == 1


def test_a_choose_that_gives_no_layout_is_refused():
    with keep("MatMul", 1, 16), pytest.raises(msd.Error, match="input 1 of MatMul gave 16"):
        open_session(NET)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_session_keeps_the_layouts_that_it_was_made_with(has_kernel):
    net = model([node("MatMul", "x w", "y")], {"x": (np.float32, None)}, {"w": W})
    with contextlib.ExitStack() as stack:
        layout = msd.storage.register_layout("doubled", lambda x, _: 2 * x, lambda data, *_: data)
        stack.enter_context(layout)
        stack.enter_context(keep("MatMul", 1, "doubled"))
        if has_kernel:
            register = msd.ops.matmul.register(inputs={1: msd.Place("cpu", layout="doubled")})
            stack.enter_context(register(lambda x, w: x @ w.data))
        session = open_session(net)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], 2 * X @ W, atol=1e-5)


def test_exported_weights_come_through_their_layout(half, tmp_path):
    def exported(name, w):
        msd.export_c(layer("MatMul", X, w)[0], tmp_path / name, name="net")
        return {path.name: path.read_text() for path in (tmp_path / name).glob("*weights*")}

    with keep("MatMul", 1, "half"):
        kept = exported("kept", W)
    assert kept == exported("rounded", half(W)) != exported("plain", W)
    with keep("MatMul", 0, "half"), pytest.raises(msd.Error, match="cannot keep input 0"):
        exported("refused", W)


@pytest.mark.parametrize(
    ("op", "index", "layout", "mask"),
    [
        ("Conv", 0, "nchw", ""),
        ("Conv", 0, "nc1hwc0", ""),
        ("Conv", 1, "fractal_z", ""),
        ("Conv", 1, "nchw", ""),
        ("Conv", 2, "nc1hwc0", "1011"),
        ("MatMul", 1, "fractal_nz", ""),
    ],
)
def test_a_users_choice_changes_the_plan(op, index, layout, mask):
    assert not kept_as(layout)
    with keep(op, index, layout, mask):
        assert kept_as(layout)


def test_choose_sees_the_node_and_may_pass():
    seen = []

    def watch(node, spec):
        seen.append((node.op, "conv" in node.names, spec.shape))

    with msd.storage.register("Conv").set_index_format(1, watch):
        assert kept_as("filter_panels")
    assert set(seen) == {("Conv", True, (20, 8, 3, 3))}


def test_weights_can_be_kept_in_a_users_layout():
    with (
        msd.storage.register_layout("negated", lambda x, block: -x, lambda data, *_: -data),
        msd.storage.register("Conv").set_index_format(1, lambda node, spec: "negated"),
    ):
        assert kept_as("negated")


@pytest.mark.parametrize("layout", ["no_such_layout", "ndc1hwc0"])
def test_a_layout_that_does_not_fit_names_the_node(layout):
    choice = msd.storage.register("Conv").set_index_format(1, lambda node, spec: layout)
    with choice, pytest.raises(msd.Error, match=f"'conv'.*{layout}"):
        open_session(NET).run(None, FEED)


def test_a_session_keeps_the_formats_that_it_was_made_with():
    net = model([node("Conv", "x w", "y")], {"x": (np.float32, None)}, WEIGHTS)
    session = open_session(net)
    with msd.storage.register("Conv").set_index_format(1, lambda node, spec: "fractal_z"):
        session.run(None, FEED)
        assert not any("fractal_z" in reason for reason in reasons(session))


def test_the_originals_of_packed_weights_are_released():
    # Too small for huge pages, which tracemalloc does not see.
    w, feed = random(288, 288, 2, 2), {"x": random(1, 288, 2, 2)}
    net = model([node("Conv", "x w", "y")], feed, {"w": w})
    open_session(net).run(None, feed)
    tracemalloc.start()
    try:
        session = open_session(net)
        session.run(None, feed)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert w.nbytes <= held < 1.5 * w.nbytes


def test_released_weights_still_serve_another_reader():
    nodes = [node("Conv", "x w", "y"), node("Mul", "w s", "z")]
    feed = {**FEED, "s": random(1)}
    assert_matches_onnxruntime(model(nodes, feed, WEIGHTS, outputs="y z"), feed)


def test_a_network_converts_only_at_its_edges():
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("MaxPool", "a", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Sin", "p", "s"),
        node("Resize", "s _ scales", "r"),
        node("Concat", "r a", "j", axis=1),
        node("Conv", "j v", "y"),
    ]
    feed = {"x": random(2, 8, 6, 10)}
    constants = {**WEIGHTS, "v": random(9, 40, 1, 1), "scales": np.float32([1, 1, 2, 2])}
    session = assert_matches_onnxruntime(model(nodes, feed, constants), feed, atol=1e-3)
    assert copies(session) == 2 and len(reasons(session)) == 7


def test_the_transposes_of_tensorflow_cancel():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t w", "c"),
        node("Transpose", "c", "y", perm=[0, 2, 3, 1]),
    ]
    feed = {"x": random(2, 6, 7, 8)}
    session = assert_matches_onnxruntime(model(nodes, feed, WEIGHTS), feed, atol=1e-4)
    assert len(reasons(session)) == 1


@pytest.mark.parametrize(
    ("written", "meant"), [("conv", "Conv"), ("MatMulNBits", "com.microsoft::MatMulNBits")]
)
def test_a_misspelt_op_is_warned_of(written, meant):
    with pytest.warns(UserWarning, match=f"did you mean '{meant}'"):
        msd.storage.register(written).remove()
