"""Random traced segments that are rich in views and writes, and their meaning by NumPy."""

import numpy as np

from ms_dispatch import operators
from ms_dispatch.graph import Declaration, Graph, Node, NodeOrigin, Spec, Value, constant_spec
from ms_dispatch.graph.traced import LOAD, REQUIRE, STORE, Coverage, TracedSegment, Update

#: Large enough that a journal notes the parts of the first, and not all of it.
SHAPES = [(40, 6), (6, 6), (6, 6), (6,), ()]


def evaluate(graph, inputs, known=None):
    """Every node runs, by its reference."""
    known = {**(known or {}), **dict(zip(graph.inputs, inputs, strict=True))}

    def read(value):
        return value and (known[value] if value.spec is None else value.spec.value)

    for node in graph.nodes:
        given = [*map(read, node.inputs)]
        if node.op == "If":
            taken = node.attributes["then_branch" if given[0] else "else_branch"]
            results = evaluate(taken, [], known)
        elif node.op == "Loop":
            results = given[2:]
            for trip in range(given[0]):
                _, *results = evaluate(
                    node.attributes["body"], [np.array(trip), 1, *results], known
                )
        else:
            results = [np.asarray(operators.load(node.op)(*given, **node.attributes))]
        known.update(zip(node.outputs, results, strict=True))
    return [*map(read, graph.outputs)]


