"""Seeded models of nested If, Loop and Scan, against onnxruntime."""

import itertools
import random as seeded

import numpy as np
import pytest

from tests.plan.test_control_flow import COUNT, FLAG, FLOATS, check
from tests.plan.test_parallel_streams import parallel_session
from tests.support.models import assert_same, graph, model, node, random, run_onnxruntime

CONSTANTS = {"zero": [0], "one": [1], "two": np.array(2), "level": np.float32(0.2)}


class Writer:
    """Every value in a scope is a square matrix of floats, of the input's size."""

    def __init__(self, seed):
        self.rng, self.names = seeded.Random(seed), (f"v{n}" for n in itertools.count())

    def add(self, nodes, op, *inputs, count=1, **attributes):
        outputs = [next(self.names) for _ in range(count)]
        nodes.append(node(op, list(inputs), outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def block(self, scope, depth, results):
        """Nodes that read `scope`, and the names of that many results."""
        nodes, scope = [], list(scope)
        for _ in range(self.rng.randint(1, 4)):
            makers = [self.plain] * 3 + [self.branch, self.loop, self.scan] * (depth > 0)
            scope += self.rng.choice(makers)(nodes, scope, depth - 1)
        picked = [scope[-1], *self.rng.choices(scope, k=results - 1)]
        return nodes, [self.add(nodes, "Identity", name) for name in picked]

    def plain(self, nodes, scope, depth):
        op = self.rng.choice(["Sin", "Softmax", "Transpose", "Sub", "MatMul"])
        result = self.add(nodes, op, *self.rng.choices(scope, k=1 + (op in ("Sub", "MatMul"))))
        return [self.add(nodes, "Tanh", result) if op == "MatMul" else result]

    def condition(self, nodes, scope):
        mean = self.add(nodes, "ReduceMean", self.rng.choice(scope), keepdims=0)
        return self.add(nodes, "Less", mean, "level")

    def branch(self, nodes, scope, depth):
        blocks = {name: self.block(scope, depth, 2) for name in ("then_branch", "else_branch")}
        graphs = {name: graph(inner, outputs=results) for name, (inner, results) in blocks.items()}
        return self.add(nodes, "If", self.condition(nodes, scope), count=2, **graphs)

    def loop(self, nodes, scope, depth):
        trip, going, a, b, log = itertools.islice(self.names, 5)
        inner, (next_a, next_b, item) = self.block([*scope, a, b, a, b], depth, 3)
        stops, grows = self.rng.random() < 0.4, self.rng.random() < 0.3
        again = self.condition(inner, [item]) if stops else self.add(inner, "Identity", going)
        next_log = self.add(inner, "Concat", log, *[item] * grows, axis=0)
        inputs = {trip: COUNT, going: FLAG, a: FLOATS, b: FLOATS, log: FLOATS}
        body = graph(inner, inputs, outputs=[again, next_a, next_b, next_log, item])
        start = [self.rng.choice(["count", "two"]), "", *self.rng.choices(scope, k=3)]
        a, b, log, items = self.add(nodes, "Loop", *start, count=4, body=body)
        summary = self.add(nodes, "ReduceMean", log, "zero")
        mean = self.add(nodes, "ReduceMean", items, "zero", keepdims=0)
        return [a, self.add(nodes, "Add", b, summary), mean]

    def scan(self, nodes, scope, depth):
        state, row = itertools.islice(self.names, 2)
        first = []
        mixed = self.add(first, "Sub", state, row)
        inner, (following, item) = self.block([*scope, mixed, mixed], depth, 2)
        item = self.add(inner, "ReduceMean", item, "one", keepdims=0)
        outputs = {following: (np.float32, ("n", "n")), item: (np.float32, ("n",))}
        body = graph(first + inner, {state: FLOATS, row: FLOATS}, outputs=outputs)
        kinds = itertools.product(("input", "output"), ("axes", "directions"))
        settings = {f"scan_{side}_{kind}": [self.rng.randint(0, 1)] for side, kind in kinds}
        inputs = self.rng.choices(scope, k=2)
        return self.add(nodes, "Scan", *inputs, count=2, body=body, num_scan_inputs=1, **settings)


@pytest.mark.parametrize("seed", range(16))
def test_nested_control_flow(seed):
    nodes, outputs = Writer(seed).block(["x"], depth=2, results=3)
    inputs = {"x": (np.float32, ("n", "n")), "count": COUNT}
    net = model(nodes, inputs, CONSTANTS, outputs)
    feeds = [{"x": random(n, n, seed=seed), "count": np.array(4 - n)} for n in (3, 1, 2)]
    check(net, *feeds)
    assert_same(parallel_session(net).run(None, feeds[0]), run_onnxruntime(net, feeds[0]))
