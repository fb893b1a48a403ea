"""Attention whose masks leave subnormal weights: Swin's windows, and scores of any other form."""

import numpy as np
import pytest

from tests.support.cases import check_op
from tests.support.fusing import assert_routes_agree, open_unfused
from tests.support.models import model, node, open_session, random
from tests.support.underflow import underflows

F = np.float32
WINDOWED, PRODUCT = "ms_dispatch::WindowedAttention", "ms_dispatch::SoftmaxProduct"
MASK = np.where((random(1, 4, 1, 36, 36) > 0) | np.eye(36, dtype=bool), F(0), F(-100))
CONSTANTS = {
    "root": F(2.83),
    "position": random(1, 3, 36, 36),
    "mask": MASK,
    "same_mask": MASK / 2,
    "unmask": -MASK,
    "own_masks": np.concatenate([MASK, MASK[:, ::-1]]),
    "table": random(8, 3, 36, 10),
    "split": [-1, 4, 3, 36, 36],
    "joined": [-1, 3, 36, 36],
}
FEEDS = {"q": random(8, 3, 36, 8), "k": random(8, 3, 8, 36, seed=1), "v": random(8, 3, 36, 10)}
SCORES = "MatMul q k > a; Div a root > b; Add b position > c; Reshape c split > d"
WEIGHING = "Reshape e joined > s; Softmax s > p; MatMul p v > y"
SWIN = f"{SCORES}; Add d mask > e; {WEIGHING}"
CAPPED = SWIN.replace("Div a root", "Tanh a")


def model_of(text, inputs=FEEDS, outputs="y"):
    steps = [(*step.split(">")[0].split(), step.split(">")[1]) for step in text.split(";")]
    nodes = [node(op, names, output) for op, *names, output in steps]
    return model(nodes, inputs, CONSTANTS, outputs)


def fused_as(text, **arguments):
    session = assert_routes_agree(model_of(text, **arguments), FEEDS, atol=3e-5)
    return {task.op for task in session.explain().tasks} & {WINDOWED, PRODUCT}


@pytest.mark.parametrize(
    "text",
    [
        SWIN,
        f"MatMul q k > c; Reshape c split > d; Add mask d > e; {WEIGHING}",
        f"{SCORES}; Add d mask > once; Add once same_mask > e; {WEIGHING}",
    ],
)
def test_shifted_windows_are_one_task(text):
    assert fused_as(text) == {WINDOWED}


def test_one_plan_serves_any_number_of_images():
    inputs = {name: (F, ["windows", *x.shape[1:]]) for name, x in FEEDS.items()}
    one_image = {name: x[:4] for name, x in FEEDS.items()}
    session = assert_routes_agree(model_of(SWIN, inputs), FEEDS, one_image, atol=3e-5)
    assert WINDOWED in {task.op for task in session.explain(FEEDS).tasks}


@pytest.mark.parametrize(
    "text",
    [
        CAPPED,
        SWIN.replace("d mask", "d own_masks"),
        f"{SCORES}; Add d mask > once; Add once unmask > e; {WEIGHING}",
    ],
)
def test_other_scores_are_made_as_written(text):
    assert fused_as(text) == {PRODUCT}


def test_weights_that_are_shown_or_meet_a_constant_stay():
    assert not fused_as(SWIN, outputs="y p")
    assert not fused_as(CAPPED.replace("p v", "p table"))
    _, weights = open_session(model_of(SWIN, outputs="y p")).run(None, FEEDS)
    assert ((weights > 0) & (weights < np.finfo(F).tiny)).any()


@pytest.mark.parametrize("text", [SWIN, CAPPED])
def test_nothing_underflows(text):
    assert underflows(open_unfused(model_of(text)), FEEDS)
    assert not underflows(open_session(model_of(text)), FEEDS)


def test_a_faint_weight_still_counts():
    scores, v = np.float32([[[0, -100]] * 36]), np.float32([[[0], [1e38]]])
    assert check_op(PRODUCT, scores, v, atol=0).min() > 1e-6


@pytest.mark.parametrize("queries", [1, 37])
def test_the_kernels(queries):
    q, k, v = random(6, 2, queries, 5), random(6, 2, 5, 21), random(6, 2, 21, 19)
    check_op(WINDOWED, q, k, v, random(3, 1, queries, 21), random(2, 1, 21), scale=0.3)
    check_op(WINDOWED, q, k, v, random(2, 2, 1, 1))
    check_op(PRODUCT, random(6, 2, queries, 21), v)
    check_op(PRODUCT, random(2, 21, queries).swapaxes(1, 2), v[0])


def test_attention_of_rank_five():
    feeds = {"s": random(2, 3, 2, 33, 35), "v": random(2, 3, 2, 35, 4)}
    session = assert_routes_agree(model_of("Softmax s > p; MatMul p v > y", feeds), feeds)
    assert PRODUCT in {task.op for task in session.explain().tasks}


def test_few_scores_stay_apart():
    feeds = {"s": random(3, 1, 50), "v": random(3, 50, 4)}
    session = open_session(model_of("Softmax s > p; MatMul p v > y", feeds))
    assert [task.op for task in session.explain(feeds).tasks] == ["Softmax", "MatMul"]