class RandomSegment:
    """Its last input is an integer. The larger that is, the likelier a check fails."""

    def __init__(self, seed):
        self.rng, self.types, self.checks = np.random.default_rng(seed), {}, set()
        arrays = [self.value(np.float64, shape) for shape in SHAPES]
        self.nodes, self.pool, self.integers = [], list(arrays), [self.value(np.int64, ())]
        inputs = [*arrays, *self.integers]
        for value in inputs:
            value.declared = Declaration("", self.types[value].dtype, self.types[value].shape)
        self.statements(10, depth=0)
        outputs = [self.pick(self.pool), self.pick(self.pool), *self.pool[:4]]
        graph = Graph(inputs, outputs, self.nodes)
        updates = {2 + at: Update(at, Coverage((seed + at) % len(Coverage))) for at in range(4)}
        self.segment = TracedSegment(graph, self.types, {}, updates, self.checks)

    def arguments(self, integer):
        return [*(np.array(self.rng.standard_normal(shape)) for shape in SHAPES), np.array(integer)]

    def value(self, dtype, shape):
        value = Value()
        self.types[value] = Spec(dtype, shape)
        return value

    def constant(self, content, dtype=np.int64):
        value = Value(spec=constant_spec(np.array(content, dtype)))
        self.types[value] = value.spec
        return value

    def add(self, op, *inputs, **attributes):
        specs = [self.types[value] for value in inputs]
        spec = operators.load(op).shape(*specs, **attributes)
        result = self.value(spec.dtype, spec.shape)
        self.nodes.append(Node(op, [*inputs], [result], attributes, origin=NodeOrigin.SYNTHETIC))
        return result

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, value):
        return self.types[value].shape

    def window(self, x, dims):
        """The operands and steps of a window of these dims, or None where there is none."""
        shape, lengths, starts, steps = self.shape(x), list(dims), [], []
        for axis, size in enumerate(shape):
            is_dropped = len(lengths) < len(shape) - axis and (
                not lengths or self.rng.random() < 0.5
            )
            length = 1 if is_dropped else lengths.pop(0)
            if length > size:
                return None
            steps.append(0 if is_dropped else self.pick([1, 1, -1]))
            first, choices = length - 1 if steps[-1] < 0 else 0, size - length + 1
            start = self.constant(first + self.rng.integers(choices))
            if self.rng.random() < 0.4:
                offset = self.add("Mod", self.pick(self.integers), self.constant(choices))
                start = self.add("Add", offset, self.constant(first))
            starts.append(start)
        return None if lengths else ([self.constant(dims), *starts], tuple(steps))

    def expression(self, dims, depth=0):
        x, kind = self.pick(self.pool), self.rng.integers(8 if depth < 2 else 3)
        if kind == 0 and self.shape(x) == dims:
            return x
        if kind < 3:
            if window := self.shape(x) and self.window(x, dims):
                return self.add(LOAD, x, *window[0], steps=window[1])
            return self.expression(dims, depth)
        inner = self.expression(dims[::-1] if kind == 3 else dims, depth + 1)
        if kind == 3:
            return self.add("Transpose", inner, perm=tuple(range(len(dims)))[::-1])
        if kind == 4:
            return self.add("Tanh", inner)
        if kind == 5 and dims:
            square = self.add("Tanh", self.expression((dims[-1],) * 2, depth + 1))
            return self.add("MatMul", inner, square)
        if kind == 6:
            return self.add("Sub", inner, self.add("ReduceMax", self.pick(self.pool), keepdims=0))
        return self.add("Add", inner, self.expression(dims[1:], depth + 1))

    def statements(self, count, depth):
        for _ in range(count):
            at, kind = self.rng.integers(len(self.pool)), self.rng.integers(10 if depth < 2 else 8)
            x, dims = self.pool[at], self.pick([(), (6,), (3,), (6, 6), (4, 5)])
            if kind < 4 and (window := self.shape(x) and self.window(x, dims)):
                content = self.expression(dims[self.rng.integers(2) :])
                self.pool[at] = self.add(STORE, x, content, *window[0], steps=window[1])
            elif kind == 4 and at:
                self.pool[at] = self.expression(self.shape(x))
            elif kind == 5:
                self.pool.append(self.expression(dims))
            elif kind == 6:
                self.pool[1:3] = self.pool[2], self.pool[1]
            elif kind == 7:
                total = self.add("Add", self.integers[0], self.integers[-1])
                self.add(REQUIRE, self.add("Less", total, self.constant(self.rng.integers(7, 30))))
                self.checks.add(self.nodes[-1])
            elif kind > 7:
                (self.loop if kind == 8 else self.branch)(depth + 1)
        if depth == 0:
            self.loop(1)

    def subgraph(self, head, pool, depth):
        """The pool after some statements on it."""
        outer, self.nodes, self.pool = (self.nodes, self.pool), [], list(pool)
        self.statements(4, depth)
        graph = Graph(list(head), self.pool[: len(pool)], self.nodes)
        own = {*head, *(value for node in graph.nodes for value in node.writes())}
        reads = (*(value for node in graph.nodes for value in node.reads()), *graph.outputs)
        graph.captures = [x for x in dict.fromkeys(reads) if x not in own and x.spec is None]
        self.nodes, self.pool = outer
        return graph

    def add_control(self, op, inputs, changed, attributes):
        results = [self.value(np.float64, self.shape(self.pool[at])) for at in changed]
        self.nodes.append(Node(op, inputs, results, attributes, origin=NodeOrigin.SYNTHETIC))
        for at, result in zip(changed, results, strict=True):
            self.pool[at] = result

    def branch(self, depth):
        flag = self.add("Less", self.expression(()), self.constant(0.1, np.float64))
        sides = {
            name: self.subgraph([], self.pool, depth) for name in ("then_branch", "else_branch")
        }
        self.add_control("If", [flag], range(len(self.pool)), sides)

    def loop(self, depth):
        """It carries some of the pool, and captures the rest."""
        changed = [at for at in range(len(self.pool)) if self.rng.random() < 0.7] or [0]
        pool, head = list(self.pool), [self.value(np.int64, ()), self.value(bool, ())]
        for at in changed:
            pool[at] = self.value(np.float64, self.shape(pool[at]))
        self.integers.append(head[0])
        body = self.subgraph([*head, *(pool[at] for at in changed)], pool, depth)
        self.integers.pop()
        body.outputs = [self.constant(True, bool), *(body.outputs[at] for at in changed)]
        trips = self.add("Mod", self.pick(self.integers), self.constant(4))
        self.add_control(
            "Loop", [trips, None, *(self.pool[at] for at in changed)], changed, {"body": body}
        )
