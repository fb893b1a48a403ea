"""Encoders with random steps, on sizes that are all alike so that no axis is told by its size."""

import numpy as np
import pytest

from tests.support.encoders import LOWEST, Encoder, batch
from tests.support.models import assert_same, open_session, run_onnxruntime

SIZE = 4
MASKS = [("1110", "1000", "1100", "1111"), ("0111", "0010", "0011", "1100"), ("1010", "0000") * 2]


def steps(net, rng):
    """Each takes and gives [SIZE, SIZE, SIZE]. Some keep tokens apart, and some do not."""

    def axis():
        return int(rng.choice([0, 1, 2, 2, 2, -1]))

    def mask():
        return net.real(int(rng.choice([0, 1, 2, 2, 2])))

    def permuted(x):
        perm = rng.permutation(3)
        y = net.Tanh(net.Transpose(x, perm=perm.tolist()))
        y = net.linear(y) if rng.random() < 0.4 else y
        return net.Transpose(y, perm=np.argsort(perm).tolist())

    def regrouped(x):
        shape = [[-1, SIZE], [SIZE, 2, 2, SIZE], [2, -1, SIZE], [SIZE, SIZE, 1, SIZE]]
        y = net.Reshape(x, shape[rng.integers(len(shape))])
        return net.Reshape(net.linear(y), net.Shape(x))

    def halves(x):
        along = axis()
        return net.Concat(*net.Split(x, axis=along, num_outputs=2, outputs=2)[::-1], axis=along)

    def attention(x):
        hidden = float(rng.choice([LOWEST, -1e4, -1e9, -1e30, -3.0]))
        real = net.real(*[(1, 3), (0, 1), (1, 2)][min(rng.integers(8), 2)])
        keep = net.Cast(real, to=9)
        # A large bias on a whole row would leave its weights to rounding.
        return net.attention(x, lambda scores: net.Where(keep, scores, hidden))

    return [
        *[attention] * 8,
        *[net.linear, net.norm, permuted, regrouped, halves] * 2,
        lambda x: net.Mul(x, mask()),
        lambda x: net.Add(x, mask()),
        lambda x: net.Where(net.Cast(mask(), to=9), x, -5.0),
        lambda x: net.Add(x, net.weights(*rng.choice([1, SIZE], 3))),
        lambda x: net.Softmax(x, axis=axis()),
        lambda x: net.Add(x, net.ReduceSum(net.Mul(x, mask()), [axis()])),
        lambda x: net.Add(x, net.Gather(x, [int(rng.choice([0, 0, -1, 1]))], axis=axis())),
        lambda x: net.Gather(x, rng.permutation(SIZE), axis=axis()),
        lambda x: net.Tanh(net.MatMul(x, net.Mul(x, mask()))),
        lambda x: net.MatMul(net.weights(SIZE, SIZE), x),
    ]


def check(seed):
    """Tells whether padding was skipped."""
    rng = np.random.default_rng(seed)
    shape = [("batch", "length"), (SIZE, SIZE), ("batch", SIZE), ("same", "same")][seed % 4]
    net = Encoder(SIZE, shape=shape)
    x, choices = net.embedded(), steps(net, rng)
    for index in rng.integers(len(choices), size=3):
        x = choices[index](x)
    pick = lambda x: net.Gather(x, int(rng.choice([0, -1])), axis=int(rng.integers(3)))  # noqa: E731
    source = net.model([net.mean, net.mean, net.first, pick][rng.integers(4)](x))
    session = open_session(source)
    for rows in MASKS:
        feed = batch(*rows, seed=seed)
        assert_same(session.run(None, feed), run_onnxruntime(source, feed), 2e-3, 2e-4)
    return any(task.op == "ms_dispatch::PackTokens" for task in session.explain().tasks)


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_encoders_give_the_models_own_answers(count):
    assert count / 10 < sum(map(check, range(count))) < count * 7 / 8
