"""The storage-format registry, and what its choices do to a session."""

import gc
import tracemalloc

import numpy as np
import pytest

import ms_dispatch as msd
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


def test_the_built_in_choices_come_from_the_registry():
    assert kept_as("nhwc") and kept_as("filter_panels") and kept_as("panels")
    with msd.storage.formats.clear():
        assert not kept_as("nhwc")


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
    with msd.storage.register(op).set_index_format(index, lambda node, spec: layout, mask):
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
