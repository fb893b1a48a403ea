import ml_dtypes
import numpy as np
import pytest

import ms_dispatch as msd
from tests.support.exported import run_exported
from tests.support.fusing import model_of, open_unfused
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


LOUD = (random(3, 16) * 3000 + 40000).astype(HALF)
MASK = np.finfo(HALF).min * (np.arange(16) >= np.array([[12], [5], [0]])).astype(HALF)
CONSTANTS = {"last": [-1], "ones": np.ones(16, HALF), "zeros": np.zeros(16, HALF)}
CENTRED = "(x - ReduceMean(x, last))"


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


def standardized(x):
    return rms(x - x.mean(-1, keepdims=True))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def assert_near(source, feeds, want, tolerance=2e-3):
    for session in (open_session(source), open_unfused(source)):
        y = session.run(None, feeds)[0]
        assert y.dtype == feeds["x"].dtype
        np.testing.assert_allclose(y.astype(float), want, tolerance, tolerance)


@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("x / Sqrt(ReduceMean(x ** 2, last) + 1e-6)", rms),
        ("x * Reciprocal(Sqrt(ReduceSum(x * x, last) / 16))", rms),
        ("x / Sqrt(ReduceSumSquare(x, last)) * 4", rms),
        ("x / ReduceL2(x, last) * 4", rms),
        ("x / Sqrt(Transpose(ReduceMean(Transpose(x * x), first)))", rms),
        ("x / ReduceL1(x, last)", lambda x: x / x.sum(-1, keepdims=True)),
        (f"{CENTRED} / Sqrt(ReduceMean({CENTRED} ** 2, last) + 1e-5)", standardized),
        ("LayerNormalization(x + x, ones, zeros)", standardized),
        ("LayerNormalization(Sum(x, x, x), ones)", standardized),
        ("LpNormalization(x * 3) * 4", rms),
        ("Softmax(MatMul(x, Transpose(x)) * 1e-4 * 1e-4)", lambda x: softmax(x @ x.T * 1e-8)),
    ],
)
def test_a_norm_does_not_overflow_before_the_first_weights(text, oracle):
    source = model_of(text, {"x": LOUD}, first=[0], **CONSTANTS)
    assert_near(source, {"x": LOUD}, oracle(LOUD.astype(float)))


@pytest.mark.parametrize(
    "text",
    [
        "Softmax(x + mask)",
        "Exp(LogSoftmax(x + mask))",
        "Softmax(Reshape(x + mask, same))",
        "Cast(Softmax(Cast(x + mask, to=1)), to=10)",
        "POWERS / ReduceSum(POWERS, last)".replace(
            "POWERS", "Exp(x + mask - ReduceMax(x + mask, last))"
        ),
    ],
)
def test_a_row_that_is_all_masked_has_a_softmax(text):
    feeds = {"x": (random(3, 16) - 30).astype(HALF), "mask": MASK}
    source = model_of(text, feeds, same=[3, 16], **CONSTANTS)
    assert_near(source, feeds, softmax(feeds["x"].astype(float) + MASK), 5e-3)


def test_the_statistics_of_bfloat16_are_not_rounded():
    feeds = {"x": (random(3, 16) + 100).astype(ml_dtypes.bfloat16)}
    source = model_of(f"{CENTRED} / Sqrt(ReduceMean({CENTRED} ** 2, last))", feeds, last=[-1])
    assert_near(source, feeds, standardized(feeds["x"].astype(float)), 8e-3)


def test_a_norm_in_a_branch_does_not_overflow():
    norm = [
        node("Mul", "x x", "square"),
        node("ReduceMean", "square last", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "x root", "z"),
    ]
    branches = {
        "then_branch": graph(norm, outputs="z"),
        "else_branch": graph([node("Neg", "x", "z")], outputs="z"),
    }
    feeds = {"x": LOUD, "c": np.array(True)}
    source = model([node("If", "c", "y", **branches)], feeds, CONSTANTS)
    assert_near(source, feeds, rms(LOUD.astype(float)))


def test_an_exported_norm_does_not_overflow(tmp_path):
    feeds, want = {"x": LOUD}, rms(LOUD.astype(float)).astype(HALF)
    msd.export_c(model_of("x / Sqrt(ReduceMean(x * x, last))", feeds, last=[-1]), tmp_path)
    ((y,),) = run_exported(tmp_path, [feeds], [want])
    np.testing.assert_allclose(y, want, 2e-3)


def test_a_long_chain_before_a_sum_is_redone():
    steps = [node("Neg", f"x{at or ''}", f"x{at + 1}") for at in range(1100)]
    source = model([*steps, node("Softmax", "x1100", "y")], {"x": X})
    np.testing.assert_allclose(open_session(source).run(None, {"x": X})[0], softmax(X), 5e-3)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("op", "inputs", "oracle"),
    [
        ("SkipLayerNormalization", "x x ones zeros ones", standardized),
        ("SkipSimplifiedLayerNormalization", "x x ones", rms),
        ("EmbedLayerNormalization", "ids _ x x _ ones zeros", standardized),
    ],
)
def test_a_skip_norm_sums_in_float32(op, inputs, oracle, target):
    feeds = {"x": LOUD, "ids": np.int32([[0, 1, 2]])}
    source = model([node(f"com.microsoft::{op}", inputs, "y")], feeds, CONSTANTS)
    with msd.use(target):
        (y,) = open_session(source).run(None, feeds)
    assert y.dtype == HALF
    np.testing.assert_allclose(y.reshape(3, 16), oracle(LOUD.astype(float)), 2e-3, 2e-3)
