"""Runs a small model as a careful user would, against answers worked out with plain NumPy."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import models
from tests.support.models import assert_same, graph, node, open_session


def randoms(*shapes, seed=0):
    """A float32 array for each shape. They differ even where the shapes do not."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]


def runs(*shapes):
    """One run for each shape, feeding a random `x`."""
    return [{"x": x} for x in randoms(*shapes, seed=1)]


def both_ways():
    """Runs that take each branch of an If on `flag`."""
    (x,) = randoms(3)
    return [{"flag": np.array(flag), "x": x} for flag in (True, False, True)]


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def branch(nodes, output):
    return graph(nodes, outputs={output: ("float32", None)})


def loop_body(nodes, states, outputs):
    """A Loop body that never stops early. It maps names of float32 values to their shapes."""
    states, outputs = ({n: ("float32", s) for n, s in each.items()} for each in (states, outputs))
    inputs = {"i": ("int64", []), "go": ("bool", []), **states}
    nodes = [*nodes, node("Identity", "go", "go_on")]
    return graph(nodes, inputs, outputs={"go_on": ("bool", []), **outputs})


@dataclass
class Scenario:
    """A model, successive feeds for one session of it, and the right answers."""

    model: onnx.ModelProto
    feeds: list
    expected: list

    def check(self, path=None, threads=1, rtol=1e-4, atol=1e-5):
        """Runs every feed before comparing any answer, so that a recycled buffer shows.

        Then it overwrites the outputs, as their owner may, and runs the feeds again.
        """
        session = open_session(path or self.model.SerializeToString())
        inputs = [x for feed in self.feeds for x in feed.values()]
        before = list(map(_fingerprint, inputs))
        for _ in range(2):
            with ThreadPoolExecutor(threads) as pool:
                results = list(pool.map(lambda feed: session.run(None, feed), self.feeds))
            assert_same(results, self.expected, rtol, atol)
            assert list(map(_fingerprint, inputs)) == before, "a feed was modified"
            outputs = [y for result in results for y in result]
            pairs = (*itertools.product(outputs, inputs), *itertools.combinations(outputs, 2))
            assert not any(np.shares_memory(*pair) for pair in pairs), "an output is an alias"
            for y in outputs:
                y.fill(77)


def scenario(nodes, feeds, oracle, constants=None, outputs="y", opset=17, dims=None):
    """Input sizes that differ between feeds become symbolic, unless `dims` declares them.

    `oracle` takes the values of a feed in order, with floats as float64, and gives an array or a
    tuple of them. Its float64 results are rounded to float32.
    """
    expected = []
    for feed in feeds:
        with np.errstate(all="ignore"):
            result = oracle(*(x.astype(float) if x.dtype.kind == "f" else x for x in feed.values()))
        arrays = map(np.array, result if isinstance(result, tuple) else (result,))
        expected.append([y.astype(np.float32) if y.dtype == float else y for y in arrays])

    inputs = {}
    for name in dict.fromkeys(name for feed in feeds for name in feed):
        arrays = [feed[name] for feed in feeds if name in feed]
        sizes = zip(*(x.shape for x in arrays), strict=True)
        shape = [s[0] if len(set(s)) == 1 else f"{name}_{axis}" for axis, s in enumerate(sizes)]
        inputs[name] = (arrays[0].dtype.newbyteorder("="), (dims or {}).get(name, shape))
    return Scenario(models.model_proto(nodes, inputs, constants, outputs, opset), feeds, expected)


def check(*arguments, threads=1, rtol=1e-4, atol=1e-5, **keywords):
    """Makes a `scenario` and checks it."""
    scenario(*arguments, **keywords).check(threads=threads, rtol=rtol, atol=atol)


def _fingerprint(x):
    return x.dtype.str, x.shape, x.strides, x.flags.writeable, x.tobytes()
