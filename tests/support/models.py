"""Small ONNX models in a few lines, and a comparison of our answers with onnxruntime's.

feeds = {"x": random(2, 3)}
net = model([node("MatMul", "x w", "m"), node("Relu", "m", "y")], feeds, {"w": random(3, 4)})
session = assert_matches_onnxruntime(net, feeds)
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OTHER_OPSETS = {"ai.onnx.ml": 3}


def random(*shape, dtype=np.float32, seed=0):
    """Standard normal values, which depend on the shape and the seed alone."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def node(op, inputs, outputs, name=None, **attributes):
    """`op` may be "domain::Name". Names are lists, or separated by spaces with _ for a gap."""
    domain, _, op_type = op.rpartition("::")
    for key, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[key] = numpy_helper.from_array(value)
    inputs, outputs = _names(inputs), _names(outputs)
    return helper.make_node(op_type, inputs, outputs, name, domain=domain or None, **attributes)


def declare(name, kind):
    """`kind` is an example array, a (dtype, shape) pair, a TypeProto, or None to say nothing.

    In a pair, a dim is a size, a name or None, and the shape may be None.
    """
    if kind is None:
        return onnx.ValueInfoProto(name=name)
    if isinstance(kind, onnx.TypeProto):
        return helper.make_value_info(name, kind)
    dtype, shape = kind if isinstance(kind, tuple) else (kind.dtype, kind.shape)
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def graph(nodes, inputs=None, constants=None, outputs="y"):
    """`inputs` maps names to what `declare` takes; `outputs` does too, or is just names."""
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(_names(outputs))
    return helper.make_graph(
        nodes,
        "test",
        [declare(name, kind) for name, kind in (inputs or {}).items()],
        [declare(name, kind) for name, kind in outputs.items()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )


def model_proto(nodes, inputs=None, constants=None, outputs="y", opset=21, functions=()):
    """A ModelProto that imports every domain that its top-level nodes use."""
    domains = sorted({proto.domain for proto in (*nodes, *functions)} - {""})
    opsets = [("", opset), *((domain, _OTHER_OPSETS.get(domain, 1)) for domain in domains)]
    return helper.make_model(
        graph(nodes, inputs, constants, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets],
        ir_version=10,
        functions=functions,
    )


def model(nodes, inputs=None, constants=None, outputs="y", opset=21, functions=()):
    """The bytes of `model_proto`."""
    return model_proto(nodes, inputs, constants, outputs, opset, functions).SerializeToString()


def open_session(source, threads=1, **arguments):
    import ms_dispatch.ort as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(source, options, **arguments)


def run_onnxruntime(source, feeds):
    """The oracle's outputs, with its own graph rewrites switched off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_same(got, want, rtol=1e-4, atol=1e-5):
    """Arrays agree in dtype, shape and values, floats within the tolerance; also in containers."""
    if isinstance(want, list | tuple):
        assert isinstance(got, list | tuple) and len(got) == len(want)
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, rtol, atol)
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key], rtol, atol)
    elif want is None:
        assert got is None
    else:
        assert type(got) is type(want)
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol, atol)
        else:
            np.testing.assert_array_equal(got, want)


def assert_matches_onnxruntime(source, *feeds, rtol=1e-4, atol=1e-5, **arguments):
    """Runs each feed on one session of ours, and returns that session."""
    session = open_session(source, **arguments)
    for feed in feeds:
        assert_same(session.run(None, feed), run_onnxruntime(source, feed), rtol, atol)
    return session


def _names(names):
    if isinstance(names, str):
        return ["" if name == "_" else name for name in names.split()]
    return list(names)


def forest_lists(trees, depth, features):
    """The attributes of a TreeEnsembleRegressor of full trees, whose sums are exact."""
    rng, size = np.random.default_rng(0), 2 ** (depth + 1) - 1
    tree, at = np.divmod(np.arange(trees * size), size)
    is_leaf = at >= size // 2
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": at,
        "nodes_featureids": rng.integers(0, features, len(at)),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LT"),
        "nodes_values": random(len(at)),
        "nodes_truenodeids": (2 * at + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * at + 2) * ~is_leaf,
        "target_treeids": tree[is_leaf],
        "target_nodeids": at[is_leaf],
        "target_ids": 0 * at[is_leaf],
        "target_weights": rng.integers(0, 8, is_leaf.sum()).astype(float),
    }
    return {name: column.tolist() for name, column in lists.items()}
