"""Dequantised and widened weights stay weights behind a deferred task and within a subgraph."""

import numpy as np
import pytest

from tests.support.fusing import kernels, open_unfused
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    graph,
    model,
    node,
    random,
    run_onnxruntime,
)
from tests.support.quantized import codes

CONSTANTS = {
    "bytes": codes(80, 80) // 2,
    "halves": (random(80, 80) / 9).astype(np.float16),
    "scale": np.float32(2**-8),
    "step": np.float32(2**-4),
    "zero": np.uint8(128),
    "two": np.array(2),
    "two_thousand": np.float32(2e3),
    "true": np.array(True),
}
DEQUANTIZE = node("DequantizeLinear", "bytes scale", "w")
WEIGHTS = {
    "dequantised": [DEQUANTIZE],
    "transposed": [node("DequantizeLinear", "bytes scale", "t"), node("Transpose", "t", "w")],
    "widened": [node("Cast", "halves", "w", to=1)],
}
FEEDS = [{"x": random(5, 80, seed=seed), "keep": random(5, seed=seed) > -0.5} for seed in (0, 1)]
FLOATS, BOOL, INT = (np.float32, None), (bool, []), (np.int64, [])


def product(x, y):
    return node("MatMul", [x, "w"], [y])


def deferred(x, y):
    return [node("Compress", [x, "keep"], [f"{y}_kept"], axis=0), product(f"{y}_kept", y)]


def twice_deferred(x, y):
    return [
        *deferred(x, "first"),
        node("ReduceSum", "first", "total", keepdims=0),
        node("Greater", "first total", "is_large"),
        node("NonZero", "is_large", "places"),
        node("Cast", "places", "numbers", to=1),
        node("ReduceSum", "numbers", "count", keepdims=0),
        node("Div", "count two_thousand", "shift"),
        node("Add", "first shift", "shifted"),
        product("shifted", y),
    ]


def in_branches(x, y):
    then = graph([product(x, "a")], outputs={"a": FLOATS})
    other = graph([node("Neg", x, "n"), product("n", "b")], outputs={"b": FLOATS})
    return [
        node("ReduceMax", x, "most", keepdims=0),
        node("Greater", "most step", "is_positive"),
        node("If", "is_positive", y, then_branch=then, else_branch=other),
    ]


def in_loop(x, y, *body):
    nodes = [node("Identity", "going", "goes_on"), *(body or [product("carried", "next")])]
    inputs = {"trip": INT, "going": BOOL, "carried": FLOATS}
    outputs = {"goes_on": BOOL, "next": FLOATS}
    return [node("Loop", ["two", "true", x], y, body=graph(nodes, inputs, outputs=outputs))]


def in_growing_loop(x, y):
    grow = node("Concat", "carried more", "next", axis=0)
    return in_loop(x, y, product("carried", "more"), grow)


def after_growing_loop(x, y):
    grow = node("Concat", "carried carried", "next", axis=0)
    return [*in_loop(x, "grown", grow), product("grown", y)]


PLACES = [deferred, twice_deferred, in_branches, in_loop, in_growing_loop, after_growing_loop]


def model_of(nodes, outputs="y", **constants):
    return model(nodes, FEEDS[0], CONSTANTS | constants, outputs)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("place", PLACES)
def test_narrow_weights_stay_packed(place, weights):
    source = model_of([*WEIGHTS[weights], *place("x", "y")])
    ran = kernels(assert_matches_onnxruntime(source, *FEEDS, atol=1e-4), FEEDS[0])
    assert "packed_matmul" in ran and not {"matmul", "matmul_paired"} & set(ran)


@pytest.mark.parametrize("place", PLACES)
def test_without_rewrites_they_are_folded(place):
    source = model_of([DEQUANTIZE, *place("x", "y")])
    session = open_unfused(source)
    assert_same(session.run(None, FEEDS[0]), run_onnxruntime(source, FEEDS[0]), atol=1e-4)
    assert "dequantize" not in kernels(session, FEEDS[0])


def test_a_layer_behind_a_deferred_task_is_integer():
    nodes = [
        DEQUANTIZE,
        node("Compress", "x keep", "kept", axis=0),
        node("QuantizeLinear", "kept step zero", "q"),
        node("DequantizeLinear", "q step zero", "real"),
        product("real", "y"),
    ]
    session = assert_matches_onnxruntime(model_of(nodes), *FEEDS)
    assert "integer_matmul" in kernels(session, FEEDS[0])


def test_they_can_be_outputs_too():
    source = model_of([DEQUANTIZE, *deferred("x", "y")], "y w")
    assert_matches_onnxruntime(source, *FEEDS, atol=1e-4)


@pytest.mark.parametrize("before", [[], deferred("x", "first")], ids=["at once", "later"])
def test_one_that_decides_a_shape_is_worked_out(before):
    nodes = [
        node("DequantizeLinear", "counts step", "factors"),
        *before,
        node("Resize", ["first" if before else "x", "", "factors"], "y"),
    ]
    source = model_of([DEQUANTIZE, *nodes], counts=np.int8([32, 16]))
    assert_matches_onnxruntime(source, *FEEDS, atol=1e-4)
