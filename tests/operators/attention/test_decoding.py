"""Attention for a few queries, and attention to a cache."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import operators
from tests.support.cases import check_op
from tests.support.models import random

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
CACHED, FUSED = "ms_dispatch::CachedAttention", "ms_dispatch::FusedAttention"


def step(count, lengths, group=3, depth=20, width=59, room=2, dtype=np.float32):
    batch, capacity = len(lengths), max(0, max(lengths) - count) + room
    sizes = [(capacity, depth), (capacity, width), (count, depth), (count, width)]
    cache = [random(batch, 2, *size, dtype=dtype, seed=at) for at, size in enumerate(sizes)]
    return random(batch, 2 * group, count, depth), *cache, np.array(lengths)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("count", "lengths", "group"),
    [
        (1, [1], 1),
        (1, [257, 3], 2),
        (1, [600], 5),
        (4, [258, 2, 0], 9),
        (37, [37, 5], 3),
        (5, [70], 4),
    ],
)
@pytest.mark.parametrize("attributes", [{}, {"left_window_size": 9, "softcap": 1.5}], ids=str)
def test_cached_attention(count, lengths, group, dtype, attributes):
    check_op(CACHED, *step(count, lengths, group, dtype=dtype), scale=0.2, **attributes, **CLOSE)


@pytest.mark.parametrize("count", [2, 6, 9])
def test_a_bias_and_sinks(count):
    bias, sinks = random(2, 1, count, 300), np.float32([0, 3, -np.inf, 200, -200, 1])
    bias[0, 0, 0], bias[1, 0, 1, :280] = -np.inf, -np.inf
    check_op(CACHED, *step(count, [300, 290]), bias, sinks, scale=0.2, **CLOSE)


def test_what_lies_beyond_a_sequence_is_not_read():
    q, keys, values, *rest = step(1, [300, 9])
    keys[1, :, 8:] = values[1, :, 8:] = np.nan
    assert np.isfinite(check_op(CACHED, q, keys, values, *rest, **CLOSE)).all()


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_chunks_that_are_blind_or_nan(zeroes_nan):
    q, k, v = random(1, 4, 3, 8), random(1, 2, 600, 8), random(1, 2, 600, 5)
    keep = np.ones((3, 600), bool)
    keep[0], keep[1, :520], k[0, 1, 300, 0] = False, False, np.nan
    y = check_op(FUSED, q, k.swapaxes(2, 3), v, keep, group=2, zeroes_nan=zeroes_nan, **CLOSE)
    assert np.isnan(y).any() != zeroes_nan and np.isfinite(y[:, :, 1]).all()


def test_huge_values_do_not_overflow():
    q, k, v = random(1, 2, 1, 8), random(1, 1, 600, 8), np.full((1, 1, 600, 5), 3e37, np.float32)
    assert np.isfinite(check_op("Attention", q, k, v, **CLOSE)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("count", "lengths", "room"), [(5, [5, 2], 0), (1, [4, 7], 0), (2, [3], 9)]
)
def test_joining(count, lengths, room, dtype):
    _, past, _, new, _, ends = step(count, lengths, room=room, dtype=dtype)
    check_op("ms_dispatch::CacheJoin", past, new, ends, np.array([max(lengths)]), constants=(3,))


@pytest.mark.parametrize("places", ["cpu", "reference"])
def test_inputs_that_do_not_fit_are_refused(places):
    q, keys, values, k, v, lengths = step(2, [5])
    wrong = [
        (q, keys, values, k, v, lengths + 3),
        (q, keys, values[:, :, 1:], k, v, lengths),
        (q, keys[..., 1:], values, k, v, lengths),
        (q[:, :, :1], keys, values, k, v, lengths),
        (q, keys, values, k, v, lengths[:0]),
        (q, keys, values, k, v, lengths, random(3, 5)),
        (q, keys, values, k, v, lengths, None, random(5)),
    ]
    for inputs in wrong:
        with msd.use(places), pytest.raises(msd.Error):
            operators.load(CACHED).publish().public(*inputs)
