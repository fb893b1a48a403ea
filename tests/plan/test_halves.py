import numpy as np

import ms_dispatch as msd
from tests.support.models import graph, model, node, open_session, random

HALF = np.float16
X, W = random(5, 8, dtype=HALF), random(8, 8, dtype=HALF)
PRODUCT = X.astype(np.float64) @ W.astype(np.float64)
LAYER = node("MatMul", "x w", "m")


def run(nodes, outputs="y", **arguments):
    session = open_session(model(nodes, {"x": X}, {"w": W}, outputs), **arguments)
    return session, session.run(None, {"x": X})


def test_layers_fuse_with_what_follows_and_are_rounded_once():
    nodes = [
        LAYER,
        node("Relu", "m", "r"),
        node("Transpose", "r", "t"),
        node("Transpose", "t", "u"),
    ]
    session, (y,) = run([*nodes, node("MatMul", "u w", "y")])
    ops = [task.op for task in session.explain().tasks]
    assert len(ops) == 4 and ops.count("Cast") == 2
    np.testing.assert_array_equal(y, (np.maximum(PRODUCT, 0) @ W).astype(HALF))


def test_every_output_keeps_its_type():
    nodes = [
        LAYER,
        node("Split", "m", "a b", axis=1, num_outputs=2),
        node("Greater", "a b", "above"),
        node("Cast", "b", "wide", to=1),
        node("Cast", "a", "same", to=10),
    ]
    _, (m, above, wide, same) = run(nodes, "m above wide same")
    assert [x.dtype for x in (m, above, wide, same)] == [HALF, bool, np.float32, HALF]
    np.testing.assert_array_equal(above, PRODUCT[:, :4] > PRODUCT[:, 4:])
    np.testing.assert_allclose(wide, PRODUCT[:, 4:], 1e-5, 1e-6)
    np.testing.assert_array_equal(same, PRODUCT[:, :4].astype(HALF))


def test_a_cast_that_the_model_asks_for_still_rounds():
    casts = [node("Cast", "m", "f", to=1), node("Cast", "f", "h", to=10)]
    _, (y,) = run([LAYER, *casts, node("Cast", "h", "y", to=1)])
    np.testing.assert_array_equal(y, PRODUCT.astype(HALF).astype(np.float32))


def test_arithmetic_without_a_layer_rounds_at_each_step():
    _, (y,) = run([node("Mul", "x x", "square"), node("Sub", "square x", "y")])
    np.testing.assert_array_equal(y, X * X - X)


def test_an_override_sees_the_type_of_the_model():
    seen = []
    run([LAYER, node("Relu", "m", "y")], kernels={"Relu": lambda x: seen.append(x.dtype) or x})
    assert seen == [HALF]


def test_a_branch_reads_a_layer_outside_it():
    branches = {
        f"{side}_branch": graph([node(op, "m", "z")], outputs="z")
        for side, op in (("then", "Abs"), ("else", "Neg"))
    }
    inputs = {"x": X, "c": np.array(False)}
    net = model([LAYER, node("If", "c", "y", **branches)], inputs, {"w": W})
    (y,) = msd.InferenceSession(net).run(None, inputs)
    np.testing.assert_array_equal(y, -PRODUCT.astype(HALF))
