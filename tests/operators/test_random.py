import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.cases import check_op
from tests.support.models import model, node, open_session

COUNT = 100_003


def session_of(op, feeds=None, place="cpu", **attributes):
    with msd.use(place):
        return open_session(model([node(op, list(feeds or ()), "y", **attributes)], feeds))


def test_a_seed_gives_the_references_numbers_on_every_level():
    like = np.zeros((3, 67), np.int8)
    check_op("RandomUniform", shape=(3, 67), low=-2.0, high=3.0, seed=1.0)
    check_op("RandomUniformLike", like, dtype=1, seed=-7.5)
    check_op("RandomNormal", shape=(), seed=0.0, atol=1e-5)
    check_op("RandomNormalLike", like, dtype=1, mean=1.0, scale=2.0, seed=2.0, atol=1e-5)


def test_normal_numbers_have_the_right_moments_and_no_correlation():
    y = msd.ops.random_normal(shape=(COUNT,), mean=3.0, scale=2.0, seed=1.0)
    unit = (y.astype(float) - 3) / 2
    moments = [np.mean(unit**power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.06)
    assert abs(np.mean(unit[1:] * unit[:-1])) < 0.01


def test_uniform_numbers_fill_their_range_evenly():
    y = msd.ops.random_uniform(shape=(COUNT,), low=-1.0, high=4.0, seed=1.0)
    counts, _ = np.histogram(y, 10, (-1, 4))
    assert counts.sum() == COUNT
    np.testing.assert_allclose(counts, COUNT / 10, rtol=0.04)


def test_a_seeded_node_goes_on_with_its_sequence():
    whole = msd.ops.random_normal(shape=(10,), seed=4.0)
    for _ in range(2):
        session = session_of("RandomNormal", shape=[5], seed=4.0)
        runs = [session.run(None, {})[0] for _ in range(2)]
        np.testing.assert_array_equal(np.concatenate(runs), whole)


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_without_a_seed_nothing_repeats(place):
    nodes = [node("RandomUniform", "", name, shape=[8]) for name in "ab"]
    with msd.use(place):
        sessions = [open_session(model(nodes, outputs="a b")) for _ in range(2)]
    draws = [y.tobytes() for session in sessions * 2 for y in session.run(None, {})]
    assert len(set(draws)) == 8


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_bernoulli_hits_with_its_probability(place):
    feeds = {"p": np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))}
    (y,) = session_of("Bernoulli", feeds, place, seed=1.0).run(None, feeds)
    assert (y[:, 0] == 0).all() and (y[:, 2] == 1).all()
    assert y[:, 1].mean() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("place", ["cpu", "reference"])
def test_multinomial_follows_the_softmax(place):
    feeds = {"scores": np.float32([[-np.inf, 5, 5 + np.log(3), -np.inf]])}
    (y,) = session_of("Multinomial", feeds, place, sample_size=COUNT, seed=1.0).run(None, feeds)
    assert (y.dtype, set(y[0])) == (np.int32, {1, 2})
    assert (y == 2).mean() == pytest.approx(0.75, abs=0.005)
