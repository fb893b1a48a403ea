"""Seeded random graphs give the same answers fused, unfused and on the reference."""

import numpy as np
import pytest
from onnx import TensorProto

import ms_dispatch as msd
from ms_dispatch import operators
from tests.support.formulas import awkward, ordinary
from tests.support.fusing import assert_routes_agree, kernels
from tests.support.models import model, node

#: Each route rounds these alike, so their graphs must agree to the bit, jumps and all.
EXACT = {
    "f": "Add Sub Mul Div Max Min Neg Abs Sqrt Floor Round Relu Sign Less Equal IsNaN Where Cast",
    "i": "Add Sub Mul Max Min Neg Abs Relu Sign BitwiseXor BitwiseNot Greater Where Cast",
    "u": "Add Sub Mul Max BitwiseAnd BitwiseNot LessOrEqual Where Cast",
    "b": "And Or Xor Not Where Cast",
    "reductions": "ReduceMax ReduceMin",
}
#: These differ in the last bits, and so are mixed with nothing that would magnify that.
SMOOTH = {
    "f": "Add Sub Mul Max Neg Abs Relu Tanh Sigmoid Erf Softsign HardSigmoid",
    "reductions": "ReduceSum ReduceMean ReduceMax",
}
CAST_TARGETS = ("FLOAT", "FLOAT", "DOUBLE", "FLOAT16", "INT8", "INT32", "INT64", "UINT8", "BOOL")


class RandomGraph:
    """Grows node by node, and runs each at once on its reference to know the shapes."""

    def __init__(self, seed, ops, dtypes):
        self.rng, self.ops = np.random.default_rng(seed), ops
        self.nodes, self.constants, self.values = [], {}, {}
        side = self.pick([2, 4, 6])
        # Equal sizes let a result broadcast along an axis that it did not come from.
        shape = self.pick([(side, side), (side, side, side), (3, 1, 18), (40, side, 20), (34,)])
        for index, dtype in enumerate(dtypes):
            self.values[f"x{index}"] = self.array(dtype, self.broadcastable(shape, index > 0))
        self.feeds = dict(self.values)
        for _ in range(self.rng.integers(4, 25)):
            name = self.pick(list(self.values)[-4:])
            self.pick([self.pointwise] * 6 + [self.reduction, self.view])(name, self.values[name])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def broadcastable(self, shape, may_shrink=True):
        if not may_shrink or self.rng.random() < 0.5:
            return shape
        return tuple(self.pick([1, dim, dim]) for dim in shape)[self.rng.integers(len(shape) + 1) :]

    def array(self, dtype, shape):
        x = ordinary(dtype, shape, self.rng.integers(1000))
        odd = awkward(dtype) if self.ops is EXACT else np.array([np.nan, np.inf, -np.inf], dtype)
        return np.where(self.rng.random(shape) < 0.04, self.rng.choice(odd, shape), x)

    def constant(self, array):
        self.constants[f"c{len(self.constants)}"] = np.asarray(array)
        return f"c{len(self.constants) - 1}"

    def partner(self, x, dtype):
        """A value of that dtype that broadcasts with x: an earlier one, or a constant."""
        names = [
            name
            for name, other in self.values.items()
            if other.dtype == dtype
            and all(
                1 in (a, b) or a == b
                for a, b in zip(x.shape[::-1], other.shape[::-1], strict=False)
            )
            and np.broadcast(x, other).size < 20000
        ]
        if names and self.rng.random() < 0.7:
            return self.pick(names)
        return self.constant(self.array(dtype, self.pick([(), self.broadcastable(x.shape)])))

    def add(self, op, *inputs, **attributes):
        arrays = [(self.values | self.constants)[name] for name in inputs]
        results = operators.load(op)(*arrays, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        names = [f"v{len(self.values) + index}" for index in range(len(results))]
        self.nodes.append(node(op, inputs, names, **attributes))
        self.values.update(zip(names, map(np.asarray, results), strict=True))

    def pointwise(self, name, x):
        op = self.pick(self.ops[x.dtype.kind].split())
        if op == "Cast":
            self.add(op, name, to=getattr(TensorProto, self.pick(CAST_TARGETS)))
        elif op == "Where":
            self.add(
                op, self.partner(x, np.dtype(bool)), name, self.constant(self.array(x.dtype, ()))
            )
        elif len(operators.load(op).signature.inputs) == 1:
            self.add(op, name)
        else:
            self.add(op, *self.rng.permutation([name, self.partner(x, x.dtype)]).tolist())

    def reduction(self, name, x):
        if x.ndim and x.dtype.name in ("float32", "float64"):
            axes = self.constant([self.pick([-1, -1, -1, 0])])
            op = self.pick(self.ops["reductions"].split())
            self.add(op, name, axes, keepdims=self.pick([0, 1, 1]))

    def view(self, name, x):
        match self.pick(["Unsqueeze", "Transpose", "Split", "Slice", "Expand", "Reshape"]):
            case "Unsqueeze" if x.ndim < 4:
                self.add("Unsqueeze", name, self.constant([self.pick([0, -1])]))
            case "Transpose" if x.ndim:
                self.add("Transpose", name, perm=self.rng.permutation(x.ndim).tolist())
            case "Split" if x.ndim and x.shape[-1] % 2 == 0:
                self.add("Split", name, axis=-1, num_outputs=2)
            case "Slice" if x.ndim and x.shape[0] > 1:
                self.add("Slice", name, self.constant([1]), self.constant([99]))
            case "Expand" if x.size < 2000:
                self.add("Expand", name, self.constant([self.pick([1, 2]), *x.shape]))
            case "Reshape" if x.size > 1:
                self.add("Reshape", name, self.constant([dim for dim in x.shape if dim != 1]))

    def model(self, is_dynamic):
        computed = [name for name in self.values if name not in self.feeds]
        outputs = [name for name in computed[:-1] if self.rng.random() < 0.25] + computed[-1:]
        inputs = {
            name: (x.dtype, [None] * x.ndim if is_dynamic else x.shape)
            for name, x in self.feeds.items()
        }
        return model(self.nodes, inputs, self.constants, outputs)


def check_exact(seed):
    graph = RandomGraph(seed, EXACT, ("float32", "int32", "float32", "int8")[seed % 2 :])
    return assert_routes_agree(graph.model(seed % 3 == 0), graph.feeds, rtol=0, atol=0), graph


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_exact_graphs(first):
    checked = [check_exact(seed) for seed in range(first, first + 20)]
    assert sum("fused" in kernels(session, graph.feeds) for session, graph in checked) >= 8


@pytest.mark.parametrize("seed", range(60))
def test_smooth_graphs(seed):
    dtype, tolerance = ("float32", 1e-4) if seed % 2 else ("float64", 1e-11)
    graph = RandomGraph(seed, SMOOTH, [dtype] * 2)
    assert_routes_agree(graph.model(seed % 3 == 0), graph.feeds, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [0, 1])
def test_compiled_graphs(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_DISPATCH_CACHE", str(tmp_path))
    with msd.fusion.use_compiler():
        check_exact(seed)
    assert list(tmp_path.glob("*/*.so"))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1500, 100))
def test_many_exact_graphs(first):
    for seed in range(first, first + 100):
        check_exact(seed)
