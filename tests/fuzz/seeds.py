"""Valid models, with feeds, for the fuzzer to start from."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.models import graph, model_proto, node, random


def _integers(**arrays):
    return {name: np.array(values, np.int64) for name, values in arrays.items()}


def _convolutions():
    nodes = [
        node("Pad", "x pads", "p", mode="reflect"),
        node("Conv", "p w b", "c", strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 1], group=2),
        node("BatchNormalization", "c b b b var", "n"),
        node("Relu", "n", "r"),
        node("MaxPool", "r", "m", kernel_shape=[2, 2], strides=[1, 2], ceil_mode=1),
        node("Resize", "m _ scales", "big", mode="linear"),
        node("ConvTranspose", "big w", "t", strides=[2, 2], group=2),
        node("AveragePool", "t", "y", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    ]
    constants = {"w": random(8, 2, 3, 3), "b": random(8), "var": np.ones(8, np.float32)}
    constants |= {"scales": np.float32([1, 1, 2, 1.5]), **_integers(pads=[0, 0, 1, 2] * 2)}
    return nodes, {"x": random(2, 4, 7, 9)}, constants


def _attention():
    nodes = [
        node("Gather", "table ids", "e"),
        node("LayerNormalization", "e scale", "n", axis=-1),
        node("MatMul", "n w", "q"),
        node("Shape", "q", "leading", end=2),
        node("Concat", "leading heads", "shape", axis=0),
        node("Reshape", "q shape", "split"),
        node("Transpose", "split", "a", perm=[0, 2, 1, 3]),
        node("Transpose", "split", "b", perm=[0, 2, 3, 1]),
        node("MatMul", "a b", "scores"),
        node("Softmax", "scores", "p", axis=-1),
        node("MatMul", "p a", "mixed"),
        node("ReduceMean", "mixed axes", "y", keepdims=0),
    ]
    constants = {"table": random(11, 8), "scale": random(8), "w": random(8, 8)}
    return (
        nodes,
        _integers(ids=[[1, 5, 10], [0, 3, 3]]),
        constants | _integers(heads=[2, -1], axes=[2]),
    )


def _selection():
    nodes = [
        node("TopK", "x k", "best at", axis=1),
        node("GatherElements", "x at", "again", axis=1),
        node("ScatterElements", "x at again", "s", axis=1),
        node("Slice", "s starts ends axes steps", "cut"),
        node("Tile", "cut repeats", "tiled"),
        node("Split", "tiled", "left right", axis=1, num_outputs=2),
        node("Greater", "left right", "mask"),
        node("NonZero", "mask", "where"),
        node("CumSum", "where one", "sums"),
        node("Range", "one limit one", "range"),
        node("Unsqueeze", "range column", "divisors"),
        node("Div", "sums divisors", "y"),
    ]
    constants = _integers(starts=[-1], ends=[0], axes=[1], steps=[-2], repeats=[2, 1], one=1)
    return (
        nodes,
        {"x": random(3, 9), **_integers(k=[2], limit=3)},
        constants | _integers(column=[1]),
    )


def _control_flow():
    branches = {
        "then_branch": graph([node("Gemm", "state w", "t", transB=1)], outputs="t"),
        "else_branch": graph([node("Tanh", "state", "e")], outputs="e"),
    }
    body = graph(
        [node("Less", "i two", "early"), node("If", "early", "next", **branches)],
        {"i": np.array(0), "go": np.array(True), "state": random(2, 4)},
        outputs="go next state",
    )
    nodes = [
        node("Loop", "trips _ x", "last all", body=body),
        node("LSTM", "all input_weights hidden_weights", "_ y", hidden_size=2),
    ]
    constants = {"input_weights": random(1, 8, 4), "hidden_weights": random(1, 8, 2)}
    return nodes, {"x": random(2, 4)}, constants | {"w": random(4, 4)} | _integers(trips=3, two=2)


def _quantized():
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "d"),
        node("DequantizeLinear", "w scales", "weights", axis=1),
        node("MatMul", "d weights", "m"),
        node("QuantizeLinear", "m scale zero", "out"),
        node("Cast", "out", "y", to=TensorProto.FLOAT16),
    ]
    constants = {"w": (20 * random(6, 5)).astype(np.int8), "scales": np.abs(random(5)) / 20}
    return nodes, {"x": random(3, 6)}, constants | {"scale": np.float32(0.05), "zero": np.int8(3)}


def _classic():
    trees = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [1, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0, 0],
        "class_nodeids": [1, 2],
        "class_ids": [0, 1],
        "class_weights": [1.0, 1.0],
        "classlabels_strings": ["a b", "c", "d"],
    }
    nodes = [
        node("ai.onnx.ml::Scaler", "x", "s", offset=[0.5], scale=[2.0]),
        node("ai.onnx.ml::TreeEnsembleClassifier", "s", "labels scores", **trees),
        node("StringSplit", "labels", "words counts"),
        node("SplitToSequence", "counts", "rows"),
        node("ConcatFromSequence", "rows", "y", axis=0),
    ]
    return nodes, {"x": random(4, 2)}, {}


def _with_open_rows(feeds):
    return {
        name: (x.dtype, ["rows", *x.shape[1:]]) if x.ndim > 1 else x for name, x in feeds.items()
    }


def built():
    """Small networks that between them reach each family of kernels and rewrites."""
    seeds = []
    for build in (_convolutions, _attention, _selection, _control_flow, _quantized, _classic):
        nodes, feeds, constants = build()
        seeds.append((model_proto(nodes, _with_open_rows(feeds), constants), feeds))

    body = [node("Neg", "a", "n"), node("Max", "n a", "b")]
    function = helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", 21)])
    nodes, feeds = [node("local::F", "x", "f"), node("local::F", "f", "y")], {"x": random(5)}
    return [*seeds, (model_proto(nodes, feeds, functions=[function]), feeds)]


def node_tests():
    """ONNX's own tests of single ops, as they are and with all inputs but the first constant."""
    from onnx.backend.test.loader import load_model_tests

    seeds = []
    for case in load_model_tests(kind="node"):
        arrays = case.data_sets[0][0]
        if "expanded" in case.name or not all(
            isinstance(x, np.ndarray | np.generic) for x in arrays
        ):
            continue
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, map(np.asarray, arrays), strict=True))
        weighted = type(case.model).FromString(case.model.SerializeToString())
        del weighted.graph.input[1:]
        weighted.graph.initializer.extend(numpy_helper.from_array(feeds[n], n) for n in names[1:])
        seeds += [(case.model, feeds), (weighted, {name: feeds[name] for name in names[:1]})]
    return seeds
