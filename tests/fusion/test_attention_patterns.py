import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.decoders import repeated
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    model,
    node,
    random,
)

F = np.float32
CONSTANTS = {
    "root": F(2.83),
    "factor": F(0.6),
    "zero": F(0),
    "lowest": np.finfo(F).min,
    "minus_inf": F(-np.inf),
    "per_key": random(19),
    "grouped": [2, 3, 7, 19],
    "flat": [6, 7, 19],
}


def inputs(batch=(2, 3)):
    keep = random(2, 1, 7, 19) > -0.5
    keep[1, 0, 2] = False
    return {
        "q": random(*batch, 7, 8),
        "k": random(*batch, 8, 19),
        "v": random(*batch, 19, 10),
        "bias": np.where(random(2, 1, 1, 19) > -0.5, 0, np.finfo(F).min).astype(F),
        "keep": keep,
    }


def is_fused(text, feeds, outputs="y", **softmax):
    """Checks the nodes "Op inputs > output; ..." against onnxruntime."""
    nodes = []
    for step in text.split(";"):
        (op, *names), output = step.split(">")[0].split(), step.split(">")[1]
        nodes.append(node(op, names, output, **(softmax if op == "Softmax" else {})))
    session = assert_matches_onnxruntime(model(nodes, feeds, CONSTANTS, outputs), feeds, atol=1e-4)
    return any(task.op == "ms_dispatch::FusedAttention" for task in session.explain().tasks)


@pytest.mark.parametrize(
    "scores",
    [
        "MatMul q k > s",
        "MatMul q k > a; Div a root > b; Add b bias > s",
        "Mul q factor > a; Mul factor k > b; MatMul a b > c; Add bias c > s",
        "MatMul q k > a; Where keep a lowest > s",
        "MatMul q k > a; Where keep minus_inf a > s",
        "MatMul q k > a; Where keep a minus_inf > s",
        "MatMul q k > a; Mul a factor > b; Where keep b zero > c; Add c bias > s",
    ],
)
def test_spellings_of_the_scores(scores):
    assert is_fused(f"{scores}; Softmax s > p; MatMul p v > y", inputs())


def test_weights_that_are_nan_become_zero_as_pytorch_writes_it():
    text = "MatMul q k > a; Where keep a minus_inf > s; Softmax s > p; IsNaN p > n"
    feeds = inputs()
    feeds["q"][0, 0, 0, 0] = np.nan
    assert is_fused(f"{text}; Where n zero p > w; MatMul w v > y", feeds)


def test_heads_that_are_regrouped_for_the_mask():
    text = "MatMul q k > a; Reshape a grouped > b; Add b bias > c; Reshape c flat > s"
    assert is_fused(f"{text}; Softmax s > p; MatMul p v > y", inputs(batch=(6,)))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_fewer_axes(batch):
    assert is_fused("MatMul q k > s; Softmax s > p; MatMul p v > y", inputs(batch))


def test_keys_and_values_that_the_heads_share():
    feeds = inputs() | {"k": random(2, 1, 8, 19), "v": random(19, 10)}
    assert is_fused("MatMul q k > s; Softmax s > p; MatMul p v > y", feeds)


@pytest.mark.parametrize("op", ["MatMul", "Attention"])
@pytest.mark.parametrize(("axis", "is_shared"), [(2, True), (1, False)])
def test_heads_that_are_repeated_are_not_copied(op, axis, is_shared):
    """Along axis 1 the heads take turns, which is no group."""
    feeds = {"q": random(2, 6, 7, 8), "k": random(2, 2, 19, 8), "v": random(2, 2, 19, 10)}
    constants = {"two": [axis], "group": [3] + [1] * (4 - axis), "all_heads": [2, 6]}
    nodes = [
        node("Transpose", "k_repeated", "columns", perm=(0, 1, 3, 2)),
        node("MatMul", "q columns", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p v_repeated", "y"),
    ]
    nodes = nodes if op == "MatMul" else [node(op, "q k_repeated v_repeated", "y")]
    net = model([*repeated("k"), *repeated("v"), *nodes], feeds, constants, opset=23)
    tasks = assert_matches_onnxruntime(net, feeds).explain().tasks
    assert (len(tasks) == 1) == is_shared


def test_look_alikes_stay_apart():
    plain = "MatMul q k > s; Softmax s > p; MatMul p v > y"
    assert not is_fused(plain, inputs(), axis=2)
    assert not is_fused(plain, inputs(), outputs="y p")
    assert not is_fused(plain, inputs(batch=(2, 1, 3)))
    for scores in ("Mul a per_key > s", "Add a bias > b; Div b root > s", "Div root a > s"):
        assert not is_fused(f"MatMul q k > a; {scores}; Softmax s > p; MatMul p v > y", inputs())
    widening = "MatMul q k > a; Add a bias > s; Softmax s > p; MatMul p v > y"
    assert not is_fused(widening, inputs(batch=(1, 3)))


def test_the_einsums_of_keras():
    feeds = {name: random(2, 5, 3, 8, seed=seed) for seed, name in enumerate("qkv")}
    nodes = [
        node("Einsum", "k q", "s", equation="aecd,abcd->acbe"),
        node("Softmax", "s", "p"),
        node("Einsum", "p v", "y", equation="acbe,aecd->abcd"),
    ]
    session = assert_matches_onnxruntime(model(nodes, feeds), feeds)
    assert [task.op for task in session.explain().tasks] == ["ms_dispatch::FusedAttention"]


def test_the_fused_op_agrees_with_its_reference():
    arguments = inputs()
    keep, bias = arguments.pop("keep"), arguments.pop("bias")
    for zeroes_nan in (False, True):
        op, attributes = "ms_dispatch::FusedAttention", {"scale": 0.5, "zeroes_nan": zeroes_nan}
        y = check_op(op, *arguments.values(), keep, bias, atol=1e-5, **attributes)
        assert np.isnan(y).any() != zeroes_nan


def test_attention_as_numpy_code_writes_it():
    def attend(q, k, v):
        scores = q @ k / 4
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    fast, (q, k, v, *_) = msd.capture(attend), inputs(batch=(3,)).values()
    assert_same(fast(q, k, v), attend(q, k, v))
    assert [task.op for task in fast.explain().tasks] == ["ms_dispatch::FusedAttention"]
