import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.models import assert_matches_onnxruntime, assert_same, model, node, random

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def heads(queries, keys, depth=12, width=21, shared=2):
    return (
        random(2, 4, queries, depth),
        random(2, 4 // shared, keys, depth, seed=1),
        random(2, 4 // shared, keys, width, seed=2),
    )


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 450), (3, 17), (5, 0), (37, 70), (70, 37)]
)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"is_causal": 1, "scale": 0.7},
        {"softcap": 1.5},
        {"left_window_size": 5, "right_window_size": 2},
    ],
    ids=str,
)
def test_sizes_and_windows(queries, keys, attributes):
    check_op("Attention", *heads(queries, keys), **attributes, **CLOSE)


def test_threads_share_the_queries_of_one_head():
    q, k, v = (random(1, 1, 130, 40, seed=seed) for seed in range(3))
    check_op("Attention", q, k, v, is_causal=1, **CLOSE)


@pytest.mark.parametrize("shape", [(35,), (9, 35), (2, 1, 1, 35), (2, 4, 9, 35), (9, 20), (9, 1)])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks(shape, is_boolean):
    mask = random(*shape)
    check_op("Attention", *heads(9, 35), mask > 0 if is_boolean else mask, **CLOSE)


def test_a_query_that_sees_nothing_gives_zeros():
    mask = np.zeros((9, 35), np.float32)
    mask[4] = -np.inf
    y = check_op("Attention", *heads(9, 35), mask, **CLOSE)
    assert not y[:, :, 4].any() and y[:, :, 3].all()


def test_nan_reaches_its_own_query_alone():
    q, k, v = heads(9, 35)
    q[1, 2, 3, 4] = np.nan
    assert np.isnan(check_op("Attention", q, k, v, **CLOSE)).sum() == v.shape[3]


def test_huge_scores_do_not_overflow():
    q, k, v = heads(9, 35)
    assert np.isfinite(check_op("Attention", q * 300, k, v, rtol=1e-3, atol=1e-3)).all()


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"left_window_size": 17}], ids=str)
@pytest.mark.parametrize("lengths", [[40, 23], [3, 0]])
def test_a_padded_cache(queries, attributes, lengths):
    inputs = (*heads(queries, 40), None, None, None, np.array(lengths))
    check_op("Attention", *inputs, **attributes, **CLOSE)


@pytest.mark.parametrize("outputs", ["y keys values", "y keys values scores"])
def test_joined_heads_and_a_past_match_onnxruntime(outputs):
    feeds = {"q": random(2, 5, 32), "k": random(2, 5, 16), "v": random(2, 5, 16, seed=1)}
    feeds |= {"mask": random(5, 12), "pk": random(2, 2, 7, 8), "pv": random(2, 2, 7, 8, seed=1)}
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
    check_op("Attention", *feeds.values(), num_outputs=3, **attributes, **CLOSE)
    net = model([node("Attention", list(feeds), outputs, **attributes)], feeds, {}, outputs, 23)
    assert_matches_onnxruntime(net, feeds, **CLOSE)


@pytest.mark.parametrize("places", ["cpu", "reference"])
def test_attention_refuses_inputs_that_do_not_fit(places):
    q, k, v = heads(3, 5)
    wrong = [(q, k[..., :8], v), (q[:, :3], k, v), (q, k, v, random(3, 6)), (q, k, v, None, k)]
    for inputs in [*wrong, (q[0], k[0], v[0])]:
        with msd.use(places), pytest.raises(msd.Error):
            msd.ops.attention(*inputs)


@pytest.mark.parametrize("shape", [(2, 3, 5, 44), (2, 5, 132)])
@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(
    "attributes", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 6}], ids=str
)
def test_rotary_embedding(shape, has_positions, attributes):
    pairs = attributes.get("rotary_embedding_dim", 44) // 2
    angles = random(9, pairs) if has_positions else random(2, 5, pairs)
    feeds = {"x": random(*shape), "cos": np.cos(angles), "sin": np.sin(angles)}
    if has_positions:
        feeds["positions"] = np.arange(10).reshape(2, 5) * 7 % 9
    check_op("RotaryEmbedding", *feeds.values(), num_heads=3, **attributes)
    rotary = node("RotaryEmbedding", list(feeds), "y", num_heads=3, **attributes)
    assert_matches_onnxruntime(model([rotary], feeds, opset=23), feeds)


@pytest.mark.parametrize("places", ["cpu", "reference"])
@pytest.mark.parametrize("position", [-1, 9])
def test_a_position_outside_the_caches_is_refused(position, places):
    with msd.use(places), pytest.raises(msd.Error, match="position"):
        cache = random(9, 2)
        msd.ops.rotary_embedding(random(1, 1, 2, 4), cache, cache, np.array([[0, position]]))


def test_linear_attention_is_causal_attention_without_a_softmax():
    q, k, v = (random(2, 6, 8, seed=seed) for seed in range(3))
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear", "scale": 1.0}
    y, state = msd.ops.linear_attention(q, k, v, **attributes)
    assert_same([y, state], [np.tril(q @ k.swapaxes(1, 2)) @ v, (k.swapaxes(1, 2) @ v)[:, None]])


def test_linear_attention_resumes_from_its_state():
    q, k, v = (random(2, 6, 8, seed=seed) / 3 for seed in range(3))
    gates = -np.abs(random(2, 6, 8)), np.abs(random(2, 6, 2)) / 2

    def run(tokens, state):
        q_, k_, v_, decay, beta = (x[:, tokens] for x in (q, k, v, *gates))
        return msd.ops.linear_attention(
            q_, k_, v_, state, decay, beta, q_num_heads=2, kv_num_heads=2
        )

    (whole, last), (_, state) = run(slice(None), None), run(slice(4), None)
    assert_same(run(slice(4, None), state), [whole[:, 4:], last])
