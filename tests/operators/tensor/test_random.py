import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import ort
from ms_dispatch.graph import seeds
from tests.support.cases import check_op
from tests.support.models import graph, model, node, open_session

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


TRAINING = {"half": np.float32(0.5), "on": np.array(True)}
#: Each op's inputs and attributes, for an `x` of halves.
DRAWS = {
    "RandomNormal": ("", {"shape": [1, 64]}),
    "RandomUniform": ("", {"shape": [1, 64], "dtype": 11}),
    "RandomNormalLike": ("x", {"dtype": 10}),
    "RandomUniformLike": ("x", {}),
    "Bernoulli": ("x", {}),
    "Multinomial": ("x", {"sample_size": 64}),
    "Dropout": ("x half on", {}),
}
HALVES = np.full((1, 64), 0.5, np.float32)


def drawing(op, output="y", seeded=True):
    inputs, attributes = DRAWS[op]
    seed = {"seed": 3 if op == "Dropout" else 3.0} if seeded else {}
    return node(op, inputs, output, **attributes, **seed)


@pytest.fixture
def forgets_the_seed():
    yield
    seeds._process.restart(None)


@pytest.mark.parametrize("place", ["any", "reference"])
@pytest.mark.parametrize("op", DRAWS)
def test_a_stream_moves_on_across_plans_and_a_new_session_starts_over(op, place):
    def draws(session):
        calls = [(None, 1), (["y"], 1), (None, 2), (None, 1), (["y"], 3)]
        feeds = [(names, {"x": HALVES.repeat(rows, 0)}) for names, rows in calls]
        return [session.run(names, feed)[0][0].tobytes() for names, feed in feeds]

    net = model([drawing(op), node("Neg", "x", "n")], {"x": (np.float32, None)}, TRAINING, "y n")
    with msd.use(*(["cpu", "reference"] if place == "any" else [place])):
        session, other = open_session(net), open_session(net)
    first = draws(session)
    assert len(set(first)) == len(first)
    assert draws(other) == draws(pickle.loads(pickle.dumps(session))) == first


@pytest.mark.parametrize("op", DRAWS)
def test_a_stream_moves_on_across_loop_trips(op):
    nodes = [drawing(op, "drawn"), node("Identity", "go", "again")]
    body = graph(nodes, {"i": np.array(0), "go": np.array(True)}, outputs="again drawn")
    constants = TRAINING | {"x": HALVES, "trips": np.array(4)}
    session = open_session(model([node("Loop", "trips on", "y", body=body)], None, constants))
    assert len({row.tobytes() for _ in range(2) for row in session.run(None, {})[0]}) == 8


@pytest.mark.parametrize("op", ["RandomNormal", "RandomUniform", "Dropout"])
def test_threads_share_one_stream(op):
    def draw(session):
        return session.run(None, {"x": HALVES})[0].tobytes()

    net = model([drawing(op)], {"x": HALVES}, TRAINING)
    with ThreadPoolExecutor(4) as pool:
        shared = set(pool.map(draw, [open_session(net)] * 100))
    assert len(shared) == 100
    assert shared == set(map(draw, [open_session(net)] * 100))


@pytest.mark.parametrize("op", DRAWS)
def test_set_seed_repeats_what_has_no_seed(op, forgets_the_seed):
    def draws(seed):
        ort.set_seed(seed)
        nodes = [drawing(op, name, seeded=False) for name in "ab"]
        session = open_session(model(nodes, {"x": HALVES}, TRAINING, "a b"))
        return [y.tobytes() for _ in range(2) for y in session.run(None, {"x": HALVES})]

    assert draws(7) == draws(7)
    assert len({*draws(7), *draws(8)}) == 8


def test_a_kernel_that_passes_the_seed_on_keeps_the_nodes_stream():
    def passing_on(x, *, seed):
        assert seed == 3.0
        return msd.ops.random_uniform_like(x, seed=seed)

    net = model([drawing("RandomUniformLike")], {"x": HALVES})
    whole = msd.ops.random_uniform(shape=(2, 1, 64), seed=3.0)
    for _ in range(2):
        session = open_session(net, kernels={"RandomUniformLike": passing_on})
        np.testing.assert_array_equal([session.run(None, {"x": HALVES})[0] for _ in whole], whole)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_dropout_scales_what_it_keeps(dtype):
    feeds, constants = {"x": np.full(COUNT, 3, dtype)}, TRAINING | {"ratio": np.float32(0.25)}
    net = model([node("Dropout", "x ratio on", "y mask", seed=1)], feeds, constants, "y mask")
    y, mask = open_session(net).run(None, feeds)
    np.testing.assert_array_equal(y, (4 * mask).astype(dtype), strict=True)
    np.testing.assert_array_equal(y, msd.ops.dropout(feeds["x"], 0.25, True, seed=1))
    assert mask.mean() == pytest.approx(0.75, abs=0.005)
