import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import operators, runtime
from tests.support.cases import check_op, native_kernels
from tests.support.layouts import check_strided
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint64"])
def test_top_k_puts_the_lower_index_first_among_equals(largest, dtype):
    x = np.random.default_rng(0).integers(-20, 20, (5, 301)).astype(dtype)
    for k, axis in ((0, 1), (1, 1), (17, 1), (130, 1), (301, 1), (3, 0)):
        check_op("TopK", x, [k], axis=axis, largest=largest, threads=(1,))


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_ranks_nan_above_everything(largest):
    x = random(3, 200)
    x[0, [0, 150]], x[1, 100:], x[2, :195] = np.nan, np.inf, np.nan
    _, indices = check_op("TopK", x, [7], largest=largest)
    assert ({0, 150} <= set(indices[0])) == bool(largest)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_many_from_rows_in_any_order(largest):
    x = random(4, 3001)
    x[1].sort()
    x[2] = -x[1]
    x[3, ::7], x[3, 1::7], x[3, 2::7] = np.nan, 0.0, -0.0
    check_op("TopK", x, [500], largest=largest)
    check_op("TopK", x.T.copy(), [128], axis=0, largest=largest, threads=(1,))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_where_a_sample_misleads_or_keys_crowd_together(largest, dtype):
    x = np.random.default_rng(0).integers(1000, 2000, (4, 5000)).astype(dtype)
    x[0, ::9], x[1, ::9] = x[0, ::9] * 5, x[1, ::9] // 5
    x[2, 40:] = 1500
    x[3, :50] = 2.0 ** np.linspace(0, 30, 50)
    for k in (33, 256, 1666, 5000):
        check_op("TopK", x, [k], largest=largest, threads=(1,))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (8, 2), (8, 8), (64, 8)])
def test_top_k_of_a_few_among_special_values(length, k, largest):
    values = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1, 1 + 2**-23, -3e38])
    check_op("TopK", np.random.default_rng(0).choice(values, (50, length)), [k], largest=largest)


def test_top_k_on_threads_and_any_strides():
    check_op("TopK", random(40, 3000), [10])
    check_strided("TopK", random(3, 40, 5), [4], order=(2, 0, 1), axis=1)


@pytest.mark.parametrize("k", [-1, 4])
def test_k_must_fit_the_axis(k):
    with pytest.raises(msd.Error, match=f"k is {k}"):
        msd.ops.top_k(random(3), [k])


def detections(count, seed=0):
    """Boxes that often overlap, some flipped and some of no area, with scores that often tie."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 20, (2, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-2, 9, corners.shape)], 2)
    return boxes.astype(np.float32), (rng.integers(0, 50, (2, 3, count)) / 50).astype(np.float32)


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize(
    "limits", [(), (5,), (2**63 - 1, 0.5), (40, 0.3, 0.9), (-1, 0.5), (99, 1.0, 0.0)]
)
def test_suppression_on_every_level(centres, limits):
    key, attributes = "ms_dispatch::SelectBoxes", {"center_point_box": centres}
    inputs, _ = operators.load(key).signature.normalized((*detections(99), *limits), {})
    want = operators.load("NonMaxSuppression")(*inputs, **attributes)
    for kernel in native_kernels(key, inputs, attributes):
        plan = kernel.runner.plan([True] * len(inputs), attributes, inputs)
        padded, (count,) = runtime.Function(lambda _, p=plan: p, guard_bytes=True)(*inputs)
        np.testing.assert_array_equal(padded[:count], want)


def test_suppression_in_a_session_agrees_with_onnxruntime():
    inputs = {"boxes": ("float32", [2, "n", 4]), "scores": ("float32", [2, 3, "n"])}
    limits = {"most": [20], "iou": np.float32([0.4]), "least": np.float32([0.7])}
    net = model([node("NonMaxSuppression", [*inputs, *limits], "y")], inputs, limits)
    with msd.use("cpu"):
        session = open_session(net)
    for count in (70, 1, 0, 300):
        feeds = dict(zip(inputs, detections(count, seed=count), strict=True))
        assert_same(session.run(None, feeds), run_onnxruntime(net, feeds))


def test_the_overlap_threshold_is_a_fraction():
    with pytest.raises(msd.Error, match="between 0 and 1"):
        msd.ops.non_max_suppression(*detections(3), 1, 1.5)


def test_suppression_waits_for_a_limit_that_is_computed():
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]])
    nodes = [
        node("ReduceSum", "scores", "total", keepdims=0),
        node("Cast", "total", "limit", to=7),
        node("NonMaxSuppression", "boxes scores limit", "y"),
    ]
    feeds = [{"boxes": boxes, "scores": np.float32([[[0.1, top, 0.2]]])} for top in (1, 2)]
    assert_matches_onnxruntime(model(nodes, feeds[0]), *feeds)
